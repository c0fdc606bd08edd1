"""Every request to a model goes through here, for its limits, retries, blame and cost."""

import asyncio
import logging
import random
import re
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from dataclasses import replace
from functools import partial
from typing import Protocol

from pydantic_core import to_json

from terminalbench.core.json_type import Json
from terminalbench.core.timers import running_time
from terminalbench.models.adjustments import Adjustment, adjustment_for
from terminalbench.models.endpoint import ModelEndpoint
from terminalbench.models.failures import Cause, Failure
from terminalbench.models.history import EncodedHistory
from terminalbench.models.model import ContextOverflow, Message, Prompt, Reply, Tool
from terminalbench.models.providers import ApiProtocol
from terminalbench.models.receiving import Reception
from terminalbench.models.request import PLAIN, Request
from terminalbench.models.truncation import TruncationWatch
from terminalbench.models.usage import Usage
from terminalbench.models.wire import DIALECTS

log = logging.getLogger(__name__)

MAX_BACKOFF = 60
MAX_RETRY_AFTER = 300
OUTAGE = 3
"""Failures in a row."""
RETRIES_BEFORE_CONTACT = 2
"""An address that has never answered is more likely mistyped than down."""

_THE_MODELS_OWN = (Cause.REFUSAL, Cause.GARBLED, Cause.CRASH, Cause.OVERFLOW)


class Account(Protocol):
    """This is what a sender needs of a trial: its clock, its budget and its record."""

    @property
    def has_cost_limit(self) -> bool: ...

    @property
    def has_waited_enough(self) -> bool:
        """The provider has held the trial up for many times as long as the agent may work."""

    def check_budget(self, under_way: float = 0) -> None:
        """Raise if the model may do no more. `under_way` is what streaming replies have cost."""

    def awaiting_provider(self) -> AbstractContextManager[None]:
        """The agent's time does not end within this, until `provider_is_alive`."""

    def provider_is_alive(self) -> None: ...

    def excuse(self, since: float, failure: str | None = None, wait: float = 0) -> None:
        """The time since then, and the `wait` to come, are lost to the provider's `failure`."""

    def charge(self, usage: Usage) -> None:
        """Count a call that is no turn."""

    def cut_off(self, reply: Reply) -> None:
        """A limit ended the reply here."""

    def note_translation(self, description: str) -> None: ...

    async def stored_reply(self, request: Request) -> Reply | None:
        """The reply of an earlier attempt, while that is being replayed."""


