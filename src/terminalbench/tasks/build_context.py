"""This keeps a task's tests and solution out of a build that does not read them.

A Terminal-Bench 1 task's context is its whole folder, so mending a test would change its image.
"""

import posixpath
import re
from collections.abc import Iterator

from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.tree import Link, Tree

_OF_THE_HARNESS = {"tests", "run-tests.sh", "solution.sh", "solution.yaml", "task.yaml"}
_PLAIN_NAME = re.compile(r"[\w.+@:=,-]+")
"""It has no pattern, quote or here-document, and is not the whole context."""


def without_unread_tests(context: Tree, dockerfile: str) -> Tree:
    """`context` is the task's own folder. In any doubt, it stays whole."""
    sources = [*_sources(Dockerfile.parse(dockerfile))]
    read = {posixpath.normpath(f"/{source.lstrip('/')}").split("/")[1] for source in sources}
    has_links = any(isinstance(entry.content, Link) for entry in context.entries)
    if has_links or "$" in "".join(sources) or not all(map(_PLAIN_NAME.fullmatch, read)):
        return context
    unread = _OF_THE_HARNESS - read
    return Tree(tuple(one for one in context.entries if one.path.partition("/")[0] not in unread))


def _sources(dockerfile: Dockerfile) -> Iterator[str]:
    for step in (step for stage in dockerfile.stages for step in stage.steps):
        if step.keyword in ("COPY", "ADD") and not step.flag("from"):
            yield from step.words[:-1]
        mounts = (flag for flag in step.flags if flag.startswith("--mount"))
        # A mount with no type binds the context.
        if step.keyword == "ONBUILD" or not all("type=cache" in flag for flag in mounts):
            yield "."
