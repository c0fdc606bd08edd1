"""The supervisor writes an image that we built as `docker save` does."""

import hashlib
import io
import json
import posixpath
import stat
import sys
import tarfile
import tempfile
from collections.abc import Mapping
from typing import IO, Any

from terminalbench.sandbox import files
from terminalbench.sandbox.changes import is_opaque, is_whiteout
from terminalbench.sandbox.native.build.steps import Layers
from terminalbench.sandbox.tar_writer import TarWriter


def save(
    base: str | None, layers: Layers, described: Mapping[str, Any], scratch: str, sink: int
) -> None:
    """`base` is the archive of the image below `layers`. `described` lacks only `rootfs`."""
    digests: list[str] = []
    with (
        open(sink, "wb", closefd=False) as output,
        tarfile.TarFile(fileobj=output, mode="w", copybufsize=2**20) as archive,
    ):

        def add(content: IO[bytes]) -> None:
            content.seek(0)
            digest = hashlib.sha256()
            while piece := content.read(2**20):
                digest.update(piece)
            if digest.hexdigest() not in digests:
                _put(archive, f"{digest.hexdigest()}.tar", content)
            digests.append(digest.hexdigest())

        if base:
            with tarfile.open(base) as source:
                for name in json.load(_member(source, "manifest.json"))[0]["Layers"]:
                    add(_member(source, name))
        for layer in reversed(layers):
            with tempfile.TemporaryFile(dir=scratch) as packed:
                _pack(layer, packed)
                add(packed)
        rootfs = {"type": "layers", "diff_ids": [f"sha256:{digest}" for digest in digests]}
        config = json.dumps({**described, "rootfs": rootfs}).encode()
        name = f"{hashlib.sha256(config).hexdigest()}.json"
        manifest = {"Config": name, "RepoTags": [], "Layers": [f"{one}.tar" for one in digests]}
        _put(archive, name, io.BytesIO(config))
        _put(archive, "manifest.json", io.BytesIO(json.dumps([manifest]).encode()))


def _pack(layer: str, sink: IO[bytes]) -> None:
    """Write an overlay's layer as OCI's, in which empty files with special names mark deletions."""
    tar = TarWriter(sink, sys.maxsize)
    for found in files.walk_path(layer):
        if is_whiteout(found.status):
            marker = posixpath.join(posixpath.dirname(found.path), f".wh.{found.name}")
            sink.write(tarfile.TarInfo(marker).tobuf())
            continue
        tar.add(found)
        if stat.S_ISDIR(found.status.st_mode) and is_opaque(found.place):
            sink.write(tarfile.TarInfo(f"{found.path}/.wh..wh..opq").tobuf())
    tar.end()


def _put(archive: tarfile.TarFile, name: str, content: IO[bytes]) -> None:
    member = tarfile.TarInfo(name)
    member.size = content.seek(0, io.SEEK_END)
    content.seek(0)
    archive.addfile(member, content)


def _member(archive: tarfile.TarFile, name: str) -> IO[bytes]:
    content = archive.extractfile(name)
    assert content
    return content
