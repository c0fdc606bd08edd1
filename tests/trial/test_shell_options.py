"""The terminal's shell takes options, traps and functions as plain bash does."""

import pytest

from support.tasks import harbor_task, new_trial
from terminalbench.tasks.task import Keys
from terminalbench.trial.terminal.terminal import Terminal


async def answers(terminal, *lines):
    """What the shell prints for the lines, with no prompts and nothing that was typed."""
    await terminal.observe()
    for line in lines:
        await terminal.press(Keys(f"{line}\n", 20, until_idle=True))
    seen = await terminal.observe()
    assert seen.new_output and not seen.shell_exited, seen.screen
    return [line for line in seen.new_output.split("\n") if not line.startswith("root:")]


@pytest.fixture
async def terminal(native, tmp_path):
    async with new_trial(native, harbor_task(tmp_path / "task")) as trial:
        await trial.reset()
        yield await trial.terminal()


async def test_a_failure_that_bash_lets_pass_ends_nothing_and_keeps_its_status(terminal):
    lines = ("set -euo pipefail", "trap 'echo trapped' ERR", "test -f /nope && echo x", "echo $?")
    assert await answers(terminal, *lines) == ["1"]
    assert await answers(terminal, "! true | true", "echo $? ${PIPESTATUS[*]} $_") == ["1 0 0 1"]
    assert (await terminal.run_line("test -f /nope && echo x", 20)).exit_code == 1
    await terminal.press(Keys("false\n", 20))
    assert (await terminal.observe()).shell_exited


async def test_a_trace_shows_only_what_was_typed(terminal):
    assert await answers(terminal, "set -x", "echo one") == ["+ echo one", "one"]


async def test_the_variables_for_the_tests_are_read_whatever_the_shell_was_told(native, tmp_path):
    rc = "RUN echo 'set -u' > /root/.bashrc"
    async with new_trial(native, harbor_task(tmp_path / "task", dockerfile=rc)) as trial:
        await trial.reset()
        terminal = Terminal(trial.sandbox, trial.cast, (160, 40))
        await terminal.open(None, keep_state=True)
        told = "set -eC; IFS=,; export name=a status=b; read() { exit; }; false && :"
        assert await answers(terminal, told) == []
        found = await terminal.variables()
        terminal.close()
    assert (found["name"], found["status"], found["PWD"]) == ("a", "b", "/app")
