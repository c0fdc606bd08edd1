"""Each supervisor keeps its sandboxes in a folder, which a later one removes if it is killed."""

import fcntl
import os
from contextlib import suppress

from terminalbench.sandbox.native.cgroups import Cgroups, remove_groups


def create(directory: str) -> int:
    """Make the folder, and return the lock that marks it as in use."""
    parent = os.path.dirname(directory)
    # Closed to other users: it holds tests, and whatever set-uid files an agent made.
    os.makedirs(parent, mode=0o700, exist_ok=True)
    creating = _lock(parent, fcntl.LOCK_SH)
    os.mkdir(directory, 0o700)
    lock = _lock(directory, fcntl.LOCK_EX)
    os.close(creating)
    # crun's compiled seccomp filters, which are kept from run to run.
    os.makedirs(filters := f"{os.path.dirname(parent)}/seccomp", mode=0o700, exist_ok=True)
    os.mkdir(f"{directory}/crun")
    os.symlink(filters, f"{directory}/crun/.cache")
    with open(f"{directory}/cgroups", "w") as record:
        record.write("\n".join(Cgroups.discover().folders()))
    return lock


def remove(directory: str) -> None:
    with suppress(OSError), open(f"{directory}/cgroups") as record:
        for folder in record.read().splitlines():
            ours = [name for name in os.listdir(folder) if name.startswith(prefix(directory))]
            remove_groups([folder], ours)
    # Unlike shutil.rmtree, rm copes with folders nested to any depth.
    os.waitpid(os.posix_spawnp("rm", ["rm", "-rf", "--", directory], os.environ), 0)


def prefix(directory: str) -> str:
    """What the names of this supervisor's containers start with."""
    return f"tbench-{os.path.basename(directory)}-"


def sweep(parent: str) -> int:
    """Remove the folders whose supervisors are gone, and return how many there were."""
    abandoned = {}
    # Keeps out a supervisor that has made its folder and not yet locked it.
    sweeping = _lock(parent, fcntl.LOCK_EX)
    for name in os.listdir(parent):
        with suppress(OSError):
            abandoned[name] = _lock(f"{parent}/{name}", fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.close(sweeping)
    for name, lock in abandoned.items():
        with suppress(ChildProcessError):  # In the supervisor, the reaper may get there first.
            remove(f"{parent}/{name}")
        os.close(lock)
    return len(abandoned)


def _lock(directory: str, kind: int) -> int:
    descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, kind)
    except OSError:
        os.close(descriptor)
        raise
    return descriptor
