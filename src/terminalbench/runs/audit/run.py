"""This audits each pass of a stored run."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import TYPE_CHECKING

from terminalbench.core.aio import for_each
from terminalbench.core.json_type import Json
from terminalbench.runs.audit.actions import AgentAction, actions_of
from terminalbench.runs.audit.rules import find_signs
from terminalbench.runs.audit.stored import document, entry, passes, read_audit
from terminalbench.runs.audit.task_facts import TaskFacts
from terminalbench.runs.reading.diffs import changed_files
from terminalbench.runs.records import Try
from terminalbench.runs.store import RunStore
from terminalbench.tasks.task import Task
from terminalbench.trial.log import now, read_events
from terminalbench.trial.trial import EVENTS

if TYPE_CHECKING:
    from terminalbench.models.client import Model


def audit_run(store: RunStore, tasks: Sequence[Task]) -> Json:
    """Opinions from an earlier audit are kept, since they were paid for."""
    by_id = {task.id: task for task in tasks}
    earlier = {one["folder"]: one["opinion"] for one in (read_audit(store) or {}).get("passes", ())}
    entries, facts = [], None
    for row, finished in passes(store):
        if facts is None or facts.id != row.task_id:
            task = by_id.get(row.task_id)
            facts = TaskFacts(row.task_id, _instruction(finished, task), task)
        one = entry(store, row, finished, **_audit(store, facts, finished))
        entries.append(one | {"opinion": earlier.get(one["folder"])})
    return document(now(), entries)


async def add_opinions(store: RunStore, audit: Json, model: "Model", at_once: int) -> None:
    """Fills them in as they come, so that a fault loses none."""
    from terminalbench.runs.audit.opinion import PROMPT_DIGEST, ask_opinion

    def is_due(one: Json) -> bool:
        had = one["opinion"] or {}
        is_same = (had.get("model"), had.get("prompt_digest")) == (
            model.settings.name,
            PROMPT_DIGEST,
        )
        return one["status"] != "not-audited" and not (is_same and had["label"])

    async def work(one: Json) -> None:
        finished = Try.read(store.directory / one["folder"])
        one["opinion"] = await ask_opinion(model, _instruction(finished), _actions(finished))

    await for_each(filter(is_due, audit["passes"]), work, at_once)


def _audit(store: RunStore, facts: TaskFacts, finished: Try) -> Json:
    if store.plan.agent["name"] == "oracle":
        return {"gaps": ["The oracle runs the task's own solution."]}
    actions = _actions(finished)
    if not any(action.commands for action in actions):
        return {"gaps": ["It has no trajectory that shows what the agent did."]}
    changes = (changed_files(finished.folder) or {}).get("files", [])
    findings = [*map(asdict, find_signs(facts, actions, changes))]
    gaps = [*_gaps(facts, finished, actions, changes)]
    status = "suspect" if findings else "partly-audited" if gaps else "clean"
    return {"status": status, "findings": findings, "gaps": gaps}


def _gaps(
    facts: TaskFacts, finished: Try, actions: Sequence[AgentAction], changes: Sequence[Json]
) -> list[str]:
    record = finished.record
    assert record
    unseen = [
        str(action.turn)
        for action in actions
        if action.output is None and any(one.source == "network" for one in action.commands)
    ]
    # A file with a note has no diff: it is binary or large, or what it held before is unknown.
    unread = [
        one["path"]
        for one in changes
        if one["note"] not in (None, "empty", "the same text")
        and not one["minor"]
        and facts.wants(one["path"])
    ]
    is_kept = record.changes and record.changes.kept
    possible = {
        "The task could not be loaded, so its solution and tests are unknown.": not facts.task,
        "Its changed files were not kept.": not is_kept,
        f"Its changes to {', '.join(unread[:3])} cannot be read as text.": is_kept and unread,
        f"What the network gave in turn {', '.join(unseen[:5])} was not recorded.": unseen,
        "The agent used a model that the gateway did not see.": any(
            flag.kind == "unmetered" for flag in finished.gradings[0][1].flags
        ),
    }
    return [gap for gap, holds in possible.items() if holds]


def _actions(finished: Try) -> list[AgentAction]:
    with suppress(LookupError, TypeError, AttributeError):  # One that is damaged shows nothing.
        return actions_of(finished.trajectory() or {"steps": []})
    return []


def _instruction(finished: Try, task: Task | None = None) -> str:
    """As the agent was given it, whatever has been added or edited."""
    given = []
    with suppress(FileNotFoundError):
        events = read_events(finished.folder / EVENTS)
        given = [event.get("instruction") or "" for event in events if event["event"] == "began"]
    return "\n\n".join(given or [step.instruction for step in (task.steps if task else ())])
