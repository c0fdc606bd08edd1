"""This module imports an AgentCompass run. An attempt with a fatal issue has no verdict."""

from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent.build import trial_entry
from terminalbench.reports.importers import common
from terminalbench.reports.importers.common import ForeignRun, dig, read
from terminalbench.reports.values import is_number, known, unknown

_PARTIES = {"setup": "sandbox", "evaluate": "verifier"}
_OVERRIDES = (
    *("timeout_multiplier", "run_timeout_multiplier", "evaluation_timeout_multiplier"),
    *("run_timeout_seconds", "evaluation_timeout_seconds"),
)


def recognises(folder: Path) -> bool:
    return (folder / "run_info.json").is_file()


def read_runs(folder: Path) -> list[ForeignRun]:
    info = read(folder / "run_info.json") or {}
    request = info["request"]
    settings = {name: dig(request, "execution", name) for name in _OVERRIDES}
    settings["resources"] = dig(request, "environment", "resources")
    run = ForeignRun(
        id=folder.name,
        harness="AgentCompass",
        started=info.get("started_at") or info["finished_at"],
        dataset=request["benchmark"]["id"],
        facts={
            "dataset_revision": unknown("AgentCompass did not record it"),
            "whole_dataset": known(not dig(request, "benchmark", "params", "sample_ids")),
            "overrides": common.overrides(settings),
            "counting": known("AgentCompass's: only a fatal issue leaves no verdict"),
        },
        agent=known(request["harness"]["id"]),
        model=known(request["model"]["id"]),
    )
    k = dig(request, "execution", "attempts", "k") or 1
    if k > 1 and dig(request, "execution", "attempts", "strategy") == "pass":
        raise UsageError(
            f"{folder}: this run stops each task at its first pass, which biases every rate but "
            f"pass@{k}. Run it with --attempt-strategy avg."
        )
    for path in sorted(folder.glob("details/*/*/task.json")):
        task = read(path) or {}
        name = str(task["task_id"])
        run.categories[name] = task.get("category") or ""
        for number in range(1, k + 1):
            if result := read(path.parent / f"attempt-{number}" / "result.json"):
                plan = dig(info, "resolved_execution_plans", name, "attempts", str(number))
                run.add(name, _trial(result), plan and _controls(plan))
        run.pad(name, k)
    if not run.trials:
        return []
    planned = dig(read(folder / "progress.json"), "total_tasks") or 0
    run.pad(common.UNNAMED, (planned - len(run.trials)) * k)
    return [run]


def _controls(plan: Json) -> Json:
    image = dig(plan, "environment", "setup", "image") or ""
    limits = dig(plan, "environment", "resources")
    return {
        "timeouts": {
            "agent": [plan.get("run_timeout_seconds")],
            "verifier": [plan.get("evaluation_timeout_seconds")],
        },
        "resources": limits and {"requested": limits},
        "network": {
            "agent": plan.get("run_network_policy"),
            "verifier": plan.get("evaluation_network_policy"),
        },
        # A tag may name another image tomorrow.
        "image": "@sha256:" in image and image,
        "backend": dig(plan, "environment", "id"),
        "verifier_mode": plan.get("evaluation_environment_mode"),
    }


def _trial(result: Json) -> Json:
    issues = result.get("issues") or []
    fatal = [issue for issue in issues if issue["severity"] == "fatal"]
    correct = None if fatal else dig(result, "metrics", "correct")
    blamed = fatal or [issue for issue in issues if issue["phase"] == "evaluate"]
    fault = None
    if blamed and not correct:
        fault = (_PARTIES.get(blamed[0]["phase"], "harness"), blamed[0]["code"])
    elif correct is None:
        fault = ("harness", f"status {result.get('status')}")
    return trial_entry(
        correct,
        _reward(result, correct),
        stop_reason="completed" if result.get("status") in ("completed", "eval_error") else "error",
        fault=fault,
        reason=None if correct else ", ".join(issue["code"] for issue in issues),
        cost_usd=dig(result, "artifacts", "raw_result", "agent_result", "cost_usd"),
        seconds=common.elapsed(
            *(dig(result, "trajectory", f"{end}_at") for end in ("started", "finished"))
        ),
    )


def _reward(result: Json, correct: bool | None) -> float | None:
    """The verdict decides: a stored reward is kept only where it agrees."""
    if correct:
        return 1
    stored = dig(result, "meta", "benchmark", "eval_raw_data", "verify_result", "rewards", "reward")
    return stored if correct is False and is_number(stored) and stored != 1 else None
