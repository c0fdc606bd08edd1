"""This module imports a Harbor job. The job's file lists no trials, so each trial's is read."""

import json
from collections import Counter
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent.build import trial_entry
from terminalbench.reports.importers import common
from terminalbench.reports.importers.common import ForeignRun, dig, read
from terminalbench.reports.values import fact, is_number, known, unknown

# The exceptions that void a reward, by who failed. Newer files say so themselves.
_VOIDING = {
    "verifier": """VerifierTimeoutError RewardFileNotFoundError RewardFileEmptyError
        VerifierOutputParseError AddTestsDirError DownloadVerifierDirError""",
    "sandbox": """EnvironmentStartTimeoutError SandboxBuildFailedError AgentSetupTimeoutError
        HealthcheckError SandboxLikelyOutOfMemoryError MemoryLimitExceededError SSHAccessError
        GKEExecStreamClosedError GKEPodNotFoundError RuntimeRequestError VercelScopeError
        ServiceOperationsUnsupportedError""",
    "model": """ApiError ApiRateLimitError ApiInternalServerError ApiOverloadedError
        ApiConnectionClosedError ApiResponseStalledError UnknownApiError NetworkConnectionError
        ApiConnectionError ApiUsageLimitError RateLimitError InternalServerError
        ServiceUnavailableError APIConnectionError APIError Timeout BadRequestError
        UnsupportedModelParametersError UnprocessableEntityError UnsupportedParamsError
        APIResponseValidationError BudgetExceededError AgentAuthenticationError ModelNotFoundError
        ApiProviderResourceNotFoundError AuthenticationError PermissionDeniedError NotFoundError""",
    "harness": "CancelledError DspyImportError MissingExtraError RegradeError",
}
_PARTIES = {name: party for party, names in _VOIDING.items() for name in names.split()}
_OVERRIDES = (
    *("timeout_multiplier", "agent_timeout_multiplier", "verifier_timeout_multiplier"),
    *(f"{who}.{what}_timeout_sec" for who in ("agent", "verifier") for what in ("override", "max")),
    *(f"environment.override_{name}" for name in ("cpus", "memory_mb", "storage_mb", "gpus")),
)


def recognises(folder: Path) -> bool:
    return "n_total_trials" in (read(folder / "result.json") or {})


def read_runs(folder: Path) -> list[ForeignRun]:
    job, config, lock = (
        read(folder / f"{name}.json") or {} for name in ("result", "config", "lock")
    )
    runs: dict[str, ForeignRun] = {}
    found: Counter[tuple[str, str]] = Counter()
    for result in filter(None, map(read, sorted(folder.glob("*/result.json")))):
        group, task = _place(result["config"])
        if group not in runs:
            runs[group] = _run(folder, config, lock, result)
        found[group, task] += 1
        controls = {
            "digest": result.get("task_checksum") and f"harbor-dirhash:{result['task_checksum']}",
            "backend": dig(result, "config", "environment", "type"),
            "verifier_mode": result.get("verifier_environment_mode"),
        }
        runs[group].add(task, _trial(result), controls)

    planned = Counter(map(_place, lock.get("trials", ())))
    missing = job["n_total_trials"] - found.total()
    if missing > 0 and (planned - found).total() == missing:
        for (group, task), attempts in planned.items():
            if group in runs:
                runs[group].pad(task, attempts)
    elif missing > 0 and len(runs) > 1:
        raise UsageError(
            f"{folder}: {missing} trials have no result, and nothing says whose they are. "
            "Finish the job with `harbor job resume`."
        )
    elif missing > 0:
        for run in runs.values():
            run.pad(common.UNNAMED, missing)
    return list(runs.values())


def _place(config: Json) -> tuple[str, str]:
    """A trial's group and task, alike from its own config and from the job's lock."""
    agent, task = config["agent"], config["task"]
    group = [agent.get(name) or None for name in ("name", "import_path", "model_name", "kwargs")]
    name = (task.get("name") or task["path"]).replace("\\", "/").rstrip("/").rpartition("/")[2]
    return json.dumps([*group, task.get("source")], sort_keys=True), name


def _run(folder: Path, job_config: Json, lock: Json, result: Json) -> ForeignRun:
    config, source = result["config"], result.get("source")
    datasets = job_config.get("datasets") or []
    dataset: Json = next((d for d in datasets if len(datasets) == 1 or d.get("name") == source), {})
    selected = any(dataset.get(name) for name in ("task_names", "exclude_task_names", "n_tasks"))
    counting = "Harbor's: a trial with no valid reward has no verdict"
    if policy := config.get("override_error_policy"):
        counting += f", except {json.dumps(policy, sort_keys=True)}"
    facts = {
        "dataset_revision": common.revision(dataset.get("ref") or dataset.get("version")),
        "whole_dataset": known(bool(source) and not selected),
        "overrides": common.overrides({name: dig(config, *name.split(".")) for name in _OVERRIDES}),
        "counting": known(counting),
    }
    if source and not dataset:
        facts["dataset_revision"] = facts["whole_dataset"] = unknown("not in the job's config")
    return ForeignRun(
        id=folder.name,
        harness=f"Harbor {dig(lock, 'harbor', 'version') or ''}".strip(),
        started=lock.get("created_at") or result["started_at"],
        dataset=source or "adhoc",
        facts=facts,
        agent=fact(dig(result, "agent_info", "name"), "Harbor did not record it"),
        model=known(config["agent"].get("model_name")),
    )


def _trial(result: Json) -> Json:
    parts = [result, *(result.get("step_results") or ())]
    raised = [
        part["exception_info"]["exception_type"] for part in parts if part.get("exception_info")
    ]
    voiding = [name for name in raised if name in _PARTIES]
    rewards = dig(result, "verifier_result", "rewards") or {}
    reward = rewards.get("reward", next(iter(rewards.values())) if len(rewards) == 1 else None)

    fault = None
    if not result.get("reward_valid", bool(rewards) and not voiding):
        # Only the type: Harbor's message may quote a request, key and all.
        cause = (voiding or raised or ["No reward was recorded"])[0]
        graded = bool(result.get("verifier"))
        fault = (_PARTIES.get(cause, "verifier" if graded else "harness"), cause)
    elif not is_number(reward):
        fault = ("verifier", f"No one reward among {', '.join(rewards)}")
    costs = [dig(part, "agent_result", "cost_usd") for part in parts if part.get("agent_result")]
    stop = "timeout" if "AgentTimeoutError" in raised else "error" if raised else "completed"
    return trial_entry(
        None if fault else reward == 1,
        None if fault else reward,
        stop_reason=None if fault and stop == "error" else stop,
        fault=fault,
        reason=None if reward == 1 else ", ".join([f"reward {reward}", *raised]),
        cost_usd=sum(costs) if costs and None not in costs else None,
        seconds=common.elapsed(result.get("started_at"), result.get("finished_at")),
    )
