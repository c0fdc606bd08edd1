"""Tasks and their images travel through Ray's object store, since nodes need share no disk."""

import asyncio
import hashlib
import io
import logging
import pickle
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError

from terminalbench.core.aio import Once, locked
from terminalbench.core.errors import Fault, Party
from terminalbench.core.paths import cache_dir
from terminalbench.runs.setup import TrialSetup
from terminalbench.sandbox.images import KeepsImages
from terminalbench.sandbox.protocol import Backend
from terminalbench.sandbox.requirements import environments, with_environments
from terminalbench.tasks.edits import refuse_edited_task
from terminalbench.tasks.task import HOST_IMAGE, Environment, Task
from terminalbench.tasks.tree import Entry

log = logging.getLogger(__name__)

Reference = Any
"""To an object in Ray's store."""

_PIECE = 64 * 2**20
_SHIPPED = "localhost/terminalbench-shipped"


@dataclass(frozen=True)
class Shipment:
    """This tells a worker where to find a task and its images."""

    task_id: str
    task: Reference
    backend: str
    images: tuple[str | None, ...]
    """The identity of each environment's image, if it must be the driver's very own."""
    archives: Mapping[str, list[Reference]]
    """Of images, in pieces, by identity. Only those that some worker has asked for."""


@dataclass(frozen=True)
class MissingImage:
    """A worker answers with this to ask for an image's archive."""

    identity: str


class Shipper:
    """On the driver, this stores each task and image once, however many workers need it."""

    def __init__(self, setup: TrialSetup) -> None:
        self._setup = setup
        self._shipments: Once[Shipment] = Once()
        self._exports: Once[list[Reference]] = Once()
        self._users: dict[str, set[str]] = {}
        """The tasks for which each image was exported."""

    async def shipment(self, task: Task) -> Shipment:
        """Pack a task for the nodes, once. Its images are built or pulled first."""
        return await self._shipments.get(task.id, partial(self._pack, task))

    async def with_image(self, task: Task, shipment: Shipment, identity: str) -> Shipment:
        environment = environments(task)[shipment.images.index(identity)]
        self._users.setdefault(identity, set()).add(task.id)
        pieces = await self._exports.get(identity, partial(self._export, task, environment))
        return replace(shipment, archives={**shipment.archives, identity: pieces})

    def release(self, task: Task) -> None:
        self._shipments.forget(task.id)
        for identity, users in [*self._users.items()]:
            users.discard(task.id)
            if not users:
                del self._users[identity]
                self._exports.forget(identity)

    async def close(self) -> None:
        await self._shipments.cancel()
        await self._exports.cancel()

    async def _pack(self, task: Task) -> Shipment:
        backend = self._setup.backends[task.id]
        images = tuple([await _identity(backend, one) for one in environments(task)])
        try:
            stored = await asyncio.to_thread(lambda: _put(packed(task)))
        finally:
            refuse_edited_task(task)
        return Shipment(task.id, stored, backend.name, images, {})

    async def _export(self, task: Task, environment: Environment) -> list[Reference]:
        backend = self._setup.backends[task.id]
        assert isinstance(backend, KeepsImages)
        log.info("Sending the image of %s to the cluster", task.id)
        with tempfile.TemporaryDirectory() as scratch:
            await backend.images.export(environment, archive := Path(scratch, "image.tar"))
            return await asyncio.to_thread(_stored, archive)


async def unpack(shipment: Shipment, backend: Backend, folder: Path) -> Task | MissingImage:
    """Unpack a task on a node: its files into `folder`, its images into the back end's store."""
    task = await asyncio.to_thread(unpacked, await shipment.task, folder)
    placed = []
    for environment, identity in zip(environments(task), shipment.images, strict=True):
        found = await _on_image(backend, environment, identity, shipment)
        if isinstance(found, MissingImage):
            return found
        placed.append(found)
    return with_environments(task, placed)


def packed(task: Task) -> tuple[bytes, list[bytes]]:
    """The task, and the content of the files that it names by their paths."""
    files: dict[Path, int] = {}

    class Packer(pickle.Pickler):
        def persistent_id(self, value: object) -> tuple[str, int, int] | None:
            if isinstance(value, Entry) and isinstance(value.content, Path):
                return value.path, files.setdefault(value.content, len(files)), value.mode
            return None

    Packer(buffer := io.BytesIO()).dump(task)
    return buffer.getvalue(), [file.read_bytes() for file in files]


def unpacked(content: tuple[bytes, list[bytes]], folder: Path) -> Task:
    """Rebuild a task with its files on disk, since a worker may come to hold a whole dataset."""

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, entry: tuple[str, int, int]) -> Entry:
            return Entry(entry[0], folder / str(entry[1]), entry[2])

    folder.mkdir(exist_ok=True)
    for number, data in enumerate(content[1]):
        (folder / str(number)).write_bytes(data)
    task: Task = Unpacker(io.BytesIO(content[0])).load()
    return task


async def _identity(backend: Backend, environment: Environment) -> str | None:
    """It is built or pulled once, on the driver. None where each node must have its own."""
    if not isinstance(backend, KeepsImages):
        await backend.prepare(environment)
        return None
    is_own = environment.compose or environment.image == HOST_IMAGE
    return None if is_own else await backend.prepare(environment)


async def _on_image(
    backend: Backend, environment: Environment, identity: str | None, shipment: Shipment
) -> Environment | MissingImage:
    if identity is None:
        return environment
    assert isinstance(backend, KeepsImages)
    if await backend.images.identity(environment.image) == identity:
        return environment
    name = f"{_SHIPPED}:{identity.rpartition(':')[2]}"
    async with locked(cache_dir() / "shipped" / hashlib.sha256(name.encode()).hexdigest()[:32]):
        if not await backend.images.identity(name):
            if identity not in shipment.archives:
                return MissingImage(identity)
            with tempfile.TemporaryDirectory(prefix="tbench-") as scratch:
                with (archive := Path(scratch, "image.tar")).open("wb") as file:
                    for piece in shipment.archives[identity]:
                        file.write(await piece)
                await backend.images.import_archive(archive, name)
    if await backend.images.identity(name) != identity:
        raise Fault(Party.SANDBOX, f"The image {identity} arrived with other content.")
    return replace(environment, image=name)


def _put(content: object) -> Reference:
    try:
        return ray.put(content)
    except RayError as error:  # The store is full, and so is the disk that it spills to.
        raise Fault(Party.HARNESS, f"Ray cannot store the task: {error}", stops_run=True) from None


def _stored(archive: Path) -> list[Reference]:
    with archive.open("rb") as file:
        return [_put(piece) for piece in iter(lambda: file.read(_PIECE), b"")]
