"""This reads a rollout's state, and decides whether a copy of it needs a replay."""

import asyncio
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from terminalbench.api.training.fork.likeness import telling_lines
from terminalbench.api.training.fork.snapshot import ForkError, RunningState, Snapshot
from terminalbench.api.training.rollout import QuietPoint, RecordedAction, Rollout
from terminalbench.sandbox.census import not_ours, take_census
from terminalbench.sandbox.protocol import Change, TracksEntrypoint
from terminalbench.trial.snapshot import ChangedFiles
from terminalbench.trial.terminal import shell_state
from terminalbench.trial.trial import Trial

MAX_COPIED = 2**30
TICK = 0.01
"""A file's time may lag the clock by this much."""


async def capture(rollout: Rollout, seconds: float) -> Snapshot:
    """The rollout must be held, with `seconds` used. The files are read only for a replay."""
    trial, now = rollout.trial, time.time()
    sandbox, task, shell = trial.sandbox, trial.task, None
    if sandbox.facts.starts_service and not isinstance(sandbox, TracksEntrypoint):
        raise ForkError(f"{trial.backend.name} cannot tell which files an entrypoint has made")
    if not rollout.stop_reason and await (terminal := await trial.terminal()).until_prompt():
        shell, lines = await asyncio.gather(
            shell_state.save(terminal, sandbox), sandbox.processes()
        )
    else:
        lines = await sandbox.processes()
    snapshot = Snapshot(
        *(task.id, task.digest, sandbox.facts.image, trial.began, now, trial.progress(seconds)),
        *(rollout.instruction, rollout.observation, rollout.stop_reason, tuple(rollout.actions)),
        rollout.quiet_point,
        shell,
        running=None,
    )
    is_shell_known = not shell.unrestorable if shell else _is_shell_unused(rollout)
    if is_shell_known and _is_shell_alone(rollout, lines):
        rollout.quiet_point = QuietPoint(len(rollout.actions), shell.script if shell else "")
        return replace(snapshot, quiet_point=rollout.quiet_point)
    if not sandbox.facts.tools.loader:
        raise ForkError(f"something runs in it, and {trial.backend.name} cannot check a replay")
    if trial.cast.is_full:
        raise ForkError("something runs in it, and it has printed too much to check a replay")
    census, actions = await take_census(sandbox, has_shell=trial.has_shell), rollout.actions
    files, changes = await read_changes(trial)
    first = rollout.quiet_point.actions if rollout.quiet_point else 0
    if rollout.began_alone and is_shell_known:
        pids = sorted(one.pid for one in census.processes)[rollout.keep_alive.total() :]
        if pids and Counter(lines) >= rollout.keep_alive:
            first += _last_before(pids[0], actions[first:])
    older: frozenset[str] = frozenset()
    if first:
        stamps = await sandbox.stamps([one.path for one in changes if one.kind != "deleted"])
        limit = ((actions[first].began if actions[first:] else now) - TICK) * 1e9
        older = frozenset(path for path, stamp in stamps.items() if stamp.changed < limit)
    idle = now - actions[-1].began - actions[-1].seconds if actions else seconds
    paths, printed = frozenset(one.path for one in changes), telling_lines(trial, actions[first:])
    running = RunningState(census, first, paths, older, printed, idle)
    return replace(snapshot, running=running, files=files)


async def with_files(snapshot: Snapshot, rollout: Rollout) -> Snapshot:
    if snapshot.files:
        return snapshot
    trial, of_entrypoint = rollout.trial, frozenset[str]()
    files, changes = await read_changes(trial)
    if trial.sandbox.facts.starts_service:
        with tempfile.TemporaryFile(dir=trial.directory) as unused:
            later = (await trial.sandbox.changes(unused, 0)).files
        of_entrypoint = frozenset({one.path for one in changes} - {one.path for one in later})
    return replace(snapshot, files=files, entrypoint_files=of_entrypoint)


async def read_changes(trial: Trial) -> tuple[ChangedFiles, tuple[Change, ...]]:
    """They include what the entrypoint made."""
    sandbox = trial.sandbox
    read = sandbox.changes_since_start if isinstance(sandbox, TracksEntrypoint) else sandbox.changes
    with tempfile.TemporaryFile(dir=trial.directory) as archive:
        changes = await read(archive, MAX_COPIED)
        if not changes.archived:
            limit = f"over {MAX_COPIED >> 30} GiB, or were being written"
            why = limit if changes.complete else "too many, or lie too deep"
            raise ForkError(f"its changed files must be copied, but they are {why}")
        return await ChangedFiles.of(changes, archive, trial.began), changes.files


def _is_shell_alone(rollout: Rollout, command_lines: Sequence[str]) -> bool:
    """Whether nothing runs beside it but what a new sandbox has too, and that holds no state."""
    running, trial = Counter(command_lines), rollout.trial
    more = (running - rollout.keep_alive).elements()
    others = not_ours(more, trial.sandbox.facts.tools, has_shell=trial.has_shell)
    return rollout.began_alone and running >= rollout.keep_alive and not others


def _last_before(pid: int, actions: Sequence[RecordedAction]) -> int:
    """The index of the last action that began at a prompt before that process, or 0."""
    earlier = takewhile(lambda one: one.last_pid is not None and one.last_pid < pid, actions)
    return max((number for number, one in enumerate(earlier) if one.at_prompt), default=0)


def _is_shell_unused(rollout: Rollout) -> bool:
    """Whether nothing more will be typed, and the tests do not take the shell's variables."""
    return bool(rollout.stop_reason) and rollout.trial.current.verifier.shell != "agent"
