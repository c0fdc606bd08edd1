"""This module keeps what the hub has sent, so that a later run needs no network.

ORG/NAME/DIGEST/       a task's files, put there only once they match the digest
ORG/NAME/refs/*.json   the version that a ref led to
.lists/*.json          what `tbench datasets` last showed
"""

import hashlib
import json
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.tasks.datasets import slots
from terminalbench.tasks.datasets.hub import packages, versions
from terminalbench.tasks.datasets.hub.client import HubClient, HubError, hub_url
from terminalbench.tasks.datasets.hub.names import LATEST, SHA256, HubName
from terminalbench.tasks.datasets.hub.versions import Release, Version
from terminalbench.tasks.discover import Candidate, FoundTasks, Labels
from terminalbench.tasks.selection import Selection, select

T = TypeVar("T")

_DOWNLOADS_AT_ONCE = 8


@dataclass(frozen=True)
class _Listed(Candidate):
    """This task can be selected by its name before it is downloaded."""

    package: str = ""

    @cached_property
    def labels(self) -> Labels:
        return Labels(self.id, self.package)


class HubStore:
    """This store gives the hub's tasks as folders."""

    def __init__(self, data_dir: Path, progress: Callable[[str], None]) -> None:
        self._top, self._progress = data_dir.absolute() / "hub", progress

    def find(self, name: HubName, selection: Selection) -> FoundTasks:
        """Only the tasks that `selection` keeps by their names are downloaded and returned."""
        version, warnings = self._version(name)
        listed: dict[Candidate, HubName] = {
            _Listed(self._folder(task), "harbor", task_id, task.package): task
            for task, task_id in zip(version.tasks, _ids(version.tasks), strict=True)
        }
        limit = None if selection.categories or selection.difficulties else selection.limit
        by_name = Selection(selection.ids, exclude=selection.exclude, limit=limit)
        chosen, _ = select([*listed], by_name, str(name))
        warnings += self._obtain([listed[task] for task in chosen], name)
        is_telling = name.is_tag and name.ref != LATEST
        return FoundTasks(
            str(name if is_telling or version.revision is None else name.at(str(version.revision))),
            tuple(Candidate(task.path, "harbor", task.id) for task in chosen),
            tuple(warnings),
            selector=str(name),
            origin=hub_url().rpartition("@")[2],
            commit=SHA256 + version.digest,
        )

    def releases(self, package: HubName | None) -> list[Release]:
        """Every version of `package`, or else the tagged versions of every dataset."""
        record = self._top / ".lists" / _key(hub_url(), package.package if package else None)
        stored = _read(record, lambda rows: [*map(_release, rows)])
        hub = HubClient(brief=stored is not None)
        try:
            found = versions.releases_of(hub, package) if package else versions.tagged_datasets(hub)
        except HubError as error:
            if stored is None:
                raise
            self._progress(f"{error} Its last list is used.")
            return stored
        _write(record, [*map(asdict, found)])
        return found

    def _version(self, name: HubName) -> tuple[Version, list[str]]:
        version, warnings = _read(self._record(name), _version), []
        if version is None or name.is_tag:  # A tag can move.
            try:
                version = versions.resolve(HubClient(brief=version is not None), name, version)
            except HubError as error:
                if version is None:
                    raise HubError(f"{name} cannot be looked up. {error}") from None
                was = f"{SHA256}{version.digest[:12]}"
                warnings.append(f"{name} is used as last fetched, at {was}. {error}")
            else:
                for ref in {name.ref, SHA256 + version.digest, str(version.revision or name.ref)}:
                    _write(self._record(name.at(ref)), asdict(version))
        warnings += [f"{name}: {warning}." for warning in version.warnings]
        return version, warnings + _withdrawn(name, version.yanked)

    def _obtain(self, tasks: Sequence[HubName], dataset: HubName) -> list[str]:
        with self._storing():
            missing = [task for task in tasks if not self._has(task)]
        if not missing:
            return []
        noun = "tasks" if len(missing) > 1 else "task"
        self._progress(f"Fetching {len(missing)} {noun} of {dataset}")
        hub, pool = HubClient(), ThreadPoolExecutor(_DOWNLOADS_AT_ONCE)
        try:
            fetches = {pool.submit(self._download, hub, task): task for task in missing}
            for done, fetch in enumerate(as_completed(fetches), 1):
                fetch.result()
                if len(missing) >= 20 and done % (len(missing) // 10) == 0:
                    self._progress(f"Fetched {done} of {len(missing)}")
        finally:
            hub.stop()
            pool.shutdown(cancel_futures=True)
        return [
            warning
            for fetch, task in fetches.items()
            if task.package != dataset.package
            for warning in _withdrawn(task, fetch.result())
        ]

    def _has(self, task: HubName) -> bool:
        folder = self._folder(task)
        if not folder.is_dir():
            return False
        if not packages.has_digest(folder, folder.name):
            raise UsageError(
                f"{folder}: has changed since it was downloaded, so it is not the hub's "
                f"{task.package}. Move it away or delete it, and it is downloaded again."
            )
        return True

    def _download(self, hub: HubClient, task: HubName) -> str | None:
        """Returns the publisher's reason if the task is withdrawn."""
        folder = self._folder(task)
        with self._storing(), slots.locked(folder.parent):
            if folder.is_dir():  # Another process fetched it while we waited.
                return None
            with slots.draft_folder(folder.parent) as draft:
                try:
                    with hub.reading():
                        if not (row := versions.task_row(hub, task)):
                            raise HubError("The hub does not show that version.")
                        hub.save(row["archive_path"], draft / "archive")
                    packages.unpack(draft / "archive", draft / "files")
                    if not packages.has_digest(draft / "files", folder.name):
                        raise packages.BadArchive("its files do not match its digest")
                except HubError as error:
                    raise HubError(f"{task} cannot be downloaded. {error}") from None
                except packages.BadArchive as error:
                    raise UsageError(
                        f"The archive of {task} is refused: {error}. Tell its publisher, or "
                        "leave the task out with --exclude."
                    ) from None
                (draft / "files").rename(folder)
        return versions.yanked(row)

    @contextmanager
    def _storing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"The hub's tasks cannot be stored in {self._top}: {error.strerror}. "
                "Name another folder with --data-dir."
            ) from None

    def _folder(self, task: HubName) -> Path:
        return self._top / task.org / task.name / str(task.digest)

    def _record(self, name: HubName) -> Path:
        # A digest means the same on every hub.
        key = _key(None if name.digest else hub_url(), str(name))
        return self._top / name.org / name.name / "refs" / key


