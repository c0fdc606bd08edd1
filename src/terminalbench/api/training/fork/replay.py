"""This does a snapshot's actions again in a new rollout, and checks where they lead.

What ended before the oldest running process began need not repeat exactly: the files that it left
are put right at that point. From there on, the replay must match.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from functools import cached_property

from terminalbench.api.training.fork.capture import TICK, read_changes
from terminalbench.api.training.fork.likeness import (
    FileState,
    file_states,
    first_difference,
    part_of,
    telling_lines,
)
from terminalbench.api.training.fork.snapshot import ForkError, RunningState, Snapshot
from terminalbench.api.training.rollout import RecordedAction, Rollout
from terminalbench.core.likeness import blurred
from terminalbench.sandbox.census import take_census
from terminalbench.tasks.task import Keys, ShellLine
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.snapshot import ChangedFiles
from terminalbench.trial.terminal import shell_state

_IDLE_LOOKS, _BETWEEN_LOOKS, _UNTIL_IDLE = 3, 0.01, 5
_SHORTEST_WAIT = 0.05


class Replay:
    """A hurried replay skips the time in which nothing runs, or only servers wait."""

    def __init__(self, snapshot: Snapshot, rollout: Rollout, *, hurried: bool) -> None:
        assert snapshot.running and snapshot.files
        self._snapshot, self._rollout, self._trial = snapshot, rollout, rollout.trial
        self._running: RunningState = snapshot.running
        self._files: ChangedFiles = snapshot.files
        self._hurried = hurried
        actions, processes = snapshot.actions, self._running.census.processes
        of_task = (actions[0].last_pid or 0) if actions else 0
        self._only_servers = all(one.serves or one.pid <= of_task for one in processes)
        self._early_files: Collection[str] = ()

    async def run(self) -> None:
        """Raises `ForkError` with the first difference."""
        actions, first, before = self._snapshot.actions, self._running.first_action, None
        for number, action in enumerate(actions):
            if before:
                gap = action.began - before.began - before.seconds
                await self._wait(before, gap, action.at_prompt, is_early=number <= first)
            if number == first > 0:
                await self._end_early_part()
            await self._repeat(action, is_early=number < first)
            before = action
        if before:
            at_prompt = self._snapshot.shell is not None
            await self._wait(before, self._running.idle_seconds, at_prompt, is_early=False)
        if first == len(actions) > 0:
            await self._end_early_part()
        if self._snapshot.stop_reason is StopReason.TIMEOUT:
            self._trial.clock.expire()
            await self._trial.deadline.hand_in()
        await self._check()

    async def _repeat(self, action: RecordedAction, *, is_early: bool) -> None:
        rollout = self._rollout
        if action.advances:
            await rollout.advance()
            self._trial.hold_clock()
            return
        longest = action.seconds if action.exit_code is None else _patience(action)
        keys = [
            ShellLine(one.text, longest)
            if isinstance(one, ShellLine)
            else Keys(
                one.text, min(one.pause, longest), one.until_idle or (is_early and self._hurried)
            )
            for one in action.keys
        ]
        seen = await rollout.type(keys)
        rollout.actions[-1] = replace(rollout.actions[-1], keys=action.keys)
        if seen.exit_code != action.exit_code and not is_early:
            ended = f"{seen.exit_code}, not {action.exit_code}"
            raise ForkError(
                f"in a replay, `{action.keys[-1].text[:200]}` had the exit code {ended}"
            )

    async def _wait(
        self, last: RecordedAction, seconds: float, at_prompt: bool, *, is_early: bool
    ) -> None:
        began = time.monotonic()
        if at_prompt:
            await (await self._trial.terminal()).until_prompt(_patience(last) + seconds)
        if not (self._hurried and (is_early or (self._only_servers and at_prompt))):
            await asyncio.sleep(seconds - (time.monotonic() - began))
        elif seconds > _SHORTEST_WAIT or not is_early:
            idle = 0
            while idle < _IDLE_LOOKS and time.monotonic() - began < max(seconds, _UNTIL_IDLE):
                await asyncio.sleep(_BETWEEN_LOOKS)
                idle = 0 if (await self._trial.sandbox.load()).runnable else idle + 1

    async def _end_early_part(self) -> None:
        quiet = self._snapshot.quiet_point
        is_there = quiet and quiet.actions == self._running.first_action
        if quiet and is_there and quiet.shell_script and not self._snapshot.shell:
            # The shell is busy at the end, so it can be compared only now.
            await self._check_shell(quiet.shell_script, ([], []))
        files, changes = await read_changes(self._trial)
        theirs, ours = await asyncio.to_thread(self._beside_original, files)
        self._early_files = {change.path for change in changes if change.kind == "added"}
        older = self._running.older_files & theirs.keys()
        await self._restore({path for path in older if theirs[path] != ours.get(path)})
        await asyncio.sleep(2 * TICK)  # Or they would not count as older in a fork of this one.

    async def _check(self) -> None:
        snapshot, sandbox, wanted = self._snapshot, self._trial.sandbox, self._running.census
        rewards = [result.verdict.rewards for result in self._trial.progress(0).results]
        if rewards != [result.verdict.rewards for result in snapshot.progress.results]:
            raise ForkError("in a replay, an earlier step had another reward")
        census = await take_census(sandbox, has_shell=self._trial.has_shell)
        pids = ([one.pid for one in wanted.processes], [one.pid for one in census.processes])
        theirs, ours = (
            Counter([*(blurred(one.command_line) for one in side.processes), *side.ports])
            for side in (wanted, census)
        )
        if only := [*(theirs - ours), *(ours - theirs)]:
            raise ForkError(f"it and its replay differ in what runs: `{only[0]}`")
        printed = telling_lines(self._trial, self._rollout.actions[self._running.first_action :])
        if line := first_difference(self._running.lines, printed, pids):
            raise ForkError(f"it and its replay differ in their output: `{line}`")
        if snapshot.shell:
            await self._check_shell(snapshot.shell.script, pids)
        await self._check_files(pids)

    async def _check_shell(self, script: str, pids: tuple[list[int], list[int]]) -> None:
        shell = await shell_state.save(await self._trial.terminal(), self._trial.sandbox)
        found = shell.script.splitlines() if shell else []
        if line := first_difference(script.splitlines(), found, pids):
            raise ForkError(f"it and its replay differ in their shell: `{line}`")

    async def _check_files(self, pids: tuple[list[int], list[int]]) -> None:
        files, changes = await read_changes(self._trial)
        theirs, ours = await asyncio.to_thread(self._beside_original, files)
        left_over = sorted(path for path in ours.keys() - theirs if path in self._early_files)
        retimed, differing = set(), set(self._files.deleted) ^ set(files.deleted)
        # The archives also name folders that were there before, and only had a file for a while.
        listed = {change.path for change in changes} | self._running.changed_files
        for path in (listed | (theirs.keys() & ours.keys())).difference(left_over):
            one, other = theirs.get(path), ours.get(path)
            if one == other:
                continue
            if not (one and other and one.kind == other.kind and one.text and other.text):
                differing.add(path)
            elif blurred(one.text) == blurred(other.text):
                retimed.add(path)
            elif first_difference([one.text], [other.text], pids):
                differing.add(path)
        if differing:
            raise ForkError(f"it and its replay differ in {min(differing)}")
        await self._restore(retimed, deleted=tuple(left_over), in_place=True)

    def _beside_original(
        self, files: ChangedFiles
    ) -> tuple[dict[str, FileState], dict[str, FileState]]:
        return self._original_states, file_states(files.archive)

    @cached_property
    def _original_states(self) -> dict[str, FileState]:
        return file_states(self._files.archive)

    async def _restore(
        self, paths: set[str], deleted: tuple[str, ...] = (), *, in_place: bool = False
    ) -> None:
        archive = await asyncio.to_thread(part_of, self._files.archive, paths)
        files = ChangedFiles(deleted, archive, began=None)
        await files.restore(self._trial.sandbox, self._trial.task, in_place=in_place)


def _patience(action: RecordedAction) -> float:
    """How long to wait for what has ended before. A busy machine may be much slower."""
    return 30 + 5 * action.seconds
