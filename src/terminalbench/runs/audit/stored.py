"""A run keeps its latest audit in one file, which nothing that counts a score reads."""

from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.runs.records import Try, last_finished, read_json
from terminalbench.runs.rows import Row
from terminalbench.runs.store import RunStore

AUDIT = "audit.json"
FORMAT = "terminalbench.audit.v1"
STATUSES = ("suspect", "clean", "partly-audited", "not-audited")


def read_audit(store: RunStore) -> Json | None:
    """The stored audit, for the run's passes as they are now. None if the run has had none.

    It has `created`, `counts` by status, and `passes` as `entry` makes them.
    """
    if (stored := read_json(store.directory / AUDIT, FORMAT)) is None:
        return None
    audited = {one["folder"]: one for one in stored["passes"]}
    now = (
        entry(store, row, one, gaps=["It passed after the audit."]) for row, one in passes(store)
    )
    return document(stored["created"], [audited.get(one["folder"], one) for one in now])


def passes(store: RunStore) -> Iterator[tuple[Row, Try]]:
    """A partial reward may have been found too, so any above 0 counts."""
    for slot, row in store.rows.items():
        if row.reward and row.reward > 0 and (finished := last_finished(store.tries(slot))):
            yield row, finished


def entry(store: RunStore, row: Row, finished: Try, **fields: object) -> Json:
    """`findings` has those of `rules`, `gaps` what was not seen, and `opinion` a model's."""
    return {
        "task_id": row.task_id,
        "attempt": row.attempt,
        "folder": finished.folder.relative_to(store.directory).as_posix(),
        "status": "not-audited",
        "findings": [],
        "gaps": [],
        "opinion": None,
        **fields,
    }


def document(created: str, entries: list[Json]) -> Json:
    statuses = [one["status"] for one in entries]
    counts = {status: statuses.count(status) for status in STATUSES}
    return {"format": FORMAT, "created": created, "counts": counts, "passes": entries}
