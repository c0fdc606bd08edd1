"""This notes the files that a user's agent reads as it works, so that an edited prompt shows."""

import functools
import hashlib
import os
import stat
import sys
import time
import weakref
from contextlib import suppress
from contextvars import ContextVar
from importlib.util import source_from_cache
from types import FrameType
from typing import Any

from terminalbench.agents.python.code_digest import LIBRARIES

_MAX_FILES = 500
_MAX_HASHED = 16 * 2**20
_AGENTS_FOLDER = "<agent>/"
_TOO_MANY = f"over {_MAX_FILES} files"
_LIBRARIES = tuple(f"{folder}/" for folder in LIBRARIES)
_OURS = __file__.rpartition("agents/python/")[0]
_NOT_THE_USERS = (
    *_LIBRARIES,
    *("/proc/", "/sys/", "/dev/", "/etc/", "/usr/lib/", "/usr/share/"),
    _OURS,
)

_watching: "ContextVar[ReadFiles | None]" = ContextVar("watching", default=None)
_watchers: "dict[int, weakref.ref[ReadFiles]]" = {}
"""Unlike a `WeakSet`, it can be copied while another thread adds to it."""


class ReadFiles:
    """These are the files that an agent's class has read in this process, in any trial."""

    def __init__(self, kind: type) -> None:
        file = getattr(sys.modules.get(kind.__module__), "__file__", None)
        self._folder = os.path.dirname(os.path.abspath(file)) if file else os.getcwd()
        # An installed agent's prompts lie among the libraries.
        package = kind.__module__.partition(".")[0]
        self._package = tuple(f"{library}{package}/" for library in _LIBRARIES)
        self._began = time.time()
        self._digests: dict[str, str] = {}

    @property
    def digests(self) -> dict[str, str]:
        """By path, as each was when it was first read."""
        return self._digests.copy()

    def watch(self) -> None:
        """Record the files that are read from now on.

        That covers this asyncio task, those that it starts, and the threads of the agent's code.
        """
        _add_hook()
        _watching.set(self)
        _watchers[id(self)] = weakref.ref(self)

    def has_code(self, file: str) -> bool:
        is_beside = file.startswith(f"{self._folder}/") and not file.startswith(_NOT_THE_USERS)
        return is_beside or file.startswith(self._package)

    def changed(self, name: str, digest: str) -> str | None:
        """The path of an entry of another run's `digests`, unless this agent finds it the same."""
        path = os.path.normpath(name.replace(_AGENTS_FOLDER, f"{self._folder}/", 1))
        return None if _digest(path) == digest else path

    def note(self, path: str) -> None:
        if path.endswith(".pyc"):
            path = source_from_cache(path)
        whole = os.path.abspath(path)
        if whole.startswith(_NOT_THE_USERS) and not whole.startswith(self._package):
            return
        # A copy of the agent's folder is then judged by its own files.
        name = _AGENTS_FOLDER + os.path.relpath(path, self._folder) if os.path.isabs(path) else path
        # What was written during the run is the agent's own scratch or a download.
        if name in self._digests or os.stat(path).st_ctime > self._began:
            return
        if len(self._digests) >= _MAX_FILES:
            self._digests[_TOO_MANY] = ""
        elif digest := _digest(path):
            self._digests[name] = digest


@functools.cache
def _add_hook() -> None:
    sys.addaudithook(_on_event)


def _on_event(event: str, args: tuple[Any, ...]) -> None:
    if event != "open":
        return
    path, _, flags = args
    if isinstance(path, int) or flags & (os.O_WRONLY | os.O_TRUNC):
        return
    files = _watching.get()
    token = _watching.set(None)  # We open the file too.
    try:
        for each in [files] if files else _callers(sys._getframe().f_back):
            with suppress(OSError, ValueError):
                each.note(os.fsdecode(path))
    finally:
        _watching.reset(token)


def _callers(frame: FrameType | None) -> list[ReadFiles]:
    """A thread inherits no context, so the code that runs in it tells whose it is."""
    watchers = [one for reference in _watchers.copy().values() if (one := reference())]
    while watchers and frame and not (file := frame.f_code.co_filename).startswith(_OURS):
        if found := [one for one in watchers if one.has_code(file)]:
            return found
        frame = frame.f_back
    return []


def _digest(path: str) -> str | None:
    """None for what is no plain file, or cannot be read."""
    with suppress(OSError):
        if not stat.S_ISREG((found := os.stat(path)).st_mode):
            return None
        if found.st_size > _MAX_HASHED:
            return f"{found.st_size} bytes of {int(found.st_mtime)}"
        with open(path, "rb") as file:
            return f"sha256:{hashlib.file_digest(file, 'sha256').hexdigest()}"
    return None
