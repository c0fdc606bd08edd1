"""This module renders a comparison as text, in each of its formats."""

import json

from terminalbench.core.json_type import Json
from terminalbench.reports.comparison import agent_document, emulator_document
from terminalbench.reports.document import Heading, Paragraph, markdown
from terminalbench.reports.page.html import page
from terminalbench.reports.values import printable


def render(comparison: Json, format: str = "markdown") -> str:
    """Render as markdown, json or html, or as `brief`: the findings alone, in plain lines."""
    if format == "json":
        return json.dumps(comparison, indent=2, allow_nan=False) + "\n"
    kind = agent_document if comparison["kind"] == "agents" else emulator_document
    if format == "brief":
        findings = (b for b in kind.blocks(comparison) if isinstance(b, Paragraph) and b.tone)
        return "".join(printable(f"{each.lead} {each.text}") + "\n" for each in findings)
    write = {"markdown": markdown, "html": page}[format]
    return write([*kind.blocks(comparison)])


def render_refusal(explanation: str) -> str:
    """Render as Markdown why there is no comparison."""
    parts = (" ".join(part.split()) for part in explanation.split("\n\n"))
    return markdown([Heading("Not compared", 1), *map(Paragraph, parts)])
