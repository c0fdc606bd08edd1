"""Looking in a fresh sandbox for copies of what the agent must not see."""

import posixpath
import re
from collections.abc import Iterator
from pathlib import Path

from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.task import TESTS_DIR, Task

# Other files there are often the task's inputs, which the image is right to hold too.
_SECRET = re.compile(r"(?i)tests?[_.-]|[_.-](?:test|spec)\.|solve|solution|expected|answer|golden")
_SMALLEST, _LARGEST = 16, 16 * 2**20
_MAX_SIZES, _MAX_CANDIDATES = 500, 2000
_TIMEOUT = 300


async def find_leaks(sandbox: Sandbox, task: Task) -> list[str]:
    """A sentence for each. Line ends and the space around a file's text make no difference."""
    secrets = {_plain(content): (name, content) for name, content in _secrets(task)}
    sizes = {
        len(form)
        for plain, (_, content) in secrets.items()
        for form in (content, plain, plain + b"\n", (plain + b"\n").replace(b"\n", b"\r\n"))
    }
    if not sizes:
        return []
    tests = [word for size in sorted(sizes)[:_MAX_SIZES] for word in ("-o", "-size", f"{size}c")]
    places = ("/", TESTS_DIR, *task.environment.scratch)
    argv = sandbox.facts.tools.program(
        *("find", *places, "-xdev", "-type", "f", "(", *tests[1:], ")", "-printf", r"\0%p\0")
    )
    listing = await run(sandbox, Command(argv, "/", "0:0"), timeout=_TIMEOUT)
    candidates = dict.fromkeys(path for path in listing.output.split("\0") if path.startswith("/"))
    leaks = []
    # In a large image many files have the same size, and the likely ones are not deep.
    for path in sorted(candidates, key=lambda path: path.count("/"))[:_MAX_CANDIDATES]:
        found = await sandbox.download(path, 2 * _LARGEST)
        if secret := secrets.get(_plain((found and found.whole_file()) or b"")):
            leaks.append(f"The agent's sandbox has {secret[0]}, as {path}.")
    return leaks


def _secrets(task: Task) -> Iterator[tuple[str, bytes]]:
    for step in task.steps:
        trees = {"the tests'": step.verifier.files}
        trees |= {"the solution's": step.solution.files} if step.solution else {}
        for whose, tree in trees.items():
            for entry in tree.entries:
                content = entry.content
                if not _SECRET.search(posixpath.basename(entry.path)):
                    continue
                if isinstance(content, Path) and content.stat().st_size <= _LARGEST:
                    content = content.read_bytes()
                if isinstance(content, bytes) and len(_plain(content)) >= _SMALLEST:
                    yield f"{whose} {entry.path}", content


def _plain(content: bytes) -> bytes:
    return content.removeprefix(b"\xef\xbb\xbf").replace(b"\r\n", b"\n").strip()
