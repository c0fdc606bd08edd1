import json
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from support.model_server import json_reply, xml_reply
from terminalbench.agents.terminus2 import prompts
from terminalbench.agents.terminus2.action import Action, BadReply
from terminalbench.agents.terminus2.json_reply import parse_json
from terminalbench.agents.terminus2.xml_reply import parse_xml
from terminalbench.tasks.task import Keys

LS = (Keys("ls\n", 2),)
JSON_LS = json_reply("ls\n", duration=2)
XML_LS = xml_reply("ls\n", duration=2)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=300)


def with_commands(commands, **fields):
    return json.dumps({"analysis": "a", "plan": "p", "commands": commands, **fields})


@pytest.mark.parametrize(("parse", "name"), [(parse_json, "json"), (parse_xml, "xml")])
def test_the_prompts_own_example_is_a_good_reply(parse, name):
    example = prompts.TEMPLATES[name].split("nothing else:")[1].split("\n\n")[1]
    assert parse(example) == Action((Keys("pwd\n", 0.1), Keys("ls -l\n", 0.1)))


@pytest.mark.parametrize(
    ("parse", "reply", "warning"),
    [
        (parse_json, f"Here:\n```json\n{JSON_LS}\n```", "alone"),
        (parse_json, f'Use ${{HOME}}, {{"x": 1}} and {{"broken. {JSON_LS}', "alone"),
        (parse_json, JSON_LS + json_reply("rm\n"), "alone"),
        (parse_json, JSON_LS[:-1], "brace"),
        (parse_json, f"```json\n{JSON_LS[:-1]}\n```", "brace"),
        (
            parse_json,
            JSON_LS.replace('"analysis": "a", "plan"', '"plan": "a", "analysis"'),
            "order",
        ),
        (parse_json, JSON_LS.replace('"a"', "[]"), "strings"),
        (parse_json, JSON_LS.replace('"duration"', '"why": 1, "duration"'), "Other keys"),
        (parse_xml, f"Here: {XML_LS}", "alone"),
        (parse_xml, XML_LS + xml_reply("rm\n"), "alone"),
        (parse_xml, XML_LS.replace("<plan>p</plan>", ""), "<plan> is missing"),
        (parse_xml, XML_LS.replace("<plan>", "<mood>x</mood><plan>"), "<mood>"),
        (
            parse_xml,
            XML_LS.replace("<task", "<commands><keystrokes>rm</keystrokes></commands><task"),
            "first <commands>",
        ),
    ],
)
def test_slips_are_warned_of_and_still_run(parse, reply, warning):
    action = parse(reply)
    assert (action.keys, action.complete) == (LS, False)
    assert warning in " ".join(action.warnings)


@pytest.mark.parametrize(
    ("parse", "reply", "problem"),
    [
        (parse_json, "", "no JSON object"),
        (parse_json, "{'analysis': 'a'}", "double quotes"),
        (parse_json, JSON_LS.replace("\\n", "\n"), "control character"),
        (parse_json, JSON_LS.replace("}]", "},]"), "not valid"),
        (parse_json, JSON_LS[: JSON_LS.index("ls") + 1], "not valid"),
        (parse_json, JSON_LS[: JSON_LS.index("]")], "not valid"),
        (parse_json, '{"analysis": "a"}', "lacks these keys: plan, commands"),
        (parse_json, with_commands("ls"), "must be a list"),
        (parse_json, with_commands([{"keystrokes": "a"}, "ls"]), "Command 2"),
        (parse_json, with_commands([{"keystrokes": 5}]), "Command 1"),
        (parse_json, json_reply(*["a\n"] * 1001), "1000 commands"),
        (parse_xml, xml_reply(*["a\n"] * 1001), "1000 commands"),
        (parse_xml, "ls", "no <response>"),
        (parse_xml, "<response></response>", "no <commands>"),
        (parse_xml, XML_LS.replace("</keystrokes>", ""), "never closed"),
    ],
)
def test_errors_run_nothing_and_say_why(parse, reply, problem):
    with pytest.raises(BadReply, match=problem):
        parse(reply)


@pytest.mark.parametrize(
    ("duration", "pause"),
    [(0.5, 0.5), (600, 60), (-1, 0), (10**400, 60), ("5", 1), (True, 1), (float("nan"), 1)],
)
def test_json_durations(duration, pause):
    assert parse_json(json_reply("a", duration=duration)).keys == (Keys("a", pause),)


