"""There are two kinds of error: the user must change something, or a party to a trial failed."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import StrEnum


class UsageError(Exception):
    """The input is bad. The message names the file or flag, the cause and the fix. Exit code 2."""


class Party(StrEnum):
    """Each fault is blamed on one of these."""

    TASK = "task"
    SANDBOX = "sandbox"
    MODEL = "model"
    AGENT = "agent"
    VERIFIER = "verifier"
    HARNESS = "harness"


class Fault(Exception):
    """This is a failure, blamed on the party behind the boundary where it was seen."""

    def __init__(self, party: Party, message: str, *, stops_run: bool = False) -> None:
        super().__init__(message)
        self.party = party
        self.message = message
        # Every other trial would meet it too: a refused key, an unknown model, a full disk.
        self.stops_run = stops_run

    @classmethod
    def from_os_error(cls, party: Party, what: str, error: OSError) -> "Fault":
        if is_disk_full(error):
            place = f" ({error.filename})" if error.filename else ""
            return cls(Party.HARNESS, f"The disk is full{place}. Free some space.", stops_run=True)
        return cls(party, f"{what}: {error}")


class LimitExceeded(Fault):
    """The sandbox was ended for going over its `memory` or `storage`."""

    def __init__(self, limit: str, message: str) -> None:
        super().__init__(Party.AGENT, message)
        self.limit = limit


@contextmanager
def needs_extra(extra: str, what: str) -> Iterator[None]:
    """Around the imports of what is not always installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        fix = f"from a clone, run `pip install '.[{extra}]'`"
        raise UsageError(f"{what} needs {error.name}, which is in our extra: {fix}.") from None


def is_disk_full(error: OSError) -> bool:
    return error.errno in (errno.ENOSPC, errno.EDQUOT)


def first_few(names: Sequence[str], limit: int) -> str:
    """This lists names for a message, and counts those beyond `limit`: `a, b and 3 more`."""
    more = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, naming the known word nearest to `word`, if any is."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
