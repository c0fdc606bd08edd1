"""A planned build consists of these steps, which change files. They hold no variables."""

from collections.abc import Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase

from terminalbench.tasks.tree import Tree

Layers = tuple[str, ...]
"""Folders, topmost first."""


@dataclass(frozen=True)
class Step:
    """A step changes an image's files."""

    line: str
    """Its instruction, for messages."""


@dataclass(frozen=True)
class FileSystem:
    """This is an image's or a stage's files: those of a base image, after some steps."""

    base: Layers = ()
    steps: tuple[Step, ...] = ()


@dataclass(frozen=True)
class Run(Step):
    """This step runs a command in a container."""

    argv: tuple[str, ...]
    env: Mapping[str, str]
    user: str
    workdir: str
    script: str | None = None
    """The text of the program that `argv` names, if that is a here-document."""


@dataclass(frozen=True)
class MakeFolder(Step):
    """This step makes whatever part of a path is missing."""

    path: str
    owner: str


@dataclass(frozen=True)
class Copy(Step):
    """This step copies what one path or pattern names."""

    source: Tree | FileSystem
    pattern: str
    destination: str
    """It ends with a slash if it must be a folder."""
    owner: str
    mode: str
    """In octal, in symbols, or empty."""


def matches(name: str, pattern: str) -> bool:
    """Whether one part of a path fits one part of a pattern, by Go's rules."""
    return fnmatchcase(name, pattern.replace("[^", "[!"))
