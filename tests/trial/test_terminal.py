import asyncio
import hashlib
import json

import pytest

from support.images import write_rootfs
from support.tasks import Typist, attempt_task, harbor_task, new_trial
from terminalbench.tasks.task import Keys, ShellLine
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.terminal.cast import MAX_RECORDED
from terminalbench.trial.terminal.terminal import CUT_MARKER


@pytest.fixture
async def trial(backend, tmp_path):
    async with new_trial(backend, harbor_task(tmp_path / "task")) as trial:
        await trial.reset()
        yield trial


async def shows(trial, text):
    async with asyncio.timeout(30):
        while text not in (screen := (await trial.step([Keys("", 0.02)])).screen):
            pass
    return screen


def cast_output(trial):
    header, *events = map(
        json.loads, (trial.directory / "terminal.cast").read_text().split("\n")[:-1]
    )
    assert (header["version"], header["width"], header["height"]) == (2, 160, 40)
    return "".join(text for _, kind, text in events if kind == "o")


async def test_a_long_here_document_arrives_byte_for_byte(trial):
    body = "".join("".join(chr(0x4E00 + row + n) for n in range(20)) + "\n" for row in range(300))
    await trial.step([Keys(f"cat > file <<'EOF'\n{body}EOF\nsha256sum file; echo do''ne\n")])
    assert hashlib.sha256(body.encode()).hexdigest() in await shows(trial, "done")


async def test_shell_syntax_is_as_in_plain_bash(trial):
    nested = "bash <<'A'\ncat <<'B'\n$inner\nB\nA"
    for line, expected in [(nested, "\n$inner"), ("echo $((6 * 7)) # note", "\n42")]:
        assert expected in (await trial.step([ShellLine(line, 30)])).new_output
    await trial.step([Keys("echo 'unclosed\n")])
    await shows(trial, "unclosed\n>")
    await trial.step([Keys("C-c")])
    await shows(trial, "^C")
    assert "\n43" in (await trial.step([ShellLine("echo $((6 * 7 + 1))", 30)])).screen


async def test_a_caret_spells_control_as_c_does(trial):
    await trial.step([Keys("echo rea''dy; head -n 1 | cat -v | sed 's/^/got /'\n")])
    await shows(trial, "ready")
    await trial.step([Keys(key) for key in ("^a", "x", "^?", "^Space", "^Up", "Enter")])
    await shows(trial, "got ^A^@^[[1;5A")


async def test_home_and_end_are_those_of_the_terminal_that_term_names(trial):
    await trial.step([Keys(key) for key in ("cho $((6 * 7", "Home", "e", "End", "))\n")])
    await shows(trial, "\n42")


async def test_only_an_exact_key_name_is_a_key(trial):
    await trial.step([Keys("echo "), Keys("-n;"), Keys("BSpace"), Keys(" C-c #{x}"), Keys("Enter")])
    await shows(trial, "echo -n C-c #{x}\nC-croot")
    await trial.step([Keys("echo Enter;"), Keys(";"), Keys("C-h"), Keys("\n")])
    await shows(trial, "echo Enter;\nEnter\n")


async def test_new_output_has_what_scrolled_away_and_nothing_older(trial):
    await trial.step([ShellLine("seq 1000 1100", 30)])
    await shows(trial, "1100\nroot")
    seen = await trial.step([ShellLine("seq 2000 2100", 30)])
    assert "\n2000\n" in seen.new_output and "1100" not in seen.new_output
    assert "\n2001\n" not in seen.screen and len(seen.screen.split("\n")) <= 40
    await shows(trial, "2100\nroot")
    assert (await trial.step([])).new_output is None


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
@pytest.mark.parametrize("size", ["20MB", pytest.param("200MB", marks=pytest.mark.exhaustive)])
async def test_a_flood_is_cut_and_the_recording_stays_bounded(trial, size):
    flood = f"head -c {size} /dev/zero | tr '\\0' x; echo; echo end''ed"
    seen = await trial.step([ShellLine(flood, 240)])
    assert seen.new_output.startswith(CUT_MARKER) and "ended" in seen.screen
    assert len(seen.new_output) < 2_000_000
    await trial.close()
    assert (trial.directory / "terminal.cast").stat().st_size < MAX_RECORDED + 2**17
    assert "the recording stops here" in cast_output(trial)


async def test_any_bytes_and_a_split_character_survive(trial):
    everything = "perl -e 'print map chr, 0..255'; printf '\\033c'"
    split = r"printf 'a\342\202'; sleep 0.1; printf '\254b\n'"
    await trial.step([ShellLine(everything, 30)])
    assert "a€b" in (await trial.step([ShellLine(split, 30)])).screen
    await trial.close()
    assert "a€b" in cast_output(trial)


async def test_a_screen_that_looks_like_the_protocol_is_just_text(trial):
    seen = await trial.step([ShellLine(r"printf '%%end 1 1 1\n%%exit\n%%output %%0 x\n'", 30)])
    assert "\n%end 1 1 1\n%exit\n%output %0 x" in seen.screen
    assert not seen.shell_exited


@pytest.mark.parametrize("ending", ["exit", "kill -9 -1 $$"])
async def test_the_shell_ending_is_noticed_and_the_trial_is_graded(backend, tmp_path, ending):
    # The pause outlasts the test's own time limit, so only noticing can end it.
    agent = Typist("echo 42 > answer", Keys(f"{ending}\n", pause=1000), "rm answer")
    result = await attempt_task(backend, harbor_task(tmp_path / "task"), agent)
    assert (result.stop_reason, result.reward) == (StopReason.SHELL_EXITED, 1)


async def test_opening_the_terminal_changes_no_file(trial):
    assert (await trial.step([])).screen == "root:/app#"
    result = await trial.finish(StopReason.COMPLETED)
    assert result.changes.files == [] and result.changes.processes == []


async def test_an_image_needs_not_even_bash(backend, tmp_path):
    name = "terminalbench-test/only-cat:1"
    await backend.images.import_archive(write_rootfs(tmp_path / "a.tar", programs="cat"), name)
    async with new_trial(backend, harbor_task(tmp_path / "task", image=name)) as trial:
        await trial.reset()
        assert "staff:x:50" in (await trial.step([ShellLine("cat /etc/group", 30)])).screen


async def test_a_pause_can_end_when_the_shell_is_idle_and_not_before(trial):
    lines = "echo one; sleep 0.2\nsleep 0.2; echo tw''o\n"
    seen = await trial.step([Keys(lines, pause=1000, until_idle=True)])
    assert seen.screen.endswith("two\nroot:/app#")
    # With nothing to type, the agent is waiting for something other than the prompt.
    await trial.step([Keys("(sleep 0.3; echo la''te) &\n", pause=1000, until_idle=True)])
    assert "late" in (await trial.step([Keys("", pause=1.5, until_idle=True)])).screen
