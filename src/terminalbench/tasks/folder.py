"""Loaders read a task's files through this module, which keeps them inside the task.

The files that we parse or run are read as if saved on Unix. Data is never changed.
"""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from terminalbench.core.errors import UsageError, first_few
from terminalbench.tasks.build_context import without_unread_tests
from terminalbench.tasks.documents import (
    BOM,
    as_saved_on_unix,
    read_bytes,
    read_document,
    read_text,
)
from terminalbench.tasks.edits import version_of
from terminalbench.tasks.ignore import Decision, Filter, dockerignore
from terminalbench.tasks.reading import Reading
from terminalbench.tasks.task import Build
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.tasks.walk import portable_mode, walk

MAX_SCRIPT_BYTES = 64 << 20

_DESKTOP_FILES = {".DS_Store", "__MACOSX", "Thumbs.db", "desktop.ini"}
_APPLE_DOUBLE = b"\x00\x05\x16\x07"
_SHEBANG = re.compile(rb"#![ \t]*/")
_SCRIPT_NAME = re.compile(r".*\.sh|test_.*\.py|Dockerfile")
_FILES_NAMED = 10


class TaskFolder:
    """This reads one task's folder. Paths are relative to it, with forward slashes."""

    def __init__(self, reading: Reading) -> None:
        self.reading = reading
        self.root = reading.path
        """As the user named it, for messages."""
        self.real = Path(os.path.realpath(reading.path))
        # The files that we read or run, with their modes. They are cleaned in every tree.
        self._ours: dict[Path, int] = {}
        self._saved_on_windows = False
        self._windows_data: dict[str, set[str]] = defaultdict(set)

    def has(self, path: str) -> bool:
        return os.path.lexists(self.root / path)

    def warn_if_misnamed(self, path: str, *others: str) -> None:
        """`path` is optional, so a file beside it with one of these names would go unnoticed."""
        if self.has(path):
            return
        parent, name = posixpath.split(path)
        for other in others:
            if self.has(found := posixpath.join(parent, other)):
                self.reading.warn(f"{self.root / found}: is not used as {name} unless renamed.")

    def within(self, path: str) -> str | None:
        """Where `path` really leads, or None if that is outside the task."""
        real = Path(os.path.realpath(self.real / path))
        return real.relative_to(self.real).as_posix() if real.is_relative_to(self.real) else None

    def text(self, path: str) -> str:
        self._ours.setdefault(self._locate(path), 0o644)
        return read_text(self.root / path)

    def document(self, path: str, *, last_key_wins: bool = False) -> object:
        self._ours.setdefault(self._locate(path), 0o644)
        return read_document(self.root / path, last_key_wins=last_key_wins)

    def script(self, path: str) -> Entry:
        """A script that we run. Read these before any tree that may hold them too."""
        self._ours[self._locate(path)] = 0o755
        content = as_saved_on_unix(read_bytes(self.root / path, MAX_SCRIPT_BYTES))
        if content.startswith((b"\xff\xfe", b"\xfe\xff")):
            raise UsageError(f"{self.root / path}: is UTF-16 text. Save the file as UTF-8.")
        entry = Entry(posixpath.basename(path), content, 0o755)
        self.reading.record(path, Tree((entry,)).digest)
        return entry

    def test_script(self, path: str) -> Entry:
        entry = self.script(path)
        if isinstance(entry.content, bytes) and not entry.content.strip():
            raise UsageError(f"{self.root / path}: is empty. Write the tests in it.")
        return entry

    def detect_windows(self, config: str, test_scripts: Iterable[str]) -> None:
        """Data may hold CRLF or a BOM on purpose, but no working test script does."""
        if not (scripts := list(filter(self.has, test_scripts))):
            return
        contents = [read_bytes(self._locate(path), MAX_SCRIPT_BYTES) for path in [config, *scripts]]
        crlf = [b"\r\n" in content for content in contents if b"\n" in content]
        has_boms = all(content.startswith(BOM) for content in contents)
        self._saved_on_windows = has_boms or (bool(crlf) and all(crlf))

    def warn_of_windows_data(self) -> None:
        """Call this once every tree has been read."""
        for mark, paths in self._windows_data.items():
            names = first_few(sorted(paths), _FILES_NAMED)
            self.reading.warn(
                f"{self.root}: looks saved on Windows, and data is used as it is, with {mark} in "
                f"{names}. Unless the task needs that, convert each file with `dos2unix`."
            )

    def tree(
        self,
        path: str,
        *,
        ignore: Filter | None = None,
        follow_links: bool = False,
        is_run: bool = False,
    ) -> Tree:
        """`is_run` marks the tests and the solution, whose scripts must work as they are.

        With `follow_links`, a link to elsewhere in the task is copied and one out is refused.
        """
        if not self.has(path):
            return Tree()
        top = self._locate(path)
        if not top.is_dir():
            raise UsageError(f"{self.root / path}: is not a folder. Replace it with one.")

        def judge(inner: str, is_folder: bool) -> Decision:
            if _is_desktop_file(top / inner):
                return "drop"
            return ignore(inner, is_folder) if ignore else "keep"

        def follow(link: Path) -> Path | None:
            target = self._locate(link.relative_to(self.real).as_posix())
            written = os.readlink(link)
            direct = os.path.normpath(link.parent / written) == str(target)
            stays = link.is_relative_to(top) and target.is_relative_to(top)
            if not target.exists() or (stays and direct and not os.path.isabs(written)):
                return None
            return target

        entries = walk(
            top, warn=self.reading.warn, ignore=judge, follow=follow if follow_links else None
        )
        tree = Tree(tuple(self._cleaned(entry, is_run=is_run) for entry in entries))
        self.reading.record(path, tree.digest)
        return tree

    def file(self, path: str, name: str) -> Tree:
        """One file, under a new name."""
        source = self._locate(path)
        if not source.is_file():
            raise UsageError(f"{self.root / path}: is not a regular file. Replace it with one.")
        entry = self._cleaned(Entry(name, source, portable_mode(source.stat().st_mode)))
        self.reading.record(path, Tree((replace(entry, path="file"),)).digest)
        return Tree((entry,))

    def build(self, context: str, dockerfile: str, *, inline: str | None = None) -> Build:
        text = self.text(dockerfile) if inline is None else inline
        if not re.search(r"^[ \t]*FROM\b", text, re.IGNORECASE | re.MULTILINE):
            raise UsageError(f"{self.root / dockerfile}: has no FROM line. Name a base image.")
        if inline is None:
            self.reading.record(dockerfile, text)
        if not self.has(context):
            raise UsageError(f"{self.root / context}: the build context is missing. Add it.")
        rules = [f"{dockerfile}.dockerignore", posixpath.join(context, ".dockerignore")]
        ignore = next((dockerignore(self.text(file)) for file in rules if self.has(file)), None)
        files = self.tree(context, ignore=ignore)
        if posixpath.normpath(context) == ".":
            files = without_unread_tests(files, text)
        return Build(files, text, label=f"the image of {self.root.name}")

    def _locate(self, path: str) -> Path:
        inner = self.within(path)
        if inner is None:
            raise UsageError(
                f"{self.root / path}: is a link that leads outside the task. "
                "Copy what it points to into the task."
            )
        return self.real / inner

    def _cleaned(self, entry: Entry, *, is_run: bool = False) -> Entry:
        source = entry.content
        if not isinstance(source, Path):
            return entry
        if source not in self._ours and self._needs_cleaning(source, is_run):
            self._ours[source] = entry.mode
        if source in self._ours:
            return Entry(entry.path, as_saved_on_unix(source.read_bytes()), self._ours[source])
        return replace(entry, version=version_of(source))

    def _needs_cleaning(self, file: Path, is_run: bool) -> bool:
        """Whether it is a script with CRLF or a BOM. Other files that have them are only noted."""
        with file.open("rb") as stream:
            start = stream.read(4096)
        has_shebang = bool(_SHEBANG.match(start.removeprefix(BOM)))
        if b"\0" in start or not (has_shebang or self._saved_on_windows):
            return False
        if file.stat().st_size > MAX_SCRIPT_BYTES or b"\0" in (content := file.read_bytes()):
            return False
        path = file.relative_to(self.real).as_posix()
        if self._saved_on_windows:
            marks = ["CRLF line ends"] if b"\r\n" in content else []
            if content.startswith(BOM):
                marks.append("a byte-order mark")
            if has_shebang or _SCRIPT_NAME.fullmatch(file.name):
                return bool(marks)
            for mark in marks:
                self._windows_data[mark].add(path)
            return False
        is_broken = start.startswith(BOM) or start.partition(b"\n")[0].endswith(b"\r")
        if is_broken and not is_run:  # To mend it may be the agent's job.
            self.reading.warn(
                f"{self.root / path}: is a script with Windows line ends or a byte-order mark, "
                "which may keep it from running. It is used as it is. Unless the task needs "
                "that, convert it with `dos2unix`."
            )
        return is_broken and is_run


def _is_desktop_file(path: Path) -> bool:
    if path.name.startswith("._") and not path.is_symlink() and path.is_file():
        with path.open("rb") as stream:
            return stream.read(4) == _APPLE_DOUBLE
    return path.name in _DESKTOP_FILES
