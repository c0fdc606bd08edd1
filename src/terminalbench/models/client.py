"""A model behind an HTTP API: loading its SDK, retrying, and saying what to fix."""

import asyncio
import random
from collections.abc import Sequence
from typing import TYPE_CHECKING

from terminalbench.errors import Fault, Party
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.model import ContextOverflow, Message, Model, Reply
from terminalbench.models.settings import ModelParams, ModelSettings

if TYPE_CHECKING:
    from terminalbench.models.connection import Connection

MAX_BACKOFF = 60
MAX_RETRY_AFTER = 300
OUTAGE = 2
"""Failures in a row."""
RETRIES_BEFORE_CONTACT = 2
"""An address that has never answered is more likely mistyped than down."""


def open_model(settings: ModelSettings) -> Model:
    return _ApiModel(settings)


class _ApiModel:
    def __init__(self, settings: ModelSettings) -> None:
        self.name = settings.name
        self.context_limit: int | None = None
        self.priced = False
        self._settings = settings
        self._params = ModelParams.model_validate(settings.params)
        self._served_as = settings.name
        self._contacted = False
        self._opening: asyncio.Task[Connection] | None = None

    async def load(self) -> None:
        await self._connection()

    async def complete(self, messages: Sequence[Message]) -> Reply:
        connection = await self._connection()
        failures: list[Failure] = []
        try:
            return await self._persist(connection, messages, failures)
        except asyncio.CancelledError as cancelled:
            # If this is the agent's deadline, its time went on an outage and not on the task.
            if len(failures) >= OUTAGE:
                raise cancelled from self._fault(failures[-1], len(failures))
            raise

    async def _persist(
        self, connection: "Connection", messages: Sequence[Message], failures: list[Failure]
    ) -> Reply:
        retries = 0
        while True:
            try:
                return await self._ask(connection, messages)
            except Failure as failure:
                failures.append(failure)
                if failure.cause is Cause.OVERFLOW:
                    raise ContextOverflow(f"The server {failure.detail}.") from None
                if retries >= self._retries_for(failure.cause):
                    raise self._fault(failure, retries + 1) from None
                backoff = min(self._params.retry_delay * 2**retries, MAX_BACKOFF)
                wait = max(backoff, min(failure.retry_after, MAX_RETRY_AFTER))
                # Trials that were refused together must not all come back together.
                await asyncio.sleep(wait * random.uniform(1, 1.25))
                retries += 1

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

    async def _ask(self, connection: "Connection", messages: Sequence[Message]) -> Reply:
        name, bare = self._served_as, self.name.removeprefix(self._settings.provider.prefix)
        try:
            reply = await connection.ask(name, messages)
        except Failure as failure:
            self._contacted |= failure.cause is not Cause.UNREACHABLE
            # `openai/x` is a name to a gateway. To other servers the name is `x`.
            if failure.cause is not Cause.UNKNOWN_MODEL or name == bare:
                raise
            reply = await connection.ask(bare, messages)
            self._served_as = bare
        self._contacted = True
        return reply

    def _retries_for(self, cause: Cause) -> int:
        if cause is Cause.UNREACHABLE and not self._contacted:
            return min(self._params.max_retries, RETRIES_BEFORE_CONTACT)
        return self._params.max_retries if cause in (Cause.TRANSIENT, Cause.UNREACHABLE) else 0

    def _fault(self, failure: Failure, tries: int) -> Fault:
        settings = self._settings
        key_source = f"--model-api-key or {settings.provider.key_variables[0]}"
        # The causes that every other trial would meet too, each with its fix.
        fixes = {
            Cause.KEY: f"Check the key in {key_source}."
            if settings.api_key
            else f"No key was given: set {key_source}.",
            Cause.QUOTA: "The account's credit or quota is used up: add to it, or use another key.",
            Cause.UNKNOWN_MODEL: "Check the model's name, --model-base-url and "
            f"--model-api-protocol (now {settings.protocol}).",
            Cause.PARAMETER: "Check --model-params.",
        }
        if not self._contacted:
            fixes[Cause.UNREACHABLE] = "Check --model-base-url, and that the server is running."
        fix = fixes.get(failure.cause)
        sentences = (
            f"Model {self.name!r} at {settings.url} {failure.detail}.",
            f"Gave up after {tries} tries." if tries > 1 else None,
            fix,
        )
        return Fault(Party.MODEL, " ".join(filter(None, sentences)), stops_run=fix is not None)
