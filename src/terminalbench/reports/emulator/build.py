"""This module writes an emulator report. Its claims are copied from the registry, never typed."""

from collections.abc import Mapping, Sequence

from terminalbench.core.json_type import Json
from terminalbench.reports.emulator.rules import FACTS, SYNC
from terminalbench.reports.emulator.samples import SampleSummary
from terminalbench.reports.envelope import EMULATOR_SCHEMA, envelope, now
from terminalbench.reports.profiles import profiles
from terminalbench.reports.values import is_known


def result_row(
    profile_id: str,
    summary: SampleSummary,
    *,
    backend: str,
    shell: str | None = None,
    variant: str | None = None,
    keep_samples: bool = False,
    workload_version: str | None = None,
) -> Json:
    """`workload_version` is for a profile that leaves it to the report."""
    profile = profiles()[profile_id]
    dimensions = {"shell": shell, "backend": backend, "variant": variant}
    workload = {
        "status": "known",
        "id": profile.workload_of(variant),
        "version": workload_version or profile.workload_version,
    }
    return {
        "metric": profile.metric,
        "unit": profile.unit,
        **dimensions,
        "median": round(summary.median, 5),
        "p95": round(summary.p95, 5),
        "stddev": round(summary.stddev, 5),
        "runs": len(summary.samples),
        "outliers_removed": len(summary.outliers),
        **({"samples": [round(each, 6) for each in summary.samples]} if keep_samples else {}),
        **({"notes": profile.canonical_note} if profile.canonical_note else {}),
        "measurement": {**profile.contract(), "dimensions": dimensions, "workload": workload},
    }


def emulator_report(
    environment: Mapping[str, Json],
    results: Sequence[Json],
    *,
    meta: Mapping[str, object] | None = None,
    extensions: Mapping[str, object] | None = None,
) -> Json:
    """`environment` has all nine facts. The known ones are repeated in `meta`, and win there."""
    defaults = {
        "timestamp": now(),
        "runner": "terminalbench",
        "os": "unknown",
        "terminal": "unknown",
        "shell": "not-applicable",
        SYNC: "no_reply",
    }
    repeated = {
        name: fact["value"]
        for name, fact in environment.items()
        if is_known(fact) and name != "architecture"
    }
    return {
        **envelope(EMULATOR_SCHEMA),
        "run_context": {"environment": {name: environment[name] for name in FACTS}},
        "meta": {**defaults, **(meta or {}), **repeated},
        "results": list(results),
        **({"extensions": dict(extensions)} if extensions else {}),
    }
