"""This is everything that the agent says to the model."""

import hashlib
import re
from pathlib import Path

from terminalbench.core.errors import UsageError

MAX_TEMPLATE_BYTES = 1_000_000

_ROLE = """\
You are working in a Linux terminal to carry out the task below. You act by sending keystrokes, \
and after each of your replies you are shown what the terminal printed. Nobody is there to answer \
questions. When you finish, tests will check the state of the machine.
"""

_JSON_FORMAT = r"""
Reply with one JSON object and nothing else:

{
  "analysis": "What the terminal shows, what is done and what is left.",
  "plan": "What you will type next, and what you expect from it.",
  "commands": [
    {"keystrokes": "pwd\n", "duration": 0.1},
    {"keystrokes": "ls -l\n", "duration": 0.1}
  ],
  "task_complete": false
}

"analysis", "plan" and "commands" are required; "commands" may be empty. Escape strings as JSON
requires: a newline is \n, a double quote is \" and a backslash is \\.
"""

_XML_FORMAT = """
Reply with one <response> element and nothing else:

<response>
<analysis>What the terminal shows, what is done and what is left.</analysis>
<plan>What you will type next, and what you expect from it.</plan>
<commands>
<keystrokes duration="0.1">pwd
</keystrokes>
<keystrokes duration="0.1">ls -l
</keystrokes>
</commands>
<task_complete>false</task_complete>
</response>

All that stands between <keystrokes> and </keystrokes> is typed, line breaks included. Escape
nothing: write <, > and & as themselves.
"""

_RULES = """
How typing works:
- Keystrokes are typed exactly as written, so a shell command must end in a newline to run.
- Keystrokes that are exactly a tmux key name press that key: C-c, C-d, Enter, Escape, Up. Send \
such a key as a command of its own, with no newline.
- The duration is how many seconds to wait before the next command, 60 at most. The wait neither \
ends early nor stops the command. Use 0.1 for instant commands, about 1 for ordinary ones, and \
more for builds and downloads.
- If a command is still running, send empty keystrokes with a duration to wait and look again. \
Several short waits cost less time than one that is too long.
- Set task_complete to true once the task is done and you have checked it. You will be asked to \
confirm.

The task:
{instruction}

{terminal_state}
"""

TEMPLATES = {"json": _ROLE + _JSON_FORMAT + _RULES, "xml": _ROLE + _XML_FORMAT + _RULES}

SCREEN = "The terminal's screen:\n{text}"
NEW_OUTPUT = "New output in the terminal:\n{text}"
OMITTED = "\n[... {count} bytes left out ...]\n"
WARNINGS = "Your reply was used, but mind these points:\n{points}\n\n{observation}"
CORRECTION = """\
Nothing was typed, because your reply could not be read. {problem}
Send it again, in the format that the first message describes."""
CUT_OFF = """\
Nothing was typed, because your reply was cut off at the output limit. Send a shorter one: think \
less, and write a long file in several parts over several replies."""
CONFIRM = """\
{observation}

You have said that the task is complete. If you confirm, the tests run and you can change nothing \
more. To confirm, set task_complete to true again. Otherwise go on working."""
EMPTY_REPLY = "(no reply)"

SUMMARISE = """\
Your context is nearly full, and a colleague who has seen none of this conversation will take \
over. Write them a summary in plain prose, not in the reply format. Cover what you have done and \
what came of it, what you have learned about the machine (paths, versions, errors), what failed \
and why, and what is left to do."""
ASK = """\
You are taking over a task in a Linux terminal from a colleague.

The task:
{instruction}

Their summary:
{summary}

{screen}

You can put questions to them once, and never again. In plain prose, list what you need to know to \
finish the task and cannot tell from the above."""
ANSWER = """\
Your colleague has read the summary, and asks the following. Answer each question exactly, in \
plain prose.

{questions}"""
TAKE_OVER = """\
Their answers:
{answers}

The task is now yours. From here on, reply in the format that the first message describes. This is \
the latest message that your colleague got:

{latest}"""
NOTE = """\
Someone is carrying out this task in a Linux terminal:
{instruction}

This is the end of the record of their work:
{record}

In a few sentences, say how far they have got and what they should do next."""
RESTART = """\
Work on this task has already begun, but its record no longer fits your context. {note}

{screen}"""

_PLACEHOLDER = re.compile(r"\{(instruction|terminal_state)\}")
_PLACEHOLDER_OR_DOUBLED = re.compile(rf"\{{\{{|\}}\}}|{_PLACEHOLDER.pattern}")


def read_template(path: Path) -> str:
    try:
        if path.expanduser().stat().st_size > MAX_TEMPLATE_BYTES:
            raise UsageError(f"prompt_template {path} is over {MAX_TEMPLATE_BYTES:,} bytes.")
        template = path.expanduser().read_text("utf-8-sig")
    except OSError as error:
        raise UsageError(f"prompt_template {path} cannot be read: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise UsageError(f"prompt_template {path} is not UTF-8. Save it as UTF-8.") from None
    found = {match[1] for match in _syntax(template).finditer(template)}
    for name in ("instruction", "terminal_state"):
        if name not in found:
            raise UsageError(f"prompt_template {path} must hold {{{name}}}, in single braces.")
    return template


def render(template: str, instruction: str, terminal_state: str) -> str:
    values = {"instruction": instruction, "terminal_state": terminal_state}
    return _syntax(template).sub(lambda found: values.get(found[1], found[0][0]), template)


def _syntax(template: str) -> re.Pattern[str]:
    """A template written for `str.format`, as Harbor's are, doubles its other braces."""
    return _PLACEHOLDER_OR_DOUBLED if "{{" in template else _PLACEHOLDER


def digest(template: str) -> str:
    """Hash the first message's template together with every later message."""
    later = (SCREEN, NEW_OUTPUT, OMITTED, WARNINGS, CORRECTION, CUT_OFF, CONFIRM, EMPTY_REPLY)
    summarising = (SUMMARISE, ASK, ANSWER, TAKE_OVER, NOTE, RESTART)
    text = "\0".join((template, *later, *summarising))
    return f"sha256:{hashlib.sha256(text.encode()).hexdigest()}"


def shorten(text: str, limit: int) -> str:
    """The start and the end of `text`, in `limit` bytes of UTF-8 together."""
    data = text.encode("utf-8", "replace")
    if len(data) <= limit:
        return text
    half = limit // 2
    head, tail = data[:half].decode("utf-8", "ignore"), data[-half:].decode("utf-8", "ignore")
    return head + OMITTED.format(count=len(data) - len((head + tail).encode())) + tail
