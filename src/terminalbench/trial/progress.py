"""This is how far a trial has come, apart from what its sandbox holds."""

from dataclasses import dataclass

from terminalbench.core.json_type import Json
from terminalbench.trial.outcome import Flag, StepResult
from terminalbench.trial.trajectory import Trajectory


@dataclass(frozen=True)
class Progress:
    """A fork takes this over. It can be pickled."""

    results: tuple[StepResult, ...]
    """Of the steps before the current one."""
    flags: tuple[Flag, ...]
    trajectory: Trajectory
    earlier_trajectory: Json
    """As it was when the current step began."""
    earlier_seconds: float
    seconds: float
    """Of the agent's time for the current step."""
    has_acted: bool
