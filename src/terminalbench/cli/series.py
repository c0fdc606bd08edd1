"""This says how several runs of one command ended, and compares those of the same tasks."""

import json
import shlex
import sys
from collections import defaultdict
from collections.abc import Sequence

from terminalbench.cli.results import conclude, figures
from terminalbench.core import console
from terminalbench.core.settings import Effect
from terminalbench.runs.run import RunEnding, run_labels
from terminalbench.runs.scheduler import pending_slots
from terminalbench.runs.series_file import series_of


def conclude_series(endings: Sequence[RunEnding], *, as_json: bool) -> int:
    if len(endings) == 1:
        return conclude(endings[0], as_json=as_json)
    codes, stores = [], [ending.store for ending in endings]
    for ending, label in zip(endings, run_labels(stores), strict=True):
        if not as_json:
            print(f"\n{console.one_line(label)}")
        codes.append(conclude(ending, as_json=as_json, quiet=as_json))

    by_tasks: dict[object, list[RunEnding]] = defaultdict(list)
    for ending in endings:
        plan = ending.store.plan
        by_tasks[plan.options["tasks"], *(task.id for task in plan.tasks)].append(ending)
    # A run that was cut off has mostly its quick attempts.
    groups = [[e for e in group if not (e.interrupted or e.stopped)] for group in by_tasks.values()]
    comparisons = [_compare(group, as_json=as_json) for group in groups if len(group) > 1]
    record = series_of(stores[0])
    if as_json:
        only = comparisons[0] if comparisons and len(by_tasks) == 1 else None
        several = {"comparisons": comparisons} if len(by_tasks) > 1 else {}
        whole = {"runs": [*map(figures, endings)], "comparison": only, **several}
        print(json.dumps(whole | {"experiment": record and str(record.absolute())}))
    else:
        print(f"\nExperiment: {console.harmless(str(record))}")
    if any(any(pending_slots(store)) for store in stores):
        command = f"tbench resume {console.harmless(shlex.quote(str(record)))}"
        print(f"To finish all of its runs: {command}", file=sys.stderr)
    return max(codes)


def _varied(endings: Sequence[RunEnding]) -> list[str]:
    """The conditions in which the runs were asked to differ, which the comparison then names."""
    configs = (ending.store.plan.config for ending in endings)
    given = [config.changed(Effect.OVERRIDE) | {"env": config.env} for config in configs]
    names = dict.fromkeys(name for one in given for name in one)
    return [n for n in names if len({json.dumps(one.get(n), sort_keys=True) for one in given}) > 1]


def _compare(endings: Sequence[RunEnding], *, as_json: bool) -> object:
    from terminalbench.reports.comparison.compare import NotComparable, compare
    from terminalbench.reports.comparison.render import render

    try:
        comparison = compare([one.store.directory for one in endings], vary=_varied(endings))
    except NotComparable as refusal:
        print(f"\n{refusal}", file=sys.stderr)
        return refusal.answer
    if not as_json:
        print("\n" + render(comparison), end="")
    return comparison
