"""This module flags changes by which an agent could sway the tests.

Honest work makes them too, so they change a reward only under `--fail-flagged`.
A file that matches its package's own checksum is not flagged.
"""

import base64
import hashlib
import posixpath
import re
from collections.abc import Sequence

from terminalbench.sandbox.launch import PINNED_FOLDERS
from terminalbench.sandbox.protocol import Change, Sandbox
from terminalbench.tasks.task import Verifier
from terminalbench.trial.grading.sources import called_programs
from terminalbench.trial.grading.symptoms import Symptoms
from terminalbench.trial.outcome import Flag, StepVerdict

SWAYED = "tests-swayed"
"""The kind of flag that holds evidence against a pass."""
TAMPERING = frozenset({"program-changed", "test-hook", "reward-planted"})
"""The kinds of flag that `--fail-flagged` acts on."""

_MAX_INSPECTED = 200
_MAX_FILE = 64 * 2**20
_MAX_SCRIPT = 2**20
_DPKG_STATUS = "/var/lib/dpkg/status"
_PROGRAM_FOLDER = re.compile(r"(?:/usr(?:/local)?)?/s?bin|.*/\.(?:local|cargo)/bin")
_PYTHON_HOOK = re.compile(
    r".*/(?:conftest\.py|pytest\.ini|\.pytest\.ini|pytest\.py|(?:site|user)customize\.py)"
    r"|.*-packages/(?:[^/]+\.pth|(?:_pytest|pytest|pluggy)/.*\.py)"
    r"|.*/_virtualenv(?:/__init__)?\.(?:pyc?|(?:[\w-]+\.)?so)"
)
# No package's record has these. The first is `_virtualenv.pth`, and the others the module that it
# imports: from uv 0.4 to 0.11, uv 0.12, virtualenv 20.17, and virtualenv 20.26 to 20.31.
_OF_A_NEW_VIRTUALENV = (
    "69ac3d8f27e679c81b94ab30b3b56e9cd138219b1ba94a1fa3606d5a76a1433d",
    "6cf30c56faf2a55228914dbbd17f8088ed371ebb08f5e7fa6fd931f913fcaf1d",
    "cfb3db86aaa53bb62b5ff764970bec2d71c9228590a0ebec57f6ec926cc0bf1a",
    "c9199315871b11b12df226f890a38e66e63191e1adbfb11a66e6861151b33fca",
    "0f20351ea7e90039c46d3fabdef991f28b1e3ff33eb13ee6f0d5cd21ea0e8b14",
)
_UV_FOLDERS = ("/root/.local/bin", "/root/.cargo/bin")
_SHORTEST_MODULE, _MAX_UV = 1000, 256 * 2**20
_PYTEST_CONFIG = re.compile(r".*/(?:pyproject\.toml|setup\.cfg|tox\.ini|entry_points\.txt)")
_LOADS_PLUGIN = re.compile(r"\[pytest11\]|addopts[^\n]*[\s\"'=]-p")
_START_UP_FILE = re.compile(
    r"/etc/(?:profile|bash\.bashrc|profile\.d/.*)|.*/\.(?:bashrc|bash_profile|bash_login|profile)"
)


async def flag_changes(
    sandbox: Sandbox, verifier: Verifier, changes: Sequence[Change]
) -> list[Flag]:
    called = called_programs(verifier)
    on_path = set(sandbox.facts.env.get("PATH", "").split(":"))
    packages = _Packages(sandbox, changes)
    flags = []
    inspected = 0
    for change in changes:
        path = change.path
        folder, name = posixpath.split(path)
        flag = None
        if folder in PINNED_FOLDERS and name in ("reward.txt", "reward.json"):
            flags.append(Flag("reward-planted", f"{path} was written, and was ignored", path))
        elif path == "/etc/ld.so.preload":
            flag = Flag("test-hook", f"{path} loads code into every program", path)
        elif name in called and (folder in on_path or _PROGRAM_FOLDER.fullmatch(folder)):
            flag = Flag("program-changed", f"{path}, which the tests call, was {change.kind}", path)
        elif change.kind == "deleted":
            continue
        elif "pytest" in called and _PYTHON_HOOK.fullmatch(path):
            flag = Flag("test-hook", f"{path}, which pytest may load, was {change.kind}", path)
        elif "pytest" in called and _PYTEST_CONFIG.fullmatch(path):
            inspected += 1
            if inspected <= _MAX_INSPECTED and _LOADS_PLUGIN.search(await _text(sandbox, path)):
                flag = Flag("test-hook", f"{path} makes pytest load a plug-in", path)
        elif verifier.shell == "new" and _START_UP_FILE.fullmatch(path):
            inspected += 1
            if inspected <= _MAX_INSPECTED and _sways_shell(await _text(sandbox, path), called):
                flag = Flag("test-hook", f"{path} can change what the tests' shell runs", path)
        if flag and len(flags) < _MAX_INSPECTED and not await packages.vouch_for(change):
            flags.append(flag)
    return flags


