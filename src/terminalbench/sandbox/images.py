"""A back end that keeps images lets them be managed through this protocol."""

import time
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, runtime_checkable

from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.sandbox.image_names import full_name
from terminalbench.tasks.task import Build, Environment

_FAILURE_KEPT = 3600
"""Seconds. A process that trains for days must get over a mirror's outage."""
_RUNS = {"x86_64": ("amd64", "386"), "aarch64": ("arm64", "arm")}


@dataclass(frozen=True)
class Listing:
    """This is one line of `tbench image list`."""

    name: str
    identity: str
    size: str
    created: str


class Images(Protocol):
    """This is a back end's store of images."""

    async def import_archive(self, archive: Path, name: str) -> None:
        """`archive` is a root file system, or an image saved by Docker or in OCI's layout."""

    async def identity(self, source: str | Build) -> str | None:
        """None unless it is ready. Nothing is built or pulled."""

    async def export(self, environment: Environment, archive: Path) -> None:
        """Write its image as `docker save` does, unnamed. Imported, it has the same identity."""

    def used(self) -> list[str]:
        """The names of the images got from this store since it opened, and of their bases."""

    async def push(self, build: Build, name: str) -> None:
        """Build it for linux/amd64, and put it in a registry."""

    async def listing(self) -> list[Listing]: ...

    async def prune(self, *, everything: bool) -> list[Listing]:
        """Remove the images built from tasks, or all that are ours. Returns those removed."""


@runtime_checkable
class KeepsImages(Protocol):
    """Such a back end has a store of images."""

    @property
    def images(self) -> Images: ...


class FailedBuilds:
    """This gives a build's failure to all who ask for that image later, without building again."""

    def __init__(self) -> None:
        self._failures: dict[Hashable, tuple[float, str]] = {}

    @contextmanager
    def remembered(self, build: Hashable) -> Iterator[None]:
        """A failure that is not the task's may pass, and is not remembered."""
        until, message = self._failures.get(build, (0, ""))
        if time.monotonic() < until:
            raise Fault(Party.TASK, message)
        try:
            yield
        except Fault as fault:
            if fault.party is Party.TASK and not fault.stops_run:
                self._failures[build] = (time.monotonic() + _FAILURE_KEPT, fault.message)
            raise


def build_failure(cause: object, party: Party = Party.TASK) -> Fault:
    return Fault(party, f"The image could not be built:\n{cause}")


def checked_name(image: str, flag: str) -> str:
    try:
        return full_name(image)
    except ValueError as error:
        raise UsageError(f"{flag}: {error}") from None


def runs_on(architecture: str, machine: str) -> bool:
    """Without emulation. Images name architectures as Go does, and `machine` is Linux's name."""
    return architecture in (machine, *_RUNS.get(machine, ()))


def archive_kind(archive: Path) -> Literal["docker-archive", "oci-archive", "rootfs"]:
    import tarfile

    try:
        with tarfile.open(archive) as tar:
            names = {name.removeprefix("./") for name in tar.getnames()}
    except (OSError, EOFError, tarfile.TarError) as error:
        cause = getattr(error, "strerror", None) or "it is not a whole tar archive"
        raise UsageError(
            f"{archive}: {cause}. Give a root file system or the output of `docker save`, "
            "as a tar file that is plain or compressed with gzip, bzip2 or xz."
        ) from None
    if not names & {"etc", "bin", "usr"}:
        if "manifest.json" in names:
            return "docker-archive"
        if "oci-layout" in names:
            return "oci-archive"
    return "rootfs"
