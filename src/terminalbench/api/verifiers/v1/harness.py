"""This harness asks the model through verifiers, and plays each reply in the task's episode."""

import ssl
from functools import cache
from pathlib import Path
from typing import Any, Literal

import openai
import verifiers.v1 as vf

from terminalbench.agents.terminus2.prompts import EMPTY_REPLY
from terminalbench.agents.terminus2.text_format import TextFormat
from terminalbench.api.training.dialogue import Dialogue
from terminalbench.api.verifiers.v1.taskset import NAME, TerminalState, as_rollout_error
from terminalbench.models.failures import Cause, diagnose
from terminalbench.trial.outcome import StopReason

_trust = cache(ssl.create_default_context)
"""Making one for each rollout would take longer than starting its sandbox."""


class TerminalHarnessConfig(vf.HarnessConfig):  # type: ignore[misc]
    """These are parameters of terminus2, under its names."""

    id: str = NAME
    parser_name: Literal["json", "xml"] = "json"
    prompt_template: Path | None = None
    """A file with `{instruction}` and `{terminal_state}` in it, in place of the first message."""
    max_observation_bytes: int = 10_000
    wait: Literal["duration", "idle"] = "duration"
    """With `idle`, a command's pause ends as soon as the shell is back at its prompt."""


class TerminalHarness(vf.Harness[TerminalHarnessConfig]):  # type: ignore[misc]
    """This is terminus2 without its summaries, so that a rollout is one sequence of tokens."""

    APPENDS_SYSTEM_PROMPT = True
    # These are about verifiers' runtime, in which nothing runs.
    EXECUTES_CODE = NEEDS_CONTAINER = False

    def __init__(self, config: TerminalHarnessConfig) -> None:
        super().__init__(config)
        self._text = TextFormat(
            config.parser_name,
            prompt_template=config.prompt_template,
            max_observation_bytes=config.max_observation_bytes,
        )

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, urls: Any, data: Any
    ) -> Any:
        if not isinstance(trace.state, TerminalState):
            raise vf.HarnessError(f"The harness {NAME} plays only the taskset of that name.")
        dialogue = Dialogue(trace.state.episode, self._text, until_idle=self.config.wait == "idle")
        system = data.system_prompt
        messages: list[Any] = [{"role": "system", "content": system}] if system else []
        # A trainer continues a sequence of tokens only if a reply comes back unchanged. Other
        # servers refuse one that is empty.
        if_empty = "" if ctx.client.type == "train" else EMPTY_REPLY
        direct = openai.DefaultAsyncHttpxClient(trust_env=False, verify=_trust())
        async with openai.AsyncOpenAI(base_url=endpoint, api_key=secret, http_client=direct) as api:
            while not dialogue.done:
                messages.append({"role": "user", "content": dialogue.prompt})
                try:
                    answer = await api.chat.completions.create(model=ctx.model, messages=messages)
                except openai.APIStatusError as error:
                    if _is_ending(trace, error):
                        break
                    raise
                choice = answer.choices[0]
                reply = choice.message.content or ""
                said = choice.message.model_dump(exclude_none=True)
                messages.append(said | {"content": reply or if_empty})
                with as_rollout_error():
                    await dialogue.take(reply, truncated=choice.finish_reason == "length")
        return vf.ProgramResult(exit_code=0, stdout="", stderr="")

    async def cleanup(self, trace: Any, runtime: Any) -> None:
        if isinstance(trace.state, TerminalState) and trace.state.episode:
            episode, trace.state.episode = trace.state.episode, None
            await episode.close()


def _is_ending(trace: Any, error: openai.APIStatusError) -> bool:
    """Whether a limit refused the request. A first prompt that is too long is not the model's."""
    if trace.num_turns and diagnose(error.status_code, error.response.text, ()) is Cause.OVERFLOW:
        trace.stop(StopReason.CONTEXT_LIMIT.value)
    return trace.stop_condition is not None
