"""This module asks the hub which versions a package has, and what each one holds.

The queries that resolve a name are those that Harbor itself sends.
"""

import hashlib
import re
from dataclasses import dataclass, replace
from typing import Any

from terminalbench.core.errors import UsageError, first_few
from terminalbench.tasks.datasets.hub.client import LOGIN_VARIABLE, HubClient
from terminalbench.tasks.datasets.hub.names import LATEST, SHA256, HubName
from terminalbench.tasks.datasets.transfer import plain_line

_IN_PACKAGE = "package:package_id!inner(*,org:org_id!inner(name))"
_TASK = "task_version:task_version_id(content_hash,package:package_id(name,org:org_id(name)))"
_HISTORY = "id,revision,content_hash,published_at,published_by,yanked_at,yanked_by,yanked_reason"
_REFS_NAMED = 12
_FOR_PRIVATE = f"If it is private, set {LOGIN_VARIABLE} to a key that may read it."


class NoSuchPackage(UsageError):
    """The hub answered, and shows us no package of that name."""


@dataclass(frozen=True)
class Version:
    """This is one version of a dataset, or of a single task."""

    digest: str
    revision: int | None
    tasks: tuple[HubName, ...]
    """Each is named by its digest."""
    warnings: tuple[str, ...] = ()
    yanked: str | None = None
    """The publisher's reason for withdrawing it."""


@dataclass(frozen=True)
class Release:
    """This describes a version in a list."""

    name: HubName
    """By its most telling ref: a tag of its own, or else `latest` or its revision."""
    revision: int
    digest: str
    tags: tuple[str, ...]
    is_yanked: bool
    description: str
    task_count: int | None


def resolve(hub: HubClient, name: HubName, known: Version | None = None) -> Version:
    """If `name` still leads to the `known` version, its tasks are not listed again."""
    with hub.reading():
        package = _package(hub, name)
        wanted = name if name.digest is None or len(name.digest) == 64 else _completed(hub, name)
        is_task = package["type"] == "task"
        row = task_row(hub, wanted) if is_task else _dataset_row(hub, wanted)
        if not row:
            raise _no_version(hub, name)
        digest = _digest(row)
        if wanted.digest not in (None, digest):
            raise UsageError(f"The hub answered {name} with another version, {SHA256}{digest}.")
        revision = None if row.get("revision") is None else int(row["revision"])
        version = Version(digest, revision, (name.at(SHA256 + digest),), yanked=yanked(row))
        if is_task:
            return version
        if known and known.digest == digest:
            return replace(version, tasks=known.tasks, warnings=known.warnings)
        return _with_contents(hub, name, row["id"], version)


def task_row(hub: HubClient, name: HubName) -> Any:
    arguments = {"p_org": name.org, "p_name": name.name, "p_ref": name.ref}
    return hub.call("resolve_task_version", arguments)


def yanked(row: Any) -> str | None:
    if not row.get("yanked_at"):
        return None
    return plain_line(row.get("yanked_reason") or "no reason is given").rstrip(".")


def releases_of(hub: HubClient, name: HubName) -> list[Release]:
    """The newest comes first."""
    with hub.reading():
        package = _package(hub, name)
        table = "task_version" if package["type"] == "task" else "dataset_version"
        query = {
            "select": f"{_HISTORY},tags:{table}_tag(tag)",
            "package_id": f"eq.{package['id']}",
            "order": "revision.desc",
        }
        return [_release(name, row) for row in hub.all_rows(table, query)]


def tagged_datasets(hub: HubClient) -> list[Release]:
    query = {
        "select": "revision,content_hash,description,yanked_at,tags:dataset_version_tag(tag),"
        "package:package_id!inner(name,org:org_id!inner(name)),dataset_version_task(count)",
        "package.type": "eq.dataset",
        "order": "id.asc",
    }
    with hub.reading():
        found = [
            _release(name, row)
            for row in hub.all_rows("dataset_version", query)
            if row["tags"] and not row["yanked_at"] and (name := _name(row["package"]))
        ]
    return sorted(found, key=lambda release: (release.name.package, -release.revision))


def _package(hub: HubClient, name: HubName) -> Any:
    query = {
        "select": "id,type,visibility,org:org_id!inner(name)",
        "name": f"eq.{name.name}",
        "org.name": f"eq.{name.org}",
        "limit": 1,
    }
    if rows := hub.rows("package", query):
        return rows[0]
    raise NoSuchPackage(
        f"Harbor's hub has no dataset or task {name.package}. See `tbench datasets`. {_FOR_PRIVATE}"
    )


