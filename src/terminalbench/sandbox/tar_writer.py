"""This writes found files as a POSIX tar, with their links, exact times and attributes.

`tarfile` takes ten times as long for each file, so it writes only the unusual headers.
"""

import os
import stat
import tarfile
import zlib
from functools import cache, lru_cache
from typing import IO

from terminalbench.sandbox.files import FoundFile

_BLOCK = 512
_PIECE = 2**20
_LONGEST_NAME, _LARGEST_ID, _LARGEST = 100, 8**7 - 1, 8**11 - 1
_TEN_DIGITS = 10**9
"""From this time on, the record of a time is 30 bytes long."""
_ZEROS = bytes(_BLOCK)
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
        left = status.st_size if kind == tarfile.REGTYPE else 0
        file = found.descriptor(_KEEP_ATIME) if kind == tarfile.REGTYPE else None
        try:
            attributes = _attributes(found.place if file is None else file)
            headers, padding = _headers(found, kind, left, link, attributes), -left % _BLOCK
            self._room -= len(headers) + left + padding
            if self._room < 0:
                return False
            write = self._sink.write
            write(headers)
            while left and file is not None:
                if not (piece := os.read(file, left if left < _PIECE else _PIECE)):
                    raise OSError(f"{found.path} has become shorter")
                left -= write(piece)
            write(_ZEROS[:padding])
            return True
        finally:
            if file is not None:
                os.close(file)

    def end(self) -> None:
        self._sink.write(bytes(2 * _BLOCK))
        self._sink.flush()


def _headers(
    found: FoundFile, kind: bytes, size: int, link: str, attributes: dict[str, str]
) -> bytes:
    status, path = found.status, found.path
    whole, fraction = divmod(time := status.st_mtime_ns, 10**9)
    ids = _mode_and_ids(status.st_mode, status.st_uid, status.st_gid)
    fits = ids and size <= _LARGEST and (_TEN_DIGITS if fraction else 0) <= whole <= _LARGEST
    if fits and path.isascii() and not (link or attributes or status.st_rdev):
        name = path.encode()
        records = b"30 mtime=%d.%09d\n" % (whole, fraction) if fraction else b""
        if len(name) > _LONGEST_NAME:
            records, name = records + _record(b" path=%b\n" % name), name[:_LONGEST_NAME]
        own = _header(name, ids, size, whole, kind)
        return records.join(_around_records(len(records))) + own if records else own
    info = tarfile.TarInfo(path)
    info.type, info.mode = kind, stat.S_IMODE(status.st_mode)
    info.uid, info.gid, info.size, info.linkname = status.st_uid, status.st_gid, size, link
    info.devmajor, info.devminor = os.major(status.st_rdev), os.minor(status.st_rdev)
    whole, fraction = divmod(abs(time), 10**9)
    info.pax_headers = {"mtime": f"{'-' * (time < 0)}{whole}.{fraction:09}", **attributes}
    return info.tobuf()


@lru_cache(maxsize=256)
def _mode_and_ids(mode: int, uid: int, gid: int) -> bytes:
    """Those fields of a header. Empty if an id does not fit."""
    fits = uid | gid <= _LARGEST_ID
    return b"%07o\0%07o\0%07o\0" % (stat.S_IMODE(mode), uid, gid) if fits else b""


def _header(name: bytes, ids: bytes, size: int, time: int, kind: bytes) -> bytes:
    start = b"%b%b%011o\0%011o\0" % (name.ljust(_LONGEST_NAME, b"\0"), ids, size, time)
    # The low half of an Adler-32 is the sum of the bytes, and is found much faster.
    checksum = (zlib.adler32(start, 0) & 0xFFFF) + kind[0] + _SUM_OF_THE_REST
    return b"%b%06o\0 %b%b" % (start, checksum, kind, _AFTER_CHECKSUM)


@cache
def _around_records(size: int) -> tuple[bytes, bytes]:
    header = _header(b"././@PaxHeader", _mode_and_ids(0, 0, 0), size, 0, tarfile.XHDTYPE)
    return header, _ZEROS[: -size % _BLOCK]


def _record(text: bytes) -> bytes:
    """It begins with its length, which counts that number too."""
    length = len(text) + len(str(len(text) + len(str(len(text)))))
    return b"%d%b" % (length, text)


def _attributes(file: int | str) -> dict[str, str]:
    """Its extended attributes, which hold its ACLs and capabilities too, as tar's headers."""
    headers, follows = {}, isinstance(file, int)
    try:  # `suppress` would take longer than the system call.
        for name in os.listxattr(file, follow_symlinks=follows):
            if not name.startswith(_NOT_THE_FILES_OWN):
                key = name.replace("%", "%25").replace("=", "%3D")
                value = os.getxattr(file, name, follow_symlinks=follows)
                headers[f"SCHILY.xattr.{key}"] = os.fsdecode(value)
    except (OSError, AttributeError):  # Not every file system has them, nor has macOS.
        pass
    return headers
