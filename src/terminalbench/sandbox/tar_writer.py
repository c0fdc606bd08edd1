"""This writes found files as a POSIX tar, with their links, exact times and attributes.

`tarfile` takes ten times as long for each file, so it writes only the unusual headers.
"""

import os
import stat
import tarfile
import zlib
from contextlib import suppress
from functools import cache
from typing import IO

from terminalbench.sandbox.files import FoundFile

_BLOCK = 512
_PIECE = 2**20
_LONGEST_NAME, _LARGEST_ID, _LARGEST_SIZE = 100, 8**7 - 1, 8**11 - 1
_TYPES = {
    stat.S_IFREG: tarfile.REGTYPE,
    stat.S_IFDIR: tarfile.DIRTYPE,
    stat.S_IFLNK: tarfile.SYMTYPE,
    stat.S_IFIFO: tarfile.FIFOTYPE,
    stat.S_IFCHR: tarfile.CHRTYPE,
    stat.S_IFBLK: tarfile.BLKTYPE,
}
_NOT_THE_FILES_OWN = ("trusted.", "user.overlay.", "security.selinux")
_KEEP_ATIME = getattr(os, "O_NOATIME", 0)  # The tests may look at a file's access time.
_AFTER_CHECKSUM = bytes(100) + tarfile.POSIX_MAGIC + bytes(247)
_SUM_OF_THE_REST = sum(b" " * 8 + _AFTER_CHECKSUM)


class TarWriter:
    """This writes an archive of at most `limit` bytes, apart from its end."""

    def __init__(self, sink: IO[bytes], limit: int) -> None:
        self._sink, self._room = sink, limit
        self._first_names: dict[tuple[int, int], str] = {}

    def add(self, found: FoundFile) -> bool:
        """False if it does not fit. A socket is left out: it ends with its process."""
        status = found.status
        if (kind := _TYPES.get(stat.S_IFMT(status.st_mode))) is None:
            return True
        link = found.link() if kind == tarfile.SYMTYPE else ""
        if status.st_nlink > 1 and kind != tarfile.DIRTYPE:
            first = self._first_names.setdefault((status.st_dev, status.st_ino), found.path)
            if first != found.path:
                kind, link = tarfile.LNKTYPE, first
        if kind != tarfile.REGTYPE:
            return self._begin(_headers(found, kind, 0, link, _attributes(found.place)), 0)
        descriptor, left = found.descriptor(_KEEP_ATIME), status.st_size
        try:
            if not self._begin(_headers(found, kind, left, "", _attributes(descriptor)), left):
                return False
            while left:
                if not (piece := os.read(descriptor, min(left, _PIECE))):
                    raise OSError(f"{found.path} has become shorter")
                left -= self._sink.write(piece)
        finally:
            os.close(descriptor)
        self._sink.write(bytes(-status.st_size % _BLOCK))
        return True

    def end(self) -> None:
        self._sink.write(bytes(2 * _BLOCK))
        self._sink.flush()

    def _begin(self, headers: bytes, size: int) -> bool:
        self._room -= len(headers) + size + -size % _BLOCK
        if self._room >= 0:
            self._sink.write(headers)
        return self._room >= 0


def _headers(
    found: FoundFile, kind: bytes, size: int, link: str, attributes: dict[str, str]
) -> bytes:
    status, name = found.status, os.fsencode(found.path)
    mode, uid, gid, time = status.st_mode & 0o7777, status.st_uid, status.st_gid, status.st_mtime_ns
    whole, fraction = divmod(abs(time), 10**9)
    is_usual = not (link or attributes or status.st_rdev) and 0 <= time < _LARGEST_SIZE * 10**9
    if is_usual and uid | gid <= _LARGEST_ID and size <= _LARGEST_SIZE and name.isascii():
        records = _record(b" mtime=%d.%09d\n" % (whole, fraction))
        if len(name) > _LONGEST_NAME:
            records += _record(b" path=%b\n" % name)
        own = _header(name[:_LONGEST_NAME], mode, uid, gid, size, whole, kind)
        return _records_header(len(records)) + records + bytes(-len(records) % _BLOCK) + own
    info = tarfile.TarInfo(found.path)
    info.type, info.mode, info.uid, info.gid = kind, mode, uid, gid
    info.size, info.linkname = size, link
    info.devmajor, info.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
    info.pax_headers = {"mtime": f"{'-' * (time < 0)}{whole}.{fraction:09}", **attributes}
    return info.tobuf()


def _header(name: bytes, mode: int, uid: int, gid: int, size: int, time: int, kind: bytes) -> bytes:
    start = name.ljust(100, b"\0") + b"%07o\0%07o\0%07o\0%011o\0%011o\0" % (
        mode,
        uid,
        gid,
        size,
        time,
    )
    # The low half of an Adler-32 is the sum of the bytes, and is found much faster.
    checksum = (zlib.adler32(start, 0) & 0xFFFF) + kind[0] + _SUM_OF_THE_REST
    return b"%b%06o\0 %b%b" % (start, checksum, kind, _AFTER_CHECKSUM)


@cache
def _records_header(size: int) -> bytes:
    return _header(b"././@PaxHeader", 0, 0, 0, size, 0, tarfile.XHDTYPE)


def _record(text: bytes) -> bytes:
    """It begins with its length, which counts that number too."""
    length = len(text) + len(str(len(text) + len(str(len(text)))))
    return b"%d%b" % (length, text)


def _attributes(file: int | str) -> dict[str, str]:
    """Its extended attributes, which hold its ACLs and capabilities too, as tar's headers."""
    headers, follows = {}, isinstance(file, int)
    with suppress(OSError, AttributeError):  # Not every file system has them, nor has macOS.
        for name in os.listxattr(file, follow_symlinks=follows):
            if not name.startswith(_NOT_THE_FILES_OWN):
                key = name.replace("%", "%25").replace("=", "%3D")
                value = os.getxattr(file, name, follow_symlinks=follows)
                headers[f"SCHILY.xattr.{key}"] = os.fsdecode(value)
    return headers
