"""Many named images travel in one tar file, as from `docker save`, with each layer once."""

import asyncio
import hashlib
import io
import json
import tarfile
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.image_identity import identity_of
from terminalbench.sandbox.image_names import OURS, full_name
from terminalbench.sandbox.images import Images, archive_kind
from terminalbench.tasks.task import Environment

_MANIFEST = "manifest.json"
_MAX_DOCUMENT = 16 * 2**20


class _SavedImage(NamedTuple):
    """This is one image in an archive."""

    names: Sequence[str]
    config: bytes
    layers: Sequence[str]
    """The names of the archive's members."""

    def identity(self, name: str) -> str:
        described = json.loads(self.config)
        layers, config = described["rootfs"]["diff_ids"], described.get("config") or {}
        return identity_of(name, described["architecture"], layers, config)


class _Writer:
    """This copies images from other archives into one."""

    def __init__(self, tar: tarfile.TarFile) -> None:
        self._tar = tar
        self._written: set[str] = set()
        self._manifest: list[dict[str, object]] = []

    def add(self, source: tarfile.TarFile, image: _SavedImage) -> None:
        config = f"{hashlib.sha256(image.config).hexdigest()}.json"
        digests = json.loads(image.config)["rootfs"]["diff_ids"]
        layers = [f"{hashlib.sha256(digest.encode()).hexdigest()}.tar" for digest in digests]
        self._put(config, io.BytesIO(image.config))
        for name, member in zip(layers, image.layers, strict=True):
            self._put(name, _opened(source, member))
        # `docker load` takes no digest for a name.
        tags = [name for name in image.names if "@" not in name]
        self._manifest.append(
            {"Config": config, "Layers": layers, "RepoTags": tags, "Names": image.names}
        )

    def finish(self) -> None:
        self._put(_MANIFEST, io.BytesIO(json.dumps(self._manifest).encode()))

    def _put(self, name: str, content: IO[bytes]) -> None:
        if name not in self._written:
            self._written.add(name)
            member = tarfile.TarInfo(name)
            member.size = content.seek(0, io.SEEK_END)
            content.seek(0)
            self._tar.addfile(member, content)


async def export_images(images: Images, names: Sequence[str], archive: Path) -> None:
    """`archive` is replaced only once it is whole."""

    def append(one: Path, name: str) -> None:
        with tarfile.open(one) as source:
            writer.add(source, _saved_images(source)[0]._replace(names=[name]))
        one.unlink()

    try:
        archive.parent.mkdir(parents=True, exist_ok=True)
        with (
            tempfile.TemporaryDirectory(dir=archive.parent, prefix=".tbench-") as folder,
            _scratch() as scratch,
        ):
            with tarfile.open(draft := Path(folder, "images.tar"), "w") as tar:
                writer = _Writer(tar)
                for name in names:
                    await images.export(Environment(name), scratch / "image.tar")
                    await asyncio.to_thread(append, scratch / "image.tar", name)
                writer.finish()
            draft.replace(archive)
    except OSError as error:
        raise UsageError(f"{archive}: cannot be written: {error.strerror}.") from None


async def import_images(images: Images, archive: Path) -> list[str]:
    """Import each image under its own names, unless the store has it. Returns the names."""

    def extract(image: _SavedImage, one: Path) -> None:
        with _explained(archive), tarfile.open(one, "w") as tar:
            writer = _Writer(tar)
            writer.add(source, image._replace(names=[]))
            writer.finish()

    is_saved = await asyncio.to_thread(archive_kind, archive) == "docker-archive"
    with _scratch() as scratch, ExitStack() as stack:
        with _explained(archive):
            source = stack.enter_context(await asyncio.to_thread(_seekable, archive, scratch))
            saved = _saved_images(source) if is_saved else None
            named = {full_name(name): image for image in saved or () for name in image.names}
            identities = {name: image.identity(name) for name, image in named.items()}
        if saved is None or not all(image.names for image in saved):
            raise UsageError(f"{archive}: does not name its image. Give a NAME after it.")
        # Our builds last, since a new base image drops the builds on the one that it replaces.
        for name in sorted(named, key=lambda name: name.startswith(OURS)):
            if await images.identity(name) != identities[name]:
                await asyncio.to_thread(extract, named[name], scratch / "image.tar")
                try:
                    await images.import_archive(scratch / "image.tar", name)
                except UsageError as error:
                    said = str(error).replace(str(scratch / "image.tar"), f"{archive}: {name}")
                    raise UsageError(said) from None
    return [*named]


def _saved_images(tar: tarfile.TarFile) -> list[_SavedImage]:
    return [
        _SavedImage(
            entry.get("Names") or entry.get("RepoTags") or [],
            _opened(tar, entry["Config"]).read(_MAX_DOCUMENT),
            entry["Layers"],
        )
        for entry in json.loads(_opened(tar, _MANIFEST).read(_MAX_DOCUMENT))
    ]


def _opened(tar: tarfile.TarFile, name: str) -> IO[bytes]:
    if not (content := tar.extractfile(name if name in tar.getnames() else f"./{name}")):
        raise LookupError(f"{name} is no file")
    return content


def _seekable(archive: Path, scratch: Path) -> tarfile.TarFile:
    """Uncompressed, or each step back to a shared layer would read it from the start."""
    with suppress(tarfile.ReadError):
        return tarfile.open(archive, "r:")
    with tarfile.open(archive) as packed, (scratch / "images.tar").open("wb") as plain:
        packed.fileobj.seek(0)
        plain.writelines(iter(lambda: packed.fileobj.read(2**20), b""))
    return tarfile.open(scratch / "images.tar", "r:")


@contextmanager
def _explained(archive: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"{archive}: cannot be unpacked: {error.strerror or error}.") from None
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise UsageError(f"{archive}: is damaged ({error}). Export the images again.") from None


@contextmanager
def _scratch() -> Iterator[Path]:
    """In the cache, since /tmp may be too small for an image."""
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir(), prefix="archive-") as folder:
        yield Path(folder)
