"""A workload that needs a feature gives a figure only in a terminal that does the work."""

import base64
import json
import os
import re
import select
import subprocess
from contextlib import closing

import pytest

from support.cli import TBENCH
from support.programs import require
from support.terminals import QUICK, ScriptedTerminal, environment, rows_of, virtual_display
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.scenarios.parsed import check_cursor, time_parsing
from terminalbench.emulator.tty import Size, Tty
from terminalbench.emulator.workloads import built_in, find
from terminalbench.reports.validation import validate

_PIECE = re.compile(
    rb"\x1b\[(?P<csi>[\d;?$]*[A-Za-z])|\x1b(?P<string>[\]_][^\x1b]*+)\x1b\\|\x1b(?P<short>[78])"
    rb"|\x1b(?:\(B|[>\\])|(?P<text>[^\x1b]+)"
)


class Emulator(ScriptedTerminal):
    """This terminal keeps a cursor, images and the frame's state, but for its one `flaw`."""

    def __init__(self, flaw=None):
        super().__init__()
        self.flaw, self.cursor, self.saved, self.held = flaw, (1, 1), (1, 1), b""
        self.in_frame = self.has_image = False
        self.pixels, self.images, self.wanted = b"", 0, 0

    def _serve(self):
        unread = b""
        while self._is_open:
            if select.select([self.master], [], [], 0.02)[0]:
                unread, end = unread + os.read(self.master, 65536), 0
                while piece := _PIECE.match(unread, end):
                    end = piece.end()
                    if piece.lastgroup:
                        getattr(self, f"_{piece.lastgroup}")(piece[piece.lastgroup])
                unread = unread[end:]

    def _text(self, text):
        row, column = self.cursor
        *lines, last = re.sub(rb"[\x0f\x18\r]", b"", text).split(b"\n")
        down, across = divmod((0 if b"\r" in text else column - 1) + len(last), 80)
        row += len(lines) + down
        self.cursor = (
            (row - 1) % 24 + 1 if self.flaw == "no scrolling" else min(row, 24),
            across + 1,
        )

    def _short(self, kind):
        self.cursor = self.saved = self.cursor if kind == b"7" else self.saved

    def _csi(self, code):
        if code.endswith(b"H"):
            self.cursor = tuple(map(int, code[:-1].split(b";"))) if code[:-1] else (1, 1)
        elif code in (b"?2026h", b"?2026l"):
            self.in_frame = code.endswith(b"h") and self.flaw != "ignores frames"
        elif code == b"6n":
            self.held += b"\x1b[%d;%dR" % self.cursor
        elif code == b"?2026$p" and self.flaw != "no frames":
            self.held += b"\x1b[?2026;%d$y" % (2 - (self.in_frame and self.flaw != "buffers"))
        if self.held and not (self.in_frame and self.flaw == "buffers"):
            self.answer(self.held)
            self.held = b""

    def _string(self, string):
        if string.startswith(b"]"):
            self._text(string[4096:] if self.flaw == "short buffer" else b"")
        elif self.flaw != "no images":
            control, _, data = string[2:].decode().partition(";")
            self._image(dict(pair.split("=") for pair in control.split(",")), data)

    def _image(self, keys, data):
        if keys.get("a") == "p":
            self._text(b"x" * (self.has_image or self.flaw == "pretends"))
        elif keys.get("a") == "d":
            self.has_image = False
        else:
            if "s" in keys:
                self.pixels, self.wanted = b"", 4 * int(keys["s"]) * int(keys["v"])
                self.images += 1
            self.pixels += base64.b64decode(data)
            is_lost = self.flaw == "loses one" and self.images == 10
            self.has_image = keys["m"] == "0" and len(self.pixels) == self.wanted and not is_lost


def measure(name, flaw):
    workload = built_in(name, size := Size(80, 24))
    with (
        Emulator(flaw) as terminal,
        closing(Tty(os.ttyname(terminal.slave), timeout=20)) as tty,
        tty.quiet_input(),
    ):
        workload.feature.check(tty, size)
        _, reply = time_parsing(tty, workload.setup, workload.sample(1))
    check_cursor(reply, workload.final_cursor)
    return reply.cursor


@pytest.mark.parametrize(
    ("name", "flaw", "reason"),
    [
        ("images", "no images", "does not show images"),
        ("images", "pretends", "does not show images"),
        ("images", "loses one", "row 1, column 32, not row 1, column 33"),
        ("long-escapes", "short buffer", "does not read an escape sequence of 8,000 bytes"),
        ("scrollback", "no scrolling", "does not wrap and scroll"),
        ("synchronized", "no frames", "does not have synchronized output"),
        ("synchronized", "ignores frames", "ignores the start of a frame"),
    ],
)
def test_a_terminal_that_skips_the_work_gets_no_figure(name, flaw, reason):
    with pytest.raises(Skip, match=reason):
        measure(name, flaw)


@pytest.mark.parametrize(
    ("name", "flaw"), [*((name, None) for name in find(["features"])), ("synchronized", "buffers")]
)
def test_one_that_does_it_passes(name, flaw):
    assert measure(name, flaw) == (1, 33)


def test_the_report_has_the_rows_that_were_earned(tmp_path):
    with Emulator("no images") as terminal:
        flags = ("--scenario=parsed-throughput", "--workload=images,scrollback")
        done = terminal.run(*flags, cwd=tmp_path)
    assert list(done.rows) == ["parse.throughput scrollback MBps"]
    assert "Skipped parsed-throughput images: the terminal does not show images" in done.said
    assert not validate(done.report) and terminal.cursor == (1, 1)


def test_the_usual_workloads_are_those_of_the_first_release():
    assert [*find(["all"])] == [
        "ascii",
        "unicode",
        "dense-colour",
        "cursor-motion",
        "scroll-regions",
    ]
    assert built_in("ascii", Size(100, 30)).version == "100x30 sha256:70f91834f766757a"


@pytest.mark.exhaustive
def test_real_emulators_are_measured_in_what_they_have(tmp_path):
    require("xterm"), require("kitty")
    flags = ["--scenario=parsed-throughput", "--workload=ascii,features", "--repeats=1"]
    command = [*TBENCH, "orchestrate", "--apps=xterm,kitty", *QUICK, *flags, "--output-dir=out"]
    with virtual_display() as display:
        env = environment(DISPLAY=display, LIBGL_ALWAYS_SOFTWARE="1")
        subprocess.run(command, cwd=tmp_path, env=env, check=True)
    xterm, kitty = (
        {row["variant"] for row in rows_of(json.loads(path.read_text())).values()}
        for path in (tmp_path / "out/xterm.json", tmp_path / "out/kitty.json")
    )
    assert xterm == {"ascii", "long-escapes", "scrollback"}
    assert kitty == xterm | {"images", "synchronized"}
