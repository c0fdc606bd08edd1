"""This module fetches git repositories into a store that is sound however a fetch ends.

Each repository and revision has a slot. A fetch works in a temporary folder there, which is renamed
to its commit when whole; the link `current` then moves to it. A published folder never changes, so
a run can read it while another process fetches.
"""

import hashlib
import os
import re
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from terminalbench.core.errors import UsageError
from terminalbench.tasks.datasets import slots

Progress = Callable[[str], None]

_COMMIT = re.compile(r"[0-9a-fA-F]{7,40}")
_REVISION = re.compile(r"[^\x00-\x20\x7f:?*\[\\+-][^\x00-\x20\x7f:?*\[\\]*")
_PERCENT = re.compile(r"(Receiving objects|Updating files): +(\d+)%")
_LOOKUP_TIMEOUT = 15
_SETTINGS = (
    "core.autocrlf=false",
    "core.eol=lf",
    "core.hooksPath=/dev/null",
    "core.logAllRefUpdates=false",
    "advice.detachedHead=false",
    "gc.auto=0",
    "maintenance.auto=false",
    "http.lowSpeedLimit=1",
    "http.lowSpeedTime=60",
)
# Set when we are run from a git hook, and they would point git at the user's own repository.
_INHERITED = (
    "GIT_DIR",
    "GIT_WORK_TREE",
    "GIT_INDEX_FILE",
    "GIT_OBJECT_DIRECTORY",
    "GIT_COMMON_DIR",
)
_UNATTENDED = {
    "GIT_TERMINAL_PROMPT": "0",
    "GIT_ASKPASS": "",
    "GCM_INTERACTIVE": "never",
    "SSH_ASKPASS_REQUIRE": "never",
    "GIT_ALLOW_PROTOCOL": "http:https:ssh:git:file",
    "LC_ALL": "C",
}


class GitError(UsageError):
    """Git ran and refused, as opposed to being absent or too slow."""


@dataclass(frozen=True)
class Checkout:
    """A checkout is a folder of the store that holds one commit."""

    path: Path
    commit: str
    warning: str | None = None


def public_url(url: str) -> str:
    """Strip a URL of its user, password and query, any of which may be a token."""
    return re.sub(r"(?<=://)[^/]*@", "", url, count=1).partition("?")[0]


def checkout(
    url: str,
    revision: str | None,
    *,
    store: Path,
    timeout: float,
    branch: str | None = None,
    history: bool = False,
    refresh: bool = False,
    prepare: Callable[[Path], None] | None = None,
    progress: Progress = lambda message: None,
) -> Checkout:
    """The files at `revision`: a commit, branch or tag, or None for the default branch.

    With `history` it is a whole clone, and otherwise has no `.git`. A stored checkout is used
    without asking the server unless `refresh` is set. `branch` is where to look for a commit that
    the server will not send by name. `prepare` may change the files before they are published;
    checkouts are stored apart by its repr.
    """
    shown = public_url(url)
    if url.startswith("-") or not url.isprintable():
        raise UsageError(f"{shown!r} is not a git URL. Correct it.")
    for name in filter(None, (revision, branch)):
        if not _REVISION.fullmatch(name):
            raise UsageError(f"{name!r} is not a commit, branch or tag. Correct it.")
    key = hashlib.sha256(repr((shown, revision, history, prepare)).encode()).hexdigest()
    label = re.sub(r"[^\w.-]", "_", shown.rstrip("/").rpartition("/")[2].removesuffix(".git"))
    slot = store.absolute() / f"{label[:60]}-{key[:16]}"
    try:
        stored = _current(slot)
        pinned = _COMMIT.fullmatch(revision or "")
        if stored and (pinned or not refresh):
            return stored
        with slots.locked(slot, lambda: progress(f"Waiting for another fetch of {shown}")):
            if (latest := _current(slot)) and latest != stored:
                return latest
            if stored and (unchanged := _if_unchanged(stored, url, revision)):
                return unchanged
            progress(f"Fetching {shown}" + (f" at {revision}" if revision else ""))
            with slots.draft_folder(slot) as draft:
                work = draft / "files"
                git = _Git(url, work, timeout, progress)
                commit = git.clone(revision) if history else git.export(revision, branch)
                if prepare:
                    prepare(work)
                if not (slot / commit).exists():
                    work.rename(slot / commit)
                (link := draft / "current").symlink_to(commit)
                link.replace(slot / "current")
            return Checkout(slot / commit, commit)
    except OSError as error:
        raise UsageError(
            f"{shown} cannot be stored in {store}: {error.strerror}. Use another folder."
        ) from None


def _current(slot: Path) -> Checkout | None:
    if not (slot / "current").is_dir():
        return None
    commit = os.readlink(slot / "current")
    return Checkout(slot / commit, commit)


