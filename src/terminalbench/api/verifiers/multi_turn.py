"""In this environment verifiers asks the model, and each reply is a turn of terminus2."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import verifiers as vf
from datasets import Dataset

from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.agents.terminus2.prompts import TEMPLATES
from terminalbench.agents.terminus2.turns import Turns
from terminalbench.api.training.rollout import Rollout
from terminalbench.api.training.warm_pool import WarmPool
from terminalbench.core.errors import Fault, Party, UsageError
from terminalbench.core.publish import publish
from terminalbench.models.model import Reply
from terminalbench.models.usage import Usage
from terminalbench.sandbox.protocol import BackendContext
from terminalbench.sandbox.requirements import environments
from terminalbench.tasks.task import Build, Task
from terminalbench.trial.outcome import StopReason, flag_kinds
from terminalbench.trial.record import TrialRecord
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


@dataclass
class _Dialogue:
    """This is one rollout, with the prompt that its model is to get next."""

    rollout: Rollout
    turns: Turns
    prompt: str = ""


def tests_passed(state: Any) -> float:
    return float(bool(state.get(RESOLVED)))


class TerminalEnv(vf.MultiTurnEnv):  # type: ignore[misc]
    """This is a dataset of terminal tasks as verifiers' `MultiTurnEnv`."""

    def __init__(self, warm_pool: WarmPool, max_turns: int, *, removes_images: bool) -> None:
        rows = [
            {"question": task.steps[0].instruction, "answer": "", "info": {"task_id": task.id}}
            for task in warm_pool.tasks.values()
        ]
        rubric = vf.Rubric(funcs=[tests_passed])
        super().__init__(dataset=Dataset.from_list(rows), rubric=rubric, max_turns=max_turns)
        self._warm_pool, self._removes_images = warm_pool, removes_images
        self._dialogues: dict[str, _Dialogue] = {}
        self._users: set[str] = set()
        self._used_docker: dict[str, Task] = {}
        self._locks: weakref.WeakKeyDictionary[object, asyncio.Lock] = weakref.WeakKeyDictionary()

    async def setup_state(self, state: Any) -> Any:
        state[RESOLVED] = False
        async with _as_error():
            await self._enter(state["trajectory_id"])
            rollout = await self._warm_pool.take(self._warm_pool.task(state["info"]["task_id"]))
            if rollout.trial.backend.name == "docker":
                self._used_docker[rollout.trial.task.id] = rollout.trial.task
            turns = Turns(rollout.trial, Terminus2Params(), TEMPLATES["json"])
            self._dialogues[state["trajectory_id"]] = _Dialogue(rollout, turns)
            opening = await rollout.act(turns.opening)
        state["prompt"] = [vf.UserMessage(content=opening or "")]
        return state

    async def add_trajectory_step(self, state: Any, trajectory_step: Any) -> None:
        """Commands run here, since verifiers asks for no response to a rollout's last turn."""
        await super().add_trajectory_step(state, trajectory_step)
        dialogue = self._dialogues[state["trajectory_id"]]
        rollout, reply = dialogue.rollout, _reply(trajectory_step["response"])

        async def take() -> None:
            dialogue.prompt, rollout.stop_reason = await dialogue.turns.take(reply)

        async with _as_error():
            await rollout.act(take)
            has_steps = len(rollout.trial.task.steps) > 1
            if rollout.stop_reason and has_steps and await rollout.advance():
                dialogue.prompt = await rollout.act(dialogue.turns.opening) or ""

    async def env_response(self, messages: Any, state: Any, **_: object) -> Any:
        return [vf.UserMessage(content=self._dialogues[state["trajectory_id"]].prompt)]

    @vf.stop  # type: ignore[untyped-decorator]
    async def terminal_done(self, state: Any) -> bool:
        dialogue = self._dialogues.get(state["trajectory_id"])
        return bool(dialogue and dialogue.rollout.stop_reason)

    @vf.cleanup  # type: ignore[untyped-decorator]
    async def run_tests(self, state: Any) -> None:
        """Scoring comes after this, when the sandbox is gone."""
        dialogue = self._dialogues.pop(state["trajectory_id"], None)
        rollout = dialogue and dialogue.rollout
        try:
            # An empty reply is the model's own doing, and its work so far still counts.
            is_sound = isinstance(state["error"], vf.EmptyModelResponseError | None)
            if rollout and state["is_completed"] and is_sound:
                theirs = _THEIR_STOPS.get(state["stop_condition"])
                rollout.stop_reason = rollout.stop_reason or theirs
                async with _as_error():
                    _note(state, await rollout.finish())
        except vf.Error as error:
            state["error"] = error
            log.error("%s: %s", state["info"]["task_id"], error)
        finally:
            if rollout:
                await rollout.close()
                _write_pane_log(rollout.trial.directory)
            await self._leave(state["trajectory_id"])

    @vf.teardown  # type: ignore[untyped-decorator]
    async def remove_images(self) -> None:
        if self._removes_images and self._used_docker:
            await _remove_docker_builds(self._used_docker.values())

    async def _enter(self, rollout: str) -> None:
        """The supply is open only while rollouts are, since each `evaluate_sync` has a new loop."""
        async with self._lock():
            if not self._users:
                await self._warm_pool.open()
            self._users.add(rollout)

    async def _leave(self, rollout: str) -> None:
        async with self._lock():
            if self._users == {rollout}:
                await self._warm_pool.close()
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


def _reply(response: Any) -> Reply:
    message, usage = response.message, response.usage
    tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else ()
    text = message.content if isinstance(message.content, str) else ""
    spent = Usage(*tokens, cost_usd=None, calls=1)  # type: ignore[misc]
    return Reply(text, spent, message.reasoning_content or "", bool(message.is_truncated))


def _write_pane_log(directory: Path) -> None:
    with suppress(OSError):  # Without `runs_dir`, nothing is kept.
        text = recorded_output(directory / CAST)
        (directory / "sessions").mkdir(exist_ok=True)
        publish(directory / "sessions" / "agent.pane.log", text)


def _note(state: Any, ended: TrialRecord) -> None:
    state[RESOLVED] = bool(ended.correct)
    state["terminalbench_flags"] = [*flag_kinds(ended.flags)]
    state["terminalbench_raw_reward"] = ended.raw_reward
    if os.environ.get("TB_DEBUG") == "1":
        found = [step.verdict.tests or step.verdict.output[-_DEBUG_TAIL:] for step in ended.steps]
        log.warning("%s: reward %s, tests: %r", state["info"]["task_id"], ended.reward, found)
