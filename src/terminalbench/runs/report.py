"""A run's `report.json` and `summary.md`."""

from collections.abc import Iterator

from terminalbench import __version__
from terminalbench.core.disk_list import DiskList
from terminalbench.core.publish import publish
from terminalbench.reports.agent import build
from terminalbench.reports.agent.summary import summary
from terminalbench.reports.reading import REPORT_NAME
from terminalbench.reports.values import Json, known
from terminalbench.runs.networks import HOST_OPTIONS
from terminalbench.runs.plan import PlannedTask
from terminalbench.runs.reading.overview import seconds
from terminalbench.runs.records import Row
from terminalbench.runs.store import RunStore

_REFUSALS_LISTED = 5
_SELECTIONS = ("sample_ids", "exclude", "category", "difficulty")
_REPLACEMENTS = ("agent_timeout", "verifier_timeout", "image", "recipe", *HOST_OPTIONS)
_MULTIPLIERS = ("timeout_multiplier", "execute_timeout_multiplier", "verifier_timeout_multiplier")


def write_report(store: RunStore) -> None:
    plan, options = store.plan, store.plan.options
    run: Json = {
        "id": store.directory.absolute().name,
        "timestamp": plan.created,
        "harness": f"terminalbench {__version__}",
        "dataset": plan.dataset["name"] or "tasks",
        "dataset_revision": known(plan.dataset["commit"]),
        "whole_dataset": known(not any(options[name] for name in _SELECTIONS)),
        "overrides": known(dict(_overrides(store))),
        "counting": known(_counting(store)),
        "declared": [],
    }
    tasks = DiskList(_task(store, task) for task in plan.tasks)
    report = build.agent_report(build.OBSERVED, run, _subject(store), tasks)
    publish(store.directory / REPORT_NAME, build.serialise(report))
    publish(store.directory / "summary.md", summary(report))


def _counting(store: RunStore) -> str:
    flagged = "fails" if store.plan.options["fail_flagged"] else "keeps its reward"
    rule = f"a fault has no verdict unless the agent's; a flagged trial {flagged}"
    # A result that has no such list was graded by a version that confirmed no pass.
    is_confirmed = all("limits_hit" in row.metrics for row in store.rows.values())
    return f"{rule}; a pass that swayed the tests fails" if is_confirmed else rule


def _subject(store: RunStore) -> Json:
    plan = store.plan
    settings = {
        "agent_version": plan.agent["version"],
        "prompt_digest": plan.agent["prompt_digest"],
        **{
            name: plan.options[name]
            for name in ("harness_params", "model_params", "max_trial_cost")
        },
    }
    return {
        "agent": known(plan.agent["name"]),
        "model": known(plan.model and plan.model["name"]),
        "settings": store.redactor.data({name: value for name, value in settings.items() if value}),
    }


def _overrides(store: RunStore) -> Iterator[tuple[str, object]]:
    options = store.plan.options
    yield from ((name, options[name]) for name in _REPLACEMENTS if options.get(name))
    yield from ((name, options[name]) for name in _MULTIPLIERS if options[name] not in (None, 1))
    if timeout := options["harness_params"].get("timeout"):
        yield "harness_params.timeout", timeout
    if options["harness_params"].get("wait") == "idle":
        yield "harness_params.wait", "idle"
    if translations := {one for row in store.rows.values() for one in row.translations}:
        yield "translation", ", ".join(sorted(translations))
    for row in store.rows.values():
        declared, enforced = row.conditions["declared"], row.conditions["enforced"]
        for name in ("cpus", "memory_mb"):
            if enforced and declared[name] not in (None, enforced[name]):
                yield name, "not enforced as declared"


def _task(store: RunStore, task: PlannedTask) -> Json:
    trials: list[Json] = []
    conditions: list[Json] = []
    for attempt in range(1, store.plan.k + 1):
        if row := store.rows.get((task.id, attempt)):
            trials.append(_trial(row))
            if (seen := _controls(row)) not in conditions[-1:]:
                conditions.append(seen)
        else:
            spent = store.spent_unfinished.get((task.id, attempt), 0)
            trials.append(build.missing_trial() | {"cost_usd": spent})
    planned = [{"digest": known(f"sha256:{task.digest}")}]
    return build.task_entry(task.id, task.category, trials, conditions or planned)


def _trial(row: Row) -> Json:
    notes = {
        "raw_reward": row.raw_reward if row.raw_reward != row.reward else None,
        "provider_failures": row.provider_failures,
        "provider_seconds": row.provider_failures and row.provider_seconds,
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
        seconds=seconds(row),
    )
    return entry | {name: value for name, value in notes.items() if value}


def _controls(row: Row) -> Json:
    seen = row.conditions
    values = {
        "digest": f"sha256:{row.task_digest}",
        "timeouts": {"agent": seen["agent_timeouts"], "verifier": seen["verifier_timeouts"]},
        "resources": seen["enforced"],
        "network": seen.get("network_policy", "public" if seen["network"] else "none"),
        "image": seen["image"],
        "backend": seen["backend"],
        # No flag changes it: the task chooses a sandbox of the verifier's own, or the agent's.
        "verifier_mode": "as the task declares",
    }
    return {name: known(value) for name, value in values.items() if value}
