"""A document is plain text in blocks, which this module renders as Markdown.

Only a renderer writes markup, so no label from a report can become any.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from typing import Literal, NamedTuple

from terminalbench.reports.values import printable


class Cell(NamedTuple):
    """A table's cell holds text, which may be bold and may have a note."""

    text: str
    note: str = ""
    strong: bool = False


class Heading(NamedTuple):
    """A heading opens a section. Level 1 is the title."""

    text: str
    level: int = 2


class Paragraph(NamedTuple):
    """A paragraph holds running text, or one finding."""

    text: str
    lead: str = ""
    """Words in bold, before the text."""
    tone: Literal["", "good", "bad", "even", "caution"] = ""
    """Set for a finding, which stands out on the page."""


class Bullets(NamedTuple):
    """These items are shown as a bulleted list."""

    items: Sequence[str]


class Table(NamedTuple):
    """A table has columns of text, followed by columns of numbers."""

    head: Sequence[str]
    rows: Sequence[Sequence[str | Cell]]
    text_columns: int = 1
    """The columns after these hold numbers."""


class Chart(NamedTuple):
    """A chart is drawn on the HTML page. Markdown shows the blocks in `instead`."""

    draw: Callable[[], str]
    instead: Sequence[Heading | Paragraph | Table] = ()


Block = Heading | Paragraph | Bullets | Table | Chart

# An underscore within a word marks nothing, and a bare address would become a link.
_MARKUP = r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//)|(?<=www)\.|^[-+=](?![\d.])"


def escape(text: str) -> str:
    text = printable(text).strip()
    text = text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
    text = re.sub(_MARKUP, r"\\\g<0>", text)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", text)  # Else it would start a list.


def markdown(blocks: Iterable[Block]) -> str:
    return "\n\n".join(filter(None, map(_block, blocks))) + "\n"


def _block(block: Block) -> str:
    if isinstance(block, Heading):
        return f"{'#' * block.level} {escape(block.text)}"
    if isinstance(block, Paragraph):
        return (f"**{escape(block.lead)}** " if block.lead else "") + escape(block.text)
    if isinstance(block, Bullets):
        return "\n".join(f"- {escape(item)}" for item in block.items)
    if isinstance(block, Chart):
        return markdown(block.instead).strip()
    rows = [[*map(_cell, row)] for row in (block.head, *block.rows)]
    widths = [min(48, max(3, *map(len, column))) for column in zip(*rows, strict=True)]
    is_text = [index < block.text_columns for index in range(len(widths))]
    rule_ends = ["-" if text else ":" for text in is_text]
    rows.insert(1, [end.rjust(width, "-") for end, width in zip(rule_ends, widths, strict=True)])
    pads = [(str.ljust if text else str.rjust) for text in is_text]
    lines = ((pad(c, w) for pad, c, w in zip(pads, row, widths, strict=True)) for row in rows)
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _cell(cell: str | Cell) -> str:
    text, note, strong = Cell(cell) if isinstance(cell, str) else cell
    return (f"**{escape(text)}**" if strong else escape(text)) + (
        f" ({escape(note)})" if note else ""
    )
