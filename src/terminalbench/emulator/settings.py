"""What a run of the suite was asked to do."""

import time
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Literal

RESULTS = Path("results")
EXTENSION = "org.terminalbench.suite"
"""Where a report keeps what the protocol has no place for."""


@dataclass(frozen=True)
class Settings:
    scenarios: tuple[str, ...]
    shells: tuple[str, ...] = ("zsh", "bash")
    workloads: tuple[str, ...] = ("all",)
    runs: int | Literal["auto"] = 20
    warmup: int = 3
    settle: float = 2
    reply_timeout: float = 15
    app: str | None = None


def stamped(prefix: str, suffix: str = "") -> Path:
    """A free name in `results/` that tells the time."""
    stem = f"{prefix}-{time.strftime('%Y%m%d-%H%M%S')}"
    paths = (RESULTS / f"{stem}{f'-{n}' * (n > 1)}{suffix}" for n in count(1))
    return next(path for path in paths if not path.exists())
