"""This module looks datasets up in a registry, and fetches them with git."""

import os
import re
from dataclasses import dataclass, field, replace
from pathlib import Path

from terminalbench.core.errors import UsageError, suggest
from terminalbench.tasks.datasets import registry
from terminalbench.tasks.datasets.git import Checkout, Progress, checkout, public_url
from terminalbench.tasks.datasets.registry import DatasetContents, Location, RegistryEntry
from terminalbench.tasks.discover import Candidate, FoundTasks, discover, stays_inside, task_in
from terminalbench.tasks.walk import MAX_FILES, MAX_TREE_BYTES

TERMINAL_BENCH_2 = "terminal_bench_2"
TERMINAL_BENCH_2_URL = "https://github.com/harbor-framework/terminal-bench-2"
FETCH_TIMEOUT = 3600

# Public, and part of the format: it keeps crawlers out, not people.
_ZIP_PASSWORD = b"TERMINAL-BENCH-ADAPTED-DATASET"


def is_git_url(source: str) -> bool:
    return bool(re.match(r"(https?|ssh|git|file)://|[\w.-]+@[\w.-]+:", source))


@dataclass
class Fetcher:
    """A fetcher finds the tasks of a named dataset or a git URL, and keeps them in `data_dir`."""

    data_dir: Path
    registry_url: str | None = None
    repo_url: str | None = None
    progress: Progress = field(default=lambda message: None)

    def __post_init__(self) -> None:
        self._fetched: dict[tuple[str, str | None], Checkout] = {}
        self._store = self.data_dir / "registries"
        self._registries = (
            (self.registry_url,) if self.registry_url else registry.DEFAULT_REGISTRIES
        )

    def repository(self, source: str) -> FoundTasks:
        """`URL`, `URL#REVISION` or `URL#REVISION:FOLDER`."""
        url, _, fragment = source.partition("#")
        revision, _, path = fragment.partition(":")
        name = re.split("[/:]", public_url(url).rstrip("/").removesuffix(".git"))[-1]
        contents = DatasetContents(Location(url, path or ".", revision or None))
        return self._found(name, public_url(url) + source[len(url) :], contents)

    def dataset(self, selector: str) -> FoundTasks:
        """`NAME`, `NAME@VERSION` or `NAME==VERSION`."""
        if selector == TERMINAL_BENCH_2 and not self.registry_url:
            contents = DatasetContents(Location(TERMINAL_BENCH_2_URL))
        else:
            contents = registry.contents_of(self._look_up(selector))
        return self._found(selector.replace("==", "@").replace("/", "_"), selector, contents)

    def lists(self, selector: str, *, may_download: bool = True) -> bool:
        """Say whether a registry has that dataset. Raises if the user's own was never readable."""
        for source in self._registries:
            rows = registry.stored_entries(source, self._store)
            if may_download and not _choose(rows, selector):
                try:
                    rows = registry.read_entries(source, self._store)
                except UsageError:
                    if self.registry_url and not rows:
                        raise
            if _choose(rows, selector):
                return True
        return False

    def all_entries(self) -> list[RegistryEntry]:
        rows: list[RegistryEntry] = []
        for source in self._registries:
            try:
                rows += registry.read_entries(source, self._store)
            except UsageError as error:
                stored = registry.stored_entries(source, self._store)
                if self.registry_url and not stored:
                    raise
                self.progress(f"{error}{' Its last copy is used.' if stored else ''}")
                rows += stored
        return rows

    def _look_up(self, selector: str) -> RegistryEntry:
        sources = self._registries[::-1] if "==" in selector else self._registries
        for source in sources:
            if row := _choose(registry.stored_entries(source, self._store), selector):
                return row
        known: list[RegistryEntry] = []
        failures: list[str] = []
        for source in sources:
            try:
                rows = registry.read_entries(source, self._store)
            except UsageError as error:
                failures.append(str(error))
                rows = registry.stored_entries(source, self._store)
            if row := _choose(rows, selector):
                for failure in failures:
                    self.progress(failure)
                return row
            known += rows
        raise UsageError("\n".join([_unknown(selector, known, bool(failures)), *failures]))

    def _found(self, name: str, selector: str, contents: DatasetContents) -> FoundTasks:
        warnings = list(contents.warnings)
        candidates = [self._task(task, location) for task, location in contents.tasks]
        if contents.folder:
            top, folder = self._fetch(contents.folder)
            found = discover(folder)
            warnings += found.warnings
            # A checkout's own folder is named by its commit, which is no id for a task.
            candidates = [
                replace(task, listed_as=name) if task.path == top else task
                for task in found.candidates
            ]
            if contents.subset is not None:
                by_id = {task.id: task for task in candidates}
                candidates = [
                    by_id.get(task) or Candidate(folder / task, "incomplete", task)
                    for task in sorted(set(contents.subset))
                ]
            for task in candidates:
                if not stays_inside(task.path, top):
                    raise UsageError(f"{task.path}: is a link that leads outside the dataset.")
        if not candidates:
            raise UsageError(f"{selector} lists no task. Correct its entry in the registry.")
        origins = dict.fromkeys((public_url(u), c.commit) for (u, _), c in self._fetched.items())
        return FoundTasks(
            name,
            tuple(candidates),
            tuple(warnings),
            selector=selector,
            origin=",".join(url for url, _ in origins) or None,
            commit=",".join(commit for _, commit in origins) or None,
        )

    def _task(self, name: str, location: Location) -> Candidate:
        folder = self._fetch(location)[1]
        task = task_in(folder) or Candidate(folder, "incomplete")
        return replace(task, listed_as=name.rpartition("/")[2])

    def _fetch(self, location: Location) -> tuple[Path, Path]:
        """The checkout, and the location's folder in it."""
        if location.url is None:
            return Path(location.path), Path(location.path)
        url = self.repo_url or location.url
        if not is_git_url(url) and os.path.exists(url):
            url = os.path.abspath(url)
        if (url, location.revision) not in self._fetched:
            self._fetched[url, location.revision] = checkout(
                url,
                location.revision,
                store=self.data_dir,
                timeout=FETCH_TIMEOUT,
                branch=location.branch,
                # Only Terminal-Bench 1's registry names a branch, and only it has zipped tasks.
                prepare=_Unzip(location.path) if location.branch else None,
                progress=self.progress,
            )
        top = self._fetched[url, location.revision].path
        if not stays_inside(top / location.path, top):
            raise UsageError(
                f"{location.path!r} leads outside {public_url(url)}. Correct the path."
            )
        return top, top / location.path


