"""This reads a user's skills, from folders of this machine and from git repositories."""

import logging
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from terminalbench.agents.inputs.skills import MAX_SKILLS, SKILL_FILE
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.tasks.documents import BOM, as_saved_on_unix, read_text
from terminalbench.tasks.ignore import Decision
from terminalbench.tasks.tree import Entry, Tree
from terminalbench.tasks.walk import walk

log = logging.getLogger(__name__)

MAX_BYTES = 100 * 2**20
"""Of all of a run's skills."""

_FETCH_TIMEOUT = 600
_URL = re.compile(r"(https?://[^/]+/[^/]+/[^/]+?)(?:/tree/([^/]+)(?:/(.+))?)?/?")
_ON_GITHUB = re.compile(r"([\w.-]+/[\w.-]+)(?:@(.+))?")
_LITTER = re.compile(r"\.git|\.DS_Store|\._.*|__MACOSX|__pycache__|Thumbs\.db|desktop\.ini")


def read_skills(sources: Sequence[str], *, refresh: bool) -> dict[str, Tree]:
    """Read skills by their folders' names. As in Harbor, the last of a name wins."""
    folders: dict[str, tuple[Path, Path]] = {}
    for source in sources:
        top, repository = (Path(source), None) if os.path.isabs(source) else _fetch(source, refresh)
        for folder in _skill_folders(top, source):
            folders[folder.name] = (folder, (repository or folder).resolve())
    if len(folders) > MAX_SKILLS:
        raise UsageError(f"--skill: there are over {MAX_SKILLS} skills. Name fewer.")
    try:
        listed = {name: _listing(*places) for name, places in folders.items()}
        files = (e.content for entries in listed.values() for e in entries)
        if sum(file.stat().st_size for file in files if isinstance(file, Path)) > MAX_BYTES:
            raise UsageError(
                f"--skill: the skills hold over {MAX_BYTES >> 20} MiB. Give data with --mounts."
            )
        return {name: Tree(tuple(map(_in_memory, entries))) for name, entries in listed.items()}
    except OSError as error:
        raise UsageError(f"--skill: {error.filename} cannot be read: {error.strerror}.") from None


def _fetch(source: str, refresh: bool) -> tuple[Path, Path]:
    """The folder that it names, and the repository's."""
    from terminalbench.tasks.datasets.git import checkout

    if found := _URL.fullmatch(source):
        url, revision, inner = found.groups()
    elif found := _ON_GITHUB.fullmatch(source):
        url, revision, inner = f"https://github.com/{found[1]}", found[2], None
    else:
        raise UsageError(
            f"--skill {source}: is not a folder, ORG/NAME[@REF] or a repository's URL, which may "
            "end in /tree/REF/FOLDER."
        )
    try:
        fetched = checkout(
            url.removesuffix(".git") + ".git",
            revision,
            store=cache_dir() / "skills",
            timeout=_FETCH_TIMEOUT,
            refresh=refresh,
            progress=log.info,
        )
    except UsageError as error:
        raise UsageError(f"--skill {source}: is no folder here, and as git: {error}") from None
    if fetched.warning:
        log.warning("--skill %s %s", source, fetched.warning)
    return fetched.path / (inner or "skills"), fetched.path


def _skill_folders(top: Path, source: str) -> list[Path]:
    if os.path.isfile(top / SKILL_FILE):
        return [top]
    try:
        below = [p for p in sorted(top.iterdir()) if p.is_dir() and not p.name.startswith(".")]
    except OSError as error:
        what = "" if os.path.isabs(source) else f"its folder {top.name}: "
        raise UsageError(
            f"--skill {source}: {what}{error.strerror}. Name a folder of skills, or one skill's."
        ) from None
    folders = [folder for folder in below if not _LITTER.fullmatch(folder.name)]
    lacking = [folder.name for folder in folders if not os.path.isfile(folder / SKILL_FILE)]
    if lacking or not folders:
        nor = f", and nor has {', '.join(lacking[:5])} in it" if lacking else ""
        raise UsageError(f"--skill {source}: has no {SKILL_FILE}{nor}. Each skill needs one.")
    return folders


def _listing(folder: Path, boundary: Path) -> list[Entry]:
    """A skill from elsewhere must not bring along a file of this machine through a link."""

    def inside(path: Path) -> Path:
        if not (real := Path(os.path.realpath(path))).is_relative_to(boundary):
            raise UsageError(f"--skill: {path} leads out of the skill. Copy what it points to.")
        return real

    def judge(path: str, _: bool) -> Decision:
        return "drop" if _LITTER.fullmatch(os.path.basename(path)) else "keep"

    return walk(inside(folder), warn=log.warning, ignore=judge, follow=inside)


def _in_memory(entry: Entry) -> Entry:
    """Its instructions and scripts are read as if saved on Unix. Data is never changed."""
    if not isinstance(file := entry.content, Path):
        return entry
    if entry.path == SKILL_FILE:
        if not (text := read_text(file)).strip():
            raise UsageError(f"{file}: is empty. Write the skill in it.")
        return replace(entry, content=text.encode())
    content = file.read_bytes()
    is_script = content.removeprefix(BOM).startswith(b"#!") and b"\0" not in content
    return replace(entry, content=as_saved_on_unix(content) if is_script else content)
