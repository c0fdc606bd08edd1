"""The environment itself. verifiers asks the model, and each reply is a turn of terminus2."""

import asyncio
import logging
import os
import weakref
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any

import verifiers as vf
from datasets import Dataset

from terminalbench.agents.terminus2.params import Terminus2Params
from terminalbench.agents.terminus2.prompts import TEMPLATES
from terminalbench.agents.terminus2.turns import Turns
from terminalbench.errors import Fault, Party, UsageError
from terminalbench.models.model import Reply
from terminalbench.models.usage import Usage
from terminalbench.rl.episode import Episode, EpisodeResult
from terminalbench.rl.pool import Pool
from terminalbench.trial.outcome import StopReason

log = logging.getLogger("verifiers.terminalbench")

RESOLVED = "terminalbench_is_resolved"

_THEIR_STOPS = {
    "max_turns_reached": StopReason.MAX_TURNS,
    "prompt_too_long": StopReason.CONTEXT_LIMIT,
    "timeout_reached": StopReason.TIMEOUT,
}
_DEBUG_TAIL = 2000


@dataclass
class _Rollout:
    episode: Episode
    turns: Turns
    prompt: str = ""


def tests_passed(state: Any) -> float:
    return float(bool(state.get(RESOLVED)))


class TerminalEnv(vf.MultiTurnEnv):  # type: ignore[misc]
    def __init__(self, pool: Pool, max_turns: int) -> None:
        rows = [
            {"question": task.steps[0].instruction, "answer": "", "info": {"task_id": task.id}}
            for task in pool._tasks.values()
        ]
        rubric = vf.Rubric(funcs=[tests_passed])
        super().__init__(dataset=Dataset.from_list(rows), rubric=rubric, max_turns=max_turns)
        self._pool = pool
        self._rollouts: dict[str, _Rollout] = {}
        self._users: set[str] = set()
        self._locks: weakref.WeakKeyDictionary[object, asyncio.Lock] = weakref.WeakKeyDictionary()

    async def setup_state(self, state: Any) -> Any:
        state[RESOLVED] = False
        async with _as_error():
            await self._enter(state["trajectory_id"])
            episode = await self._pool.reset(state["info"]["task_id"])
            turns = Turns(episode._trial, Terminus2Params(), TEMPLATES["json"])
            self._rollouts[state["trajectory_id"]] = _Rollout(episode, turns)
            opening = await episode._act(turns.opening)
        state["prompt"] = [vf.UserMessage(content=opening or "")]
        return state

    async def add_trajectory_step(self, state: Any, trajectory_step: Any) -> None:
        """Commands run here, since verifiers asks for no response to a rollout's last turn."""
        await super().add_trajectory_step(state, trajectory_step)
        rollout = self._rollouts[state["trajectory_id"]]
        episode, reply = rollout.episode, _reply(trajectory_step["response"])

        async def take() -> None:
            rollout.prompt, episode._stop_reason = await rollout.turns.take(reply)

        async with _as_error():
            await episode._act(take)
            if episode.done and len(episode._trial.task.steps) > 1 and await episode.advance():
                rollout.prompt = await episode._act(rollout.turns.opening) or ""

    async def env_response(self, messages: Any, state: Any, **_: object) -> Any:
        return [vf.UserMessage(content=self._rollouts[state["trajectory_id"]].prompt)]

    @vf.stop  # type: ignore[untyped-decorator]
    async def terminal_done(self, state: Any) -> bool:
        rollout = self._rollouts.get(state["trajectory_id"])
        return bool(rollout and rollout.episode.done)

    @vf.cleanup  # type: ignore[untyped-decorator]
    async def run_tests(self, state: Any) -> None:
        """Scoring comes after this, when the sandbox is gone."""
        rollout = self._rollouts.pop(state["trajectory_id"], None)
        try:
            # An empty reply is the model's own doing, and its work so far still counts.
            is_sound = isinstance(state["error"], vf.EmptyModelResponseError | None)
            if rollout and state["is_completed"] and is_sound:
                episode = rollout.episode
                episode._stop_reason = episode._stop_reason or _THEIR_STOPS.get(
                    state["stop_condition"]
                )
                async with _as_error():
                    _note(state, episode.task_id, await episode.finish())
        except vf.Error as error:
            state["error"] = error
            log.error("%s: %s", state["info"]["task_id"], error)
        finally:
            if rollout:
                await rollout.episode.close()
            await self._leave(state["trajectory_id"])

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


def _reply(response: Any) -> Reply:
    message, usage = response.message, response.usage
    tokens = (usage.prompt_tokens, usage.completion_tokens) if usage else ()
    text = message.content if isinstance(message.content, str) else ""
    spent = Usage(*tokens, cost_usd=None, calls=1)  # type: ignore[misc]
    return Reply(text, spent, message.reasoning_content or "", bool(message.is_truncated))


def _note(state: Any, task_id: str, result: EpisodeResult) -> None:
    state[RESOLVED] = result.correct
    state["terminalbench_flags"] = list(result.flags)
    if os.environ.get("TB_DEBUG") == "1":
        found = dict(result.tests) or result.output[-_DEBUG_TAIL:]
        log.warning("%s: reward %g, tests: %r", task_id, result.reward, found)
