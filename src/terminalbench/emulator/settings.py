"""The settings say what a run of the suite was asked to do."""

from dataclasses import dataclass
from typing import Literal

EXTENSION = "org.terminalbench.suite"
"""A report keeps what the protocol has no place for under this extension."""


@dataclass(frozen=True)
class SuiteSettings:
    """These settings choose what the suite measures, and how often."""

    scenarios: tuple[str, ...]
    shells: tuple[str, ...] = ("zsh", "bash")
    workloads: tuple[str, ...] = ("all",)
    runs: int | Literal["auto"] = 20
    warmup: int = 3
    settle: float = 2
    reply_timeout: float = 15
    app: str | None = None
