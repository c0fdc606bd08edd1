"""Parsed throughput is measured on workloads: built-in ones, or folders laid out as in vtebench."""

import hashlib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path

from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.paths import absolute_path
from terminalbench.emulator.errors import Skip
from terminalbench.emulator.features import FEATURES, TerminalFeature
from terminalbench.emulator.payloads import PAYLOADS, blocks
from terminalbench.emulator.subprocesses import output_of
from terminalbench.emulator.tty import ALTERNATE_SCREEN, Size

SMALLEST_WINDOW = Size(40, 10)
CLEAR = b"\x1b[2J\x1b[H"
MARKS = 32
_GROUPS = {"all": [*PAYLOADS], "features": [*FEATURES]}
"""Not every terminal has the features, and reports compare only if they have the same rows."""
_BUILT_IN = [*PAYLOADS, *FEATURES]
_BLOCK_BYTES = 32 * 1024
_SCRIPT_SECONDS = 60
_FOLDER_NAME = re.compile(r"[^\x00-\x1f\x7f-\x9f|]{1,64}")
_CURSOR_QUERY = re.compile(rb"\x1b\[0*6n")


@dataclass(frozen=True)
class Workload:
    """A workload is a payload for one window size, with marks that reveal dropped text.

    A sample holds MARKS marks. The cursor ends after the last one only if all were printed.
    """

    name: str
    size: Size
    setup: bytes
    blocks: Sequence[bytes]
    is_built_in: bool
    feature: TerminalFeature | None = None

    final_cursor = (1, MARKS + 1)

    @property
    def version(self) -> str:
        digest = hashlib.sha256(b"%d %b" % (len(self.setup), self.setup) + self.sample(1))
        return f"{self.size} sha256:{digest.hexdigest()[:16]}"

    def sample(self, passes: int) -> bytes:
        if not self.is_built_in:
            # Another's payload may use the saved cursor, so its marks can only come at the end.
            return b"".join(self.blocks) * passes + b"\x1b[?6l\x1b[r\x1b[H" + b"x" * MARKS
        # The saved cursor keeps a tally of marks that are spread over the whole sample. Unlike the
        # payload's own cursor, it does not depend on how wide a terminal takes a character to be.
        step = self.feature.mark if self.feature else "ẋ" if self.name == "unicode" else "x"
        mark = f"\x1b8{step}\x1b7".encode()
        stream = cycle(self.blocks)
        return b"".join(part for _ in range(MARKS) for part in (*islice(stream, passes), mark))


def built_in(name: str, size: Size) -> Workload:
    feature = FEATURES.get(name)
    made = blocks(name, feature.payload if feature else PAYLOADS[name], size, MARKS, _BLOCK_BYTES)
    screen = CLEAR if feature and feature.on_main_screen else ALTERNATE_SCREEN
    return Workload(name, size, screen + b"\x1b7", made, is_built_in=True, feature=feature)


def fits(size: Size) -> bool:
    return size.columns >= SMALLEST_WINDOW.columns and size.rows >= SMALLEST_WINDOW.rows


def check_window(size: Size) -> None:
    if not fits(size):
        raise Skip(f"the window is {size}, and must be at least {SMALLEST_WINDOW}")


def find(wanted: Sequence[str]) -> dict[str, Path | None]:
    """Map each workload's name to its folder, or to None if it is built in."""
    found: dict[str, Path | None] = {}
    for word in wanted:
        # A folder of the user's may have one of the newer names.
        is_theirs = word in (*FEATURES, "features") and _scripts_below(Path(word))
        if (word in _GROUPS or word in _BUILT_IN) and not is_theirs:
            found |= dict.fromkeys(_GROUPS.get(word, [word]))
            continue
        for folder in _folders(word):
            if not _FOLDER_NAME.fullmatch(folder.name) or not folder.name.isprintable():
                raise UsageError(f"{folder}: rename it, to at most 64 characters and no '|'.")
            if (other := found.setdefault(f"user:{folder.name}", folder)) != folder:
                raise UsageError(f"{other} and {folder} have the same name. Rename one.")
            for script in _scripts(folder):
                _check_script(script)
    return found


def load(name: str, folder: Path | None, size: Size) -> Workload:
    if folder is None:
        return built_in(name, size)
    printed = {script.name: _run_script(script, size) for script in _scripts(folder)}
    if not (payload := printed["benchmark"]):
        raise UsageError(f"{folder / 'benchmark'} printed nothing. It must print the payload.")
    copies = -(-MARKS * _BLOCK_BYTES // len(payload))
    return Workload(name, size, printed.get("setup", b""), [payload * copies], is_built_in=False)


def _folders(word: str) -> list[Path]:
    root = Path(absolute_path(word))
    if not root.is_dir():
        hint = suggest(word, _BUILT_IN) or f" The built-in ones are {', '.join(_BUILT_IN)}."
        raise UsageError(f"--workload: {word!r} is neither built in nor a folder.{hint}")
    if not (folders := sorted(path.parent for path in _scripts_below(root))):
        raise UsageError(
            f"{word} holds no workload. A workload is a folder with a program named `benchmark`, "
            "which prints the payload."
        )
    return folders


def _scripts_below(root: Path) -> list[Path]:
    # Two levels cover a folder of workloads, without a walk of someone's whole home.
    found = (path for glob in ("benchmark", "*/benchmark") for path in root.glob(glob))
    return [path for path in found if not path.is_dir()]


def _scripts(folder: Path) -> list[Path]:
    return [path for name in ("setup", "benchmark") if os.path.lexists(path := folder / name)]


def _check_script(script: Path) -> None:
    if not script.is_file() or not os.access(script, os.X_OK):
        raise UsageError(f"{script} is not an executable file. Run `chmod +x` on it.")
    with script.open("rb") as file:
        first = file.readline(4096)
    if first.startswith((b"\xef\xbb\xbf", b"\xff\xfe", b"\xfe\xff")):
        raise UsageError(f"{script} starts with a byte order mark. Save it as UTF-8 without one.")
    if first.startswith(b"#!") and b"\r" in first:
        raise UsageError(f"{script} has CR or CRLF line ends. Save it with LF line ends.")


def _run_script(script: Path, size: Size) -> bytes:
    window = {"COLUMNS": str(size.columns), "LINES": str(size.rows)}
    try:
        printed = output_of(
            [script], seconds=_SCRIPT_SECONDS, name=str(script), cwd=script.parent, env=window
        )
    except Skip as failure:
        raise UsageError(f"{failure}. Fix the workload, or leave it out.") from None
    # Scripts count on the kernel to add the CR. A reply to their query would pass for ours.
    return _CURSOR_QUERY.sub(b"", printed).replace(b"\n", b"\r\n")
