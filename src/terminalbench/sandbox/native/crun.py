"""The supervisor starts containers, and processes in them, through crun."""

import json
import os
import threading
from contextlib import suppress
from typing import Any

from terminalbench.sandbox.files import closing
from terminalbench.sandbox.native import children, linux
from terminalbench.sandbox.native.children import Child

_FLAGS = ("NOSUID", "NODEV", "NOEXEC")
_mounting = threading.Lock()


def options(workspace: str) -> tuple[str, ...]:
    """Its state is in the supervisor's folder, and it makes no control groups."""
    return f"--root={workspace}/crun", "--cgroup-manager=disabled"


def make_read_only(program: str) -> None:
    """No container may overwrite crun. Unless that holds already, it starts twice to ensure it."""
    with _mounting, suppress(OSError):
        if not os.statvfs(program).f_flag & os.ST_RDONLY:
            linux.bind_read_only(program, program)


def start(crun: list[str], bundle: str, config: dict[str, Any], *stdio: int) -> Child | None:
    """Start a container named after its bundle. None if that failed: crun says why on stderr."""
    for mount in config["mounts"]:
        if mount["options"] == ["bind"] and os.path.ismount(mount["source"]):
            held = os.statvfs(mount["source"]).f_flag  # crun would clear a tmpfs's flags.
            mount["options"] += (
                name.lower() for name in _FLAGS if held & getattr(os, f"ST_{name}")
            )
    config["process"]["cwd"] = _working_directory(config)
    os.makedirs(bundle, exist_ok=True)
    with open(f"{bundle}/config.json", "w") as file:
        file.write(json.dumps(config))
    options = ["--bundle", bundle, "--no-new-keyring", os.path.basename(bundle)]
    return _detach([*crun, "run"], options, f"{bundle}/pid", stdio)


def execute(crun: list[str], bundle: str, process: dict[str, Any], *stdio: int) -> Child | None:
    """Start a process in a container. Its variables go by file, to stay out of process lists."""
    name = f"{bundle}/{os.urandom(8).hex()}"
    with open(f"{name}.json", "w") as file:
        file.write(json.dumps(process))
    try:
        options = ["--process", f"{name}.json", os.path.basename(bundle)]
        return _detach([*crun, "exec"], options, f"{name}.pid", stdio)
    finally:
        with suppress(FileNotFoundError):
            os.unlink(f"{name}.json")


def _working_directory(config: dict[str, Any]) -> str:
    """Without its links: crun crashes on one that climbs far above the root."""
    wanted: str = config["process"]["cwd"]
    if any(f"{wanted}/".startswith(f"{mount['destination']}/") for mount in config["mounts"]):
        return wanted
    with (
        suppress(OSError),  # crun makes one that is missing.
        closing(os.open(config["root"]["path"], os.O_PATH)) as root,
        closing(linux.open_in_root(root, wanted, os.O_PATH)) as folder,
    ):
        top, path = (os.readlink(f"/proc/self/fd/{one}") for one in (root, folder))
        return path.removeprefix(top) or "/"
    return wanted


def _detach(
    command: list[str], options: list[str], pid_file: str, stdio: tuple[int, ...]
) -> Child | None:
    # Detached, no crun process stays in memory and the process has our pipes themselves.
    crun = children.spawn([*command, "--detach", "--pid-file", pid_file, *options], {}, *stdio)
    if children.wait(crun):
        return None
    with open(pid_file) as file:
        pid = int(file.read())
    os.unlink(pid_file)
    return children.adopt(pid, crun.since)
