"""Folders of this machine are copied once into volumes, as the daemon may not see our files.

Labels cannot be changed, and a volume cannot be renamed. So a volume is filled under a name of its
own, and then published by an empty one whose label points to it. Making that is atomic, and the
first to do so wins: no run can mount a volume that is half filled.
"""

import asyncio
import hashlib
import logging
import os
import tarfile
import tempfile
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import IO

from terminalbench.core.aio import Once, uninterrupted
from terminalbench.sandbox.docker.container import volume_mounts
from terminalbench.sandbox.docker.engine import Engine
from terminalbench.sandbox.docker.owner import CACHED, LABEL, Owner, remove_container
from terminalbench.sandbox.protocol import BUNDLE_MOUNT
from terminalbench.sandbox.remote.archives import pack_folder
from terminalbench.sandbox.remote.toolkit import toolkit_folder, toolkit_identity
from terminalbench.sandbox.toolkit import MOUNT

log = logging.getLogger(__name__)

_POINTER = "terminalbench.volume"
_FILLING = "/.tbench-filling"


class VolumeCache:
    """This cache has a volume for the toolkit, and one for each agent's bundle."""

    def __init__(self, engine: Engine, owner: Owner) -> None:
        self._engine, self._owner = engine, owner
        self._toolkit = f"terminalbench-kit-{toolkit_identity(engine.machine)}"
        self._volumes: Once[str] = Once()

    async def volumes(self, image: str, bundle: Path | None = None) -> dict[str, str]:
        """The volumes, by mount path. Filling one needs some `image`, but does not run it."""

        async def obtain(marker: str, folder: Callable[[], Awaitable[Path]]) -> str:
            return await self._volumes.get(marker, lambda: self._obtain(marker, folder, image))

        found = {MOUNT: await obtain(self._toolkit, lambda: toolkit_folder(self._engine.machine))}
        if bundle:
            identity = hashlib.sha256(os.fsencode(bundle.name)).hexdigest()[:16]
            marker = f"terminalbench-agent-{identity}"
            found[BUNDLE_MOUNT] = await obtain(marker, lambda: _announced(bundle))
        return found

    async def close(self) -> None:
        await self._volumes.cancel()

    async def _obtain(self, marker: str, folder: Callable[[], Awaitable[Path]], image: str) -> str:
        engine = self._engine
        if published := await engine.find(f"volumes/{marker}"):
            name = str(published["Labels"][_POINTER])
            if (found := await engine.find(f"volumes/{name}")) and found["Labels"]:
                return name
            await engine.remove(f"volumes/{marker}")  # What it points to was pruned.

        name = f"{marker}-{os.urandom(4).hex()}"
        with tempfile.TemporaryFile() as archive:
            await asyncio.to_thread(_pack, await folder(), name, archive)
            config = {"Name": name, "Labels": self._owner.labels(CACHED)}
            await uninterrupted(engine.call("POST", "volumes/create", config))
            await fill(engine, self._owner, image, {name: archive})
        config = {"Name": marker, "Labels": {LABEL: f"{CACHED}-marker", _POINTER: name}}
        return str((await engine.call("POST", "volumes/create", config))["Labels"][_POINTER])


async def fill(engine: Engine, owner: Owner, image: str, volumes: Mapping[str, IO[bytes]]) -> None:
    """Each archive has a folder named after its volume. They go through a container never run."""
    config = {
        "Image": image,
        "Entrypoint": ["/never-run"],
        "Labels": owner.labels("filler"),
        "HostConfig": {
            "Mounts": volume_mounts(
                {f"{_FILLING}/{name}": name for name in volumes}, writable=True
            ),
            "NetworkMode": "none",
        },
    }
    name = owner.new_name()
    try:
        await uninterrupted(engine.call("POST", "containers/create", config, name=name))
        for volume, archive in volumes.items():
            where: dict[str, object] = {"path": _FILLING}
            if engine.is_podman:  # It writes to a volume only if the path itself is in one.
                where = {"path": f"{_FILLING}/{volume}", "rename": {volume: "."}}
            await engine.call("PUT", f"containers/{name}/archive", archive, **where)
    finally:
        await uninterrupted(remove_container(engine, name))


async def _announced(bundle: Path) -> Path:
    log.info("Copying %s to the Docker daemon; this happens once", bundle.name)
    return bundle


def _pack(folder: Path, name: str, archive: IO[bytes]) -> None:
    with tarfile.open(fileobj=archive, mode="w") as tar:
        pack_folder(folder, name, tar)
