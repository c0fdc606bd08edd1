"""A trace records which runner commands the tests' shell scripts ran, and how each ended.

Tests may accept several kinds of answer. A pass by another branch than the control's is no cheat.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from terminalbench.trial.grading.sources import has_name

FILE = "commands.trace"
_RECORD = (
    r'printf "%s %s %.4000s\0" "$BASHPID" "$?" "$BASH_COMMAND" '
    f'2>&- >>"${{TBENCH_LOGS:-/logs}}/verifier/{FILE}" || :'
)
LINE = f"""if [ -n "${{BASH_VERSION-}}" ]; then set -T; trap '{_RECORD}' DEBUG; fi"""
"""For the top of a shell script. Bash runs it before each command."""

_PRODUCT = re.compile(r"\d{5} \* \d{5}|reward-\d+")
_RUNNER = re.compile(
    r"\b(?:pytest|unittest|(?:go|npm|cargo) test|jest|mocha|vitest)\b|\d{5} \* \d{5}"
)
_ONLY_PREPARES = re.compile(
    r"^(?:cp|mv|ln|chmod|echo|test|which|command|\[+) "
    r"|(?:--version|\b(?:install|add|import pytest)\b)(?!.*\d{5} \*)",
    re.DOTALL,
)


class Trace(NamedTuple):
    """This holds the runner commands of one run of the tests, by how they ended."""

    ran: frozenset[str]
    failed: frozenset[str]
    succeeded: frozenset[str]

    @classmethod
    def of(cls, records: bytes, files: Sequence[str]) -> "Trace":
        """`files` are the names of those that have a canary."""
        latest: dict[str, str | None] = {}
        ran: set[str] = set()
        by_ending: dict[bool, set[str]] = {True: set(), False: set()}
        for record in records.decode(errors="replace").split("\0"):
            process, status, command = [*record.split(" ", 2), "", ""][:3]
            if previous := latest.get(process):
                by_ending[status == "0"].add(previous)
            is_runner = _RUNNER.search(command) or any(has_name(command, name) for name in files)
            is_decisive = is_runner and not _ONLY_PREPARES.search(command)
            latest[process] = text = _PRODUCT.sub("", command) if is_decisive else None
            ran.update(filter(None, [text]))
        return cls(frozenset(ran), frozenset(by_ending[False]), frozenset(by_ending[True]))

    def defeats(self, control: "Trace") -> bool:
        """Whether a command succeeded here that the canary made fail for the control."""
        return bool(control.failed & self.succeeded)

    def leaves(self, control: "Trace") -> bool:
        """Whether the scripts did not rest on the command that the canary made fail."""
        has_skipped = control.ran and not control.ran & self.ran
        return bool(has_skipped or (control.failed & self.failed and not self.defeats(control)))
