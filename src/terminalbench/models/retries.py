"""Trying a request again, and saying what to fix once that is of no more use."""

import asyncio
import random
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from terminalbench.errors import Fault, Party
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.settings import ModelParams, ModelSettings

T = TypeVar("T")

MAX_BACKOFF = 60
MAX_RETRY_AFTER = 300
OUTAGE = 2
"""Failures in a row."""
RETRIES_BEFORE_CONTACT = 2
"""An address that has never answered is more likely mistyped than down."""


class Retrier:
    """One for each model of a run, since it learns how the server behaves."""

    def __init__(self, settings: ModelSettings, params: ModelParams) -> None:
        self._settings, self._params = settings, params
        self._served_as = settings.name
        self._contacted = False

    async def persist(self, send: Callable[[str], Awaitable[T]], failures: list[Failure]) -> T:
        """`send` takes the model's name. Each failure joins `failures`, and the last is raised."""
        retries = 0
        while True:
            try:
                return await self._try(send)
            except Failure as failure:
                failures.append(failure)
                if retries >= self._retries_for(failure.cause):
                    raise
                backoff = min(self._params.retry_delay * 2**retries, MAX_BACKOFF)
                wait = max(backoff, min(failure.retry_after, MAX_RETRY_AFTER))
                # Trials that were refused together must not all come back together.
                await asyncio.sleep(wait * random.uniform(1, 1.25))
                retries += 1

    def fault(self, failures: Sequence[Failure]) -> Fault:
        settings, failure, tries = self._settings, failures[-1], len(failures)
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
            f"Model {settings.name!r} at {settings.url} {failure.detail}.",
            f"Gave up after {tries} tries." if tries > 1 else None,
            fix,
        )
        return Fault(Party.MODEL, " ".join(filter(None, sentences)), stops_run=fix is not None)

    async def _try(self, send: Callable[[str], Awaitable[T]]) -> T:
        name = self._served_as
        bare = self._settings.name.removeprefix(self._settings.provider.prefix)
        try:
            reply = await send(name)
        except Failure as failure:
            self._contacted |= failure.cause is not Cause.UNREACHABLE
            # `openai/x` is a name to a gateway. To other servers the name is `x`.
            if failure.cause is not Cause.UNKNOWN_MODEL or name == bare:
                raise
            reply = await send(bare)
            self._served_as = bare
        self._contacted = True
        return reply

    def _retries_for(self, cause: Cause) -> int:
        if cause is Cause.UNREACHABLE and not self._contacted:
            return min(self._params.max_retries, RETRIES_BEFORE_CONTACT)
        return self._params.max_retries if cause.passes else 0
