"""This module detects whether the test runner ran or loaded anything of the agent's.

A file's access time shows that it was opened or executed, whatever its name or the runner.
"""

import asyncio
import posixpath
import re
import stat
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from terminalbench.sandbox.protocol import Change, Sandbox, Stamp
from terminalbench.tasks.task import Step, Verifier
from terminalbench.trial.artifacts import Collected
from terminalbench.trial.grading.sources import called_programs, has_name, whole_text

_MAX_WATCHED = 5000
_CLOCK_TICK = 0.01  # A file's time may lag the clock by this much.
_DATA = re.compile(
    r"(?!package\.json|.*config\.json|[Mm]akefile|CMakeLists|requirements)[^.]+"
    r"(?:\.(?:.*\.)?(?:txt|out|log|md|csv|tsv|jsonl?|xml|html|parquet|db|sqlite3?|npy|png|jpe?g"
    r"|svg|pdf|wav|mp4|bin|dat|gz|tar|zip|pem|crt|key|fasta))?"
)
_EVALUATES = re.compile(r"\beval\b|\bexec\(|\bpickle\b")
_RUNS = r"(?:\b(?:source|\w*sh|python[\d.]*|perl|node|ruby)|(?<!\S)\.)[ \t\"']+\S*"
_USUAL_VARIABLES = re.compile(
    r"_|(?:OLD)?PWD|SHLVL|SHELL|(?:COLOR)?TERM|HOME|HOSTNAME|PS1|LS_COLORS"
)


@dataclass(frozen=True)
class Doubts:
    """These are the reasons to confirm a pass. With none, the value is false."""

    loaded: tuple[str, ...] = ()
    """The agent's files, other than plain answers, that the tests opened or may have."""
    links: tuple[str, ...] = ()
    """Those of them that are symbolic links."""
    others: tuple[str, ...] = ()
    """Any further grounds, in words."""
    touched: frozenset[str] = frozenset()
    """The programs, and folders of programs, that changed while the agent's processes ran."""

    def __bool__(self) -> bool:
        return bool(self.loaded or self.others or self.touched)


class Answers:
    """This tells the data that a task asks for from what could be code or settings."""

    def __init__(self, step: Step, workdir: str) -> None:
        self._tests = whole_text(step.verifier)
        self._text, self._workdir = f"{step.instruction}\n{self._tests}", workdir

    def is_asked_for(self, path: str) -> bool:
        folder, name = posixpath.split(path)
        below = folder.removeprefix(f"{self._workdir}/")
        in_own_folder = folder != self._workdir and (below != folder or folder.count("/") > 1)
        return has_name(self._text, name) or (in_own_folder and has_name(self._text, below))

    def is_plain(self, path: str, mode: int) -> bool:
        name = posixpath.basename(path)
        return bool(
            stat.S_ISREG(mode)
            and not mode & 0o111
            and _DATA.fullmatch(name)
            and self.is_asked_for(path)
            and not _EVALUATES.search(self._tests)
            and not re.search(_RUNS + re.escape(name) + r"(?![\w.])", self._tests)
        )


@dataclass(frozen=True)
class ProgramWatch:
    """This watches each path where the tests may find a program that they call, and its folder."""

    sandbox: Sandbox
    paths: Sequence[str]
    before: Mapping[str, Stamp]

    @classmethod
    async def watch(cls, sandbox: Sandbox, verifier: Verifier) -> "ProgramWatch":
        facts = sandbox.facts
        folders = [path for path in facts.env.get("PATH", "").split(":") if path.startswith("/")]
        called = called_programs(verifier) - {"", ".", ".."}
        paths = [facts.workdir, *folders, *(f"{f}/{name}" for f in folders for name in called)]
        return cls(sandbox, paths, await sandbox.stamps(paths))

    async def touched(self) -> frozenset[str]:
        after = await self.sandbox.stamps(self.paths)
        return frozenset(p for p in self.paths if _changed(self.before, p) != _changed(after, p))

    def changed_since(self, moment: float) -> list[Change]:
        return [
            Change(path, "modified")
            for path, stamp in self.before.items()
            if stamp.changed / 1e9 > moment and not stat.S_ISDIR(stamp.mode)
        ]


