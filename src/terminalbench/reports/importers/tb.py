"""This imports a run of `tb`, the first Terminal-Bench harness. Every error is a failure."""

from pathlib import Path

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.build import trial_entry
from terminalbench.reports.importers import common
from terminalbench.reports.importers.common import ForeignRun, dig, read
from terminalbench.reports.values import fact, known, unknown

_PARTIES = {
    "test_timeout": "verifier",
    "parse_error": "verifier",
    "agent_installation_failed": "sandbox",
    "unknown": "harness",
}
_STOPS = {"agent_timeout": "timeout", "context_length_exceeded": "context_limit"}
_OVERRIDES = ("global_timeout_multiplier", "global_agent_timeout_sec", "global_test_timeout_sec")


def recognises(folder: Path) -> bool:
    return (folder / "run_metadata.json").is_file() or "n_resolved" in (
        read(folder / "results.json") or {}
    )


def read_runs(folder: Path) -> list[ForeignRun]:
    metadata, lock = (read(folder / name) or {} for name in ("run_metadata.json", "tb.lock"))
    listed = (read(folder / "results.json") or {}).get("results", [])
    # An interrupted run has trials that the run's own file does not list yet.
    results = [*filter(None, map(read, sorted(folder.glob("*/*/results.json")))), *listed]
    by_name = {(result["task_id"], result["trial_name"]): result for result in results}
    if not by_name:
        return []

    unrecorded = "the run's own files are missing"
    settings = lock.get("run_config")
    run = ForeignRun(
        id=folder.name,
        harness=f"tb {dig(lock, 'harness', 'version') or ''}".strip(),
        started=metadata.get("start_time")
        or min(filter(None, (r.get("trial_started_at") for r in results))),
        dataset=metadata.get("dataset_name")
        or Path(metadata.get("dataset_path") or "").name
        or "tasks",
        facts={
            "dataset_revision": common.revision(metadata.get("dataset_version"))
            if metadata
            else unknown(unrecorded),
            "whole_dataset": _is_whole(metadata, lock),
            "overrides": common.overrides({name: settings.get(name) for name in _OVERRIDES})
            if settings
            else unknown(unrecorded),
            "counting": known("tb's: every error is a failure"),
        },
        agent=fact(metadata.get("agent_name"), unrecorded),
        model=known(metadata.get("model_name")) if metadata else unknown(unrecorded),
    )
    if metadata.get("agent_name") in ("oracle", "nop"):
        run.model = known(None)
    for (task, _), result in sorted(by_name.items()):
        run.add(task, _trial(result), {"backend": "docker", "verifier_mode": "shared"})
    for task in dig(lock, "dataset", "task_ids") or metadata.get("task_ids") or list(run.trials):
        run.pad(task, metadata.get("n_attempts", 1))
    return [run]


def _is_whole(metadata: Json, lock: Json) -> Json:
    if metadata.get("n_tasks") or metadata.get("exclude_task_ids"):
        return known(False)
    # The ids are stored whether or not they were chosen, so only the command line tells.
    arguments = dig(lock, "invocation", "args") or []
    if arguments[:1] != ["run"] or any(word.startswith("--dataset-config") for word in arguments):
        return unknown("the command that chose the tasks is not recorded")
    return known(not any(word.startswith(("-t", "--task-id")) for word in arguments))


def _trial(result: Json) -> Json:
    resolved, mode = result["is_resolved"], result.get("failure_mode") or "unset"
    is_clean = mode in ("unset", "none")
    fault = None
    if resolved is None:
        fault = (_PARTIES.get(mode, "harness" if is_clean else "agent"), f"failure mode {mode}")
    tests = result.get("parser_results") or {}
    failed = [name for name, status in tests.items() if status != "passed"]
    return trial_entry(
        resolved is True,
        None if resolved is None else float(resolved is True),
        stop_reason="completed" if is_clean else _STOPS.get(mode, None if fault else "error"),
        fault=fault,
        reason=f"failed: {', '.join(failed)}" if failed else None,
        seconds=common.elapsed(result.get("trial_started_at"), result.get("trial_ended_at")),
    )
