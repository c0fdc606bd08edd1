"""A model behind an HTTP API, whose SDK is loaded on first use."""

import asyncio
from collections.abc import Sequence
from typing import TYPE_CHECKING

from terminalbench.models.failures import Cause, Failure
from terminalbench.models.meter import Meter
from terminalbench.models.model import ContextOverflow, Message, Model, Reply, Tool
from terminalbench.models.retries import OUTAGE, Retrier
from terminalbench.models.settings import ModelParams, ModelSettings

if TYPE_CHECKING:
    from terminalbench.models.connection import Connection


def open_model(settings: ModelSettings, meter: Meter | None = None) -> Model:
    return _ApiModel(settings, meter or Meter())


class _ApiModel:
    def __init__(self, settings: ModelSettings, meter: Meter) -> None:
        self.name = settings.name
        self.context_limit: int | None = None
        self.priced = False
        self._settings, self._meter = settings, meter
        self._params = ModelParams.model_validate(settings.params)
        self._retrier = Retrier(settings, self._params)
        self._opening: asyncio.Task[Connection] | None = None

    async def load(self) -> None:
        await self._connection()

    async def complete(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        self._meter.check()
        connection = await self._connection()
        failures: list[Failure] = []
        try:
            reply = await self._retrier.persist(
                lambda name: connection.ask(name, messages, tools), failures
            )
        except Failure as failure:
            if failure.cause is Cause.OVERFLOW:
                raise ContextOverflow(f"The server {failure.detail}.") from None
            raise self._retrier.fault(failures) from None
        except asyncio.CancelledError as cancelled:
            # If this is the agent's deadline, its time went on an outage and not on the task.
            if len(failures) >= OUTAGE:
                raise cancelled from self._retrier.fault(failures)
            raise
        self._meter.charge(reply.usage.cost_usd)
        return reply

    async def aclose(self) -> None:
        if self._opening:
            await (await self._connection()).aclose()

    async def _connection(self) -> "Connection":
        if self._opening is None:
            self._opening = asyncio.create_task(asyncio.to_thread(self._open))
        # Every trial waits for this one task, so none of their deadlines may cancel it.
        return await asyncio.shield(self._opening)

    def _open(self) -> "Connection":
        from terminalbench.models.connection import Connection

        connection = Connection(self._settings, self._params)
        self.context_limit = connection.prices.context_limit
        self.priced = connection.prices.priced
        return connection
