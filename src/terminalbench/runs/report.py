"""This writes a run's `report.json` and `summary.md`."""

import os
from collections.abc import Iterator
from itertools import groupby, islice

from terminalbench import __version__
from terminalbench.core.disk_list import DiskList
from terminalbench.core.json_type import Json
from terminalbench.core.publish import publish
from terminalbench.core.settings import Effect
from terminalbench.reports.agent import build
from terminalbench.reports.agent.breakdown import MAX_NAMED_REWARDS, Breakdown, breakdown
from terminalbench.reports.agent.summary import summary
from terminalbench.reports.reading import REPORT_NAME
from terminalbench.reports.values import known, shorten
from terminalbench.runs.plan import PlannedTask
from terminalbench.runs.retry.summary import retry_summary
from terminalbench.runs.rows import Row
from terminalbench.runs.store import RunStore

_REFUSALS_LISTED = 5


def write_report(store: RunStore) -> None:
    plan = store.plan
    if plan.retry:  # It gets no report, so nothing can compare, rank or gate it.
        publish(store.directory / "summary.md", retry_summary(store))
        return
    run: Json = {
        "id": store.directory.absolute().name,
        "timestamp": plan.created,
        "harness": f"terminalbench {__version__}",
        "dataset": plan.dataset["name"] or "tasks",
        "dataset_revision": known(plan.dataset["commit"]),
        "whole_dataset": known(not plan.config.changed(Effect.SELECTION)),
        "overrides": known(dict(_overrides(store))),
        "counting": known(_counting(store)),
        "declared": [],
    }
    tasks = DiskList(_task(store, task) for task in plan.tasks)
    report = build.agent_report(build.OBSERVED, run, _subject(store), tasks)
    publish(store.directory / REPORT_NAME, build.serialise(report))
    publish(store.directory / "summary.md", summary(report))


def run_breakdown(store: RunStore) -> Breakdown:
    """The same as in its summary, also for a run that is under way."""
    by_task = groupby(store.rows.values(), lambda row: row.task_id)
    return breakdown({"id": name, "trials": map(reported_trial, rows)} for name, rows in by_task)


def _counting(store: RunStore) -> str:
    flagged = "fails" if store.plan.config.fail_flagged else "keeps its reward"
    rule = f"a fault has no verdict unless the agent's; a flagged trial {flagged}"
    # A result that has no such list was graded by a version that confirmed no pass.
    is_confirmed = all(row.metrics.limits_hit is not None for row in store.rows.values())
    return f"{rule}; a pass that swayed the tests fails" if is_confirmed else rule


def _subject(store: RunStore) -> Json:
    plan = store.plan
    about = {"agent_version": plan.agent["version"], "prompt_digest": plan.agent["prompt_digest"]}
    settings = {name: value for name, value in about.items() if value}
    # The agent's inputs are known by their content, wherever that came from.
    settings |= plan.config.changed(Effect.SUBJECT) | plan.agent.get("inputs", {})
    settings.pop("mounts", None)  # They are a control.
    return {
        "agent": known(plan.agent["name"]),
        "model": known(plan.model and plan.model["name"]),
        "settings": store.redactor.data(settings),
    }


def _overrides(store: RunStore) -> Iterator[tuple[str, object]]:
    config = store.plan.config
    changed = config.changed(Effect.OVERRIDE)
    if digests := store.plan.agent.get("inputs", {}).get("mounts"):
        changed["mounts"] = digests
    yield from changed.items()
    if timeout := config.harness_params.get("timeout"):
        yield "harness_params.timeout", timeout
    if config.harness_params.get("wait") == "idle":
        yield "harness_params.wait", "idle"
    translations: set[str] = set()
    for row in store.rows.values():
        translations.update(row.conditions.translations or ())
        for name in ("cpus", "memory_mb"):
            if name in row.limits_not_enforced and getattr(row.conditions.declared, name):
                yield name, "not enforced as declared"
    if translations:
        yield "translation", ", ".join(sorted(translations))


def _task(store: RunStore, task: PlannedTask) -> Json:
    trials: list[Json] = []
    conditions: list[Json] = []
    for attempt in range(1, store.plan.k + 1):
        if row := store.rows.get((task.id, attempt)):
            trials.append(reported_trial(row))
            if (seen := _controls(row)) not in conditions[-1:]:
                conditions.append(seen)
        else:
            spent = store.spent_unfinished.get((task.id, attempt), 0)
            trials.append(build.missing_trial() | {"cost_usd": spent})
    planned = [{"digest": known(f"sha256:{task.digest}")}]
    return build.task_entry(task.id, task.category, trials, conditions or planned)


def reported_trial(row: Row) -> Json:
    named = ((name, value) for name, value in row.rewards.items() if name != "reward")
    notes = {
        "raw_reward": row.raw_reward if row.raw_reward != row.reward else None,
        "rewards": dict(islice(named, MAX_NAMED_REWARDS)),
        "failed_test": shorten(row.failed_test or "", 300),
        "taken_from": row.origin and shorten(os.path.basename(row.origin.run)),
        "provider_failures": row.metrics.provider_failures,
        "provider_seconds": row.metrics.provider_seconds,
        "limits_hit": row.limits_hit,
        "limits_not_enforced": row.limits_not_enforced,
        "refused": [refusal.advice for refusal in row.refused[:_REFUSALS_LISTED]],
        "discarded": [build.fault_entry(one.party.value, one.message) for one in row.discarded],
    }
    entry = build.trial_entry(
        row.correct,
        row.reward,
        stop_reason=row.stop_reason,
        fault=(row.fault.party.value, row.fault.message) if row.fault else None,
        reason=row.reason,
        flags=(f"{flag.kind}: {flag.message}" for flag in row.flags),
        cost_usd=row.spent,
        seconds=row.metrics.seconds.total,
    )
    return entry | {name: value for name, value in notes.items() if value}


def _controls(row: Row) -> Json:
    seen = row.conditions
    images = dict.fromkeys(filter(None, [seen.image, *(seen.verifier_images or ())]))
    values = {
        "digest": f"sha256:{row.task_digest}",
        "timeouts": {"agent": seen.agent_timeouts, "verifier": seen.verifier_timeouts},
        "resources": seen.enforced and vars(seen.enforced),
        "network": seen.network_policy or ("public" if seen.network else "none"),
        "image": " + ".join(images),
        "backend": seen.enforced and seen.backend,  # Only a started sandbox says what it lacks.
        # No flag changes it: the task chooses a sandbox of the verifier's own, or the agent's.
        "verifier_mode": "as the task declares",
    }
    return {name: known(value) for name, value in values.items() if value}
