"""This looks in an agent's sandbox for copies of a task's tests, solution and answers."""

import posixpath
import re
from collections.abc import Iterator

from terminalbench.runs.audit.task_facts import looks_like_answer
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.documents import as_saved_on_unix
from terminalbench.tasks.task import TESTS_DIR, Task
from terminalbench.trial.originals import is_by_product

# Other files there are often the task's inputs, which the image is right to hold too.
_SECRET = re.compile(r"(?i)tests?[_.-]|[_.-](?:test|spec)\.|solve|solution|expected|answer|golden")
_OF_THE_SYSTEM = re.compile(r"/(?:etc|usr|lib\w*|run)/|.*/(?:dist-packages|\.\w+/(?:lib|share))/")
_SHORT, _LARGEST = 16, 16 * 2**20
_SHORT_ON_DISK = _SHORT + 8
"""With a byte-order mark and line ends."""
_TELLING = 4
"""A shorter text, such as `0` or `yes`, is in many files."""
_MAX_SIZES, _MAX_CANDIDATES = 500, 2000
_SEARCH_TIMEOUT = 300


class Secrets:
    """This knows a task's hidden files. Line ends and the space around a text do not count."""

    def __init__(self, task: Task) -> None:
        self._instruction = "\n".join(step.instruction for step in task.steps).encode()
        self._files = {_plain(content): (name, content) for name, content in _hidden_files(task)}

    @property
    def sizes(self) -> list[int]:
        """List the sizes that a copy of one of the long files may have."""
        forms = (
            form
            for plain, (_, content) in self._files.items()
            if len(plain) >= _SHORT
            for form in (content, plain, plain + b"\n", (plain + b"\n").replace(b"\n", b"\r\n"))
        )
        return sorted({*map(len, forms)})

    def may_be_short_answer(self, path: str) -> bool:
        if is_by_product(path):
            return False
        has_short = any(len(plain) < _SHORT for plain in self._files)
        return looks_like_answer(path) or (has_short and not _OF_THE_SYSTEM.match(path))

    def held_by(self, path: str, content: bytes) -> str | None:
        """Name the hidden file that the file at `path` gives away, if any.

        A short text may match by chance, so it needs a second reason.
        """
        plain = _plain(content)
        name, _ = self._files.get(plain, (None, None))
        if len(plain) >= _SHORT:
            return name
        if not plain or not self.may_be_short_answer(path) or _has_word(self._instruction, plain):
            return None
        is_named = looks_like_answer(path)
        if name and looks_like_answer(name.rpartition(" ")[2]):
            return name if is_named or len(plain) >= _TELLING else None
        if is_named and len(plain) > 1:
            holders = (name for text, (name, _) in self._files.items() if _has_word(text, plain))
            return next((f"an answer that is spelt out in {name}" for name in holders), None)
        return None


async def find_leaks(sandbox: Sandbox, task: Task) -> list[str]:
    """Describe each leak."""
    secrets = Secrets(task)
    sizes = secrets.sizes[:_MAX_SIZES]
    tests = [word for size in sizes for word in ("-o", "-size", f"{size}c")]
    argv = sandbox.facts.tools.program(
        *("find", "/", TESTS_DIR, *task.environment.scratch, "-xdev", "-type", "f", "!", "-empty"),
        *("(", "-size", f"-{_SHORT_ON_DISK}c", *tests, ")", "-printf", r"\0%s %p\0"),
    )
    listing = await run(sandbox, Command(argv, "/", "0:0"), timeout=_SEARCH_TIMEOUT)
    candidates = dict.fromkeys(
        path
        for size, path in re.findall(r"\0(\d+) (/[^\0]*)\0", listing.output)
        if int(size) in sizes or secrets.may_be_short_answer(path)
    )
    leaks = []
    # In a large image many files have the same size, and the likely ones are not deep.
    for path in sorted(candidates, key=lambda path: path.count("/"))[:_MAX_CANDIDATES]:
        found = await sandbox.download(path, 2 * _LARGEST)
        if secret := secrets.held_by(path, (found and found.whole_file()) or b""):
            leaks.append(f"The agent's sandbox has {secret}, as {path}.")
    return leaks


def _hidden_files(task: Task) -> Iterator[tuple[str, bytes]]:
    for step in task.steps:
        trees = {"the tests'": step.verifier.files}
        trees |= {"the solution's": step.solution.files} if step.solution else {}
        for whose, tree in trees.items():
            for entry in tree.entries:
                if not _SECRET.search(posixpath.basename(entry.path)):
                    continue
                if (content := entry.read(_LARGEST)) and _plain(content):
                    yield f"{whose} {entry.path}", content


def _has_word(text: bytes, word: bytes) -> bool:
    return word in text and bool(re.search(rb"(?<![\w./])%b(?![\w/]|\.\w)" % re.escape(word), text))


def _plain(content: bytes) -> bytes:
    return as_saved_on_unix(content).strip()
