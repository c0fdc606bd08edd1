"""This reads a reply in the XML format, in time linear in its length.

It only looks like XML: keystrokes are taken raw, and may hold `<`, `&` and other tags. So the reply
is read from left to right, and an element's text is never searched for tags.
"""

import re
from collections.abc import Iterator

from terminalbench.agents.terminus2.action import (
    Action,
    BadReply,
    check_count,
    check_order,
    make_action,
    pause_of,
)
from terminalbench.tasks.task import Keys

_TAG = re.compile(r"<(?P<name>/?[A-Za-z_][\w-]{0,40})(?P<attributes>[\s/][^<>]{0,200})?>")
_DURATION = re.compile(r"""\bduration\s*=\s*(["'])([^"']*)\1""")
_ENTITY = re.compile(r"&(lt|gt|amp|quot|apos);")
_MAX_TAGS = 10_000
_WITH_TEXT = ("analysis", "plan", "keystrokes", "task_complete")


def parse_xml(reply: str) -> Action:
    """Raises `BadReply`."""
    before, opened, inside = reply.partition("<response>")
    if not opened:
        raise BadReply("It holds no <response> element.")
    warnings: list[str] = []
    sections: dict[str, str] = {}
    keys: list[Keys] = []
    after = ""
    in_commands = False
    for tag, text in _elements(inside):
        name = tag["name"]
        if name == "/response":
            after = inside[tag.end() :]
            break
        if name == "/commands":
            in_commands = False
        elif name == "keystrokes":
            if in_commands:
                keys.append(_keys(text, tag["attributes"] or "", warnings))
                check_count(len(keys))
            else:
                warnings.append("Only the <keystrokes> in the first <commands> were typed.")
        elif name in sections:
            warnings.append(f"Only the first <{name}> counts.")
        elif name in ("analysis", "plan", "commands", "task_complete"):
            sections[name] = text
            in_commands = name == "commands"
        elif not name.startswith("/"):
            warnings.append(f"<{name}> is not part of the format, and was ignored.")

    complete = sections.get("task_complete", "").strip().lower() == "true"
    if not complete and "commands" not in sections:
        raise BadReply("<response> has no <commands> element.")
    if not complete and not keys:
        warnings.append("<commands> is empty. To wait, send empty <keystrokes> with a duration.")
    warnings += [f"<{name}> is missing." for name in ("analysis", "plan") if name not in sections]
    if before.strip() or after.strip():
        warnings.append("Send one <response> alone, with no text or fence around it.")
    check_order(sections, warnings)
    return make_action(keys, complete, warnings)


def _elements(source: str) -> Iterator[tuple[re.Match[str], str]]:
    """Each tag in turn, with its text if it is one of the elements that have text."""
    never_closed: set[str] = set()
    position = 0
    for _ in range(_MAX_TAGS):
        if not (tag := _TAG.search(source, position)):
            return
        name, position, text = tag["name"], tag.end(), ""
        if name in _WITH_TEXT and name not in never_closed and not tag[0].endswith("/>"):
            end = source.find(f"</{name}>", position)
            if end >= 0:
                text, position = source[position:end], end + len(f"</{name}>")
            elif name == "keystrokes":
                raise BadReply("A <keystrokes> element is never closed.")
            else:
                never_closed.add(name)
        yield tag, text
    raise BadReply(f"It holds over {_MAX_TAGS} tags.")


def _keys(text: str, attributes: str, warnings: list[str]) -> Keys:
    if entity := _ENTITY.search(text):
        warnings.append(f"{entity[0]} was typed as it stands: keystrokes are not unescaped.")
    try:
        duration = float(found[2]) if (found := _DURATION.search(attributes)) else None
    except ValueError:
        duration = None
    return Keys(text, pause_of(duration, warnings))
