"""This writes `details/<task id>.json`, which has all that is known of a task's attempts."""

import json
from collections.abc import Iterator

from terminalbench.core.disk_list import DiskList
from terminalbench.core.json_type import Json
from terminalbench.core.publish import publish
from terminalbench.runs.plan import PlannedTask
from terminalbench.runs.records import Try, last_finished
from terminalbench.runs.store import RunStore
from terminalbench.trial.record import blame_json

FORMAT = "terminalbench.details.v1"

_OF_A_VERDICT = ("task_digest", "reward", "correct", "fault", "reason")
_READABLE_BYTES = 2**14


def write_details(store: RunStore, task: PlannedTask) -> None:
    attempts: DiskList[str] = DiskList()
    verdicts = []
    for number in range(1, store.plan.k + 1):
        if attempt := _attempt(store, task.id, number):
            attempts.append(json.dumps(attempt, ensure_ascii=False))
            verdicts.append(attempt["correct"])
    if len(attempts) < store.plan.k:
        status = "interrupted"
    else:
        status = "error" if None in verdicts else "completed"
    head = {
        "format": FORMAT,
        "task_id": task.id,
        "category": task.category,
        "correct": any(verdicts) if set(verdicts) - {None} else None,
        "status": status,
    }
    path = store.details_path(task.id)
    path.parent.mkdir(exist_ok=True)
    publish(path, _serialise(head, attempts))


def _serialise(head: Json, attempts: DiskList[str]) -> Iterator[str]:
    # Indenting is several times slower, and of no help in a file too long to read.
    if attempts.size < _READABLE_BYTES:
        whole = head | {"attempts": [*map(json.loads, attempts)]}
        yield json.dumps(whole, ensure_ascii=False, indent=2)
        return
    yield json.dumps(head, ensure_ascii=False)[:-1] + ', "attempts": ['
    for number, attempt in enumerate(attempts):
        yield (",\n" if number else "\n") + attempt
    yield "\n]}"


def _attempt(store: RunStore, task_id: str, number: int) -> Json | None:
    tries = store.tries((task_id, number))
    last = last_finished(tries)
    if last is None or last.record is None:
        return None
    return {
        "attempt": number,
        **last.record.to_json(),
        "folder": last.folder.relative_to(store.directory).as_posix(),
        "origin": last.origin and {"run": last.origin.run, "attempt": last.origin.attempt},
        "tries": [_try(one) for one in tries],
        "verdicts": [_verdict(record.to_json()) for _, record in last.gradings],
        "verifier": last.output(),
        "trajectory": last.trajectory(),
    }


def _verdict(result: Json) -> Json:
    how = result["conditions"].get("regraded")
    return {name: result[name] for name in _OF_A_VERDICT} | ({"regraded": how} if how else {})


def _try(one: Try) -> Json:
    fault = blame_json(one.record.fault) if one.record else None
    status = "finished" if one.gradings else "interrupted"
    return {"folder": one.folder.name, "status": status, "fault": fault, "cost_usd": one.spent}
