"""These functions write crun's configuration (OCI runtime specification 1.0)."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from terminalbench.sandbox import confinement
from terminalbench.sandbox.native.cdi import Edits
from terminalbench.sandbox.native.cgroups import ROOT, Cgroups, Group
from terminalbench.sandbox.native.identity import Identity
from terminalbench.sandbox.native.image import Image
from terminalbench.sandbox.protocol import Tools
from terminalbench.sandbox.users import User

_NAMESPACES = {"pid": "pid", "ipc": "ipc", "uts": "uts", "network": "net"}
_MASKED = """
    /proc/acpi /proc/asound /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats
    /proc/sched_debug /proc/scsi /proc/timer_list /proc/timer_stats /sys/devices/virtual/powercap
    /sys/firmware /proc/1/mem /proc/1/task/1/mem
"""
_READ_ONLY = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger"


@dataclass(frozen=True)
class NativeHost:
    """All of one back end's sandboxes start with these facts and programs of the machine."""

    identity: Identity
    cgroups: Cgroups
    crun: Path
    toolkit: Path

    @property
    def find(self) -> Sequence[str]:
        """The command of the toolkit's `find`, for the supervisor."""
        return Tools.at(str(self.toolkit)).program("find")

    @property
    def capabilities(self) -> list[str]:
        # Real root could make a node for the host's disk, which only this controller closes.
        # Version 2 of control groups does not have it.
        safe = self.identity.rootless or "devices" in self.cgroups.parents
        return [name for name in confinement.CAPABILITIES if safe or name != "CAP_MKNOD"]


def process(
    machine: NativeHost,
    argv: Sequence[str],
    cwd: str,
    user: User,
    env: Mapping[str, str],
    *,
    sealed: bool = False,
) -> dict[str, Any]:
    seal = [confinement.SEAL] if sealed else []
    bounding = machine.capabilities + seal
    held = bounding if user.uid == 0 else seal
    groups = [] if machine.identity.one_user else list(user.groups)
    return {
        "args": list(argv),
        "cwd": cwd,
        "env": [f"{name}={value}" for name, value in {"HOME": user.home, **env}.items()],
        "user": {"uid": user.uid, "gid": user.gid, "additionalGids": groups, "umask": 0o022},
        "capabilities": {
            "bounding": bounding,
            "effective": held,
            "permitted": held,
            # Ambient, so that a verifier that is not root keeps it across exec.
            "inheritable": seal,
            "ambient": seal,
        },
    }


def container(
    machine: NativeHost,
    image: Image,
    directory: Path,
    first_process: dict[str, Any],
    group: Group,
    folders: Mapping[str, str],
    *,
    read_only: Mapping[str, str],
    hostname: str,
    gpus: Edits,
    network: str | None,
    beside: int | None = None,
) -> dict[str, Any]:
    """`folders` and `read_only` map paths inside to folders outside. `beside` is the pid of a
    container whose processes and network this one shares: only its mounts are its own. Without
    that, `network` may be the path of a network namespace to join."""
    namespaces: list[dict[str, str]] = [{"type": "mount"}, {"type": "cgroup"}]
    for kind, file in _NAMESPACES.items():
        joined = f"/proc/{beside}/ns/{file}" if beside else network if kind == "network" else None
        namespaces.append({"type": kind} | ({"path": joined} if joined else {}))
    linux: dict[str, Any] = {
        "namespaces": namespaces,
        "seccomp": confinement.seccomp_profile(storage_mb=group.limits.storage_mb),
        "maskedPaths": [*_MASKED.split(), *image.hidden],
        "readonlyPaths": _READ_ONLY.split(),
    }
    config = {
        "ociVersion": "1.0.2",
        "process": first_process,
        "root": {"path": str(directory / "root")},
        "mounts": [*_mounts(machine, directory, group, folders, read_only), *gpus.mounts],
        "linux": linux,
    }
    if not beside:
        config["hostname"] = hostname
        # Only here: by the time of the tests, the files that hooks work on are the agent's.
        config["hooks"] = gpus.hooks
        linux["sysctl"] = {
            "net.ipv4.ip_unprivileged_port_start": "0",
            "net.ipv4.ping_group_range": f"0 {machine.identity.highest_group}",
        }
    return config


def _mounts(
    machine: NativeHost,
    directory: Path,
    group: Group,
    folders: Mapping[str, str],
    read_only: Mapping[str, str],
) -> list[dict[str, Any]]:
    def mount(kind: str, source: object, destination: str, options: str) -> dict[str, Any]:
        return {
            "type": kind,
            "source": str(source),
            "destination": destination,
            "options": options.split(","),
        }

    inert = "nosuid,noexec,nodev"
    terminals = "nosuid,noexec,newinstance,ptmxmode=0666,mode=0620"
    mounts = [
        mount("proc", "proc", "/proc", inert),
        mount("tmpfs", "tmpfs", "/dev", "nosuid,strictatime,mode=755,size=65536k"),
        mount(
            "devpts", "devpts", "/dev/pts", terminals + ",gid=5" * (not machine.identity.one_user)
        ),
        mount("mqueue", "mqueue", "/dev/mqueue", inert),
        mount("bind", directory / "shm", "/dev/shm", "bind"),
        mount("sysfs", "sysfs", "/sys", f"{inert},ro"),
    ]
    binds = {path: (source, "rbind,ro,nosuid") for path, source in read_only.items()}
    binds |= {path: (source, "bind") for path, source in folders.items()}
    # They are mounted in this order, and a folder would hide one within it.
    mounts += (mount("bind", source, path, how) for path, (source, how) in sorted(binds.items()))
    if group.shown and not group.cgroups.unified:
        mounts.append(mount("tmpfs", "tmpfs", ROOT, f"{inert},mode=755,size=4k"))
    mounts += (mount("bind", ours, path, f"bind,ro,{inert}") for path, ours in group.shown.items())
    return mounts
