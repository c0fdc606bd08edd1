"""Control groups enforce those limits that this machine lets us set.

We make the groups, and crun does not. With version 1 it would put them outside our own, and so
beyond our own limits. With version 2 it needs eBPF, which not every build has.
"""

import os
import re
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

from terminalbench.sandbox.limit_files import Settings, limit_files

if TYPE_CHECKING:
    from terminalbench.sandbox.protocol import Limits

ROOT = "/sys/fs/cgroup"

_LIMITING = ("cpu", "memory", "pids")
_USAGE_VERSION_1 = ("cpuacct", "cpuacct.usage")
_VERSION_1 = (*_LIMITING, "cpuacct", "cpuset", "devices")
# Making any node; then null, zero, full, random, urandom, tty, ptmx and the pseudo-terminals.
_HARMLESS_DEVICES = (
    *("c *:* m", "b *:* m"),
    *(f"c {number} rwm" for number in ("1:3", "1:5", "1:7", "1:8", "1:9", "5:0", "5:2", "136:*")),
)
_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1" || exit; shift; done; shift; exec "$@"'


class Cgroups(NamedTuple):
    """This says where on this machine we may make control groups, and of which version."""

    parents: dict[str, str]
    """For each controller that we may use, the folder in which a container's group is made."""
    unified: bool

    @classmethod
    def discover(cls, root: str = ROOT, memberships: str = "/proc/self/cgroup") -> "Cgroups":
        unified = os.path.exists(f"{root}/cgroup.controllers")
        parents = {}
        for line in _read(memberships).splitlines():
            _, names, path = line.split(":", 2)
            if unified and not names:
                # Beside our own group, since a group with processes can have no children.
                parent = root + os.path.dirname(path).rstrip("/")
                parents = dict.fromkeys(_delegated(parent), parent)
            elif not unified:
                for name in set(names.split(",")).intersection(_VERSION_1):
                    parents[name] = f"{root}/{name}{path.rstrip('/')}"
        granted = {name: path for name, path in parents.items() if os.access(path, os.W_OK)}
        return cls(granted, unified)

    def folders(self) -> list[str]:
        return sorted(set(self.parents.values()))


class Group(NamedTuple):
    """This is one container's control group, with its limits."""

    cgroups: Cgroups
    container: str
    limits: "Limits"
    devices: tuple[str, ...] = ()
    """Those that it may use beyond the harmless ones, each as `c 195:0`."""

    @property
    def folders(self) -> dict[str, str]:
        """The group's folder for each controller."""
        wanted = _VERSION_1 if self._is_sized else ("cpu", "devices", "pids")
        parents = self.cgroups.parents
        return {name: f"{parents[name]}/{self.container}" for name in wanted if name in parents}

    @property
    def shown(self) -> dict[str, str]:
        """The folders, by their path in the container. Runtimes such as Java read their limits."""
        place = ROOT if self.cgroups.unified else f"{ROOT}/{{}}"
        folders = self.folders if self._is_sized else {}
        return {place.format(name): folder for name, folder in folders.items()}

    def joined(self, argv: list[str]) -> list[str]:
        """`argv`, made to start in this group."""
        # Moving one thread takes no global lock, which costs several milliseconds.
        name = "cgroup.procs" if self.cgroups.unified else "tasks"
        files = [f"{folder}/{name}" for folder in dict.fromkeys(self.folders.values())]
        return ["/bin/sh", "-c", _JOIN, "sh", *files, "--", *argv] if files else argv

    def make(self) -> None:
        wanted = self._settings()
        for controller, folder in self.folders.items():
            with suppress(FileExistsError):  # Controllers may share a hierarchy.
                os.mkdir(folder)
            for name, value in wanted.get(controller, ()):
                if "sw" not in name or os.path.exists(f"{folder}/{name}"):  # Swap may be off.
                    _write(f"{folder}/{name}", value)

    def oom_kills(self) -> int:
        if not self.limits.memory_mb:
            return 0
        name = "memory.events" if self.cgroups.unified else "memory.oom_control"
        events = _read(f"{self.folders['memory']}/{name}")
        count = re.search(r"^oom_kill (\d+)", events, re.MULTILINE)
        return int(count[1]) if count else 0

    def reached_memory_limit(self) -> bool:
        """If not, a kill for memory came from a machine that had none left."""
        folder = self.folders["memory"]
        if self.cgroups.unified:
            return not re.search(r"^oom 0$", _read(f"{folder}/memory.events"), re.MULTILINE)
        peaks = (_read(f"{folder}/memory{kind}.max_usage_in_bytes") for kind in ("", ".memsw"))
        return max(int(peak or 0) for peak in peaks) >= (self.limits.memory_mb or 0) * 2**20 * 0.9

    def reached_process_limit(self) -> bool:
        events = _read(f"{self.folders['pids']}/pids.events") if self.limits.processes else ""
        return bool(re.search(r"^max [1-9]", events, re.MULTILINE))

    @property
    def usage_file(self) -> str | None:
        """The file that counts its CPU time."""
        controller, name = ("cpu", "cpu.stat") if self.cgroups.unified else _USAGE_VERSION_1
        return f"{self.folders[controller]}/{name}" if controller in self.folders else None

    @property
    def _is_sized(self) -> bool:
        return bool(self.limits.cpus or self.limits.memory_mb)

    def _settings(self) -> dict[str, Settings]:
        rules = (*_HARMLESS_DEVICES, *(f"{device} rw" for device in self.devices))
        allowed = (("devices.allow", rule) for rule in rules)
        wanted = {"devices": [("devices.deny", "a"), *allowed]}
        wanted |= limit_files(self.limits, unified=self.cgroups.unified)
        if "cpuset" in self.folders:  # A new one has no cores.
            parent, names = self.cgroups.parents["cpuset"], ("cpuset.cpus", "cpuset.mems")
            wanted["cpuset"] = [(name, _read(f"{parent}/{name}")) for name in names]
        return wanted


def remove_groups(folders: list[str], containers: list[str]) -> None:
    for folder in folders:
        for container in containers:
            with suppress(OSError):
                os.rmdir(f"{folder}/{container}")


def _delegated(parent: str) -> set[str]:
    """The controllers that a new group in `parent` will have, once we have asked for them."""
    control = f"{parent}/cgroup.subtree_control"
    offered = set(_read(f"{parent}/cgroup.controllers").split()).intersection(_LIMITING)
    for name in offered - set(_read(control).split()):
        with suppress(OSError):
            _write(control, f"+{name}")
    return offered.intersection(_read(control).split())


def _write(path: str, value: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(value.encode())


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
