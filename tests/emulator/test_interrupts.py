"""However a run ends, the terminal is restored."""

import os
import shlex
import signal
import subprocess
import termios
import time

import pytest

from support.cli import TBENCH, wait_until
from support.programs import require
from support.terminals import ScriptedTerminal, environment
from terminalbench.emulator.tty import RESTORE

LONG = ["run", "--runs", "1000", "--settle", "0", "--scenario"]


@pytest.mark.parametrize(
    ("scenario", "number"),
    [
        ("parsed-throughput", signal.SIGINT),
        ("response-time", signal.SIGTERM),
        ("render-throughput", signal.SIGHUP),
    ],
)
def test_a_signal_restores_the_terminal_and_takes_the_reply_that_is_owed(
    tmp_path, scenario, number
):
    def answer(reply):
        if len(replies) == 5:
            child.send_signal(number)
            time.sleep(0.3)
        replies.append(reply)
        os.write(terminal.master, reply)

    replies = []
    with ScriptedTerminal() as terminal:
        before = termios.tcgetattr(terminal.slave)
        terminal.answer = answer
        workload = ["--workload", "ascii"] * (scenario == "parsed-throughput")
        child = terminal.start(*LONG, scenario, *workload, cwd=tmp_path)
        out, err = child.communicate()
        assert (child.returncode, out) == (128 + number, ""), err
        assert termios.tcgetattr(terminal.slave) == before
        wait_until(lambda: len(replies) == 1 + terminal.received.count(b"\x1b[6n"))
        assert terminal.typed_at_the_prompt() == b""
    assert b"fixture" not in terminal.received.rpartition(RESTORE)[2]
    assert terminal.received.rfind(b"\x1b[?1049l") >= terminal.received.rfind(b"\x1b[?1049h")
    assert not [*tmp_path.glob("results/*.json")]


def test_a_second_interrupt_does_not_wait_for_a_frozen_terminal(tmp_path):
    with ScriptedTerminal(rate=5e6) as terminal:
        before = termios.tcgetattr(terminal.slave)
        flags = ["parsed-throughput", "--workload", "ascii", "--reply-timeout", 3600]
        child = terminal.start(*LONG, *flags, cwd=tmp_path)
        wait_until(lambda: terminal.marks)
        terminal.is_reading = False
        for _ in range(2):
            time.sleep(0.2)
            child.send_signal(signal.SIGINT)
        child.communicate(timeout=60)
        assert child.returncode == 130
        assert termios.tcgetattr(terminal.slave) == before


def test_ctrl_c_in_tmux_leaves_a_clean_prompt(tmp_path):
    def tmux(*args):
        command = [require("tmux"), "-u", "-f", "/dev/null", "-S", "socket", *args]
        options = {"cwd": tmp_path, "env": environment(), "text": True}
        return subprocess.check_output(command, **options).strip()

    def state():
        flags = "alternate_on cursor_flag wrap_flag origin_flag scroll_region_upper"
        return tmux("display", "-p", " ".join(f"#{{{name}}}" for name in flags.split()))

    run = shlex.join([*TBENCH, *LONG, "parsed-throughput", "--workload", "scroll-regions"])
    tmux("new-session", "-d", "-x", "100", "-y", "40", "PS1='ready> ' bash --norc --noediting")
    try:
        before = state()
        tmux("send-keys", f"stty -g >before; {run}; echo exit $?; stty -g >after", "Enter")
        wait_until(lambda: state().startswith("1"))
        tmux("send-keys", "C-c")
        screen = wait_until(
            lambda: (text := tmux("capture-pane", "-pJ")).endswith("ready>") and text
        )
        assert state() == before
    finally:
        tmux("kill-server")
    assert screen.endswith("Interrupted.\nexit 130\nready>")
    assert "warning: tmux stands between tbench and the emulator" in screen
    assert (tmp_path / "before").read_text() == (tmp_path / "after").read_text()