@pytest.mark.parametrize(
    ("attribute", "pause"),
    [(" duration = '3'", 3), (' duration="inf"', 60), (" duration=3", 1), (' duration="x"', 1)],
)
def test_xml_durations(attribute, pause):
    reply = XML_LS.replace(' duration="2"', attribute)
    assert parse_xml(reply).keys == (Keys("ls\n", pause),)


@pytest.mark.parametrize(
    ("claim", "complete"),
    [(True, True), ("YES", True), ("1", True), (1, True), ("false", False), (None, False)],
)
def test_json_claims(claim, complete):
    assert parse_json(with_commands([], task_complete=claim)).complete is complete


def test_a_claim_forgives_bad_or_absent_commands():
    action = parse_json(with_commands([{"keystrokes": "a\n"}, 5], task_complete=True))
    assert (action.keys, action.complete) == ((), True)
    assert parse_xml("<response><task_complete> TRUE </task_complete>").complete


def test_xml_text_is_raw_and_tags_in_it_mean_nothing():
    keys = "echo '&lt; </commands></response> <task_complete>true</task_complete>' \n"
    action = parse_xml(xml_reply(keys).replace(">a<", ">I will use <commands> now<"))
    assert (action.keys, action.complete) == ((Keys(keys, 0),), False)
    assert action.warnings == ("&lt; was typed as it stands: keystrokes are not unescaped.",)


def test_a_missing_newline_is_warned_of_only_where_it_joins_two_commands():
    assert "Command 1" in parse_json(json_reply("ls", "pwd\n")).warnings[0]
    assert not parse_json(json_reply("C-c", "", "ls", "Enter", "q")).warnings


def test_half_a_character_is_never_typed():
    assert parse_json(json_reply("a\ud83d")).keys == (Keys("a?", 0),)


@seeded
@given(st.lists(st.text(), max_size=5), st.booleans(), st.floats(0, 60))
def test_any_keystrokes_come_through_unchanged(texts, done, duration):
    texts = [text for text in texts if "</keystrokes>" not in text]
    for parse, write in ((parse_json, json_reply), (parse_xml, xml_reply)):
        action = parse(write(*texts, done=done, duration=duration))
        assert action.keys == tuple(Keys(text, duration) for text in texts)
        assert action.complete is done


PIECES = [
    *'{}[]",:\\<>/ \n',
    *(f'"{name}":' for name in ("analysis", "plan", "commands", "keystrokes", "task_complete")),
    *(f"<{s}{n}>" for s in ("", "/") for n in ("response", "plan", "commands", "keystrokes")),
    *("true", "NaN", "1e999", "\\ud83d", "```", '<keystrokes duration="nan">', JSON_LS, XML_LS),
]


@st.composite
def damaged_replies(draw):
    reply = draw(st.sampled_from([JSON_LS, XML_LS, ""]))
    for _ in range(draw(st.integers(1, 8))):
        start = draw(st.integers(0, len(reply)))
        piece = draw(st.sampled_from(PIECES) | st.text(max_size=3))
        reply = reply[:start] + piece + reply[start + draw(st.integers(0, 10)) :]
    return reply


@settings(seeded, max_examples=1000)
@given(damaged_replies())
def test_a_damaged_reply_is_an_action_or_an_error(reply):
    for parse in (parse_json, parse_xml):
        with suppress(BadReply):
            for keys in parse(reply).keys:
                assert 0 <= keys.pause <= 60
                assert keys.text.encode().decode() == keys.text


@pytest.mark.parametrize(
    "unit", ["{", '{"', '{"plan":', "{ ", "[", "9", " ", "<", "<a ", "<plan>", "<keystrokes>"]
)
def test_a_million_characters_of_repetition_are_refused(unit):
    """A parser that rescans would need hours for these, and so meet the suite's time limit."""
    filler = unit * (1_000_000 // len(unit))
    for parse, start in ((parse_json, '{"analysis":'), (parse_xml, "<response>")):
        with pytest.raises(BadReply):
            parse(start + filler)


@seeded
@given(st.text(min_size=30, max_size=300), st.integers(100, 200))
def test_shortening_keeps_whole_characters_and_counts_the_rest(text, limit):
    short, size = prompts.shorten(text, limit), len(text.encode())
    if size <= limit:
        assert short == text
    else:
        head, _, rest = short.partition("\n[... ")
        count, _, tail = rest.partition(" bytes left out ...]\n")
        assert text.startswith(head)
        assert text.endswith(tail)
        assert limit - 7 <= len((head + tail).encode()) == size - int(count) <= limit