def _choose(rows: list[RegistryEntry], selector: str) -> RegistryEntry | None:
    name, version = _split(selector)
    matches = [row for row in rows if row.name == name and version in (None, row.version)]
    if not matches and selector == TERMINAL_BENCH_2:
        return _choose(rows, "terminal-bench@2.0")
    return registry.best_version(matches) if matches else None


def _split(selector: str) -> tuple[str, str | None]:
    name, _, version = selector.replace("==", "@").partition("@")
    return name.strip(), version.strip() or None


def _unknown(selector: str, rows: list[RegistryEntry], some_failed: bool) -> str:
    name, version = _split(selector)
    if versions := sorted({row.version for row in rows if row.name == name}):
        return f"The dataset {name} has no version {version}. It has: {', '.join(versions)}."
    nearby = [entry for entry in os.listdir() if not entry.startswith(".")]
    hint = suggest(name, ["demo", TERMINAL_BENCH_2, *(row.name for row in rows), *nearby])
    where = "a dataset that could be looked up" if some_failed else "a known dataset"
    return f"{selector!r} is not a file, a folder or {where}.{hint or ' See `tbench datasets`.'}"


@dataclass(frozen=True)
class _Unzip:
    """This unpacks the zipped tasks of one folder. Its repr is part of the checkout's key."""

    path: str

    def __call__(self, top: Path) -> None:
        import zipfile
        import zlib

        folder = top / self.path
        if not stays_inside(folder, top):
            return
        for file in sorted(folder.glob("*.zip")):
            if file.is_symlink() or not file.is_file():
                continue
            try:
                with zipfile.ZipFile(file) as archive:
                    members = archive.infolist()
                    size = sum(member.file_size for member in members)
                    if len(members) > MAX_FILES or size > MAX_TREE_BYTES:
                        raise ValueError("it is larger than a task may be")
                    if not all(stays_inside(folder / m.filename, folder) for m in members):
                        raise ValueError("it has a path that leads outside the dataset")
                    archive.extractall(folder, pwd=_ZIP_PASSWORD)
            except (zipfile.BadZipFile, zlib.error, RuntimeError, ValueError) as error:
                raise UsageError(
                    f"The dataset's {file.name} cannot be unpacked: {error}."
                ) from None
            file.unlink()
