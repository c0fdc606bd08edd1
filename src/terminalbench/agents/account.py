"""The sender of model requests reaches a trial's clock, budget and record through this."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING

from terminalbench.agents.replay.trial import ReplayedTrial
from terminalbench.models.model import Reply
from terminalbench.models.usage import Usage
from terminalbench.trial.outcome import StopReason
from terminalbench.trial.trial import Trial

if TYPE_CHECKING:
    from terminalbench.models.request import Request

CUT_OFF = {"cut_off": True, "tokens_estimated": True}
MAX_LOST = 10
"""Times the agent's limit. Beyond that, an outage frees the sandbox for a new try."""


class TrialAccount:
    """This is one step of a trial, as the `Account` that a sender charges."""

    def __init__(self, trial: Trial) -> None:
        self._trial, self._trajectory = trial, trial.trajectory
        self._deadline = trial.deadline
        self.has_cost_limit = trial.settings.max_trial_cost is not None

    @property
    def has_waited_enough(self) -> bool:
        return self._deadline.given_back > MAX_LOST * self._deadline.clock.seconds

    def check_budget(self, under_way: float = 0) -> None:
        self._trial.check_budget(under_way)

    def awaiting_provider(self) -> AbstractContextManager[None]:
        return self._deadline.awaiting_provider()

    def provider_is_alive(self) -> None:
        self._deadline.enforce()

    def excuse(self, since: float, failure: str | None = None, wait: float = 0) -> None:
        self._trial.excuse(since, failure, wait)

    def charge(self, usage: Usage) -> None:
        self._trajectory.charge(usage)

    def cut_off(self, reply: Reply) -> None:
        self._trajectory.add_reply(reply, (), CUT_OFF)

    def note_translation(self, description: str) -> None:
        self._trial.note_translation(description)

    async def stored_reply(self, request: "Request") -> Reply | None:
        trial = self._trial
        return await trial.stored_reply(request) if isinstance(trial, ReplayedTrial) else None

    def end_with_refusal(self, reply: Reply) -> StopReason:
        """Record the model's refusal, or the provider's block, which made no call of the model."""
        if reply.usage.calls:
            self._trajectory.add_reply(reply, ())
        else:
            self._trajectory.add_system(f"The request was blocked. {reply.text}")
        return StopReason.REFUSED
