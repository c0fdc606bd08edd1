"""In this environment verifiers asks the model, and each reply is a turn of terminus2."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

import verifiers as vf
from datasets import Dataset

from terminalbench.api.training.dialogue import Dialogue
from terminalbench.api.training.episode import EpisodeResult
from terminalbench.api.training.pool import Pool
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.publish import publish
from terminalbench.sandbox.protocol import BackendContext
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.task import Build, Task
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.terminal.cast import recorded_output
from terminalbench.trial.trial import CAST

log = logging.getLogger("verifiers.terminalbench")

RESOLVED = "terminalbench_is_resolved"

_THEIR_STOPS = {
    "max_turns_reached": StopReason.MAX_TURNS,
    "prompt_too_long": StopReason.CONTEXT_LIMIT,
    "timeout_reached": StopReason.TIMEOUT,
}
_DEBUG_TAIL = 2000


def tests_passed(state: Any) -> float:
    return float(bool(state.get(RESOLVED)))


class MultiTurnTerminalEnv(vf.MultiTurnEnv):  # type: ignore[misc]
    """This is a dataset of terminal tasks as verifiers' `MultiTurnEnv`."""

    def __init__(
        self, pool: Pool, tasks: Sequence[Task], max_turns: int, *, removes_images: bool
    ) -> None:
        rows = [
            {"question": task.steps[0].instruction, "answer": "", "info": {"task_id": task.id}}
            for task in tasks
        ]
        rubric = vf.Rubric(funcs=[tests_passed])
        super().__init__(dataset=Dataset.from_list(rows), rubric=rubric, max_turns=max_turns)
        self._pool, self._tasks, self._removes_images = pool, tasks, removes_images
        self._dialogues: dict[str, Dialogue] = {}
        self._users: set[str] = set()
        self._used_docker: set[str] = set()
        self._locks: weakref.WeakKeyDictionary[object, asyncio.Lock] = weakref.WeakKeyDictionary()

    async def setup_state(self, state: Any) -> Any:
        state[RESOLVED] = False
        async with _as_error():
            await self._enter(state["trajectory_id"])
            episode = await self._pool.reset(state["info"]["task_id"])
        if episode.backend == "docker":
            self._used_docker.add(episode.task_id)
        self._dialogues[state["trajectory_id"]] = dialogue = Dialogue(episode)
        state["prompt"] = [vf.UserMessage(content=dialogue.prompt)]
        return state

    async def add_trajectory_step(self, state: Any, trajectory_step: Any) -> None:
        """Commands run here, since verifiers asks for no response to a rollout's last turn."""
        await super().add_trajectory_step(state, trajectory_step)
        message = trajectory_step["response"].message
        reply = message.content if isinstance(message.content, str) else ""
        dialogue = self._dialogues[state["trajectory_id"]]
        async with _as_error():
            await dialogue.take(reply, truncated=bool(message.is_truncated))

    async def env_response(self, messages: Any, state: Any, **_: object) -> Any:
        return [vf.UserMessage(content=self._dialogues[state["trajectory_id"]].prompt)]

    @vf.stop  # type: ignore[untyped-decorator]
    async def terminal_done(self, state: Any) -> bool:
        dialogue = self._dialogues.get(state["trajectory_id"])
        return bool(dialogue and dialogue.done)

    @vf.cleanup  # type: ignore[untyped-decorator]
    async def run_tests(self, state: Any) -> None:
        """Scoring comes after this, when the sandbox is gone."""
        dialogue = self._dialogues.pop(state["trajectory_id"], None)
        episode = dialogue and dialogue.episode
        try:
            # An empty reply is the model's own doing, and its work so far still counts.
            is_sound = isinstance(state["error"], vf.EmptyModelResponseError | None)
            if episode and state["is_completed"] and is_sound:
                theirs = _THEIR_STOPS.get(state["stop_condition"])
                async with _as_error():
                    _note(state, await episode.finish(theirs))
        except vf.Error as error:
            state["error"] = error
            log.error("%s: %s", state["info"]["task_id"], error)
        finally:
            if episode:
                await episode.close()
                _write_pane_log(episode.directory)
            await self._leave(state["trajectory_id"])

    @vf.teardown  # type: ignore[untyped-decorator]
    async def remove_images(self) -> None:
        if self._removes_images and self._used_docker:
            await _remove_docker_builds(t for t in self._tasks if t.id in self._used_docker)

    async def _enter(self, rollout: str) -> None:
        """The pool is open only while rollouts are, since each `evaluate_sync` has a new loop."""
        async with self._lock():
            if not self._users:
                await self._pool.__aenter__()
            self._users.add(rollout)

    async def _leave(self, rollout: str) -> None:
        async with self._lock():
            if self._users == {rollout}:
                await self._pool.__aexit__()
            self._users.discard(rollout)

    def _lock(self) -> asyncio.Lock:
        return self._locks.setdefault(asyncio.get_running_loop(), asyncio.Lock())


@asynccontextmanager
async def _as_error() -> AsyncIterator[None]:
    """verifiers records its own errors, and may retry those of the infrastructure."""
    try:
        yield
    except Fault as fault:
        kind = vf.SandboxError if fault.party is Party.SANDBOX else vf.Error
        raise kind(f"{fault.party} fault: {fault.message}") from None
    except (UsageError, OSError) as error:
        raise vf.Error(str(error)) from None


async def _remove_docker_builds(tasks: Iterable[Task]) -> None:
    from terminalbench.sandbox.docker.backend import DockerBackend

    backend = await DockerBackend.open(BackendContext())
    try:
        for environment in (each for task in tasks for each in environments(task)):
            if isinstance(environment.image, Build):
                await backend.images.remove_built(environment.image)
    finally:
        await backend.close()


def _write_pane_log(directory: Path) -> None:
    with suppress(OSError):  # Without `runs_dir`, nothing is kept.
        text = recorded_output(directory / CAST)
        (directory / "sessions").mkdir(exist_ok=True)
        publish(directory / "sessions" / "agent.pane.log", text)


def _note(state: Any, result: EpisodeResult) -> None:
    state[RESOLVED] = result.correct
    state["terminalbench_flags"] = [*result.flags]
    state["terminalbench_raw_reward"] = result.raw_reward
    if os.environ.get("TB_DEBUG") == "1":
        found = result.tests or result.output[-_DEBUG_TAIL:]
        log.warning("%s: reward %s, tests: %r", state["info"]["task_id"], result.reward, found)
