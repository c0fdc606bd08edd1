"""Folders of this machine as archives, since Prime takes single files."""

import asyncio
import hashlib
import os
import tarfile
from pathlib import Path

from terminalbench.core.aio import locked
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.remote.archives import pack_folder


async def parcel(folder: Path, destination: str) -> Path:
    """It is made once: the folder never changes, and its name tells it apart."""
    name = hashlib.sha256(os.fsencode(folder.name + destination)).hexdigest()[:16]
    archive = cache_dir() / "prime" / "parcels" / f"{name}.tar.gz"
    async with locked(archive.with_suffix(".lock")):
        if not archive.exists():
            await asyncio.to_thread(_pack, folder, destination, archive)
    return archive


def _pack(folder: Path, destination: str, archive: Path) -> None:
    draft = archive.with_suffix(".draft")
    with tarfile.open(draft, "w:gz", compresslevel=3) as tar:
        pack_folder(folder, destination.lstrip("/"), tar)
    draft.replace(archive)
