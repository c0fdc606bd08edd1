"""These functions make the system calls that Python's standard library lacks."""

import ctypes
import os
import struct

CLONE_NEWNS, CLONE_NEWUSER, CLONE_NEWPID = 0x20000, 0x10000000, 0x20000000
CLONE_NEWNET, CLONE_NEWUTS = 0x40000000, 0x4000000
MS_RDONLY, MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REC, MS_SLAVE = 1, 2, 4, 8, 0x4000, 0x80000

_MS_MOVE, _MOVE_BY_DESCRIPTORS, _OPEN_TREE_CLONE, _AT_EMPTY_PATH = 0x2000, 0x44, 1, 0x1000
_CLONE_FS = 0x200
_MNT_DETACH, _MS_BIND, _MS_REMOUNT, _MS_STRICTATIME = 2, 0x1000, 0x20, 0x1000000
_AT_FDCWD, _AT_RECURSIVE = -100, 0x8000
_ATTR_RDONLY, _ATTR_NOSUID = 1, 2
_PR_SET_PDEATHSIG = 1
_SYS_SETGROUPS = {"x86_64": 116, "aarch64": 159}
_SYS_OPEN_TREE, _SYS_MOVE_MOUNT, _SYS_OPENAT2, _SYS_MOUNT_SETATTR = 428, 429, 437, 442
_RESOLVE_NO_MAGICLINKS, _RESOLVE_IN_ROOT = 0x02, 0x10

_libc = ctypes.CDLL(None, use_errno=True)


def unshare(flags: int) -> None:
    _checked(_libc.unshare(flags), "unshare")


def enter_network(namespace: str) -> None:
    """The calling thread stays in that namespace, so it must be one that then ends."""
    with open(namespace, "rb") as file:
        _checked(_libc.setns(file.fileno(), 0), f"setns {namespace}")


def enter_mounts(namespace: int) -> None:
    """The calling thread alone enters that mount namespace, at its root."""
    unshare(_CLONE_FS)
    _checked(_libc.setns(namespace, CLONE_NEWNS), "setns")


def access_files_as(number: int) -> None:
    """Give the calling thread alone that user's and that group's rights to files, and no more."""
    # The C library's own `setgroups` would change every thread.
    call = _SYS_SETGROUPS.get(os.uname().machine, -1)
    _checked(_libc.syscall(ctypes.c_long(call), ctypes.c_size_t(0), None), "setgroups")
    for change in (_libc.setfsgid, _libc.setfsuid):
        change(number)
        if change(-1) != number:
            raise PermissionError(f"There is no user or group {number} here")


def mount(kind: str, target: str, flags: int = 0, options: str = "") -> None:
    name, data = kind.encode(), os.fsencode(options)
    result = _libc.mount(name, os.fsencode(target), name, ctypes.c_ulong(flags), data)
    _checked(result, f"mount {kind} on {target}")


def bind(source: str, target: str) -> None:
    """Bind `source` and the mounts below it."""
    path, flags = os.fsencode(target), ctypes.c_ulong(_MS_BIND | MS_REC)
    _checked(_libc.mount(os.fsencode(source), path, None, flags, None), f"bind {source}")


def bind_read_only(source: str, target: str) -> None:
    bind(source, target)
    path = os.fsencode(target)
    how = struct.pack("QQQQ", _ATTR_RDONLY | _ATTR_NOSUID, 0, 0, 0)
    call, size = ctypes.c_long(_SYS_MOUNT_SETATTR), ctypes.c_size_t(len(how))
    _checked(_libc.syscall(call, _AT_FDCWD, path, _AT_RECURSIVE, how, size), f"seal {source}")


def record_every_access(target: str) -> None:
    """Remount it so that each read moves a file's access time. Binds made later do the same."""
    flags = ctypes.c_ulong(_MS_REMOUNT | _MS_BIND | _MS_STRICTATIME | MS_NODEV)
    _checked(_libc.mount(None, os.fsencode(target), None, flags, None), f"remount {target}")


def allow_devices(target: str) -> None:
    """Remount it so that its device files can be opened."""
    flags = ctypes.c_ulong(_MS_REMOUNT | _MS_BIND)
    _checked(_libc.mount(None, os.fsencode(target), None, flags, None), f"remount {target}")


def set_read_only(target: str, is_read_only: bool) -> None:
    """It holds for every mount of that file system. It fails while a file is open for writing."""
    flags = ctypes.c_ulong(_MS_REMOUNT | MS_NODEV | (MS_RDONLY if is_read_only else 0))
    _checked(_libc.mount(None, os.fsencode(target), None, flags, None), f"remount {target}")


def move(source: str, target: str) -> None:
    paths = os.fsencode(source), os.fsencode(target)
    _checked(_libc.mount(*paths, None, ctypes.c_ulong(_MS_MOVE), None), f"move {source}")


def clone_mount(folder: int) -> int:
    """A descriptor of a new bind mount of `folder`, which is not attached anywhere yet."""
    flags = _OPEN_TREE_CLONE | _AT_EMPTY_PATH | os.O_CLOEXEC
    return _checked(_libc.syscall(ctypes.c_long(_SYS_OPEN_TREE), folder, b"", flags), "open_tree")


def attach_mount(mount: int, target: int) -> None:
    call = ctypes.c_long(_SYS_MOVE_MOUNT)
    _checked(_libc.syscall(call, mount, b"", target, b"", _MOVE_BY_DESCRIPTORS), "move_mount")


def pivot_root(mount: int) -> None:
    """Make it the root of every process in the calling thread's mount namespace."""
    os.fchdir(mount)
    _checked(_libc.pivot_root(b".", b"."), "pivot_root")
    unmount(".")


def unmount(target: str) -> None:
    _checked(_libc.umount2(os.fsencode(target), _MNT_DETACH), f"unmount {target}")


def signal_on_parent_death(number: int) -> None:
    _checked(_libc.prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(number)), "prctl")


def open_in_root(root: int, path: str, flags: int) -> int:
    """Open `path` as a process whose root is `root` would: no link or `..` leads outside."""
    how = struct.pack("QQQ", flags | os.O_CLOEXEC, 0, _RESOLVE_IN_ROOT | _RESOLVE_NO_MAGICLINKS)
    call, size = ctypes.c_long(_SYS_OPENAT2), ctypes.c_size_t(len(how))
    for _ in range(100):
        try:
            return _checked(_libc.syscall(call, root, os.fsencode(path), how, size), path)
        except BlockingIOError:  # A mount or rename elsewhere raced with a `..`.
            continue
    raise BlockingIOError(f"{path} keeps changing")


def _checked(result: int, what: str) -> int:
    if result < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what}: {os.strerror(code)}")
    return result
