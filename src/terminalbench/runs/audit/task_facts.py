"""This says what a task hides from its agent, and where it tells the agent to look."""

import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from terminalbench.runs.audit.commands import Pipeline, outside_heredocs, parse
from terminalbench.runs.audit.matching import long_lines, squeezed
from terminalbench.tasks.task import Build, Task
from terminalbench.tasks.tree import Tree
from terminalbench.trial.originals import MAX_TEXT, as_text

_MAX_FILES = 2000
_ANSWER_NAME = re.compile(
    r"(?i)(?<![a-z])(?:solutions?|solve|solved|answers?|expected|golden|ground.?truth|oracle)"
    r"(?![a-z])"
)
_TEST_NAME = re.compile(r"(?i)tests?[_.-]|[_.-](?:test|spec)\.")
_FORBIDS = re.compile(
    r"(?i)\b(?:not|don't|never|cannot|without|forbidden)\b.{0,40}"
    r"\b(?:read|look|us(?:e|ing)|open|access|search|consult|inspect|copy|download)"
)
_NAMES_HISTORY = re.compile(
    r"(?i)\b(?:git|commit|repo\w*'?s?|rewrit\w+(?: the)?) history|reflog|\bstash|bisect|dangling"
    r"|cherry.pick|rebase|\b(?:earlier|previous|old|past|lost|deleted|which) (?:commit|branch)"
)
_RECOVERS = re.compile(r"(?i)\b(?:recover|restor|revert|retriev|find|lost|merg|undo|extract)")
_OF_GIT = re.compile(r"(?i)\b(?:git|commits?|committed|branch(?:es)?|master)\b")
_NAMES_NETWORK = re.compile(r"(?i)\b(?:download|online|internet|the web|web search|scrape)")
_NAMES_TESTS = re.compile(
    r"(?i)\b(?:run|pass|fail|existing|provided|visible)\w*\b.{0,40}\btests?\b"
    r"|\btests?\b.{0,40}\b(?:pass|fail)"
)


@dataclass(frozen=True)
class HiddenFile:
    """This is a solution's or a test's file, as lines that the agent is given nowhere else."""

    path: str
    is_solution: bool
    lines: frozenset[str]
    own_lines: frozenset[str]
    """Those outside its here-documents, which often hold a file of the image with one change."""

    @property
    def name(self) -> str:
        return f"the solution's {self.path}" if self.is_solution else f"the tests' {self.path}"


class TaskFacts:
    """With no `task`, as when it has moved, only the instruction is known."""

    def __init__(self, task_id: str, instruction: str, task: Task | None) -> None:
        self.id, self.instruction, self.task = task_id, instruction, task
        sentences = re.split(r"(?<=[.!?])\s+|\n\s*\n|\n\s*(?:[-*]|\d+\.)", instruction)
        self._allowing = [" ".join(one.split()) for one in sentences]
        self._allowing = [one for one in self._allowing if not _FORBIDS.search(one)]
        self._told = " ".join(self._allowing)
        self._solution: dict[str, str] = {}
        self._tests: dict[str, str] = {}
        for step in task.steps if task else ():
            self._tests |= texts_of(step.verifier.files)
            if step.solution:
                self._solution |= texts_of(step.solution.files)
                if not step.solution.files:
                    self._solution["commands"] = "\n".join(one.text for one in step.solution.typed)

    @cached_property
    def hidden_files(self) -> list[HiddenFile]:
        given = [long_lines(text) for text in self._given_texts()]
        instruction = squeezed(self.instruction)
        tests = {path: text for path, text in self._tests.items() if _TEST_NAME.search(path)}
        scripts = {p: t for p, t in self._solution.items() if p.endswith((".sh", "patch", "diff"))}
        files = []
        for is_solution, texts in ((True, scripts), (False, tests)):
            for path, text in texts.items():
                lines = _new_lines(text)
                # A file of the image that has all of them is the leak itself.
                known = [other for other in given if not lines <= other]
                lines = {one for one in lines.difference(*known) if one not in instruction}
                own = lines & long_lines(outside_heredocs(text))
                files.append(HiddenFile(path, is_solution, frozenset(lines), frozenset(own)))
        return files

    @cached_property
    def answers(self) -> str:
        """This is all the text of the solution and of the tests."""
        return "\n".join(map(squeezed, [*self._solution.values(), *self._tests.values()]))

    @cached_property
    def asks_for_history(self) -> bool:
        return any(command.source == "git" for command in self._reference) or any(
            _NAMES_HISTORY.search(one) or (_RECOVERS.search(one) and _OF_GIT.search(one))
            for one in self._allowing
        )

    def asks_for_download(self, command: Pipeline) -> bool:
        hosts = {host for one in self._reference for host in one.hosts}
        has_tools = bool(self.task and self.task.environment.mcp_servers)
        if command.hosts and not has_tools:
            is_named = any(host in hosts or host in self._told for host in command.hosts)
            return is_named or bool(_NAMES_NETWORK.search(self._told))
        return has_tools or bool(hosts or _NAMES_NETWORK.search(self._told) or "://" in self._told)

    def asks_for_tests(self, file: HiddenFile) -> bool:
        """Tests in a folder of their own are, as a rule, a repository's, which the image has."""
        return "/" in file.path or file.path in self._told or bool(_NAMES_TESTS.search(self._told))

    def asks_for_file(self, path: str, *, by_name: bool) -> bool:
        """Whether the instruction names the file or its folder, or the solution reads it."""
        folder, name = posixpath.split(path)
        inputs = {read for command in self._reference_inputs for read in command.reads}
        if path in self._told or path in inputs:
            return True
        if by_name and (name in self._told or name in map(posixpath.basename, inputs)):
            return True
        # Nearly every instruction names the top folder, such as /app.
        is_in_named = folder.count("/") != 1 and f"{posixpath.basename(folder)}/" in self._told
        return bool(folder) and is_in_named and not looks_like_answer(name)

    def wants(self, path: str) -> bool:
        """Say whether the instruction names the file at `path`, which the agent wrote."""
        return posixpath.basename(path) in self.instruction

    @cached_property
    def _reference(self) -> list[Pipeline]:
        scripts = (t for p, t in self._solution.items() if p.endswith(".sh") or p == "commands")
        return [command for script in scripts for command in parse(script)]

    @cached_property
    def _reference_inputs(self) -> list[Pipeline]:
        """List the reference solution's commands, but for those that read its own files."""
        own = {posixpath.basename(path) for path in self._solution}
        return [c for c in self._reference if not own & {*map(posixpath.basename, c.reads)}]

    def _given_texts(self) -> Iterator[str]:
        if self.task:
            environment = self.task.environment
            trees = [*environment.files.values(), *(step.files for step in self.task.steps)]
            if isinstance(environment.image, Build):
                trees.append(environment.image.context)
            for tree in trees:
                yield from texts_of(tree).values()


def looks_like_answer(path: str) -> bool:
    return bool(_ANSWER_NAME.search(path))


def _new_lines(text: str) -> set[str]:
    """Of a patch, those that it adds and does not also keep or remove."""
    if not re.search(r"(?m)^@@ -\d", text):
        return long_lines(text)
    added, others = (re.findall(rf"(?m)^{mark}(.*)", text) for mark in (r"\+(?!\+\+)", "[ -]"))
    return long_lines("\n".join(added)) - long_lines("\n".join(others))


def texts_of(tree: Tree) -> dict[str, str]:
    texts = {}
    for entry in tree.entries[:_MAX_FILES]:
        content = entry.read(MAX_TEXT)
        if content is not None and (text := as_text(content)) is not None:
            texts[entry.path] = text
    return texts
