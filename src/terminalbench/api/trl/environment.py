"""This plays a batch of episodes in lockstep, with the trainer's own model and sampling."""

import asyncio
import logging
import math
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

from terminalbench.agents.terminus2.text_format import TextFormat
from terminalbench.api.training.dialogue import Dialogue
from terminalbench.api.training.episode import Episode, EpisodeResult
from terminalbench.api.training.pool import Pool
from terminalbench.api.trl.tokens import ChatTemplate, TokenSequence
from terminalbench.core.errors import Fault, Party, UsageError, needs_extra
from terminalbench.core.settings import checked_value, count, positive
from terminalbench.trial.outcome import StopReason

log = logging.getLogger(__name__)

T = TypeVar("T")

MAX_BATCHES_WITHOUT_VERDICT = 5
"""In a row. Training would go on with nothing to learn from."""
_AGENT_TIMEOUT = 12 * 3600
"""In lockstep an episode's time goes on the others, so turns and tokens limit it instead."""


@dataclass(frozen=True)
class _BatchSettings:
    """These hold for every rollout of a batch."""

    template: ChatTemplate
    converse: Callable[[Episode], Dialogue]
    system_prompt: str | None
    max_turns: int
    max_prompt_tokens: float


class _Completion:
    """This is one rollout, as TRL is to get it. After a `Fault` it has no verdict."""

    def __init__(self, task_id: str, rules: _BatchSettings) -> None:
        self.task_id, self._rules = task_id, rules
        self.tokens = TokenSequence()
        self.given: list[int] = []
        """The tokens that precede the next reply, if there is to be one."""
        self.result: EpisodeResult | None = None
        self.fault: Fault | None = None
        self._dialogue: Dialogue | None = None
        self._grading: asyncio.Task[EpisodeResult] | None = None
        self._turns = 0

    async def start(self, pool: Pool, episode: Episode | None) -> None:
        rules = self._rules
        self._dialogue = rules.converse(episode or await pool.reset(self.task_id))
        opening = rules.template.opening(self._dialogue.prompt, rules.system_prompt)
        if len(opening) > rules.max_prompt_tokens:
            raise Fault(
                Party.TASK,
                f"Its first prompt has {len(opening)} tokens, which leaves no room for a reply. "
                "Raise max_tokens, or lower max_completion_length.",
            )
        self.given = opening

    async def take(self, reply: list[int], logprobs: list[float] | None) -> None:
        rules, dialogue, template = self._rules, self._dialogue, self._rules.template
        assert dialogue
        self.tokens.add_turn(self.given, reply, logprobs)
        self.given = []
        self._turns += 1
        await dialogue.take(template.text(reply), truncated=not template.is_whole(reply))
        given = template.after(reply, dialogue.prompt)
        if dialogue.done:
            reason = None
        elif self._turns == rules.max_turns:
            reason = StopReason.MAX_TURNS
        elif len(self.tokens.ids) + len(given) > rules.max_prompt_tokens:
            reason = StopReason.CONTEXT_LIMIT
        else:
            self.given = given
            return
        # The tests run while the others go on.
        self._grading = asyncio.create_task(dialogue.episode.finish(reason))

    async def finish(self) -> None:
        self.result = await self._grading if self._grading else None

    async def close(self) -> None:
        if self._grading:
            self._grading.cancel()
            await asyncio.gather(self._grading, return_exceptions=True)
        if self._dialogue:
            await self._dialogue.episode.close()

    async def survive(self, work: Awaitable[None]) -> None:
        try:
            await work
        except Fault as fault:
            if fault.stops_run:
                raise
            self.fault = fault
            log.warning("%s has no verdict. %s fault: %s", self.task_id, fault.party, fault.message)


