"""This module reads a Compose file's variables, paths and several spellings of values."""

import copy
import posixpath
import re
import shlex
from dataclasses import dataclass

from terminalbench.core.errors import UsageError
from terminalbench.tasks.compose.interpolation import Lookup, interpolate, parse_env_file
from terminalbench.tasks.fields import Field, settings
from terminalbench.tasks.folder import TaskFolder
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Lack

TRIAL_LOGS = "/tbench-trial-logs"
"""Stands for the log folders that a trial gets on the host, which do not exist yet."""

_SECONDS = {"ns": 1e-9, "us": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = r"(\d{1,12}(?:\.\d{1,12})?)(ns|us|ms|s|m|h)"


@dataclass(frozen=True)
class VolumeEntry:
    """A mount is one entry of a service's `volumes`, in either spelling."""

    kind: str
    source: str | None
    target: str
    options: tuple[str, ...] = ()


class ComposeFile:
    """This is one parsed Compose file, whose variables are expanded as values are read."""

    def __init__(
        self,
        folder: TaskFolder,
        path: str,
        outer: Lookup,
        directory: str | None = None,
        *,
        dotenv: bool | list[str] = True,
    ) -> None:
        """`dotenv` is the files that give variables their defaults. True means `.env`, if any."""
        self.folder = folder
        self.path = path
        self.directory = posixpath.dirname(path) if directory is None else directory
        self.reached: set[str] = set()
        """Every path of the task that it was seen to name."""
        self.lacks = folder.reading.lacks
        self._outer = outer
        self._defaults: dict[str, str] = {}
        if dotenv is True:
            dotenv = list(filter(folder.has, [posixpath.join(self.directory, ".env")]))
        for defaults in dotenv or []:
            self._defaults |= self.env_file(defaults)
        self.top = settings(folder.reading, folder.root / path, folder.document(path), self._expand)

    def read_again(self) -> "ComposeFile":
        """A copy whose problems and digest are its own. Its variables are still the task's."""
        other = copy.copy(self)
        other.folder = copy.copy(self.folder)
        other.folder.reading = Reading(self.folder.root, {})
        other.top = Field(other.folder.reading, self.top.file, self.top.raw, expand=self._expand)
        return other

    def lookup(self, name: str) -> str | None:
        return self._defaults.get(name) if (value := self._outer(name)) is None else value

    def locate(self, path: str) -> str | None:
        """A path that the file names, relative to the task. None if it is outside the task."""
        if path.startswith("~"):
            return None
        # Compose tidies `..` away before any link is followed.
        inner = self.folder.within(posixpath.normpath(posixpath.join(self.directory, path)))
        if inner is not None:
            self.reached.add(inner)
        return inner

    def env_file(self, path: str) -> dict[str, str]:
        text = self.folder.text(path)
        self.folder.reading.record(path, text)
        try:
            return parse_env_file(text, self.lookup, self.lacks)
        except ValueError as error:
            raise UsageError(f"{self.folder.root / path}: {error}") from None

    def assignments(self, field: Field) -> dict[str, str]:
        """`environment` or `args`. A name with no value takes the host's, if it has one."""
        if isinstance(field.raw, list):
            parts = (text.partition("=") for text in field.texts())
            pairs = [(name, value if equals else None) for name, equals, value in parts]
        else:
            pairs = [(name, value.scalar()) for name, value in field.items()]
        found = {name: self.lookup(name) if value is None else value for name, value in pairs}
        for name in (name for name, value in found.items() if value is None):
            self.lacks(name, "empty")
        return {name: value for name, value in found.items() if value is not None}

    def _expand(self, text: str) -> str:
        def unset(name: str, lack: Lack) -> None:
            self.lacks(name, lack)
            if lack == "empty":
                self.top.warn(f"uses the variable {name}, which is not set and is read as empty.")

        return interpolate(text, self.lookup, unset)


def short_or(field: Field, key: str) -> Field:
    """Many settings are either one value or a table that holds it under `key`."""
    return field[key] if isinstance(field.raw, dict) else field


def is_remote(context: str) -> bool:
    return "://" in context or context.startswith(("git@", "github.com/"))


def is_trial_logs(source: str) -> bool:
    return (posixpath.normpath(source) + "/").startswith(TRIAL_LOGS + "/")


def read_mount(field: Field) -> VolumeEntry:
    if isinstance(field.raw, dict):
        options = ["ro"] if field["read_only"].flag() else []
        if field["volume"]["nocopy"].flag():
            options.append("nocopy")
        if size := read_size(field["tmpfs"]["size"]):
            options.append(f"size={size}")
        if mode := field["tmpfs"]["mode"].integer():
            options.append(f"mode={mode:o}")
        target = field["target"].required().text() or ""
        return VolumeEntry(
            field["type"].text() or "volume", field["source"].text(), target, (*options,)
        )
    source, _, rest = (field.required().text() or "").partition(":")
    if not rest:
        return VolumeEntry("volume", None, source)
    target, _, modes = rest.partition(":")
    kind = "bind" if source.startswith((".", "/", "~")) else "volume"
    return VolumeEntry(kind, source, target, tuple(modes.split(",")))


def read_argv(field: Field) -> tuple[str, ...] | None:
    if isinstance(field.raw, list):
        return field.texts()
    text = field.text()
    try:
        return None if text is None else tuple(shlex.split(text))
    except ValueError:
        field.expected("a command whose quotes are all closed")
        return None


def read_size(field: Field) -> int | None:
    """Read a size such as `512m`, in bytes."""
    if (text := field.scalar()) is None:
        return None
    if size := re.fullmatch(r"(\d{1,18}(?:\.\d+)?) ?(?:([kmgt])i?)?b?", text.lower()):
        return int(float(size[1]) * 1024 ** " kmgt".index(size[2] or " "))
    field.expected("a size such as 512M or 2G")
    return None


def read_seconds(field: Field, default: float) -> float:
    if (text := field.scalar()) is None:
        return default
    if text != "0" and not re.fullmatch(f"(?:{_DURATION_PART})+", text):
        field.expected("a duration such as 30s or 1m30s")
    return sum(float(count) * _SECONDS[unit] for count, unit in re.findall(_DURATION_PART, text))
