"""This module builds HTML elements, and from them the page of a document.

Whatever is not already an element is escaped, so no label can become markup.
"""

from collections.abc import Iterable, Sequence
from html import escape
from importlib.resources import files

from terminalbench.reports.document import Block, Bullets, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.values import printable

SERIES = 8
"""How many colours the style sheet has."""

# The policy is a second guard: even markup that slipped in could run and fetch nothing.
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
"""


class Markup(str):
    """This string is HTML already, and is not escaped again."""


def tag(name: str, *children: str | Iterable[str], **attributes: object) -> Markup:
    """Build an element. `class_` is `class`, `aria_label` is `aria-label`, and None is left out."""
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


def page(blocks: Sequence[Block]) -> str:
    title = next(block.text for block in blocks if isinstance(block, Heading))
    style = (files(__package__) / "style.css").read_text(encoding="utf-8")
    head = tag("head", Markup(_HEAD), tag("title", title), tag("style", Markup(style)))
    main = tag("main", (Markup(f"\n{_block(block)}") for block in blocks))
    return f"<!doctype html>\n{tag('html', head, tag('body', main), lang='en')}\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return tag(f"h{block.level}", block.text)
    if isinstance(block, Paragraph):
        lead = [tag("strong", block.lead), " "] if block.lead else []
        return tag("p", lead, block.text, class_=f"finding {block.tone}" if block.tone else None)
    if isinstance(block, Bullets):
        return tag("ul", (tag("li", item) for item in block.items))
    if isinstance(block, Chart):
        return block.draw()
    return _table(block)


def _table(table: Table) -> Markup:
    def row(cells: Sequence[str | Cell], is_head: bool = False) -> Markup:
        return tag("tr", (cell(value, column, is_head) for column, value in enumerate(cells)))

    def cell(value: str | Cell, column: int, is_head: bool) -> Markup:
        text, note, is_strong = Cell(value) if isinstance(value, str) else value
        scope = "col" if is_head else "row" if column == 0 else None
        return tag(
            "th" if scope else "td",
            tag("strong", text) if is_strong else text,
            [" ", tag("small", note)] if note else [],
            scope=scope,
            class_="number" if column >= table.text_columns else None,
        )

    body = tag("table", tag("thead", row(table.head, True)), tag("tbody", map(row, table.rows)))
    return tag("div", body, class_="scrolls", tabindex=0)
