"""The two kinds of error: the user must change something, or a party to a trial failed."""

from collections.abc import Iterable
from enum import StrEnum


class UsageError(Exception):
    """Bad input. The message names the file or flag, the cause and the fix. Exit code 2."""


class Party(StrEnum):
    TASK = "task"
    SANDBOX = "sandbox"
    MODEL = "model"
    AGENT = "agent"
    VERIFIER = "verifier"
    HARNESS = "harness"


class Fault(Exception):
    """A failure, blamed on the party behind the boundary where it was seen."""

    def __init__(self, party: Party, message: str, *, stops_run: bool = False) -> None:
        super().__init__(message)
        self.party = party
        self.message = message
        # Every other trial would meet it too: a refused key, an unknown model, a full disk.
        self.stops_run = stops_run


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence to append to a message, naming the known word nearest to `word`, if any is."""
    import difflib

    nearest = difflib.get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
