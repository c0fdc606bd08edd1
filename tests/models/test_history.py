import json

import pytest

from terminalbench.models.history import EncodedHistory
from terminalbench.models.model import Message, Prompt, ToolCall
from terminalbench.models.wire import DIALECTS


def exchange(number):
    call = ToolCall(f"id{number}", "bash", {"command": "ls"})
    return [
        [Message("assistant", f"reply {number}"), Message("user", "seen")],
        [Message("assistant", "", calls=(call,)), Message("tool", "done", call_id=call.id)],
        [Message("assistant", "more"), Message("system", "late"), Message("user", "again")],
        [Message("assistant", ""), Message("user", "after nothing")],
    ][number % 4]


@pytest.mark.parametrize("protocol", DIALECTS)
def test_a_growing_conversation_is_encoded_as_if_whole(protocol):
    history, written = EncodedHistory(), []

    def write(messages):
        written.append(len(messages))
        return DIALECTS[protocol].write(Prompt(messages), model, True)

    messages = [Message("system", "rules"), Message("user", "task")]
    for number in range(60):
        model = "claude-a" if number < 40 else "claude-b"
        messages += exchange(number)
        if number == 30:
            messages[1] = Message("user", "another task")
        written.clear()
        encoded, touched = history.encode(messages, model, write), sum(written)
        assert json.loads(encoded) == write(messages)
    assert touched < 12
