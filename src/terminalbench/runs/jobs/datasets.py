"""This turns the `datasets` and `tasks` of a job file into what TASKS would be.

As in Harbor, a path starts at the current folder. Made absolute, it cannot be taken for a name.
"""

import glob
import os
import posixpath
import re
from collections import defaultdict

from terminalbench.core.paths import absolute_path
from terminalbench.runs.experiment import Settings, Source
from terminalbench.runs.jobs.keys import checked, refuse, take
from terminalbench.tasks.fields import Field

_FILTERS = {"task_names": "sample_ids", "exclude_task_names": "exclude", "n_tasks": "n_tasks"}
_REPOSITORY = re.compile(r"(.+?)(?:/tree/([^/]+)(?:/(.+))?|@([^/:@]+))?/?")


def read_sources(top: Field) -> list[Source]:
    """Each dataset is a source, and so are the single tasks that lie in one folder."""
    sources = [_dataset(table) for table in top["datasets"].elements()]
    folders: dict[tuple[str, str], list[str]] = defaultdict(list)
    for table in top["tasks"].elements():
        name, ref, path = table["name"].text(), table["ref"].scalar(), table["path"].text()
        url, commit = table["git_url"].text(), table["git_commit_id"].scalar()
        if bool(name) == bool(path):
            table.problem("needs either a path or a name. Give one.")
        elif (ref and not name) or (commit and not url):
            table.problem("has a ref with no name, or a git_commit_id with no git_url. Add it.")
        elif name:
            sources.append(Source(f"{name}@{ref or 'latest'}", _cache(table), is_dataset=True))
        elif path:
            folder, task = posixpath.split(posixpath.normpath(path) if url else absolute_path(path))
            folders[f"{url}#{commit or ''}:" if url else "", folder].append(task)
        table.finish("overwrite", "download_dir", "source", strict=True)
    return sources + [_tasks_in(*place, tasks) for place, tasks in folders.items()]


def _tasks_in(repository: str, folder: str, tasks: list[str]) -> Source:
    if len(tasks) == 1:
        return Source(repository + posixpath.join(folder, tasks[0]))
    return Source(repository + folder, {"sample_ids": tuple(map(glob.escape, tasks))})


def _dataset(table: Field) -> Source:
    path, name, repo = (table[key].text() for key in ("path", "name", "repo"))
    versions = [version for key in ("version", "ref") if (version := table[key].scalar())]
    chosen, registry = take(table, _FILTERS) | _cache(table), _registry(table)
    table.finish("overwrite", strict=True)
    if len(versions) > 1:
        table.problem("has both a version and a ref. Give one.")
    if repo and name:
        refuse(table["repo"], "with a name it means a registry. Clone it, and give registry_path")
    elif not repo and bool(path) == bool(name):
        table.problem("needs either a path or a name. Give one.")
    if repo:
        return Source(_in_repository(repo, path), chosen)
    if not name:
        return Source(absolute_path(path or ""), chosen)
    if "/" in name:
        return Source(f"{name}@{versions[0] if versions else 'latest'}", chosen, is_dataset=True)
    return Source("@".join([name, *versions]), chosen | registry, is_dataset=True)


def _cache(table: Field) -> Settings:
    return take(table, {"download_dir": "data_dir"})


def _registry(table: Field) -> Settings:
    """Older files have these keys in `registry`."""
    older = table["registry"]
    chosen: Settings = {}
    for url, path in [
        (older["url"], older["path"]),
        (table["registry_url"], table["registry_path"]),
    ]:
        if file := path.text():
            is_folder = os.path.isdir(file := absolute_path(file))
            chosen["registry_url"] = os.path.join(file, "registry.json") if is_folder else file
        else:
            chosen |= checked(url, "registry_url", url.raw)
    older.finish("name", strict=True)
    return chosen


def _in_repository(repo: str, path: str | None) -> str:
    """`repo` is `ORG/NAME` on GitHub or an address, then `@REF` or `/tree/REF/FOLDER`."""
    found = _REPOSITORY.fullmatch(" ".join(repo.split()))
    url, tree, folder, ref = found.groups() if found else (repo, None, None, None)
    if ":" not in url:
        url = f"https://{url}" if "." in url.partition("/")[0] else f"https://github.com/{url}"
    return f"{url}#{tree or ref or ''}:{path or folder or 'tasks'}"