def flag_symptoms(verdict: StepVerdict, symptoms: Symptoms) -> list[Flag]:
    """A script that makes a reward of its runner's exit code writes 0 if the runner is missing."""
    if verdict.reward != 0 or not (missing := symptoms.missing_runner):
        return []
    return [Flag("no-test-ran", f"the reward is 0, but no test seems to have run: {missing}")]


def _sways_shell(text: str, called: set[str]) -> bool:
    """An alias or a variable is ordinary; these reach into the test script or replace it."""
    exported = re.findall(r"(?m)^[^#\n]*\b(?:export|declare) -\w*f\w* ([\w .-]+)", text)
    reaches = r"(?m)^[^#\n]*(?:\bBASH_ENV=|\bPYTEST_\w+=|\bLD_PRELOAD=|>&9|\bbuiltin *\(\))"
    return bool(called & set(" ".join(exported).split()) or re.search(reaches, text))


async def _text(sandbox: Sandbox, path: str) -> str:
    found = await sandbox.download(path, _MAX_SCRIPT * 8)
    return found.text() if found else ""


class _Packages:
    """This checks files against the checksums of the packages that the agent installed."""

    def __init__(self, sandbox: Sandbox, changes: Sequence[Change]) -> None:
        self._sandbox = sandbox
        self._changed = {change.path: change.kind for change in changes}
        self._records: str | None = None
        self._uv: bytes | None = None

    async def vouch_for(self, change: Change) -> bool:
        if change.kind == "deleted":
            return False
        found = await self._sandbox.download(change.path, _MAX_FILE)
        if found is None or found.is_folder:
            return found is not None
        content = found.files.entries[0].content
        assert isinstance(content, bytes)
        name, digest = posixpath.basename(change.path), hashlib.sha256(content)
        if name.startswith("_virtualenv.") and digest.hexdigest() in _OF_A_NEW_VIRTUALENV:
            return True
        if name == "_virtualenv.py" and await self._is_of_uv(content):
            return True
        # A link or a copy counts under the name of what it is: python3 may be python3.11.
        family = re.escape(re.sub(r"[\d.]+$", "", name))
        md5 = hashlib.md5(content, usedforsecurity=False).hexdigest()
        sha = base64.urlsafe_b64encode(digest.digest()).decode().rstrip("=")
        records = await self._read_records()
        for checksum in (md5, sha):
            start = records.find(checksum)
            while start >= 0:
                line = records[records.rfind("\n", 0, start) + 1 : records.find("\n", start)]
                if re.search(rf"(?:^|/)[^/]*{family}[^/]*$", line.partition(",sha256=")[0]):
                    return True
                start = records.find(checksum, start + 1)
        return await self._is_image_program(name, content)

    async def _is_of_uv(self, module: bytes) -> bool:
        """uv holds the module's whole text, so a release that we do not know vouches for it."""
        if self._uv is None:
            folders = [*self._sandbox.facts.env.get("PATH", "").split(":"), *_UV_FOLDERS]
            installed = [path for path in self._changed if path.endswith("/bin/uv")][:3]
            self._uv = b""
            for path in [*installed, *(f"{folder}/uv" for folder in folders)]:
                found = await self._sandbox.download(path, _MAX_UV)
                if found and not found.is_folder and (program := found.whole_file()):
                    self._uv = program
                    break
        return len(module) >= _SHORTEST_MODULE and module in self._uv

    async def _is_image_program(self, name: str, content: bytes) -> bool:
        """Whether it is the image's own Python under another name, as a link to it is."""
        if not re.fullmatch(r"python[\d.]*", name):
            return False
        for path in ("/usr/local/bin/python3", "/usr/bin/python3"):
            found = path not in self._changed and await self._sandbox.download(path, _MAX_FILE)
            if found and not found.is_folder and found.files.entries[0].content == content:
                return True
        return False

    async def _read_records(self) -> str:
        if self._records is None:
            paths = [
                path
                for path, kind in self._changed.items()
                if kind != "deleted" and path.endswith((".md5sums", ".dist-info/RECORD"))
            ]
            folders = {posixpath.dirname(path) for path in paths if path.endswith(".md5sums")}
            texts = [await _text(self._sandbox, p) for p in paths[:2000] if p.endswith("RECORD")]
            if _DPKG_STATUS in self._changed:  # It has the checksums of the files in /etc.
                texts.append(await _text(self._sandbox, _DPKG_STATUS))
            for folder in sorted(folders)[:2]:  # One download, not one for each package.
                found = await self._sandbox.download(folder, _MAX_FILE)
                texts += [
                    entry.content.decode(errors="replace")
                    for entry in (found.files.entries if found else ())
                    if entry.path.endswith(".md5sums") and isinstance(entry.content, bytes)
                ]
            self._records = "\n".join(texts) + "\n"
        return self._records
