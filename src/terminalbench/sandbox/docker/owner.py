"""Labels say which run owns each container, network and volume, so that leftovers can go."""

import asyncio
import logging
from contextlib import suppress

from terminalbench.sandbox.docker.engine import Engine, EngineError
from terminalbench.sandbox.lease import Lease

log = logging.getLogger(__name__)

LABEL = "terminalbench"
"""All that we make has this label. Its value says what the thing is for."""
OWNER = "terminalbench.owner"
CACHED = "cached"
"""The purpose of a volume that outlives the run that filled it, once a marker has published it."""

_REMOVAL_TIMEOUT = 30


class Owner:
    """An owner names and labels what one run makes, and removes what dead runs left."""

    def __init__(self, engine: Engine, lease: Lease) -> None:
        self._engine, self._lease = engine, lease
        self.folder, self.lock = lease.folder, lease.lock
        self._count = 0

    @classmethod
    async def open(cls, engine: Engine) -> "Owner":
        # Podman makes up a new ID for each request.
        daemon = engine.endpoint.url if engine.is_podman else engine.info["ID"]
        return cls(engine, await Lease.take("docker", daemon))

    def labels(self, purpose: str) -> dict[str, str]:
        return {LABEL: purpose, OWNER: self.folder.name}

    def new_name(self) -> str:
        self._count += 1
        return f"tbench-{self.folder.name[-8:]}-{self._count}"

    async def sweep(self) -> int:
        """Remove what dead runs left, and return how many things that was."""
        dead = [Owner(self._engine, lease) for lease in await self._lease.abandoned()]
        return sum(await asyncio.gather(*(owner.release() for owner in dead)))

    async def release(self) -> int:
        """Remove all that has our label. If that fails, a later run will try again."""
        removed = None
        try:
            removed = await remove_labelled(self._engine, f"{OWNER}={self.folder.name}")
        except EngineError as error:
            log.warning("Some containers may be left; `tbench clean` removes them. %s", error)
        finally:
            await self._lease.release(is_clean=removed is not None)
        return removed or 0


async def remove_labelled(engine: Engine, label: str) -> int:
    filters = {"label": [label]}
    containers, networks, volumes = await asyncio.gather(
        engine.call("GET", "containers/json", all=True, filters=filters),
        engine.call("GET", "networks", filters=filters),
        engine.call("GET", "volumes", filters=filters),
    )
    await asyncio.gather(*(remove_container(engine, found["Id"]) for found in containers))
    paths = [f"networks/{network['Id']}" for network in networks or ()]
    for volume in volumes["Volumes"] or ():
        stem = volume["Labels"][LABEL] == CACHED and volume["Name"].rpartition("-")[0]
        marker = await engine.find(f"volumes/{stem}") if stem else None
        if not marker or volume["Name"] not in marker["Labels"].values():
            paths.append(f"volumes/{volume['Name']}")
    await asyncio.gather(*map(engine.remove, paths))
    return len(containers) + len(paths)


async def remove_container(engine: Engine, container: str) -> None:
    """Kill it at once, and return when it and its unnamed volumes are gone."""
    path = f"containers/{container}"
    try:
        if engine.is_podman:  # Its forced removal first waits for a polite stop.
            with suppress(EngineError):
                await engine.call("POST", f"{path}/kill")
        await engine.remove(path, force=True, v=True)
    except EngineError:
        # The daemon may be removing it already, since it ended.
        for _ in range(_REMOVAL_TIMEOUT * 50):
            if await engine.find(f"{path}/json") is None:
                return
            await asyncio.sleep(0.02)
        raise
