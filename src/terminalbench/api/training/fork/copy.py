"""This brings a new rollout to a snapshot's state, in the cheapest way that is exact."""

from contextlib import suppress
from dataclasses import replace

from terminalbench.api.training.fork.capture import capture, changed_files, with_files
from terminalbench.api.training.fork.replay import Replay
from terminalbench.api.training.fork.snapshot import ForkError, Snapshot
from terminalbench.api.training.rollout import Rollout, Start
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
        copy = await source.start_another()
        async with copy.closed_on_error():
            async with source.reading:
                snapshot = await uninterrupted(capture(source, seconds))
                if await uninterrupted(_share_files(source, copy, snapshot)):
                    await _resume(copy, snapshot)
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
        await _resume(copy, snapshot)
    return copy


async def _share_files(source: Rollout, copy: Rollout, snapshot: Snapshot) -> bool:
    sandbox = source.trial.sandbox
    if snapshot.running or not snapshot.shell or not isinstance(sandbox, SharesFiles):
        return False
    if not await sandbox.share_files(copy.trial.sandbox):
        return False
    terminal = await source.trial.terminal()
    if not await shell_state.enter_folder_again(terminal, source.trial.sandbox, snapshot.shell):
        await source.suffer(Fault(Party.SANDBOX, "The shell did not answer after a fork."))
    return True


async def _copy_files(snapshot: Snapshot, copy: Rollout) -> None:
    trial, step = copy.trial, copy.trial.current
    assert snapshot.files
    if step.files or step.setup:  # The agent may have removed what the first step put there.
        _, changes = await changed_files(trial)
        added = tuple(change.path for change in changes if change.kind == "added")
        await ChangedFiles(added, b"", None).restore(trial.sandbox, trial.task)
    await snapshot.files.restore(trial.sandbox, trial.task)


async def _resume(copy: Rollout, snapshot: Snapshot) -> None:
    trial, shell = copy.trial, snapshot.shell
    await trial.take_over(snapshot.progress)
    if not snapshot.running:
        trial.began = snapshot.began
        copy.actions = [replace(one, last_pid=0) for one in snapshot.actions]  # None is here.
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
