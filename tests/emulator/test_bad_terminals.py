"""These tests put a terminal that buffers, drops text or answers badly behind a real PTY."""

import os
import select
import time
from contextlib import closing

import pytest

from support.terminals import ScriptedTerminal
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.tty import Tty

PARSE = ["--scenario", "parsed-throughput", "--workload", "ascii"]
ASCII = "parse.throughput ascii MBps"


def is_about_ten(row):
    # The script never parses faster than it is told to. A busy machine can only slow it.
    return 7.5 < row["median"] <= 10.01


@pytest.mark.parametrize("buffers", [False, True])
def test_buffering_does_not_raise_the_parsed_rate(tmp_path, buffers):
    with ScriptedTerminal(rate=10e6, buffers=buffers) as terminal:
        rows = terminal.run(*PARSE, "--runs", 3, cwd=tmp_path).rows
    assert is_about_ten(rows[ASCII])


def test_buffering_does_flatter_the_proxy(tmp_path):
    with ScriptedTerminal(rate=6e6, buffers=True) as terminal:
        rows = terminal.run("--scenario", "scroll-proxy", cwd=tmp_path).rows
    assert rows["scroll.proxy ms"]["median"] < 2000  # What parsing 12 MB takes it.


def test_a_terminal_that_drops_text_is_not_ranked(tmp_path):
    with ScriptedTerminal(prints=False) as terminal:
        done = terminal.run(
            *PARSE, "--scenario", "response-time", "--strict", cwd=tmp_path, expect=1
        )
    assert list(done.rows) == ["response.time idle ms", "response.tail idle ms"]
    assert "Skipped parsed-throughput ascii: the cursor check failed" in done.said
    assert "Skipped response-time loaded: the cursor check failed" in done.said
    assert "--strict: no result for parsed-throughput" in done.said
    assert len([*tmp_path.glob("results/*.json")]) == 1


def test_one_lost_stretch_of_a_sample_fails_the_check(tmp_path):
    class Lossy(ScriptedTerminal):
        """This terminal drops text."""

        def _obey(self, match):
            if match["mark"] and self.marks == 10 and not hasattr(self, "has_lost"):
                self.has_lost = True
            else:
                super()._obey(match)

    with Lossy() as terminal:
        done = terminal.run(*PARSE, cwd=tmp_path, expect=1)
    assert "it is at row 1, column 32, not row 1, column 33" in done.said


def test_a_mute_terminal_is_asked_once_and_skipped(tmp_path):
    with ScriptedTerminal() as terminal:
        terminal.answer = lambda reply: None
        scenarios = "response-time,cmd-overhead"
        done = terminal.run(
            *PARSE, "--scenario", scenarios, "--shells", "bash", "--reply-timeout", 3, cwd=tmp_path
        )
    assert list(done.rows) == ["cmd.overhead bash us"]
    for name in ("parsed-throughput", "response-time"):
        assert f"Skipped {name}: the terminal does not answer cursor position queries" in done.said
    assert done.report["meta"]["synchronized_output_supported"] == "no_reply"
    assert terminal.received.count(b"\x1b[6n") == 1


def test_a_reply_in_single_bytes_is_timed_to_its_last(tmp_path):
    def trickle(reply):
        for byte in reply:
            time.sleep(0.001)
            os.write(terminal.master, bytes([byte]))

    with ScriptedTerminal(rate=10e6) as terminal:
        terminal.answer = trickle
        done = terminal.run(*PARSE, "--scenario", "response-time", "--runs", 1, cwd=tmp_path)
    assert done.report["meta"]["synchronized_output_supported"] == "supported"
    assert done.rows[ASCII]["median"] < 10
    assert done.rows["response.time idle ms"]["median"] >= len(b"\x1b[1;1R")


def test_a_late_reply_skips_its_row_and_spares_the_next(tmp_path):
    def once_late(reply):
        if reply == b"\x1b[1;33R" and not delayed:
            delayed.append(time.sleep(2))
        os.write(terminal.master, reply)

    delayed = []
    with ScriptedTerminal(rate=10e6) as terminal:
        terminal.answer = once_late
        flags = ["--workload", "unicode", "--reply-timeout", 1.5, "--runs", 3]
        done = terminal.run(*PARSE, *flags, cwd=tmp_path)
        assert terminal.typed_at_the_prompt() == b""
    assert "Skipped parsed-throughput ascii: the terminal did not answer within 1.5 s" in done.said
    [row] = done.rows.values()
    assert row["variant"] == "unicode" and is_about_ten(row)


@pytest.fixture
def line():
    """Our end of a PTY, and the descriptor of the terminal's end, which nobody serves."""
    master, slave = os.openpty()
    with closing(Tty(os.ttyname(slave), timeout=0.1)) as tty, tty.quiet_input():
        yield tty, master
    os.close(master)
    os.close(slave)


def deliver(tty, master, data):
    os.write(master, data)
    select.select([tty._polled], [], [], 10)


def test_a_late_reply_never_answers_the_next_query(line):
    tty, master = line
    first = tty.ask()
    with pytest.raises(Skip, match="did not answer"):
        tty.reply(first)
    second = tty.ask()
    deliver(tty, master, b"\x1b[5;5R")
    with pytest.raises(Skip, match="did not answer"):
        tty.reply(second)
    deliver(tty, master, b"typed\x1b[A\x1b[?62;4c\x1b[7;9R")
    assert (tty.reply(second).cursor, tty.reply(first).cursor) == ((7, 9), (5, 5))


def test_a_reply_that_nobody_asked_for_answers_nothing(line):
    tty, master = line
    deliver(tty, master, b"\x1b[5;5R")
    with pytest.raises(Skip, match="did not answer"):
        tty.reply(tty.ask())


def test_a_terminal_that_stops_reading_is_given_up(tmp_path):
    class Frozen(ScriptedTerminal):
        """This terminal stops reading."""

        def _obey(self, match):
            self.is_reading = not match["mark"] and self.is_reading
            super()._obey(match)

    with Frozen() as terminal:
        done = terminal.run(*PARSE, "--reply-timeout", 0.3, cwd=tmp_path, expect=1)
    assert "Nothing was measured" in done.said
    assert "stopped reading for 0.3 s" in done.said or "raise --reply-timeout" in done.said
    assert not [*tmp_path.glob("results/*.json")]


def test_a_resize_drops_the_row(tmp_path):
    class Resized(ScriptedTerminal):
        """This terminal changes its size during a run."""

        def _obey(self, match):
            if match["mark"]:
                self.resize(90, 24)
            super()._obey(match)

    with Resized() as terminal:
        assert "resized from 80x24 to 90x24" in terminal.run(*PARSE, cwd=tmp_path, expect=1).said


def test_a_window_with_no_size_is_named(tmp_path):
    with ScriptedTerminal(size=(0, 0)) as terminal:
        done = terminal.run(*PARSE, cwd=tmp_path, expect=1)
    assert "the window is 0x0, and must be at least 40x10" in done.said
