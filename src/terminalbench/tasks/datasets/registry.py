"""This module reads registries: JSON lists of datasets, in Harbor's or Terminal-Bench 1's form."""

import hashlib
import json
import re
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote

from terminalbench.core.errors import UsageError
from terminalbench.core.publish import publish
from terminalbench.tasks.datasets.git import public_url
from terminalbench.tasks.datasets.transfer import TransferError, download, plain_line
from terminalbench.tasks.documents import read_bytes
from terminalbench.tasks.fields import Field
from terminalbench.tasks.reading import Reading

DEFAULT_REGISTRIES = (
    "https://raw.githubusercontent.com/laude-institute/harbor/main/registry.json",
    "https://raw.githubusercontent.com/laude-institute/terminal-bench/main/registry.json",
)
MAX_REGISTRY_BYTES = 256 << 20
_DOWNLOAD_TIMEOUT = 300


@dataclass(frozen=True)
class Location:
    """A location is a folder of a git repository, or of this machine when there is no `url`."""

    url: str | None
    path: str = "."
    revision: str | None = None
    branch: str | None = None


@dataclass(frozen=True)
class RegistryEntry:
    """An entry is one version of one dataset.

    It is not yet validated, since a bad entry must not spoil the others.
    """

    name: str
    version: str
    description: str
    task_count: int | None
    registry: str
    document: dict[str, object]


@dataclass(frozen=True)
class DatasetContents:
    """Terminal-Bench 1 names one `folder`, perhaps with a `subset`. Harbor names each task."""

    folder: Location | None = None
    subset: tuple[str, ...] | None = None
    tasks: tuple[tuple[str, Location], ...] = ()
    warnings: tuple[str, ...] = ()


def is_url(registry: str) -> bool:
    return registry.startswith(("http://", "https://"))


def read_entries(registry: str, store: Path) -> list[RegistryEntry]:
    """A URL is downloaded, and a copy is kept in `store`."""
    if not is_url(registry):
        return _parse(read_bytes(_file(registry), MAX_REGISTRY_BYTES), registry)
    content = _download(registry)
    rows = _parse(content, registry)
    # The copy only saves a download, so a folder that cannot be written is no reason to stop.
    with suppress(OSError):
        store.mkdir(parents=True, exist_ok=True)
        publish(_copy_path(registry, store), content)
    return rows


def stored_entries(registry: str, store: Path) -> list[RegistryEntry]:
    """Return a registry's entries as last downloaded, or none if there is no readable copy."""
    with suppress(UsageError):
        return _parse(read_bytes(_copy_path(registry, store), MAX_REGISTRY_BYTES), registry)
    return []


def best_version(rows: list[RegistryEntry]) -> RegistryEntry:
    """`head` if there is one, or else the highest."""
    from packaging.version import InvalidVersion, Version

    def rank(row: RegistryEntry) -> tuple[int, Version, str]:
        try:
            return 1, Version(row.version), ""
        except InvalidVersion:
            return 2 if row.version == "head" else 0, Version("0"), row.version

    return max(rows, key=rank)


def contents_of(row: RegistryEntry) -> DatasetContents:
    shown = Path(public_url(row.registry).rpartition("/")[2])
    reading = Reading(shown, {})
    table = Field(reading, shown, row.document, f"{row.name}@{row.version}")
    if "github_url" in row.document or "dataset_path" in row.document:
        commit, branch = table["commit_hash"].text(), table["branch"].text()
        folder = Location(
            table["github_url"].required().text(),
            table["dataset_path"].required().text() or ".",
            branch if commit in (None, "head") else commit,
            branch,
        )
        subset = table["task_id_subset"]
        contents = DatasetContents(folder, subset.texts() if subset.present else None)
    else:
        entries = table["tasks"].required().elements()
        metrics = {metric["type"].text() or "mean" for metric in table["metrics"].elements()}
        warnings = tuple(
            f"{table.name}: the registry's metric {metric!r} is not computed."
            for metric in sorted(metrics - {"mean"})
        )
        contents = DatasetContents(
            tasks=tuple(_task(row, entry) for entry in entries), warnings=warnings
        )
    reading.check()
    return contents


def _task(row: RegistryEntry, entry: Field) -> tuple[str, Location]:
    name, path = entry["name"].required().text() or "", entry["path"].required().text() or "."
    url, commit = entry["git_url"].text(), entry["git_commit_id"].text()
    if url is None and is_url(row.registry):
        entry["git_url"].problem("is missing. Only a registry file may name a local folder.")
    elif url is None:
        beside = _file(row.registry).parent / Path(path).expanduser()
        path = str(beside) if beside.exists() else path
    return name, Location(url, path, None if commit in ("HEAD", "head") else commit)


def _file(registry: str) -> Path:
    path = unquote(registry.removeprefix("file://")) if registry.startswith("file://") else registry
    return Path(path).expanduser()


def _copy_path(registry: str, store: Path) -> Path:
    return store / f"{hashlib.sha256(registry.encode()).hexdigest()[:32]}.json"


def _parse(content: bytes, registry: str) -> list[RegistryEntry]:
    shown = public_url(registry)
    try:
        document = json.loads(content)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{shown}: is not JSON ({error}). Name the raw registry file.") from None
    if not isinstance(document, list):
        raise UsageError(f"{shown}: is not a list of datasets. Name a registry.json file.")
    rows = []
    for number, row in enumerate(document, 1):
        if not isinstance(row, dict) or not {"name", "version"} <= row.keys():
            raise UsageError(f"{shown}: entry {number} lacks a name or a version. Add them.")
        tasks = row.get("tasks") or row.get("task_id_subset")
        count = len(tasks) if isinstance(tasks, list) else None
        texts = (plain_line(row.get(key) or "", None) for key in ("name", "version", "description"))
        name, version, description = texts
        rows.append(RegistryEntry(name, version, description, count, registry, row))
    return rows


def _download(url: str) -> bytes:
    import base64
    from urllib.request import Request

    login = re.match(r"https?://([^/]*)@", url)
    try:
        request = Request(url.replace(f"{login[1]}@", "", 1) if login else url)
        if login:
            user, _, password = unquote(login[1]).partition(":")
            token = base64.b64encode(f"{user}:{password}".encode()).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        return b"".join(download(request, limit=MAX_REGISTRY_BYTES, seconds=_DOWNLOAD_TIMEOUT))
    except (TransferError, ValueError) as error:
        cause = error if isinstance(error, TransferError) else "its address is not valid"
        raise UsageError(
            f"The registry {public_url(url)} cannot be fetched: {cause}. "
            "Check the address and the network, or pass --registry-url."
        ) from None
