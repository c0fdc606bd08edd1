"""`details/<task id>.json`: all that is known of a task's attempts."""

import json

from terminalbench.publish import publish
from terminalbench.runs.plan import PlannedTask
from terminalbench.runs.records import Json, Try, last_finished
from terminalbench.runs.store import RunStore

FORMAT = "terminalbench.details.v1"

_OF_A_VERDICT = ("task_digest", "reward", "correct", "fault", "reason")


def write_details(store: RunStore, task: PlannedTask) -> None:
    found = (_attempt(store, task.id, number) for number in range(1, store.plan.k + 1))
    attempts = [attempt for attempt in found if attempt]
    verdicts = [attempt["correct"] for attempt in attempts if attempt["correct"] is not None]
    if len(attempts) < store.plan.k:
        status = "interrupted"
    else:
        status = "completed" if len(verdicts) == len(attempts) else "error"
    details = {
        "format": FORMAT,
        "task_id": task.id,
        "category": task.category,
        "correct": any(verdicts) if verdicts else None,
        "status": status,
        "attempts": attempts,
    }
    path = store.details_path(task.id)
    path.parent.mkdir(exist_ok=True)
    # Indenting is several times slower, and of no help in a file too long to read.
    text = json.dumps(details, ensure_ascii=False)
    publish(path, json.dumps(details, ensure_ascii=False, indent=2) if len(text) < 2**18 else text)


def _attempt(store: RunStore, task_id: str, number: int) -> Json | None:
    tries = store.tries((task_id, number))
    last = last_finished(tries)
    if last is None or last.result is None:
        return None
    return {
        "attempt": number,
        **{name: value for name, value in last.result.items() if name != "format"},
        "folder": last.folder.relative_to(store.directory).as_posix(),
        "tries": [_try(one) for one in tries],
        "verdicts": [{name: result[name] for name in _OF_A_VERDICT} for _, result in last.gradings],
        "verifier": last.output(),
        "trajectory": last.trajectory(),
    }


def _try(one: Try) -> Json:
    fault = one.result["fault"] if one.result else None
    status = "finished" if one.result else "interrupted"
    return {"folder": one.folder.name, "status": status, "fault": fault, "cost_usd": one.spent}