def _ids(tasks: Sequence[HubName]) -> list[str]:
    """A task's id is its name, with its org and then its digest where those tell it apart."""
    names = Counter(task.name.casefold() for task in tasks)
    ids = [t.name if names[t.name.casefold()] == 1 else f"{t.org}_{t.name}" for t in tasks]
    counts = Counter(map(str.casefold, ids))
    return [
        task_id if counts[task_id.casefold()] == 1 else f"{task_id}_{str(task.digest)[:8]}"
        for task_id, task in zip(ids, tasks, strict=True)
    ]


def _withdrawn(name: HubName, reason: str | None) -> list[str]:
    return [f"{name} was withdrawn by its publisher: {reason}."] if reason else []


def _key(*parts: str | None) -> str:
    return f"{hashlib.sha256(repr(parts).encode()).hexdigest()[:32]}.json"


def _version(stored: Any) -> Version:
    tasks = tuple(HubName(**task) for task in stored["tasks"])
    return replace(Version(**stored), tasks=tasks, warnings=tuple(stored["warnings"]))


def _release(stored: Any) -> Release:
    return replace(Release(**stored), name=HubName(**stored["name"]), tags=tuple(stored["tags"]))


def _read(record: Path, rebuild: Callable[[Any], T]) -> T | None:
    with suppress(OSError, ValueError, TypeError, LookupError):
        return rebuild(json.loads(record.read_bytes()))
    return None


def _write(record: Path, content: object) -> None:
    # A data directory that is shared may be read-only, and still hold all the tasks.
    with suppress(OSError):
        record.parent.mkdir(parents=True, exist_ok=True)
        publish(record, json.dumps(content))
