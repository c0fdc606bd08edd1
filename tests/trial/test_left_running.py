"""Whatever an agent leaves running is on record, or a copy of its files would pass for exact."""

import asyncio
import platform

import pytest

from support.images import PYTHON, ensure_base
from support.tasks import harbor_task, new_trial
from terminalbench.agents.shell_tools import run_command
from terminalbench.sandbox.census import SUBSHELL, not_ours
from terminalbench.sandbox.commands import paused
from terminalbench.sandbox.contract import sh, started
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.task import ShellLine
from terminalbench.trial.outcome import StopReason

EXIT_THREAD = {"x86_64": 60, "aarch64": 93}
WAITS_IN_BASH = "mkfifo /tmp/never; { read <>/tmp/never; } &>/dev/null &"


@pytest.fixture
async def trial(backend, tmp_path):
    async with new_trial(backend, harbor_task(tmp_path / "task")) as trial:
        await trial.reset()
        yield trial


async def left_running(trial):
    return (await trial.finish(StopReason.COMPLETED)).changes.processes


async def test_a_subshell_of_a_command_is_the_agents(trial):
    await run_command(trial, WAITS_IN_BASH, 30, 100)
    assert await left_running(trial) == [SUBSHELL]


@pytest.mark.parametrize("then", ["true", "exit"])
async def test_a_subshell_of_the_terminal_is_the_agents(trial, then):
    await trial.step([ShellLine(WAITS_IN_BASH, 30), ShellLine(then, 30)])
    [line] = await left_running(trial)
    assert "bash" in line


async def test_none_of_our_programs_is_the_agents(trial):
    """One may be starting, or doing file work, when the processes are listed."""
    tools = trial.sandbox.facts.tools
    await trial.sandbox.spawn(Command(tools.program("tar", "-tf", "-")), lambda _: None)
    async with asyncio.timeout(20):
        while not any(line.endswith("tar -tf -") for line in await trial.sandbox.processes()):
            await asyncio.sleep(0.01)
    assert await left_running(trial) == []


async def test_a_process_that_mentions_tmux_is_the_agents(trial):
    line = "perl -e open F, q(>/tmp/begun); sleep 99 tmux:0"
    start = "perl -e 'open F, q(>/tmp/begun); sleep 99' tmux:0 &>/dev/null &"
    await run_command(trial, f"{start} until [ -e /tmp/begun ]; do :; done", 30, 100)
    assert await left_running(trial) == [line]


async def test_a_process_that_is_starting_another_program_is_listed(trial):
    """The kernel shows no command line during an exec, and this process does little else."""
    script = "echo 'exec sh /tmp/again' >/tmp/again; sh /tmp/again &>/dev/null &"
    await sh(trial.sandbox, script)
    for _ in range(100):
        lines = await trial.sandbox.processes()
        assert len(not_ours(lines, trial.sandbox.facts.tools, has_shell=False)) == 1, lines


@pytest.mark.slow
async def test_a_process_whose_first_thread_has_ended_is_listed(backend, tmp_path):
    await ensure_base(backend, PYTHON)
    program = (
        "import ctypes, threading, time; threading.Thread(target=time.sleep, args=[99]).start(); "
        f"ctypes.CDLL(None).syscall({EXIT_THREAD[platform.machine()]}, 0)"
    )
    script = f"python3 -c '{program}' & until grep -q ') Z' /proc/$!/stat; do :; done"
    async with started(backend, PYTHON) as sandbox:
        assert (await sh(sandbox, script)).exit_code == 0
        assert "[python3]" in await sandbox.processes()


async def test_a_pause_holds_a_subshell_of_a_command(trial):
    async def count():
        return len((await trial.sandbox.download("/tmp/ticks", 2**24)).text())

    ticks = "while :; do echo >>/tmp/ticks; read -t 0.005 <>/tmp/never; done &>/dev/null &"
    await run_command(trial, f"mkfifo /tmp/never; echo >/tmp/ticks; {ticks}", 30, 100)
    async with asyncio.timeout(20):
        async with paused(trial.sandbox):
            held = None
            while held != (held := await count()):
                await asyncio.sleep(0.2)
        while await count() == held:
            await asyncio.sleep(0.01)


async def test_a_pause_does_not_hold_our_own_file_work(trial):
    async def download():
        while not is_done:
            await trial.sandbox.download("/etc", 2**20)
            counts.append(1)

    is_done, counts = False, []
    async with asyncio.timeout(60), asyncio.TaskGroup() as group:
        group.create_task(download())
        for _ in range(5):
            async with paused(trial.sandbox):
                wanted = len(counts) + 20
                while len(counts) < wanted:
                    await asyncio.sleep(0.01)
        is_done = True
