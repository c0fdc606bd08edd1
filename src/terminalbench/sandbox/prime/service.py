"""Prime's SDK, with its errors as ours. All that we create there bears the run's label."""

import asyncio
import logging
from collections.abc import Iterator
from contextlib import contextmanager

import httpx
import prime_sandboxes as prime

from terminalbench.core.errors import Party, UsageError
from terminalbench.sandbox.lease import Claim
from terminalbench.sandbox.remote.provider import Refused

log = logging.getLogger(__name__)

LABEL = "terminalbench"

_PAGE = 100
_ENDED = ("TERMINATED", "TIMEOUT", "ERROR")
# Other refusals may only mean that a process has ended, or does not read.
_OUTAGES = ("unavailable", "unauthenticated", "resource_exhausted")


@contextmanager
def translated() -> Iterator[None]:
    """The SDK's errors share no base class: several derive from RuntimeError alone."""
    try:
        yield
    except (prime.APIError, RuntimeError, httpx.HTTPError) as error:
        is_final = isinstance(error, prime.UnauthorizedError | prime.PaymentRequiredError)
        refused = Refused(Party.SANDBOX, f"Prime: {error}", str(error), stops_run=is_final)
        # The SDK has tried again already. A call to a process leaves its code in the cause.
        code = getattr(error.__cause__, "code", None)
        refused.is_outage = getattr(code, "value", "unavailable") in _OUTAGES
        raise refused from None


class Service:
    def __init__(self, client: prime.AsyncSandboxClient, claim: Claim) -> None:
        self.client, self._claim = client, claim
        self.labels = [LABEL, _label(claim)]

    @classmethod
    async def open(cls) -> "Service":
        try:
            config = prime.Config()
        except ValueError as error:
            raise UsageError(f"Prime's settings cannot be used: {error}") from None
        if not config.api_key:
            raise UsageError("Prime needs a key. Set PRIME_API_KEY, or run `prime login`.")
        account = f"{config.base_url} {config.team_id} {config.api_key}"
        return cls(prime.AsyncSandboxClient(), await Claim.take("prime", account))

    async def sweep(self) -> int:
        """Delete the sandboxes of dead runs, and return how many there were."""
        return sum(await asyncio.gather(*map(self._release, await self._claim.abandoned())))

    async def close(self) -> None:
        try:
            await self._release(self._claim)
        finally:
            await self.client.aclose()

    async def _release(self, claim: Claim) -> int:
        """By label, which also finds a sandbox whose creation was never answered."""
        deleted: set[str] = set()
        is_clean = False
        try:
            with translated():
                # Each deletion moves the pages, so the first is read until it has nothing new.
                while living := await self._living(_label(claim)) - deleted:
                    await asyncio.gather(*map(self.client.delete, living))
                    deleted |= living
            is_clean = True
        except Refused as error:
            log.warning("Some sandboxes may be left; `tbench clean` deletes them. %s", error)
        finally:
            await claim.release(is_clean=is_clean)
        return len(deleted)

    async def _living(self, label: str) -> set[str]:
        page = await self.client.list(labels=[label], per_page=_PAGE, exclude_terminated=True)
        return {s.id for s in page.sandboxes if label in s.labels and s.status not in _ENDED}


def _label(claim: Claim) -> str:
    return f"{LABEL}-{claim.folder.name.rpartition('-')[2]}"
