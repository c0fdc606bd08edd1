"""`summary.md`."""

import re

from terminalbench.publish import publish
from terminalbench.runs.store import RunStore
from terminalbench.runs.tally import Tally


def write_summary(store: RunStore) -> None:
    plan, rows = store.plan, store.ordered_rows()
    tally = Tally.of(rows, store.total)
    accuracy = "-" if tally.accuracy is None else f"{tally.accuracy:.4f}"
    lines = [
        "<!-- terminalbench.summary.v1 -->",
        f"# {_text(plan.dataset['name'])} Evaluation Results",
        "",
        f"**Model:** {_text((plan.model or plan.agent)['name'])}",
        "",
        f"**Total:** {tally.total}",
        f"**Evaluated:** {tally.evaluated}/{tally.total}",
        f"**Error:** {tally.errors}",
        "",
        "## Metrics",
        "",
        "| Metric | Value |",
        "|---|---|",
        f"| accuracy | {accuracy} |",
        f"| accuracy_all | {tally.accuracy_all:.4f} |",
        "",
        f"Passed: {tally}.",
        "",
        "## Attempts that need a look",
        "",
        "| Task | Attempt | Finding |",
        "|---|---|---|",
    ]
    for row in rows:
        findings = [f"flag {flag.kind}: {flag.message}" for flag in row.flags]
        if not row.correct:
            findings.append(
                f"{row.fault.party} fault: {row.reason}" if row.fault else f"{row.reason}"
            )
        lines += (f"| {_text(row.task_id)} | {row.attempt} | {_text(text)} |" for text in findings)
    publish(store.directory / "summary.md", "\n".join(lines) + "\n")


def _text(text: str) -> str:
    return re.sub(r"([\\`*\[\]<>|&])", r"\\\1", " ".join(text.split()))
