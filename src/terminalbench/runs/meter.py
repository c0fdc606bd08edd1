"""The cost limit of a whole run, applied before each model request."""

from collections.abc import Sequence

from terminalbench.errors import Fault, Party
from terminalbench.models.model import Message, Model, Reply


class MeteredModel:
    """A trial that it cuts off gets no verdict: grading it would blame the agent for our budget."""

    def __init__(self, model: Model, limit: float | None) -> None:
        self._model, self._limit = model, limit
        self.spent = 0.0

    @property
    def name(self) -> str:
        return self._model.name

    @property
    def context_limit(self) -> int | None:
        return self._model.context_limit

    @property
    def priced(self) -> bool:
        return self._model.priced

    @property
    def exhausted(self) -> str | None:
        """A message, once the limit is reached."""
        if self._limit is None or self.spent < self._limit:
            return None
        return f"The run has cost ${self.spent:.4g}, and --max-cost is {self._limit:g}."

    async def load(self) -> None:
        await self._model.load()

    async def complete(self, messages: Sequence[Message]) -> Reply:
        if message := self.exhausted:
            raise Fault(Party.HARNESS, message, stops_run=True)
        reply = await self._model.complete(messages)
        self.spent += reply.usage.cost_usd or 0
        return reply

    async def aclose(self) -> None:
        await self._model.aclose()
