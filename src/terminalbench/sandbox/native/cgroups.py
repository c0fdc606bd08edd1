"""Which limits this machine grants us, and the control groups that runc makes to enforce them."""

import os
import re
from contextlib import suppress
from dataclasses import dataclass

_ROOT = "/sys/fs/cgroup"


@dataclass(frozen=True)
class Cgroups:
    parents: dict[str, str]
    """For each controller that we may use, the folder in which runc makes a container's group."""
    unified: bool

    @classmethod
    def discover(cls) -> "Cgroups":
        unified = os.path.exists(f"{_ROOT}/cgroup.controllers")
        parents = {}
        with open("/proc/self/cgroup") as memberships:
            for line in memberships:
                _, names, path = line.strip().split(":", 2)
                if unified and not names:
                    # Beside our own group, since a group with processes can have no children.
                    parent = _ROOT + os.path.dirname(path)
                    for name in ["devices", *_read(f"{parent}/cgroup.controllers").split()]:
                        parents[name] = parent
                elif not unified:
                    for name in names.removeprefix("name=").split(","):
                        parents[name] = f"{_ROOT}/{name or 'unified'}{path}"
        granted = {name: path for name, path in parents.items() if os.access(path, os.W_OK)}
        return cls(granted, unified)

    @property
    def limits_swap(self) -> bool:
        return self.unified or os.path.exists(f"{_ROOT}/memory/memory.memsw.limit_in_bytes")

    def folders(self) -> list[str]:
        return sorted(set(self.parents.values()))

    def oom_kills(self, container: str) -> int:
        if "memory" not in self.parents:
            return 0
        name = "memory.events" if self.unified else "memory.oom_control"
        events = _read(f"{self.parents['memory']}/{container}/{name}")
        count = re.search(r"^oom_kill (\d+)", events, re.MULTILINE)
        return int(count[1]) if count else 0


def remove_groups(folders: list[str], containers: list[str]) -> None:
    for folder in folders:
        for container in containers:
            with suppress(OSError):
                os.rmdir(f"{folder}/{container}")


def _read(path: str) -> str:
    with suppress(OSError), open(path) as file:
        return file.read()
    return ""
