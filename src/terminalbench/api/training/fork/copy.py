"""This brings a new rollout to a snapshot's state, in the cheapest way that is exact."""

import asyncio
import tarfile
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from terminalbench.api.gpu_reservation import NoFreeGpu
from terminalbench.api.training.fork.capture import capture, read_changes, with_files
from terminalbench.api.training.fork.likeness import file_states, part_of
from terminalbench.api.training.fork.replay import Replay
from terminalbench.api.training.fork.snapshot import ForkError, Snapshot
from terminalbench.api.training.rollout import RecordedAction, Rollout, Start
from terminalbench.core.aio import uninterrupted
from terminalbench.core.errors import Fault, Party
from terminalbench.sandbox.protocol import SharesFiles
from terminalbench.trial.snapshot import ChangedFiles, NotRestored
from terminalbench.trial.terminal import shell_state


async def take_snapshot(rollout: Rollout) -> Snapshot:
    async with rollout.held() as seconds, rollout.reading:
        return await with_files(await uninterrupted(capture(rollout, seconds)), rollout)


async def fork(source: Rollout) -> Rollout:
    async with source.held() as seconds:
        try:
            copy = await source.start_another()
        except NoFreeGpu:
            raise ForkError("it needs GPUs of its own, and too few are free") from None
        async with copy.closed_on_error():
            async with source.reading:
                snapshot = await uninterrupted(capture(source, seconds))
                if await uninterrupted(_fork_by_sharing(source, copy, snapshot)):
                    return copy
                snapshot = await with_files(snapshot, source)
            return await restore(snapshot, source.start_another, copy)


async def restore(snapshot: Snapshot, start: Start, copy: Rollout | None = None) -> Rollout:
    copy = copy or await start()
    if snapshot.running:
        with suppress(ForkError):
            return await _restore(snapshot, copy, hurried=True)
        copy = await start()
    return await _restore(snapshot, copy, hurried=False)


async def _restore(snapshot: Snapshot, copy: Rollout, *, hurried: bool) -> Rollout:
    async with copy.closed_on_error():
        if copy.trial.sandbox.facts.image != snapshot.image:
            raise ForkError("the task's image is another than it was then")
        try:
            if snapshot.running:
                await Replay(snapshot, copy, hurried=hurried).run()
            else:
                await _copy_files(snapshot, copy)
        except NotRestored as error:
            raise ForkError(error.message.rstrip(".")) from None
        except tarfile.TarError:
            raise ForkError("the archive of its files is damaged") from None
        await _resume(copy, snapshot)
    return copy


async def _fork_by_sharing(source: Rollout, copy: Rollout, snapshot: Snapshot) -> bool:
    sandbox = source.trial.sandbox
    if snapshot.running or not snapshot.shell or not isinstance(sandbox, SharesFiles):
        return False
    if not await sandbox.share_files(copy.trial.sandbox):
        return False
    terminal = await source.trial.terminal()
    entering = asyncio.create_task(
        shell_state.enter_folder_again(terminal, source.trial.sandbox, snapshot.shell)
    )
    try:
        await _resume(copy, snapshot)
    finally:
        if not await entering:
            await source.suffer(Fault(Party.SANDBOX, "The shell did not answer after a fork."))
    return True


async def _copy_files(snapshot: Snapshot, copy: Rollout) -> None:
    trial, step, files = copy.trial, copy.trial.current, snapshot.files
    assert files
    if step.files or step.setup or trial.sandbox.facts.starts_service:
        own, changes = await read_changes(trial)
        added = [change.path for change in changes if change.kind == "added"]
        files = await asyncio.to_thread(_to_apply, files, own, added, snapshot.entrypoint_files)
    await files.restore(trial.sandbox, trial.task)


def _to_apply(
    files: ChangedFiles, own: ChangedFiles, added: Sequence[str], of_entrypoint: frozenset[str]
) -> ChangedFiles:
    """What turns a sandbox that has made its `own` files as it started into one with `files`."""
    theirs, ours = file_states(files.archive), file_states(own.archive)
    # What both entrypoints made alike is left alone, or it would count as the agent's work.
    alike = {
        path
        for path in of_entrypoint & theirs.keys()
        if theirs[path] == ours.get(path) and theirs[path].kind[0] != tarfile.LNKTYPE
    }
    archive = part_of(files.archive, theirs.keys() - alike) if alike else files.archive
    unwanted = (path for path in added if path not in theirs)
    return replace(files, deleted=(*files.deleted, *unwanted), archive=archive)


async def _resume(copy: Rollout, snapshot: Snapshot) -> None:
    trial, shell = copy.trial, snapshot.shell
    await trial.take_over(snapshot.progress)
    if not snapshot.running:
        trial.began = snapshot.began
        copy.actions = _inherited_actions(snapshot)
    copy.quiet_point = snapshot.quiet_point
    if not snapshot.stop_reason:
        terminal = await trial.terminal()
        if shell and snapshot.running:
            await shell_state.repaint(terminal, trial.sandbox, shell)
        elif shell and (problem := await shell_state.restore(terminal, trial.sandbox, shell)):
            raise ForkError(problem)
        if shell:
            terminal.screen, terminal.shows_wrapper = snapshot.observation.screen, True
    copy.instruction, copy.observation = snapshot.instruction, snapshot.observation
    copy.stop_reason = snapshot.stop_reason
    trial.restart_clock(snapshot.progress.seconds)


def _inherited_actions(snapshot: Snapshot) -> list[RecordedAction]:
    """A replay of the copy must not wait for as long as the snapshot was kept."""
    later = time.time() - snapshot.taken
    # None of their processes is in this sandbox.
    return [replace(one, began=one.began + later, last_pid=0) for one in snapshot.actions]