class TrlEnvironment:
    """This has a `dataset`, a `rollout` and a `reward` for `GRPOTrainer`. Use it in `with`."""

    def __init__(
        self,
        tasks: str | os.PathLike[str],
        *,
        max_turns: int = 20,
        max_tokens: int | None = None,
        max_wait: float = 60,
        until_idle: bool = False,
        text_format: TextFormat | None = None,
        system_prompt: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are a `Pool`'s. docs/trainers.md explains the others."""
        self._max_turns = checked_value(count, max_turns, "max_turns")
        self._max_tokens = (
            None if max_tokens is None else checked_value(count, max_tokens, "max_tokens")
        )
        self._converse = partial(
            Dialogue,
            text_format=text_format,
            until_idle=until_idle,
            max_wait=checked_value(positive, max_wait, "max_wait"),
        )
        self._system_prompt = system_prompt
        self._pool = Pool(tasks, **{"agent_timeout": _AGENT_TIMEOUT, **options})
        self._loop: asyncio.AbstractEventLoop | None = None
        self._batches_without_verdict = 0

    def __enter__(self) -> Self:
        """The episodes live in a thread, since the trainer blocks its own while it samples."""
        with ExitStack() as stack:
            self._loop = loop = asyncio.new_event_loop()
            thread = threading.Thread(target=loop.run_forever, name="terminalbench", daemon=True)
            thread.start()
            stack.callback(setattr, self, "_loop", None)
            stack.callback(loop.close)
            stack.callback(thread.join)
            stack.callback(loop.call_soon_threadsafe, loop.stop)
            self._wait(self._pool.__aenter__())
            stack.callback(lambda: self._wait(self._pool.__aexit__()))
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    @property
    def dataset(self) -> Any:
        """A row for each task. Its `prompt` is the task's id, since TRL passes on nothing else."""
        with needs_extra("trl", "The dataset"):
            from datasets import Dataset
        return Dataset.from_dict({"prompt": list(self._pool.task_ids)})

    def rollout(self, prompts: Sequence[str], trainer: Any) -> dict[str, Any]:
        """The trainer's `rollout_func`: one episode for each prompt."""
        if self._loop is None:
            raise UsageError("The environment is not open. Train within its `with` block.")
        if not all(isinstance(prompt, str) for prompt in prompts):
            raise UsageError("Each prompt must be a task's id. Train on the environment's dataset.")
        rules = self._rules(trainer)
        batch = [_Completion(task_id, rules) for task_id in prompts]
        end = min(rules.template.stop_ids)
        try:
            starts = zip(batch, self._wait(self._reset_all(prompts)), strict=True)
            self._together(each.survive(each.start(self._pool, one)) for each, one in starts)
            while _on_any_rank(trainer, bool(waiting := [each for each in batch if each.given])):
                # All ranks must sample together, also one whose episodes have ended.
                inputs = [each.tokens.ids + each.given for each in waiting] or [[end]]
                replies, logprobs, _ = trainer._generate_single_turn(inputs, None, {}, 1)
                turns = zip(waiting, replies, logprobs or [None] * len(replies), strict=False)
                self._together(each.survive(each.take(*turn)) for each, *turn in turns)
            self._together(each.survive(each.finish()) for each in batch)
        finally:
            self._together(each.close() for each in batch)
        self._require_progress(batch)
        # TRL takes no empty sequence, and no token of this one is trained on.
        unscored = TokenSequence([end], [end], [0], [0.0])
        rows = [each.tokens if each.result else unscored for each in batch]
        return {
            "prompt_ids": [row.prompt_ids for row in rows],
            "completion_ids": [row.completion_ids for row in rows],
            "env_mask": [row.env_mask for row in rows],
            "logprobs": [row.logprobs for row in rows] if trainer.use_vllm else None,
            "episode_result": [each.result for each in batch],
        }

    @staticmethod
    def reward(
        episode_result: Sequence[EpisodeResult | None],
        log_metric: Callable[[str, float], None],
        **_: object,
    ) -> list[float | None]:
        """The trainer's reward function. TRL leaves a None out of its group's mean."""
        log_metric("faults", episode_result.count(None) / len(episode_result))
        return [result.reward if result else None for result in episode_result]

    async def _reset_all(self, task_ids: Sequence[str]) -> Sequence[Episode | None]:
        """A cluster refuses a batch that is too large, where single resets would wait for ever.

        After a fault each must be reset alone, so that it costs only its own rollout.
        """
        try:
            return (await self._pool.reset_batch(task_ids)).episodes
        except Fault:
            return [None] * len(task_ids)

    def _rules(self, trainer: Any) -> _BatchSettings:
        options = {"chat_template": trainer.chat_template, **trainer.chat_template_kwargs}
        template = ChatTemplate(trainer._tokenizer, options, trainer.eos_token_ids)
        sizes = (
            self._max_tokens,
            trainer.use_vllm and trainer.args.vllm_max_model_length,
            getattr(trainer.model.config.get_text_config(), "max_position_embeddings", None),
        )
        if not trainer.args.max_completion_length:
            raise UsageError("Set max_completion_length, which limits each reply.")
        room = min(filter(None, sizes), default=math.inf) - trainer.args.max_completion_length
        return _BatchSettings(template, self._converse, self._system_prompt, self._max_turns, room)

    def _require_progress(self, batch: Sequence[_Completion]) -> None:
        has_verdict = any(each.result for each in batch)
        self._batches_without_verdict = 0 if has_verdict else self._batches_without_verdict + 1
        if self._batches_without_verdict >= MAX_BATCHES_WITHOUT_VERDICT and (
            last := batch[-1].fault
        ):
            said = f"{MAX_BATCHES_WITHOUT_VERDICT} batches in a row had no verdict. {last.message}"
            raise Fault(last.party, said, stops_run=True)

    def _together(self, works: Iterable[Awaitable[None]]) -> None:
        async def gather() -> None:
            # Each runs to its end, so that none is still at work when the batch is closed.
            for outcome in await asyncio.gather(*works, return_exceptions=True):
                if outcome is not None:
                    raise outcome

        self._wait(gather())

    def _wait(self, work: Coroutine[Any, Any, T]) -> T:
        assert self._loop
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # After Ctrl-C.


def _on_any_rank(trainer: Any, is_true: bool) -> bool:
    if trainer.accelerator.num_processes == 1:
        return is_true
    from accelerate.utils import gather_object

    return any(gather_object([is_true]))