class Sender:
    """This serves one agent in one trial, and remembers the changes that the server asked for."""

    def __init__(self, endpoint: ModelEndpoint, account: Account) -> None:
        self.endpoint, self._account = endpoint, account
        self._adjustments: dict[bool, list[Adjustment]] = {False: [], True: []}
        """For the bodies that an agent wrote, and for those that we wrote."""
        self._truncation, self._history = TruncationWatch(), EncodedHistory()
        self._under_way: dict[object, float] = {}
        self.outage: list[Failure] = []
        """The provider's failures since its last answer."""

    async def complete(self, messages: Sequence[Message], tools: Sequence[Tool] = ()) -> Reply:
        """For our own agents. Raises `ContextOverflow`, or a `Fault` once nothing else will help.

        The caller records the reply, and so charges its trial for it.
        """
        try:
            reply = await self.send(Request(Prompt(messages, tools)))
        except Failure as failure:
            if failure.cause is Cause.OVERFLOW:
                raise ContextOverflow(f"The server {failure.detail}.") from None
            if failure.cause is Cause.REFUSAL:
                return Reply(f"The server {failure.detail}.", Usage(), refused=True)
            return Reply("", Usage(cost_usd=None, calls=1), garbled=True)
        assert reply, "only a listener hangs up"
        return reply

    async def send(self, request: Request) -> Reply | None:
        """Raises a `Failure` that is for the agent to deal with, or the provider's `Fault`.

        None if the listener hung up.
        """
        if stored := await self._account.stored_reply(request):
            return stored
        if refresh := self.endpoint.meter.refresh:
            with self._account.awaiting_provider():
                began = running_time()
                await refresh()
                self._account.excuse(began)
        self.endpoint.meter.check()
        self._account.check_budget()
        if self._truncation.extends_cut(request.prompt):
            raise Failure(Cause.OVERFLOW, "cut this conversation to fit its context")
        with self._account.awaiting_provider():
            try:
                return await self._route(request)
            except Failure as failure:
                if not failure.cause.passes:
                    await self._blame(request, failure)
                    self.outage.clear()
                raise

    async def _route(self, request: Request) -> Reply | None:
        """Try each protocol that the server may speak, until one is taken."""
        endpoint, has_tools = self.endpoint, bool(request.prompt.tools)
        agents = request.original.protocol if request.original else None
        refusals: list[Failure] = []
        for protocol in endpoint.protocols_for(agents, has_tools=has_tools):
            try:
                reply = await self._ask(request, protocol)
            except Failure as failure:
                # A server of one's own may have only part of a protocol.
                is_partial = agents and failure.cause is Cause.REQUEST and not endpoint.provider
                has_begun = request.listener and request.listener.has_begun
                is_lacking = failure.cause in (Cause.NO_ROUTE, Cause.UNTRANSLATABLE)
                if has_begun or not (is_partial or is_lacking):
                    self._note(request, protocol, failure)
                    raise
                refusals.append(failure)
                continue
            if not request.original or request.original.is_turn:
                endpoint.protocols[agents or endpoint.settings.protocol, has_tools] = protocol
            self._note(request, protocol)
            return reply
        raise min(refusals, key=lambda failure: failure.cause is Cause.NO_ROUTE)

    async def _ask(self, request: Request, protocol: ApiProtocol) -> Reply | None:
        """Providers word a block in many ways. It is one if other words are not refused alike."""
        began, listener = running_time(), request.listener
        try:
            return await self._persist(request, protocol)
        except Failure as error:
            is_turn = not request.original or request.original.is_turn
            if error.cause not in (Cause.REQUEST, Cause.FORBIDDEN) or not is_turn:
                raise
            failure = error
        other = await self._control(request.reworded(), protocol)
        if other and other.cause not in (failure.cause, *_THE_MODELS_OWN):
            raise other
        if not other and not (listener and listener.has_begun):
            with suppress(Failure):  # A router may have passed it to a broken host.
                repeated = running_time()
                reply = await self._persist(request, protocol)
                self._account.excuse(running_time() - (repeated - began), failure.detail)
                return reply
        if not other or (self.endpoint.has_answered and _wording(other) != _wording(failure)):
            failure.cause = Cause.REFUSAL
        raise failure

    async def _persist(self, request: Request, protocol: ApiProtocol) -> Reply | None:
        endpoint, listener = self.endpoint, request.listener
        is_ours, names = not request.passes_through(protocol), list(endpoint.names)
        adjustments = list(self._adjustments[is_ours])
        retries, is_server_well = 0, False
        while True:
            encoded = self._encoded(request, protocol, names[0], adjustments)
            began, ended = running_time(), endpoint.tries_ended
            try:
                reply = await self._try(request, protocol, encoded)
            except Failure as error:
                failure = error
                failure.protocol = protocol
            else:
                endpoint.names = (names[0],)
                return reply
            is_alone = endpoint.tries_begun == endpoint.tries_ended == ended + 1
            is_last = retries >= self._retries_for(failure.cause)
            if failure.cause is Cause.SHARED_CONTEXT and (is_alone or is_last):
                failure.cause = Cause.OVERFLOW
            can_repeat = not (listener and listener.has_begun)
            body = self._written(request, protocol, names[0], adjustments)
            if can_repeat and failure.cause is Cause.UNKNOWN_MODEL and len(names) > 1:
                del names[0]
            elif can_repeat and (
                found := adjustment_for(failure, body, endpoint.params.body, is_ours=is_ours)
            ):
                adjustments.append(found)
                self._learn(found, failure, is_ours=is_ours)
            elif not failure.cause.passes:
                raise failure
            else:
                # A program can make a request that crashes a server which is otherwise well.
                is_suspect = listener and can_repeat and failure.status == 500 and is_last
                if is_suspect and retries >= OUTAGE - 1:
                    if is_server_well:
                        failure.cause = Cause.CRASH
                        raise failure
                    is_server_well = not await self._control(PLAIN, protocol)
                    is_last = not is_server_well
                await self._wait_out(request, failure, began, retries, is_last=is_last)
                retries += 1

    def _written(
        self, request: Request, protocol: ApiProtocol, name: str, adjustments: list[Adjustment]
    ) -> Json:
        body = request.body(protocol, name, self.endpoint.params) | {"model": name}
        for adjustment in adjustments:
            body = adjustment.apply(body)
        return body

    def _encoded(
        self, request: Request, protocol: ApiProtocol, name: str, adjustments: list[Adjustment]
    ) -> bytes:
        def write(messages: Sequence[Message]) -> Json:
            part = replace(request, prompt=replace(request.prompt, messages=messages))
            return self._written(part, protocol, name, adjustments)

        if not request.original:
            terms = (protocol, name, tuple(adjustments), replace(request.prompt, messages=()))
            return self._history.encode(request.prompt.messages, terms, write)
        try:
            return to_json(self._written(request, protocol, name, adjustments))
        except (TypeError, ValueError, LookupError, AttributeError, RecursionError) as error:
            raise Failure(Cause.UNTRANSLATABLE, f"cannot be sent this request: {error}") from None

    async def _wait_out(
        self, request: Request, failure: Failure, began: float, retries: int, *, is_last: bool
    ) -> None:
        """Raises unless the request is to be tried again."""
        listener, params = request.listener, self.endpoint.params
        if request.original and not request.original.is_billed:
            raise failure  # An agent manages without a count of tokens.
        # Once part of a reply has gone out, it is for the agent to ask again.
        has_begun = bool(listener and listener.has_begun)
        backoff = min(params.retry_delay * 2**retries, MAX_BACKOFF)
        # Trials that were refused together must not all come back together.
        wait = max(backoff, min(failure.retry_after, MAX_RETRY_AFTER)) * random.uniform(1, 1.25)
        if listener and listener.has_provoked(failure):
            if is_last or has_begun:
                raise failure
            self._account.provider_is_alive()
            await asyncio.sleep(wait)
            return
        self.outage.append(failure)
        is_last |= len(self.outage) >= OUTAGE and self._account.has_waited_enough
        is_last |= has_begun and len(self.outage) > params.max_retries
        self._account.excuse(began, failure.detail, 0 if is_last or has_begun else wait)
        if is_last:
            raise self.endpoint.fault(failure, max(retries + 1, len(self.outage)))
        if has_begun:
            raise failure
        await asyncio.sleep(wait)

    async def _try(self, request: Request, protocol: ApiProtocol, body: bytes) -> Reply | None:
        endpoint, account, original = self.endpoint, self._account, request.original
        path, headers = DIALECTS[protocol].path, {}
        if original and request.passes_through(protocol):
            path, headers = original.path, dict(original.headers)
        key = object()
        is_limited = account.has_cost_limit or endpoint.meter.limit is not None
        on_cost = partial(self._check_cost, key) if is_limited else None
        on_alive = None if request.is_control else account.provider_is_alive
        reception = Reception(endpoint, protocol, request.listener, on_alive, on_cost)
        endpoint.tries_begun += 1
        reply, has_failed = None, False
        try:
            is_billed = not original or original.is_billed
            reply = await reception.run(path, headers, body, is_reply=is_billed)
        except Failure:
            has_failed = True
            raise
        finally:
            endpoint.tries_ended += 1
            self._under_way.pop(key, None)
            endpoint.meter.under_way.pop(key, None)
            if not (reply or has_failed) and (part := reception.unfinished()):
                endpoint.meter.charge(part.usage.estimated_cost_usd)
                (request.listener or account).cut_off(part)
        if reply and reply.usage.calls:
            endpoint.has_answered = True
            endpoint.meter.charge(reply.usage.estimated_cost_usd)
            self.outage.clear()
            if not request.is_control:
                self._refuse_cut_prompt(request, protocol, reply)
        return reply

    def _refuse_cut_prompt(self, request: Request, protocol: ApiProtocol, reply: Reply) -> None:
        tokens = reply.usage.prompt_tokens
        # Hosted providers refuse a long prompt, or shorten it where the agent has asked them to.
        edits_context = request.original and "context_management" in request.original.body
        if (
            not tokens
            or self.endpoint.provider
            or (edits_context and request.passes_through(protocol))
        ):
            return
        is_cut = self._truncation.is_cut(request.prompt, tokens)
        if is_cut and not (request.listener and request.listener.has_begun):
            self._account.charge(reply.usage)
            raise Failure(Cause.OVERFLOW, f"cut the prompt to {tokens} tokens to fit its context")

    def _check_cost(self, key: object, cost: float) -> None:
        self._under_way[key] = self.endpoint.meter.under_way[key] = cost
        self.endpoint.meter.check()
        self._account.check_budget(sum(self._under_way.values()))

    async def _blame(self, request: Request, failure: Failure) -> None:
        """Raise the provider's `Fault` if the failure is neither the model's nor the agent's."""
        if failure.cause in _THE_MODELS_OWN:
            return
        if not request.original:
            raise self.endpoint.fault(failure) from None
        if failure.cause is Cause.UNTRANSLATABLE or not request.original.is_billed:
            return
        # Its words cannot settle that, since servers quote what a program has sent.
        for protocol in self.endpoint.protocols_for(None, has_tools=False):
            other = await self._control(PLAIN, protocol)
            if not other or other.cause is not Cause.NO_ROUTE:
                break
        if not other or other.cause in _THE_MODELS_OWN:
            return
        is_unlike = other.cause is Cause.REQUEST and _wording(other) != _wording(failure)
        if not (is_unlike and self.endpoint.has_answered):
            raise self.endpoint.fault(other) from None

    async def _control(self, request: Request, protocol: ApiProtocol) -> Failure | None:
        """Make a request of our own, and say how it failed if it did."""
        try:
            reply = await self._persist(replace(request, is_control=True), protocol)
            self._account.charge(reply.usage if reply else Usage())
        except Failure as failure:
            return failure
        return None

    def _learn(self, adjustment: Adjustment, failure: Failure, *, is_ours: bool) -> None:
        if adjustment.lasts:
            self._adjustments[is_ours].append(adjustment)
            if adjustment.description not in self.endpoint.announced:
                self.endpoint.announced.add(adjustment.description)
                log.warning("The server %s. So %s.", failure.detail, adjustment.description)

    def _note(
        self, request: Request, protocol: ApiProtocol, failure: Failure | None = None
    ) -> None:
        is_sent = not failure or failure.cause in _THE_MODELS_OWN
        if is_sent and request.original and not request.passes_through(protocol):
            self._account.note_translation(f"{request.original.protocol} to {protocol}")

    def _retries_for(self, cause: Cause) -> int:
        most = self.endpoint.params.max_retries
        is_unheard_of = cause is Cause.UNREACHABLE and not self.endpoint.was_reached
        return min(most, RETRIES_BEFORE_CONTACT) if is_unheard_of else most


def _wording(failure: Failure) -> str:
    """Without the ids and counts in which two like answers differ."""
    return re.sub(r"\S*\d\S*", "", failure.detail)
