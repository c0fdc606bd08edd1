"""This module finds the process at the other end of our terminal."""

import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

# These hold a PTY and pass its output on, so they are what would be measured.
_RELAYS = re.compile(
    r"tmux.*|screen(-[\d.]+)?|zellij|dtach|abduco|dvtm|sshd(-session)?|dropbear|mosh-server|"
    r"etterminal|script|asciinema|expect|sudo|su|conmon|containerd-shim.*|ttyd|wezterm-mux-server",
    re.IGNORECASE,
)


class TerminalProcess(NamedTuple):
    """This process holds our PTY. It is an emulator, or a relay such as tmux or sshd."""

    pid: int | None = None
    name: str | None = None
    term_program: str | None = None
    """It inherited this TERM_PROGRAM, so the value names another program."""

    @property
    def is_relay(self) -> bool:
        return bool(self.name and _RELAYS.fullmatch(self.name))


def find_terminal_process() -> TerminalProcess:
    """Look for the PTY's holder, which only Linux reveals, and else among our ancestors."""
    me = psutil.Process()
    if (device := me.terminal()) is None:
        return TerminalProcess()
    with suppress(psutil.Error):
        if sys.platform == "linux" and (pid := _master_holder(device)):
            return _describe(psutil.Process(pid))
        outside = [ancestor for ancestor in me.parents() if ancestor.terminal() != device]
        if outside and (nearest := _describe(outside[0])).is_relay:
            return nearest
        for ancestor in outside:
            if ".app/Contents/MacOS/" in _executable(ancestor):
                return _describe(ancestor)
    return TerminalProcess()


def _describe(process: psutil.Process) -> TerminalProcess:
    name = os.path.basename(_executable(process)) or process.name()
    try:
        return TerminalProcess(process.pid, name, process.environ().get("TERM_PROGRAM"))
    except psutil.AccessDenied:
        return TerminalProcess(process.pid, name)


def _executable(process: psutil.Process) -> str:
    try:
        return process.exe()
    except psutil.AccessDenied:
        return ""


def _master_holder(device: str) -> int | None:
    wanted = f"tty-index:\t{os.path.basename(device)}"
    for pid in sorted(psutil.pids()):
        process = Path(f"/proc/{pid}")
        with suppress(OSError):
            for descriptor in (process / "fd").iterdir():
                with suppress(OSError):
                    if (
                        os.readlink(descriptor).endswith("/ptmx")
                        and wanted in (process / "fdinfo" / descriptor.name).read_text().split("\n")
                        # Each container numbers its own PTYs from 0.
                        and (process / "root/dev/pts").stat().st_dev == os.stat(device).st_dev
                    ):
                        return pid
    return None
