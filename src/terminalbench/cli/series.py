"""This says how several runs of one command ended, and compares them."""

import json
import sys
from collections.abc import Sequence

from terminalbench.cli.results import conclude, figures
from terminalbench.core import console
from terminalbench.reports.comparison.compare import NotComparable, compare
from terminalbench.reports.comparison.render import render
from terminalbench.runs.config import RunConfig
from terminalbench.runs.run import RunEnding
from terminalbench.runs.series import subject


def conclude_series(
    endings: Sequence[RunEnding], unrun: Sequence[RunConfig], *, as_json: bool
) -> int:
    codes = []
    for ending in endings:
        if not as_json:
            plan = ending.store.plan
            names = (plan.agent["name"], (plan.model or {}).get("name"))
            print(f"\n{console.one_line(' '.join(filter(None, names)))}")
        codes.append(conclude(ending, as_json=as_json, quiet=as_json))
    if unrun:
        print(f"Not begun: {console.one_line(', '.join(map(subject, unrun)))}", file=sys.stderr)

    comparison = None
    if not unrun and not endings[-1].interrupted:
        try:
            comparison = compare([ending.store.directory for ending in endings])
            if not as_json:
                print("\n" + render(comparison), end="")
        except NotComparable as refusal:
            comparison = refusal.answer
            print(f"\n{refusal}", file=sys.stderr)
    if as_json:
        print(json.dumps({"runs": [*map(figures, endings)], "comparison": comparison}))
    return max(codes)
