"""This says how a run ended, to a person or a script, and gives its exit code."""

import json
import shlex
import sys
from collections.abc import Collection, Iterator
from itertools import islice

from terminalbench.cli.main import INTERRUPTED
from terminalbench.core import console
from terminalbench.reports.agent.figures import Counts
from terminalbench.reports.numbers import count
from terminalbench.runs.report import run_breakdown
from terminalbench.runs.retry.summary import retry_lines
from terminalbench.runs.rows import Row
from terminalbench.runs.run import RunEnding
from terminalbench.runs.scheduler import pending_slots
from terminalbench.runs.store import RunStore

_ALL_ROWS_UP_TO = 40
_MAX_ROWS = 200
_MAX_CAUSES = 8
_STYLES = {"pass": "green", "fail": "red", "error": "yellow"}


def why(row: Row) -> str:
    return "; ".join(map(console.one_line, row.explanations))


def score_lines(store: RunStore, *, in_full: bool = False) -> Iterator[str]:
    """The accuracy, the rewards and the failures by cause."""
    if store.plan.retry:
        yield from (console.one_line(line, 1000) for line in retry_lines(store))
        return
    tally, parts = store.count(), run_breakdown(store)
    yield f"Accuracy: {tally}"
    if parts.above_zero != tally.passed:
        above = f"{parts.above_zero / tally.total:.1%} of all ({parts.above_zero}/{tally.total})"
        yield f"Reward above 0, as leaderboards count: {above}"
    if parts.reward:
        named = (f"{console.one_line(name, 60)} {m.value:.4g}" for name, m in parts.named.items())
        yield "; ".join([f"Mean reward: {parts.reward.value:.4g}", *named])
    shown = parts.failures if in_full else parts.failures[:_MAX_CAUSES]
    if shown:
        yield "Failures by cause:"
    for group in shown:
        yield f"{group.trials:>5}  " + console.one_line(f"{group.cause}  ({group.places})")
    if rest := parts.failures[len(shown) :]:
        yield f"{sum(group.trials for group in rest):>5}  with {count(len(rest), 'other cause')}"


def figures(ending: RunEnding) -> dict[str, object]:
    """Gather the figures that `--json` prints."""
    store = ending.store
    counts = {name: value for name, value in store.count().to_json().items() if name != "passed"}
    if origin := store.plan.retry:  # No key of a score is at the top, where a script looks for it.
        tally = {name: getattr(store.count(), name) for name in ("total", "evaluated", "passed")}
        counts = {"retry": origin | tally}
    return {"run_dir": str(store.directory.absolute())} | counts


def conclude(ending: RunEnding, *, as_json: bool, quiet: bool = False) -> int:
    """Print how a run ended, and return the exit code.

    With `quiet`, the caller prints the figures.
    """
    store = ending.store
    rows = store.rows.values()
    tally = store.count()
    with console.reader_may_leave():
        if as_json and not quiet:
            print(json.dumps(figures(ending)))
        elif not quiet:
            if sys.stdout.isatty():
                _print_table(rows, store.plan.k)
            _print_totals(store, tally, rows)

    if ending.stopped:
        console.complain(f"The run stopped. {ending.stopped}")
    folder = console.harmless(shlex.quote(str(store.directory)))
    if any(pending_slots(store)):
        opening = "Interrupted. " if ending.interrupted else ""
        print(f"{opening}To finish the rest: tbench resume {folder}", file=sys.stderr)
    elif tally.errors:
        print(f"When the tests are mended: tbench regrade {folder}", file=sys.stderr)
    if not (as_json or quiet) and tally.passed < len(rows):
        print(f"To see why: tbench show {folder}, or tbench view", file=sys.stderr)

    if ending.interrupted:
        return INTERRUPTED
    needed = store.plan.config.fail_under
    if store.plan.retry:
        needed = 0
    elif needed is None:
        needed = 1 if store.plan.dataset["single_spec"] else 0
    return 1 if tally.errors or ending.stopped or (tally.accuracy or 0) < needed else 0


def _print_totals(store: RunStore, tally: Counts, rows: Collection[Row]) -> None:
    print(*score_lines(store), sep="\n")
    if tally.errors:
        unfinished = tally.total - len(rows)
        note = f", of which {unfinished} did not finish" if unfinished else ""
        print(f"No verdict: {tally.errors}{note}")
    if taken := sum(bool(row.origin) for row in rows):
        print(f"Made by earlier runs: {taken} of {tally.total} attempts")
    if shard := store.plan.config.shard:
        print(f"Shard: {shard}. `tbench merge` joins it with the others.")
    if flagged := sum(bool(row.flags) for row in rows):
        print(f"Flagged: {flagged}")
    if discarded := sum(len(row.discarded) for row in rows):
        print(f"Discarded tries: {discarded}")
    if failed := sum(row.metrics.provider_failures or 0 for row in rows):
        lost = sum(row.metrics.provider_seconds or 0 for row in rows)
        print(f"Failures of the provider: {failed}, whose {lost:.1f} s were not the agent's time")
    if translations := {one for row in rows for one in row.conditions.translations or ()}:
        print(f"Translated: {', '.join(sorted(translations))}")
    if store.plan.model:
        read = sum(row.metrics.prompt_tokens for row in rows)
        written = sum(row.metrics.completion_tokens for row in rows)
        cost = "unknown" if store.spent is None else f"${store.spent:.4f}"
        if taken and store.spent is not None:
            cost += f", of which ${store.estimated_cost():.4f} in this run"
        print(f"Tokens: {read:,} in, {written:,} out. Cost: {cost}")
    print(f"Results: {console.harmless(str(store.directory))}")


def _print_table(rows: Collection[Row], k: int) -> None:
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    are_few = len(rows) <= _ALL_ROWS_UP_TO
    shown = [*islice((row for row in rows if are_few or row.flags or not row.correct), _MAX_ROWS)]
    if not shown:
        return
    table = Table(box=None, pad_edge=False)
    table.add_column("Task", overflow="fold", min_width=min(30, max(len(r.task_id) for r in shown)))
    table.add_column("Result", no_wrap=True)
    table.add_column("Reward", justify="right", no_wrap=True)
    table.add_column("Time", justify="right", no_wrap=True)
    table.add_column("Reason", overflow="fold")
    for row in shown:
        table.add_row(
            Text(console.one_line(row.task_id) + (f" #{row.attempt}" if k > 1 else "")),
            Text(row.outcome, _STYLES[row.outcome]),
            "-" if row.reward is None else f"{row.reward:.3g}",
            f"{row.metrics.seconds.total:.1f} s",
            Text(why(row)),
        )
    Console().print(table)
    if left_out := len(rows) - len(shown):
        print(f"{left_out} more trials are in details/.")
    print()
