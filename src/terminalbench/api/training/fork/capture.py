"""This reads a rollout's state, and decides whether a copy of it needs a replay."""

import asyncio
import tempfile
import time
from dataclasses import replace
from itertools import takewhile

from terminalbench.api.training.fork.likeness import telling_lines
from terminalbench.api.training.fork.snapshot import ForkError, Running, Snapshot
from terminalbench.api.training.rollout import Rollout
from terminalbench.sandbox.census import not_ours, take_census
from terminalbench.sandbox.protocol import Change
from terminalbench.trial.snapshot import ChangedFiles
from terminalbench.trial.terminal import shell_state
from terminalbench.trial.trial import Trial

MAX_COPIED = 2**30
_TICK = 0.01
"""A file's time may lag the clock by this much."""


async def capture(rollout: Rollout, seconds: float) -> Snapshot:
    """The rollout must be held, with `seconds` used. The files are read only for a replay."""
    trial, now = rollout.trial, time.time()
    sandbox, task, shell = trial.sandbox, trial.task, None
    if not rollout.stop_reason and await (terminal := await trial.terminal()).until_prompt():
        shell, lines = await asyncio.gather(
            shell_state.save(terminal, sandbox), sandbox.processes()
        )
    else:
        lines = await sandbox.processes()
    snapshot = Snapshot(
        *(task.id, task.digest, sandbox.facts.image, trial.began, trial.progress(seconds)),
        *(rollout.instruction, rollout.observation, rollout.stop_reason, tuple(rollout.actions)),
        shell,
        running=None,
    )
    is_shell_known = not shell.unrestorable if shell else _is_shell_unused(rollout)
    if is_shell_known and rollout.began_alone and not not_ours(lines, sandbox.facts.tools):
        return snapshot
    if not sandbox.facts.tools.loader:
        raise ForkError(f"something runs in it, and {trial.backend.name} cannot check a replay")
    census, actions = await take_census(sandbox), rollout.actions
    files, changes = await changed_files(trial)
    first = 0
    if rollout.began_alone and is_shell_known and census.processes:
        oldest = min(process.pid for process in census.processes)
        earlier = takewhile(lambda one: one.last_pid is not None and one.last_pid < oldest, actions)
        first = max((number for number, one in enumerate(earlier) if one.at_prompt), default=0)
    older: frozenset[str] = frozenset()
    if first:
        stamps = await sandbox.stamps([one.path for one in changes if one.kind != "deleted"])
        limit = (actions[first].began - _TICK) * 1e9
        older = frozenset(path for path, stamp in stamps.items() if stamp.changed < limit)
    idle = now - actions[-1].began - actions[-1].seconds if actions else seconds
    paths, printed = frozenset(one.path for one in changes), telling_lines(trial, actions[first:])
    running = Running(census, first, paths, older, printed, idle)
    return replace(snapshot, running=running, files=files)


async def with_files(snapshot: Snapshot, rollout: Rollout) -> Snapshot:
    if snapshot.files:
        return snapshot
    return replace(snapshot, files=(await changed_files(rollout.trial))[0])


async def changed_files(trial: Trial) -> tuple[ChangedFiles, tuple[Change, ...]]:
    with tempfile.TemporaryFile(dir=trial.directory) as archive:
        changes = await trial.sandbox.changes(archive, MAX_COPIED)
        if not changes.archived:
            limit = f"over {MAX_COPIED >> 30} GiB, or were being written"
            why = limit if changes.complete else "too many, or lie too deep"
            raise ForkError(f"its changed files must be copied, but they are {why}")
        return await ChangedFiles.of(changes, archive, trial.began), changes.files


def _is_shell_unused(rollout: Rollout) -> bool:
    """Whether nothing more will be typed, and the tests do not take the shell's variables."""
    return bool(rollout.stop_reason) and rollout.trial.current.verifier.shell != "agent"
