"""The parameters of `terminus2` have the names that Harbor and AgentCompass use."""

from pathlib import Path
from typing import Any, Literal

from pydantic import AliasChoices, Field, model_validator

from terminalbench.agents.params import Strict

_MODEL_PARAMS = ("temperature", "top_p", "max_tokens", "reasoning_effort")


class Terminus2Params(Strict):
    """These are the `--harness-params` of `terminus2`."""

    max_turns: int = Field(
        default=300, ge=1, validation_alias=AliasChoices("max_turns", "max_episodes")
    )
    """Replies for each step of a task. Bad replies count; summaries do not."""
    timeout: float | None = Field(default=None, gt=0)
    """Seconds, in place of the task's own limit."""
    parser_name: Literal["json", "xml"] = "json"
    prompt_template: Path | None = None
    """A file with `{instruction}` and `{terminal_state}` in it, in place of our first message."""
    enable_summarize: bool = True
    proactive_summarization_threshold: int = Field(default=8000, ge=0)
    """Summarise when fewer tokens than this are free. With 0, only when the server refuses."""
    context_limit: int | None = Field(default=None, gt=0)
    """In tokens, in place of the model's listed size."""
    fallback_context_limit: int | None = Field(default=None, gt=0)
    """For a model that has no listed size."""
    wait: Literal["duration", "idle"] = "duration"
    """With `idle`, a command's pause ends as soon as the shell is back at its prompt."""
    max_observation_bytes: int = Field(default=10_000, ge=100)
    tmux_pane_width: int = Field(default=160, ge=20, le=1000)
    tmux_pane_height: int = Field(default=40, ge=5, le=1000)
    interleaved_thinking: bool = False
    """Send the model's reasoning back to it with each later turn."""

    @model_validator(mode="before")
    @classmethod
    def _name_misplaced_keys(cls, given: Any) -> Any:
        for key in _MODEL_PARAMS:
            if isinstance(given, dict) and key in given:
                raise ValueError(f"{key!r} is a setting of the model: move it to --model-params")
        return given
