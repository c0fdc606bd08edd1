"""An episode played in text, with terminus2's prompts and parsers."""

import pytest

import terminalbench as tb
from support.model_server import ModelServer, json_reply, xml_reply
from support.tasks import ANSWERED, SOLVE, harbor_task, reward_if

DONE = json_reply(done=True)


def seen(new_output=None):
    return tb.Observation("$ ls\n$ \n\n", new_output, shell_exited=False)


def test_a_text_format_reads_replies_and_words_observations():
    text = tb.TextFormat("xml", max_observation_bytes=100)
    assert "<keystrokes" in (opening := text.opening("Do it.", seen("new")))
    assert opening.endswith("Do it.\n\nThe terminal's screen:\n$ ls\n$\n")
    action = text.parse(xml_reply("ls\n", "C-c", duration=2))
    assert [(keys.text, keys.pause) for keys in action.keys] == [("ls\n", 2), ("C-c", 2)]
    assert text.describe(seen("a\n"), action) == "New output in the terminal:\na"
    assert "400 bytes left out" in text.describe(seen("x" * 500))
    unread = text.parse("ls")
    assert not unread.keys and "no <response>" in text.describe(seen("a"), unread)
    assert "cut off" in tb.TextFormat().parse(DONE, truncated=True).problem
    with pytest.raises(tb.UsageError, match=r"parser_name: .*'json' or 'xml'"):
        tb.TextFormat("yaml")


async def test_the_model_is_told_what_terminus2_would_tell_it(native, tmp_path):
    task = harbor_task(tmp_path / "task")
    solves = json_reply(f"{SOLVE}; echo $((6 * 7))\n", duration=20)
    replies = [DONE, "", f"Here: {solves}", DONE, "Yes.", DONE]
    async with tb.Pool(task) as pool:
        dialogue = tb.Dialogue(await pool.reset("task"), until_idle=True)
        for reply in replies:
            assert not dialogue.done
            await dialogue.take(reply)
        with pytest.raises(tb.UsageError, match="is done"):
            await dialogue.take(DONE)
        result = await dialogue.episode.finish()
    assert (result.reward, result.stop_reason) == (1, "completed")
    assert [s["message"] for s in result.trajectory["steps"] if s["source"] == "agent"] == replies

    with ModelServer(replies) as server:
        own = {"model_base_url": server.url, "harness_params": {"wait": "idle"}}
        await tb.evaluate_async(task, "terminus2", "m", results_dir=tmp_path / "runs", **own)
    assert dialogue.messages[:-2] == server.requests[-1].messages


async def test_thoughts_are_not_typed_and_no_output_is_lost(native, tmp_path):
    async with tb.Pool(harbor_task(tmp_path / "task")) as pool:
        episode = await pool.reset("task")
        dialogue = tb.Dialogue(episode, max_wait=0.01)
        draft = json_reply("touch draft\n")
        late = json_reply("read; sleep .1; echo $((6 * 7))\n", "", duration=60)
        await dialogue.take(f"<think>{draft}</think>{late}")
        await dialogue.take(json_reply("\n"))
        while "42" not in episode.observation.screen:
            await dialogue.take("Not JSON.")
        await dialogue.take(json_reply("echo more\n", duration=1))
        steps = (await episode.finish()).trajectory["steps"]
    typed = [tuple(call["arguments"].values()) for call in steps[0]["tool_calls"]]
    assert typed == [("read; sleep .1; echo $((6 * 7))\n", 0.01), ("", 0)]
    assert any("42" in message["content"].splitlines() for message in dialogue.messages[2::2])


async def test_each_step_of_a_task_has_an_opening_of_its_own(native, tmp_path):
    files = {
        "steps/one/instruction.md": "First.",
        "steps/one/tests/test.sh": ANSWERED,
        "steps/two/instruction.md": "Second.",
        "steps/two/tests/test.sh": reward_if("test -e second"),
    }
    steps = '[[steps]]\nname = "one"\n[[steps]]\nname = "two"'
    async with tb.Pool(harbor_task(tmp_path / "task", tables=steps, files=files)) as pool:
        dialogue = tb.Dialogue(await pool.reset("task"), until_idle=True)
        await dialogue.take(json_reply(f"{SOLVE}\n", done=True, duration=20))
        await dialogue.take(DONE)
        assert "The task:\nSecond." in dialogue.prompt
        await dialogue.take(json_reply("touch second\n", done=True, duration=20))
        assert not dialogue.done
        assert (await dialogue.episode.finish("max_turns")).reward == 1


async def test_a_fork_goes_its_own_way(native, tmp_path):
    async with tb.Pool(harbor_task(tmp_path / "task")) as pool:
        dialogue = tb.Dialogue(await pool.reset("task"), until_idle=True)
        await dialogue.take(json_reply("echo 4 > answer\n", duration=20))
        branch = await dialogue.fork()
        await branch.take(json_reply("sed -i 's/$/2/' answer\n", duration=20))
        assert (len(dialogue.messages), branch.messages[:3]) == (3, dialogue.messages)
        assert [(await each.episode.finish()).reward for each in (dialogue, branch)] == [0, 1]