def _if_unchanged(stored: Checkout, url: str, revision: str | None) -> Checkout | None:
    name = revision or "HEAD"
    git = _Git(url, stored.path.parent, _LOOKUP_TIMEOUT, lambda message: None)
    try:
        listing = git.run("ls-remote", "--", url, name, f"{name}^{{}}")
    except UsageError as error:
        warning = f"is used as last fetched, at {stored.commit[:12]}, because {error}"
        return Checkout(stored.path, stored.commit, warning)
    prefixes = ("", "refs/heads/", "refs/tags/")
    wanted = [f"{stored.commit}\t{prefix}{name}{end}" for prefix in prefixes for end in ("", "^{}")]
    return stored if set(wanted) & set(listing.splitlines()) else None


class _Git:
    """This runs git in one folder, with a time limit and no prompts."""

    def __init__(self, url: str, directory: Path, timeout: float, progress: Progress) -> None:
        self._url = url
        self._directory = directory
        self._timeout = timeout
        self._progress = progress

    def clone(self, revision: str | None) -> str:
        self._directory.mkdir()
        self.run("clone", "--template=", "--origin=origin", "--no-checkout", "--", self._url, ".")
        target = revision or "HEAD"
        if not self._find(target) and not self._find(f"origin/{target}"):
            # A commit on no branch, or a ref such as refs/pull/1/head.
            self.run("fetch", "--", self._url, target)
            target = self._commit("FETCH_HEAD")
        self.run("checkout", "--force", target, "--")
        # The agent can read .git, so it must hold no credentials.
        self.run("remote", "set-url", "--", "origin", public_url(self._url))
        (self._directory / ".git" / "FETCH_HEAD").unlink(missing_ok=True)
        return self._commit("HEAD")

    def export(self, revision: str | None, branch: str | None) -> str:
        self._directory.mkdir()
        self.run("init", "--template=", ".")
        fetch = ("fetch", "--progress", "--no-tags")
        name, found_as = revision or "HEAD", "FETCH_HEAD"
        try:
            self.run(*fetch, "--depth=1", "--", self._url, name)
        except GitError as error:
            if _COMMIT.fullmatch(name):
                # A short commit cannot be asked for by name, nor any commit of an old server.
                heads = branch or "*"
                name, found_as = f"+refs/heads/{heads}:refs/remotes/origin/{heads}", name
            elif "does not support shallow" not in str(error):
                raise
            self.run(*fetch, "--", self._url, name)
        commit = self._commit(found_as)
        self.run("checkout", "--progress", "--force", "--detach", commit, "--")
        shutil.rmtree(self._directory / ".git")
        return commit

    def _find(self, revision: str) -> str | None:
        with suppress(GitError):
            return self.run("rev-parse", "--verify", "--quiet", f"{revision}^{{commit}}").strip()
        return None

    def _commit(self, revision: str) -> str:
        if commit := self._find(revision):
            return commit
        raise GitError(f"{public_url(self._url)} has no commit {revision}. Correct the revision.")

    def run(self, *arguments: str) -> str:
        environment = {name: value for name, value in os.environ.items() if name not in _INHERITED}
        command = ["git", *(word for setting in _SETTINGS for word in ("-c", setting)), *arguments]
        with tempfile.TemporaryFile() as output:
            try:
                # In a session of its own, git and ssh have no terminal to ask questions on.
                process = subprocess.Popen(
                    command,
                    cwd=self._directory,
                    env=environment | _UNATTENDED,
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=subprocess.PIPE,
                    text=True,
                    errors="replace",
                    start_new_session=True,
                )
            except FileNotFoundError:
                raise UsageError("git is not installed. Install it, and try again.") from None
            complaint = self._watch(process)
            if process.returncode:
                raise GitError(
                    f"git could not get {public_url(self._url)}: {complaint}. "
                    "Check the address, the revision, the network and your git login."
                )
            output.seek(0)
            return output.read().decode(errors="replace")

    def _watch(self, process: "subprocess.Popen[str]") -> str:
        """Relay progress until git ends or time is up, and return its first complaint."""
        expired = threading.Event()

        def stop() -> None:
            expired.set()
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)

        timer = threading.Timer(self._timeout, stop)
        complaint, reported = "", ""
        with process:
            try:
                timer.start()
                for line in process.stderr or ():
                    if found := _PERCENT.match(line):
                        if (step := f"{found[1]}: {int(found[2]) // 10 * 10}%") != reported:
                            self._progress(reported := step)
                    elif not complaint and line.startswith(("fatal:", "error:", "ssh:")):
                        complaint = line.partition(":")[2].strip().rstrip(".")
                process.wait()
            except BaseException:
                stop()
                raise
            finally:
                timer.cancel()
        if expired.is_set():
            raise UsageError(
                f"git took more than {self._timeout:g} s to get {public_url(self._url)}. "
                "Check the network, and try again."
            )
        complaint = re.sub(r"\w+://[^\s']+", lambda found: public_url(found[0]), complaint)
        return "".join(filter(str.isprintable, complaint))[:300] or f"exit {process.returncode}"
