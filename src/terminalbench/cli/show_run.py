"""This chooses one attempt of a run, and gives that or the whole run as text."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator

from terminalbench.cli.results import score_lines, why
from terminalbench.core.console import harmless, one_line
from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.json_type import Json
from terminalbench.reports.numbers import count, percent_range
from terminalbench.runs.reading.attempt_view import attempt_view
from terminalbench.runs.reading.overview import overview
from terminalbench.runs.rows import Slot
from terminalbench.runs.store import RunStore
from terminalbench.tasks.grading import without_escapes

_MAX_TRIALS = 40
_LAST_TURNS = 3
_LINES = 15
_MAX_FILES = 10


def describe_run(store: RunStore, *, in_full: bool) -> Iterator[str]:
    facts, rows = overview(store), store.rows.values()
    subject = " ".join(filter(None, (facts["agent"], facts["model"])))
    yield f"{subject} on {facts['dataset']}: {len(rows)} of {store.total} trials finished"
    yield from score_lines(store, in_full=in_full)
    if facts["interval"]:
        tasks = count(facts["evaluated_tasks"], "task")
        yield f"95% interval across {tasks}: {percent_range(facts['interval'])}"
    yield f"Cost: {_dollars(facts['cost_usd'])}. Time of all trials: {facts['seconds']:.1f} s"
    faults = ", ".join(f"{n} {party}" for party, n in facts["faults"].items())
    yield f"Faults: {faults or 'none'}. Flagged: {facts['flagged']}"
    notable = [row for row in rows if row.flags or not row.correct]
    if not notable:
        return
    yield ""
    shown = notable if in_full else notable[:_MAX_TRIALS]
    for row in shown:
        yield f"{row.outcome:<6}{one_line(row.task_id)} #{row.attempt}  {why(row)}"
    if len(shown) < len(notable):
        yield f"and {len(notable) - len(shown)} more; --all lists them"
    command = shlex.join(["tbench", "show", str(store.directory), notable[0].task_id])
    yield f"\nTo see one: {command}"


def describe_attempt(store: RunStore, slot: Slot, *, in_full: bool) -> Iterator[str]:
    told = attempt_view(store, slot, is_running=slot not in store.rows and store.is_being_written())
    if told is None:
        raise UsageError(f"Attempt {slot[1]} at {slot[0]} has not begun.")
    lines = None if in_full else _LINES
    reward = "" if told["reward"] is None else f", reward {told['reward']:g}"
    yield f"{slot[0]} #{slot[1]}: {told['outcome']}{reward}"
    yield from map(_block, told["reasons"])
    if origin := told["origin"]:
        yield f"Taken over from attempt {origin['attempt']} of the run {origin['id']}"
    if store.plan.k > 1:
        rows = (store.rows.get((slot[0], n)) for n in range(1, store.plan.k + 1))
        yield "Attempts: " + ", ".join(f"#{row.attempt} {row.outcome}" for row in rows if row)
    yield f"\nInstruction\n{_block(told['instruction'])}"

    yield "\nTests"
    others = [test for test in told["tests"] if test["state"] != "passed"]
    yield from (f"  {test['state']}  {test['name']}" for test in others[:lines])
    if states := Counter(test["state"] for test in told["tests"]):
        yield "  " + ", ".join(f"{n} {state}" for state, n in states.items())
    silence = "They have given no verdict." if told["reward"] is None else "They printed nothing."
    yield _block(told["output"] or silence, lines)

    turns = [turn for turn in told["turns"] if turn["number"]]
    for turn in turns if in_full else turns[-_LAST_TURNS:]:
        aside = f", in the conversation {turn['conversation']}" if turn["conversation"] else ""
        if turn["replayed"]:
            aside += ", replayed"
        yield f"\nTurn {turn['number']} of {len(turns)}{aside}"
        yield from (_block(turn[part], lines) for part in ("reasoning", "message") if turn[part])
        for call in turn["calls"]:
            text = call["text"] if call["name"] == "keys" else f"{call['name']} {call['text']}"
            yield _block(text or "(waits)", lines, "  > ")
            if call["result"]:
                yield _block(call["result"], lines, "  | ")
        only_claims = [call["name"] for call in turn["calls"]] == ["mark_task_complete"]
        if turn["screen"] and (in_full or not only_claims):
            yield _block(turn["screen"], lines, "  | ")
        if turn["timed_out"]:
            yield f"  The time ran out after {turn['terminal_seconds']:.1f} s of this."

    yield from _changes(told["changes"], in_full)
    if metrics := told["metrics"]:
        phases = ", ".join(f"{name} {value:.1f} s" for name, value in metrics["seconds"].items())
        tokens = f"{metrics['prompt_tokens']:,} in, {metrics['completion_tokens']:,} out"
        yield f"\nTime: {phases}\nTokens: {tokens}. Cost: {_dollars(metrics['cost_usd'])}"
    if not in_full:
        yield "\n--all shows every turn and line, and `tbench view` has a replay."


def _changes(changes: Json | None, in_full: bool) -> Iterator[str]:
    if changes is None:
        yield "\nFiles changed: not recorded"
        return
    yield f"\nFiles changed: {'' if changes['complete'] else 'at least '}{changes['total']}"
    own = [file for file in changes["files"] if not file["minor"]]
    for file in changes["files"] if in_full else own[:_MAX_FILES]:
        yield f"  {file['kind']} {file['path']}" + (f" ({file['note']})" if file["note"] else "")
        diff = file["diff"] if in_full else file["diff"][: 2 * _LINES]
        yield from (f"    {line}" for line in diff)
        if len(diff) < len(file["diff"]):
            yield f"    ... {len(file['diff']) - len(diff)} more lines"


def _block(text: str, last: int | None = None, margin: str = "  ") -> str:
    lines = harmless(without_escapes(text)).strip("\n").split("\n")
    if last and len(lines) > last:
        lines = [f"... {len(lines) - last} lines before these", *lines[-last:]]
    return textwrap.indent("\n".join(lines), margin, lambda _: True)


def _dollars(cost: float | None) -> str:
    return "unknown" if cost is None else f"${cost:.4f}"


def choose_attempt(store: RunStore, task_id: str, number: int | None) -> Slot:
    """Find a task's attempt. The default is the first that did not pass, or else the first."""
    task_id = task_id.removesuffix("/")  # A shell completes the task's folder with one.
    known = [task.id for task in store.plan.tasks]
    if task_id not in known:
        hint = suggest(task_id, known) or f" `tbench show {store.directory}` lists some."
        raise UsageError(f"{store.directory}: has no task {task_id!r}.{hint}")
    slots = [(task_id, n) for n in range(1, store.plan.k + 1)]
    if number is None:
        failed = (slot for slot in slots if slot in store.rows and not store.rows[slot].correct)
        return next(failed, slots[0])
    if (task_id, number) not in slots:
        raise UsageError(f"--attempt {number}: must be from 1 to {store.plan.k} in this run.")
    return task_id, number
