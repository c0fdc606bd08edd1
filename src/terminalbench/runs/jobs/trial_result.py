"""This describes one attempt as the `result.json` of a trial of Harbor's."""

import uuid
from dataclasses import astuple
from datetime import datetime, timedelta
from itertools import accumulate, pairwise
from pathlib import Path

from terminalbench.core.errors import Party
from terminalbench.core.json_type import Json
from terminalbench.runs.plan import Plan, PlannedTask
from terminalbench.runs.rows import Row
from terminalbench.runs.store import RunStore
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.record import Seconds, blame_json

# Harbor goes by an exception's name to say whether a reward counts. Here only the agent's does.
_FAULTS = {
    Party.AGENT: "NonZeroAgentExitCodeError",
    Party.VERIFIER: "RewardFileNotFoundError",
    Party.TASK: "SandboxBuildFailedError",
    Party.SANDBOX: "RuntimeRequestError",
    Party.MODEL: "ApiError",
    Party.HARNESS: "CancelledError",
}
_ENDINGS = {
    StopReason.TIMEOUT: "AgentTimeoutError",
    StopReason.CONTEXT_LIMIT: "ContextLengthExceededError",
    StopReason.REFUSED: "AgentSafetyRefusalError",
    StopReason.ERROR: "NonZeroAgentExitCodeError",
}
_PHASES = ("environment_setup", "agent_setup", "agent_execution", "verifier")


def trial_result(
    store: RunStore, task: PlannedTask, attempt: int, config: Json, started: str
) -> Json:
    row = store.rows.get((task.id, attempt))
    timings = _timings(started, row.metrics.seconds if row else Seconds())
    rewards = _rewards(row) if row and row.correct is not None else None
    return {
        "id": str(uuid.uuid4()),
        "task_name": task.id,
        "trial_name": config["trial_name"],
        "trial_uri": Path(config["trials_dir"], config["trial_name"]).as_uri(),
        "task_id": {"path": config["task"]["path"]},
        "source": config["task"]["source"],
        "task_checksum": f"terminalbench-{row.task_digest if row else task.digest}",
        "config": config,
        "agent_info": _agent_info(store.plan),
        "agent_result": row and _agent_result(row),
        "verifier_result": rewards and {"rewards": rewards},
        "reward_valid": rewards is not None,
        "exception_info": _exception(row, timings["finished_at"]),
        **timings,
    }


def _rewards(row: Row) -> dict[str, float]:
    ours = {"reward": row.reward or 0.0, "raw_reward": row.raw_reward or 0.0}
    return ours | {name: value for name, value in row.rewards.items() if name not in ours}


def _agent_info(plan: Plan) -> Json:
    provider, _, name = (plan.options["model"] or "").partition("/")
    model = {"name": name, "provider": provider} if name else {"name": provider}
    version = plan.agent["version"] or "unknown"
    return {
        "name": plan.agent["name"],
        "version": version,
        "model_info": model if provider else None,
    }


def _agent_result(row: Row) -> Json:
    return {
        "n_input_tokens": row.metrics.prompt_tokens,
        "n_cache_tokens": row.metrics.cached_tokens,
        "n_output_tokens": row.metrics.completion_tokens,
        "cost_usd": row.spent,
        "metadata": {
            "attempt": row.attempt,
            "backend": row.conditions.backend,
            "turns": row.metrics.turns,
            "stop_reason": row.stop_reason,
            "fault": blame_json(row.fault),
            "reason": row.reason,
            "flags": [*map(vars, row.flags)],
            "discarded_tries": len(row.discarded),
        },
    }


def _exception(row: Row | None, at: str) -> Json | None:
    if row is None:
        kind, message = _FAULTS[Party.HARNESS], "The run ended before this attempt had a result."
    elif row.fault:
        kind, message = _FAULTS[row.fault.party], f"{row.fault.party} fault: {row.fault.message}"
    elif row.stop_reason in _ENDINGS:
        kind, message = _ENDINGS[row.stop_reason], f"agent stopped: {row.stop_reason}"
    else:
        return None
    described = {"exception_type": kind, "exception_message": message}
    return described | {"exception_traceback": "", "occurred_at": at}


def _timings(started: str, seconds: Seconds) -> Json:
    """A record has the length of each phase, so they are laid end to end."""
    start = datetime.fromisoformat(started)
    offsets = accumulate(astuple(seconds), initial=0.0)
    times = [
        (start + timedelta(seconds=each)).isoformat(timespec="microseconds") for each in offsets
    ]
    spans = ({"started_at": begin, "finished_at": end} for begin, end in pairwise(times))
    whole = {"started_at": times[0], "finished_at": times[-1]}
    return whole | dict(zip(_PHASES, spans, strict=True))
