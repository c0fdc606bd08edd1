"""Which limits this machine grants us, and the control groups that enforce them.

With version 2, crun makes the groups. With version 1 we do, since crun would put a container
outside our own groups, and so beyond their limits.
"""

import os
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from terminalbench.sandbox.protocol import Limits

ROOT = "/sys/fs/cgroup"

_CPU_PERIOD = 100_000
_CONTROLLERS = ("cpu", "cpuacct", "cpuset", "devices", "memory", "pids")
# Making any node; then null, zero, full, random, urandom, tty, ptmx and the pseudo-terminals.
_HARMLESS_DEVICES = (
    *("c *:* m", "b *:* m"),
    *(f"c {number} rwm" for number in ("1:3", "1:5", "1:7", "1:8", "1:9", "5:0", "5:2", "136:*")),
)
# Moving only the calling thread takes no global lock, which would cost several milliseconds.
_JOIN = 'while [ "$1" != -- ]; do echo 0 > "$1/tasks" || exit; shift; done; shift; exec "$@"'

Settings = list[tuple[str, str]]
"""A group's files, and what to write to them in turn."""


@dataclass(frozen=True)
class Cgroups:
    parents: dict[str, str]
    """For each controller that we may use, the folder in which a container's group is made."""
    unified: bool

    @classmethod
    def discover(cls) -> "Cgroups":
        unified = os.path.exists(f"{ROOT}/cgroup.controllers")
        parents = {}
        with open("/proc/self/cgroup") as memberships:
            for line in memberships:
                _, names, path = line.strip().split(":", 2)
                if unified and not names:
                    # Beside our own group, since a group with processes can have no children.
                    parent = ROOT + os.path.dirname(path)
                    for name in ["devices", *_read(f"{parent}/cgroup.controllers").split()]:
                        parents[name] = parent
                elif not unified:
                    for name in set(names.split(",")).intersection(_CONTROLLERS):
                        parents[name] = f"{ROOT}/{name}{path}"
        granted = {name: path for name, path in parents.items() if os.access(path, os.W_OK)}
        return cls(granted, unified)

    def folders(self) -> list[str]:
        return sorted(set(self.parents.values()))

    def group(self, container: str, limits: "Limits", *, rootless: bool) -> "Group":
        return Group(self, container, limits, not rootless and "devices" in self.parents)


@dataclass(frozen=True)
class Group:
    """One container's."""

    cgroups: Cgroups
    container: str
    limits: "Limits"
    closes_devices: bool

    @property
    def is_shown(self) -> bool:
        """Whether the container sees it. Runtimes such as Java size themselves by what they see."""
        return bool(self.limits.cpus or self.limits.memory_mb)

    @property
    def own(self) -> dict[str, str]:
        """The folders that we make ourselves, by controller."""
        wanted = _CONTROLLERS if self.is_shown else ("cpu", "devices", "pids")
        parents = {} if self.cgroups.unified else self.cgroups.parents
        return {name: f"{parents[name]}/{self.container}" for name in wanted if name in parents}

    def command(self, crun: list[str]) -> list[str]:
        """`crun`, made to start processes in this group."""
        if self.cgroups.unified and self.cgroups.parents:
            return [*crun, "--cgroup-manager=cgroupfs"]
        joining = ["/bin/sh", "-c", _JOIN, "sh", *self.own.values(), "--"] if self.own else []
        return [*joining, *crun, "--cgroup-manager=disabled"]

    def for_crun(self) -> dict[str, Any]:
        """Members of the configuration's `linux`."""
        if not (self.cgroups.unified and self.cgroups.parents):
            return {}
        limits = self.limits
        resources: dict[str, Any] = {}
        if self.closes_devices:
            resources["devices"] = [{"allow": False, "access": "rwm"}]  # crun adds the harmless.
        if limits.cpus:
            resources["cpu"] = {"quota": _quota(limits.cpus), "period": _CPU_PERIOD}
        if limits.memory_mb:
            resources["memory"] = dict.fromkeys(("limit", "swap"), limits.memory_mb * 2**20)
        if limits.processes:
            resources["pids"] = {"limit": limits.processes}
        parent = self.cgroups.parents["devices"].removeprefix(ROOT).rstrip("/")
        return {"cgroupsPath": f"{parent}/{self.container}", "resources": resources}

    def settings(self) -> list[tuple[str, Settings]]:
        """For `make_groups`."""
        limits, parents = self.limits, self.cgroups.parents
        wanted: dict[str, Settings] = {name: [] for name in _CONTROLLERS}
        if self.closes_devices:
            allowed = (("devices.allow", rule) for rule in _HARMLESS_DEVICES)
            wanted["devices"] = [("devices.deny", "a"), *allowed]
        if limits.cpus:
            wanted["cpu"] = [("cpu.cfs_quota_us", str(_quota(limits.cpus)))]
        if limits.memory_mb:
            for name in ("memory.limit_in_bytes", "memory.memsw.limit_in_bytes"):
                if os.path.exists(f"{parents['memory']}/{name}"):
                    wanted["memory"].append((name, str(limits.memory_mb * 2**20)))
        if limits.processes:
            wanted["pids"] = [("pids.max", str(limits.processes))]
        if "cpuset" in self.own:  # A new one has no cores.
            names = ("cpuset.cpus", "cpuset.mems")
            wanted["cpuset"] = [(name, _read(f"{parents['cpuset']}/{name}")) for name in names]
        return [(folder, wanted[name]) for name, folder in self.own.items()]

    def oom_kills(self) -> int:
        if not self.limits.memory_mb:
            return 0
        name = "memory.events" if self.cgroups.unified else "memory.oom_control"
        events = _read(f"{self.cgroups.parents['memory']}/{self.container}/{name}")
        count = re.search(r"^oom_kill (\d+)", events, re.MULTILINE)
        return int(count[1]) if count else 0


def make_groups(groups: list[tuple[str, Settings]]) -> None:
    for folder, settings in groups:
        with suppress(FileExistsError):  # Controllers may share a hierarchy.
            os.mkdir(folder)
        for name, value in settings:
            with open(f"{folder}/{name}", "wb", buffering=0) as file:
                file.write(value.encode())


def remove_groups(folders: list[str], containers: list[str]) -> None:
    for folder in folders:
        for container in containers:
            with suppress(OSError):
                os.rmdir(f"{folder}/{container}")


def _quota(cpus: float) -> int:
    return max(1000, int(cpus * _CPU_PERIOD))


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
