"""This module finds signs in the tests' output that they never got as far as judging."""

import re
from dataclasses import dataclass

from terminalbench.tasks.task import Verifier
from terminalbench.trial.grading.sources import whole_text
from terminalbench.trial.outcome import StepVerdict

_RUNNER_MISSING = re.compile(
    r"(?:pytest|uvx?|python3?|npm|npx|node|go|cargo|bats): (?:command )?not found"
    r"|No module named '?pytest"
)
_ANY_MISSING = re.compile(r"\S{1,80}: (?:command )?not found")
_DOWNLOAD_FAILED = re.compile(
    r"Could not resolve|Temporary failure (?:in name res|resolving)|Name or service not known"
    r"|Failed to (?:fetch|download|connect|establish)|Network is unreachable|dial tcp"
    r"|No matching distribution|Connection (?:timed out|reset|refused)|ENOTFOUND|EAI_AGAIN"
    r"|ECONNRESET|error sending request|Max retries exceeded|curl: \(\d+\)|wget: unable"
    r"|Unable to locate package|urlopen error"
)
_OWN_ADDRESS = re.compile(r"localhost|127\.0\.0\.1")
_DOWNLOADS = re.compile(r"\b(?:install|curl|wget|uvx|npx)\b")
_PYTEST_BEGAN = re.compile(r"test session starts|\d+ (?:passed|failed|errors?)\b|no tests ran")
_MAX_LINE = 500


@dataclass(frozen=True)
class Symptoms:
    """Symptoms suggest that the tests could not run. They only ever call for a control."""

    missing_runner: str | None = None
    """The words that say so."""
    failed_download: str | None = None
    """The last line that tells of one."""
    outside_failures: frozenset[str] = frozenset()
    """The kinds of failure in reaching other machines."""
    is_silent: bool = False
    """The tests download something and then run pytest, which printed nothing."""

    @classmethod
    def of(cls, verdict: StepVerdict, verifier: Verifier) -> "Symptoms":
        output, line, outside = verdict.output, None, set()
        for found in _DOWNLOAD_FAILED.finditer(output):
            before = output[max(found.start() - _MAX_LINE, 0) : found.start()].rpartition("\n")[2]
            line = before + output[found.start() : found.start() + _MAX_LINE].partition("\n")[0]
            if not _OWN_ADDRESS.search(line):
                outside.add(found[0])
        if verdict.tests or _PYTEST_BEGAN.search(output):
            return cls(outside_failures=frozenset(outside))
        missing = _RUNNER_MISSING.search(output) or (line and _ANY_MISSING.search(output))
        text = whole_text(verifier)
        is_silent = bool("pytest" in text and _DOWNLOADS.search(text))
        runner = missing[0] if missing else None
        return cls(runner, line and line.strip()[:200], frozenset(outside), is_silent)

    @property
    def words(self) -> str | None:
        silence = "pytest printed nothing" if self.is_silent else None
        return self.failed_download or self.missing_runner or silence

    def network_differs(self, other: "Symptoms") -> bool:
        return self.outside_failures != other.outside_failures
