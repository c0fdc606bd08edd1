"""Terminals for the emulator suite: a scripted one on a real PTY, and a display for real ones."""

import fcntl
import json
import os
import re
import select
import subprocess
import termios
import threading
import time
import tty
from contextlib import contextmanager

from support.cli import TBENCH
from support.programs import require

FACTS = {
    "TBENCH_MACHINE_MODEL": "test machine",
    "TBENCH_POWER_SOURCE": "ac",
    "TBENCH_LOW_POWER_MODE": "false",
    "TBENCH_DISPLAY_REFRESH_HZ": "60",
}
QUICK = ["--runs", "1", "--warmup", "0", "--settle", "0"]

# Of all that it is sent, the scripted terminal understands the queries and the suite's marks.
_UNDERSTOOD = re.compile(
    rb"\x1b(?:(?P<where>\[6n)|(?P<sync>\[\?2026\$p)|(?P<home>\[H)(?P<row>x{32})?"
    rb"|(?P<mark>8(?:x|\xe1\xba\x8b)\x1b7))"
)


def environment(**more):
    ours = ("TBENCH_TERMINAL_ID", "TERM_PROGRAM", "TMUX", "DISPLAY", "WAYLAND_DISPLAY")
    kept = {name: value for name, value in os.environ.items() if name not in ours}
    return kept | FACTS | {"LC_ALL": "C.UTF-8"} | more


class ScriptedTerminal:
    """`rate` is in bytes a second. One that `buffers` reads at once, and only answers late."""

    def __init__(self, *, rate=None, buffers=False, prints=True, sync=b"2", size=(80, 24)):
        self.rate, self.buffers, self.prints, self.sync = rate, buffers, prints, sync
        self.master, self.slave = os.openpty()
        self.resize(*size)
        self.received = bytearray()
        self.marks = 0
        self.is_reading = True
        self._is_open = True
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._is_open = False
        self._thread.join()
        os.close(self.master)
        os.close(self.slave)

    def resize(self, columns, rows):
        termios.tcsetwinsize(self.master, (rows, columns))

    def answer(self, reply):
        """Replace this for a terminal that answers badly."""
        os.write(self.master, reply)

    def start(self, *args, cwd, env=None):
        return subprocess.Popen(
            [*TBENCH, *map(str, args)],
            cwd=cwd,
            env=environment(**env or {}),
            stdin=self.slave,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY, 0),
        )

    def run(self, *args, cwd, env=None, expect=0):
        """The result of `tbench run`. Its `rows` go by metric, variant or shell, and unit."""
        child = self.start("run", *QUICK, *args, cwd=cwd, env=env)
        child.out, child.err = child.communicate()
        assert child.returncode == expect and "Traceback" not in child.err, child.err
        child.report = json.loads(child.out) if child.out else None
        child.rows = rows_of(child.report) if child.out else {}
        child.said = " ".join(child.err.split())
        return child

    def typed_at_the_prompt(self):
        """What the shell would read next."""
        tty.setraw(self.slave, termios.TCSANOW)
        return os.read(self.slave, 999) if select.select([self.slave], [], [], 0.05)[0] else b""

    def _serve(self):
        parsed_by, position = None, 0
        while self._is_open:
            if not self.is_reading:
                time.sleep(0.02)
            elif select.select([self.master], [], [], 0.02)[0]:
                data = os.read(self.master, 65536)
                self.received += data
                # On a schedule from a burst's first byte, so a busy machine changes little.
                parsed_by = (parsed_by or time.perf_counter()) + len(data) / (self.rate or 1e18)
                found = [*_UNDERSTOOD.finditer(self.received[position:])]
                is_asked = any(match["where"] for match in found)
                if (is_asked or not self.buffers) and parsed_by > time.perf_counter():
                    time.sleep(max(0, parsed_by - time.perf_counter()))
                parsed_by = None if is_asked else parsed_by
                if found and found[-1]["home"] and len(found[-1].string) - found[-1].end(0) < 32:
                    found = found if found[-1]["row"] else found[:-1]  # Its row may yet come.
                for match in found:
                    self._obey(match)
                position = max(
                    position + (found[-1].end() if found else 0), len(self.received) - 40
                )

    def _obey(self, match):
        if match["where"]:
            self.answer(b"\x1b[1;%dR" % (1 + self.marks * self.prints))
        elif match["sync"] and self.sync:
            self.answer(b"\x1b[?2026;%b$y" % self.sync)
        elif match["home"]:
            self.marks = len(match["row"] or b"")
        elif match["mark"]:
            self.marks += 1


def rows_of(report):
    return {
        " ".join(filter(None, (row["metric"], row["variant"], row["shell"], row["unit"]))): row
        for row in report["results"]
    }


@contextmanager
def virtual_display():
    """Yields the value for DISPLAY."""
    command = [require("Xvfb"), "-displayfd", "1", "-screen", "0", "1600x1000x24", "-noreset"]
    quiet = {"stdin": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(
        [*command, "-nolisten", "tcp"], stdout=subprocess.PIPE, **quiet
    ) as server:
        try:
            yield f":{int(server.stdout.readline())}"
        finally:
            server.terminate()