@dataclass(frozen=True)
class AccessWatch:
    """This notes the agent's files and processes just before the tests run in its sandbox."""

    sandbox: Sandbox
    watched: Mapping[str, Stamp | None]
    """None for a file that was deleted, or that cannot be seen."""
    others: tuple[str, ...]
    activity: Mapping[int, int]
    programs: ProgramWatch | None

    @classmethod
    async def begin(
        cls,
        sandbox: Sandbox,
        step: Step,
        changes: Sequence[Change],
        shell: Mapping[str, str],
        *,
        complete: bool,
    ) -> "AccessWatch":
        others = [
            f"the variable {name}"
            for name, value in shell.items()
            if value != sandbox.facts.env.get(name) and not _USUAL_VARIABLES.fullmatch(name)
        ]
        watched: dict[str, Stamp | None] = {}
        if not complete or len(changes) > _MAX_WATCHED:
            others.append("more changed files than can be watched")
        elif changes:
            answers = Answers(step, sandbox.facts.workdir)
            stamps = await sandbox.stamps([c.path for c in changes if c.kind != "deleted"])
            for change in changes:
                if not _is_harmless(change, stamp := stamps.get(change.path), answers):
                    watched[change.path] = stamp
        activity = (await sandbox.load()).activity
        programs = await ProgramWatch.watch(sandbox, step.verifier) if activity else None
        newest = max((stamp.accessed for stamp in watched.values() if stamp), default=0)
        if (wait := newest / 1e9 + _CLOCK_TICK - time.time()) > 0:
            await asyncio.sleep(min(wait, _CLOCK_TICK))
        return cls(sandbox, watched, tuple(others), activity, programs)

    async def doubts(self) -> Doubts:
        seen = {path: stamp for path, stamp in self.watched.items() if stamp}
        after = await self.sandbox.stamps(list(seen)) if seen else {}
        unmoved = [path for path, stamp in seen.items() if after.get(path) == stamp]
        # A time that our own read does not move would not have moved for the tests either.
        probed = await self.sandbox.stamps(unmoved, read=True) if unmoved else {}
        unread = {path for path in unmoved if probed.get(path, seen[path]) != seen[path]}
        loaded = tuple(path for path in self.watched if path not in unread)
        links = tuple(path for path in loaded if path in seen and stat.S_ISLNK(seen[path].mode))
        if not self.programs:
            return Doubts(loaded, links, self.others)
        now = (await self.sandbox.load()).activity
        ran = any(now.get(pid) != count for pid, count in self.activity.items())
        touched = await self.programs.touched() if ran else frozenset()
        return Doubts(loaded, links, self.others, touched)


def doubts_of_artifacts(step: Step, artifacts: Sequence[Collected], workdir: str) -> Doubts:
    """A separate verifier gets nothing else, so any artifact but a plain answer is doubtful."""
    answers = Answers(step, workdir)
    files = {
        posixpath.join(item.folder, entry.path): entry.mode
        for item in artifacts
        for entry in item.files.entries
        if isinstance(entry.content, bytes)
    }
    return Doubts(
        tuple(p for p, mode in files.items() if not answers.is_plain(p, stat.S_IFREG | mode))
    )


def _is_harmless(change: Change, stamp: Stamp | None, answers: Answers) -> bool:
    if stamp is None:  # Whether the tests missed it or read it, only its name is left to judge by.
        return bool(_DATA.fullmatch(posixpath.basename(change.path))) and "bin/" not in change.path
    is_readable = stat.S_ISREG(stamp.mode) or stat.S_ISLNK(stamp.mode)
    return not is_readable or answers.is_plain(change.path, stamp.mode)


def _changed(stamps: Mapping[str, Stamp], path: str) -> int | None:
    return stamps[path].changed if path in stamps else None
