"""This says what came of a retry, in words that cannot be taken for a score."""

from collections.abc import Iterator

from terminalbench.reports.document import Block, Heading, Paragraph, Table, markdown
from terminalbench.reports.numbers import NOTHING, count, dollars
from terminalbench.runs.store import RunStore
from terminalbench.trial.outcome import INEXACT_REPLAY, flag_kinds


def retry_lines(store: RunStore) -> Iterator[str]:
    origin, tally = store.plan.retry, store.count()
    assert origin
    yield (
        f"This is a retry, and no score. It goes on after turn {origin['turn']} of attempt "
        f"{origin['attempt']} at {origin['task']}, by {origin['model']}, in {origin['run']}"
    )
    yield f"Passed from there: {tally.passed} of {count(tally.evaluated, 'attempt')} with a verdict"
    if inexact := sum(INEXACT_REPLAY in flag_kinds(row.flags) for row in store.rows.values()):
        yield f"Went on from another state than the stored one: {inexact}"


def retry_summary(store: RunStore) -> str:
    """Write the text of a retry's `summary.md`."""
    plan = store.plan
    assert plan.model
    rows = [
        (
            str(row.attempt),
            row.outcome,
            "; ".join(row.explanations),
            NOTHING if row.reward is None else f"{row.reward:g}",
            str(row.metrics.calls),
            dollars(row.spent),
        )
        for row in store.rows.values()
    ]
    blocks: list[Block] = [
        Heading(f"A retry of {plan.tasks[0].id}", 1),
        *map(Paragraph, retry_lines(store)),
        Paragraph(plan.model["name"], "Model:"),
        Paragraph(plan.agent["name"], "Agent:"),
        Paragraph(f"{len(rows)} of {count(store.total, 'attempt')}", "Finished:"),
        Table(("Attempt", "Outcome", "Reason", "Reward", "Model calls", "Cost"), rows, 3),
    ]
    return "<!-- terminalbench.retry-summary.v1 -->\n" + markdown(blocks)
