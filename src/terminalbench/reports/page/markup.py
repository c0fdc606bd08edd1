"""Elements. Whatever is not already one becomes text, so no label can become markup."""

from collections.abc import Iterable
from html import escape

from terminalbench.reports.values import printable

SERIES = 8
"""How many colours the style sheet has."""


class Markup(str):
    pass


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """`class_` is `class`, and `aria_label` is `aria-label`. None leaves an attribute out."""
    written = "".join(
        f' {key.strip("_").replace("_", "-")}="{_text(str(value))}"'
        for key, value in attributes.items()
        if value is not None
    )
    parts = (part for child in children for part in ([child] if isinstance(child, str) else child))
    content = "".join(part if isinstance(part, Markup) else _text(part) for part in parts)
    return Markup(f"<{name}{written}>{content}</{name}>")


def colour(series: int) -> str:
    return f"s{series % SERIES}"


def _text(text: str) -> str:
    return escape(printable(text))