def _dataset_row(hub: HubClient, name: HubName) -> Any:
    package = {
        "package.name": f"eq.{name.name}",
        "package.type": "eq.dataset",
        "package.org.name": f"eq.{name.org}",
        "limit": 1,
    }
    if name.is_tag:
        select = f"dataset_version:dataset_version_id(*),{_IN_PACKAGE}"
        tags = hub.rows(
            "dataset_version_tag", {"select": select, "tag": f"eq.{name.ref}"} | package
        )
        return tags[0]["dataset_version"] if tags else None
    which = {"revision" if name.is_revision else "content_hash": f"eq.{name.digest or name.ref}"}
    rows = hub.rows("dataset_version", {"select": f"*,{_IN_PACKAGE}"} | which | package)
    return rows[0] if rows else None


def _with_contents(hub: HubClient, name: HubName, key: str, version: Version) -> Version:
    def rows(table: str, select: str, order: str) -> list[Any]:
        query = {"select": select, "dataset_version_id": f"eq.{key}", "order": f"{order}.asc"}
        return hub.all_rows(f"dataset_version_{table}", query)

    listed = [
        r["task_version"] for r in rows("task", f"task_version_id,{_TASK}", "task_version_id")
    ]
    if hidden := listed.count(None):
        raise UsageError(
            f"The hub withholds {hidden} of the {len(listed)} tasks of {name}, and the others "
            f"would give another score. Set {LOGIN_VARIABLE} to a key that may read them."
        )
    if not listed:
        raise UsageError(f"{name} has no tasks. Name another dataset or version.")
    tasks = sorted({_task(row) for row in listed}, key=lambda task: (task.name, str(task)))
    files = rows("file", "path,storage_path,content_hash,size_bytes", "id")
    warnings = []
    if any(file["path"] == "metric.py" for file in files):
        warnings.append("its metric.py is not run, so the score is the mean reward")
    # The hub computes this digest, and Harbor's rule for it is not known to be the hub's.
    if _dataset_digest(listed, files) != version.digest:
        warnings.append(
            "the list of its tasks does not give its digest, so only each task is checked"
        )
    return replace(version, tasks=tuple(tasks), warnings=tuple(warnings))


def _dataset_digest(tasks: list[Any], files: list[Any]) -> str:
    parts = [sorted(map(_digest, tasks)), sorted(f"{f['path']}:{_digest(f)}" for f in files)]
    return hashlib.sha256(";".join(map(",".join, filter(None, parts))).encode()).hexdigest()


def _completed(hub: HubClient, name: HubName) -> HubName:
    start = name.digest or ""
    matches = {each.digest for each in releases_of(hub, name) if each.digest.startswith(start)}
    if not matches or not start:
        raise _no_version(hub, name)
    if len(matches) > 1:
        raise UsageError(f"{name} matches {len(matches)} versions. Give more of the digest.")
    return name.at(SHA256 + matches.pop())


def _no_version(hub: HubClient, name: HubName) -> UsageError:
    releases = releases_of(hub, name)
    refs = [*(tag for each in releases for tag in each.tags), *(str(r.revision) for r in releases)]
    known = first_few(refs, _REFS_NAMED)
    return UsageError(
        f"{name.package} has no version {name.ref}. It has: {known or 'none'}. "
        f"See `tbench datasets {name.package}`."
    )


def _release(name: HubName, row: Any) -> Release:
    tags = sorted((plain_line(tag["tag"]) for tag in row["tags"]), key=lambda t: (t == LATEST, t))
    revision, counts = int(row["revision"]), row.get("dataset_version_task")
    return Release(
        name.at(tags[0] if tags else str(revision)),
        revision,
        _digest(row),
        tuple(tags),
        bool(row["yanked_at"]),
        plain_line(row.get("description") or ""),
        int(counts[0]["count"]) if counts else None,
    )


def _name(package: Any) -> HubName | None:
    text = f"{package['org']['name']}/{package['name']}"
    name = HubName.parse(text)
    return name if name and name.package == text else None


def _task(row: Any) -> HubName:
    if not (name := _name(row["package"])):  # It is to be part of a path.
        raise ValueError("not a package's name")
    return name.at(SHA256 + _digest(row))


def _digest(row: Any) -> str:
    digest: str = row["content_hash"].lower().removeprefix(SHA256)
    if not re.fullmatch("[0-9a-f]{64}", digest):
        raise ValueError("not a digest")
    return digest
