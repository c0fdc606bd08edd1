"""Episodes on demand, from sandboxes that were started ahead."""

import asyncio
import os
import tempfile
import uuid
import weakref
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Self, TypeVar, Unpack

from terminalbench import __version__
from terminalbench.aio import uninterrupted
from terminalbench.errors import Fault, Party, UsageError, suggest
from terminalbench.library.evaluation import EvalOptions, checked_options
from terminalbench.rl.episode import Episode, EpisodeResult, Observation, Snapshot
from terminalbench.runs.options import SETTABLE, Options
from terminalbench.runs.plan import file_name
from terminalbench.runs.setup import Setup, load_tasks, set_up
from terminalbench.tasks.load import TaskSet
from terminalbench.tasks.task import Task
from terminalbench.trial.snapshot import apply_changes
from terminalbench.trial.trial import AgentInfo, Trial

T = TypeVar("T")

_AGENT = AgentInfo("trainer", __version__)
_FOR_RUNS_ONLY = ("k", "max_cost", "max_trial_cost", "max_retries", "run_id")


class Pool:
    """Use it in `async with`, whose end closes every episode that is still open."""

    def __init__(
        self, tasks: str | os.PathLike[str], *, ready: int = 0, **options: Unpack[EvalOptions]
    ) -> None:
        """`ready` sandboxes are kept started, for the tasks that were reset last."""
        given = checked_options(options)
        for name in given:
            if name in _FOR_RUNS_ONLY or SETTABLE[name].metadata["group"] == "agent":
                raise UsageError(f"{name} is for a run with an agent of ours. Leave it out.")
        self._keeps_logs = "results_dir" in given
        self._options = Options(os.fspath(tasks), "nop", **{"keep_changes_mb": 0, **given})
        self._loaded: TaskSet = load_tasks(self._options)
        self._tasks = {task.id: task for task in self._loaded.tasks}
        self._ready = ready
        self._waiting: list[tuple[str, asyncio.Task[Episode]]] = []
        """Oldest first."""
        self._discarding: set[asyncio.Task[None]] = set()
        self._episodes: weakref.WeakSet[Episode] = weakref.WeakSet()
        self._stack = AsyncExitStack()
        self._setup: Setup | None = None

    @property
    def task_ids(self) -> tuple[str, ...]:
        return tuple(self._tasks)

    async def __aenter__(self) -> Self:
        self._setup = await self._stack.enter_async_context(set_up(self._options, self._loaded))
        # More at once would only make each of them late.
        self._starting = asyncio.Semaphore(self._setup.concurrency)
        self._folder = Path(
            os.path.abspath(os.path.expanduser(self._options.results_dir))
            if self._keeps_logs
            else self._stack.enter_context(tempfile.TemporaryDirectory(prefix="tbench-"))
        )
        return self

    async def __aexit__(self, *_: object) -> None:
        self._setup = None
        await uninterrupted(self._close())

    async def prepare(self, task_id: str, count: int = 1) -> None:
        """Start sandboxes for the next `count` resets of a task, and wait for them."""
        task = self._task(task_id)
        await asyncio.shield(asyncio.gather(*(self._start_ahead(task) for _ in range(count))))

    async def reset(self, start: str | Snapshot) -> Episode:
        """An episode of that task, or with that snapshot's files. Its clock starts now."""
        task = self._task(start.task_id if isinstance(start, Snapshot) else start)
        if isinstance(start, Snapshot) and start.task_digest != task.digest:
            raise UsageError(f"{task.id} has changed since this snapshot was taken.")
        episode = await self._take(task)
        trial = episode._trial
        try:
            if isinstance(start, Snapshot):
                trial.note_action()
                await apply_changes(trial.sandbox, start.deleted, start.archive)
        except BaseException:
            await episode.close()
            raise
        if len(self._waiting) == self._ready > 0 and task.id not in dict(self._waiting):
            self._discard(self._waiting.pop(0)[1])
        if len(self._waiting) < self._ready:
            self._start_ahead(task)
        trial.restart_clock()
        return episode

    async def reset_batch(self, starts: Iterable[str | Snapshot]) -> "Batch":
        """All of them, or none."""
        resets = [asyncio.create_task(self.reset(start)) for start in starts]
        try:
            return Batch(await asyncio.gather(*resets))
        except BaseException:
            for reset in resets:
                self._discard(reset)
            raise

    def _task(self, task_id: str) -> Task:
        if self._setup is None:
            raise UsageError("The pool is not open. Use it in `async with`.")
        if task_id not in self._tasks:
            raise UsageError(f"The pool has no task {task_id!r}.{suggest(task_id, self._tasks)}")
        return self._tasks[task_id]

    async def _take(self, task: Task) -> Episode:
        while entry := next((each for each in self._waiting if each[0] == task.id), None):
            self._waiting.remove(entry)
            with suppress(Fault):  # It may have died while it waited.
                episode = await entry[1]
                try:
                    episode.observation = await episode._trial.step([])
                    if not episode.observation.shell_exited:
                        return episode
                except BaseException:
                    await episode.close()
                    raise
                await episode.close()
        return await self._start(task)

    def _start_ahead(self, task: Task) -> asyncio.Task[Episode]:
        self._waiting.append((task.id, asyncio.create_task(self._start(task))))
        return self._waiting[-1][1]

    async def _start(self, task: Task) -> Episode:
        setup = self._setup
        assert setup
        folder = self._folder / file_name(task.id) / uuid.uuid4().hex[:12]
        trial = Trial(task, setup.backends.by_task[task.id], folder, _AGENT, setup.settings)
        unseen = Observation("", None, shell_exited=False)
        episode = Episode(trial, unseen, self.reset, keeps_logs=self._keeps_logs)
        self._episodes.add(episode)
        try:
            async with self._starting:
                await trial.reset()
                trial.hold_clock()
                episode.observation = await trial.step([])
        except BaseException as error:
            await episode.close()
            if isinstance(error, OSError):
                raise Fault.from_os_error(
                    Party.HARNESS, "The episode did not start", error
                ) from None
            raise
        return episode

    def _discard(self, starting: asyncio.Task[Episode]) -> None:
        async def discard() -> None:
            [episode] = await asyncio.gather(starting, return_exceptions=True)
            if isinstance(episode, Episode):
                await episode.close()

        starting.cancel()
        self._discarding.add(task := asyncio.create_task(discard()))
        task.add_done_callback(self._discarding.discard)

    async def _close(self) -> None:
        async with self._stack:
            while self._waiting:
                self._discard(self._waiting.pop()[1])
            await asyncio.gather(*self._discarding, *(each.close() for each in self._episodes))


class Batch:
    """Episodes in lockstep. One that meets a `Fault` gives that from then on, in its place."""

    def __init__(self, episodes: Sequence[Episode]) -> None:
        self.episodes = tuple(episodes)
        self._faults: dict[Episode, Fault] = {}

    async def step(
        self, keys: Sequence[str | Sequence[str]], *, wait: float = 0
    ) -> list[Observation | Fault]:
        if len(keys) != len(self.episodes):
            raise UsageError(f"The batch has {len(self.episodes)} episodes, not {len(keys)}.")
        pairs = zip(self.episodes, keys, strict=True)
        return await asyncio.gather(
            *(self._try(e, partial(e.step, k, wait=wait)) for e, k in pairs)
        )

    async def finish(self) -> list[EpisodeResult | Fault]:
        return await asyncio.gather(*(self._try(each, each.finish) for each in self.episodes))

    async def _try(self, episode: Episode, work: Callable[[], Awaitable[T]]) -> T | Fault:
        try:
            return self._faults.get(episode) or await work()
        except Fault as fault:
            self._faults[episode] = fault
            return fault
