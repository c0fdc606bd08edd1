"""The page around the charts."""

from collections.abc import Sequence
from importlib.resources import files

from terminalbench.reports.document import Block, Bullets, Cell, Chart, Heading, Paragraph, Table
from terminalbench.reports.page.markup import Markup, tag

# The policy is a second guard: even markup that slipped in could run and fetch nothing.
_HEAD = """<meta charset="utf-8">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta name="color-scheme" content="light dark">
"""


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
