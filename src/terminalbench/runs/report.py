"""`report.json`."""

import json
from dataclasses import asdict

from terminalbench.publish import publish
from terminalbench.runs.store import RunStore
from terminalbench.runs.tally import Tally


def write_report(store: RunStore) -> None:
    rows = store.ordered_rows()
    report = {
        "format": "terminalbench.report.v0",
        "dataset": store.plan.dataset,
        "counts": asdict(Tally.of(rows, store.total)),
        "trials": [asdict(row) for row in rows],
    }
    publish(store.directory / "report.json", json.dumps(report))
