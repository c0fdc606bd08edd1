"""These commands open a window of an emulator, at a given size, with one program in it."""

import os
import re
import shlex
import shutil
from collections.abc import Sequence
from typing import NamedTuple

from terminalbench.core.errors import UsageError, suggest
from terminalbench.emulator.subprocesses import tool_output
from terminalbench.emulator.tty import Size

COMMANDS = {
    "xterm": "xterm +lc -u8 -geometry {columns}x{rows} -e",
    "alacritty": (
        "alacritty -o window.dimensions.columns={columns} -o window.dimensions.lines={rows} -e"
    ),
    "kitty": (
        "kitty -o remember_window_size=no "
        "-o initial_window_width={columns}c -o initial_window_height={rows}c"
    ),
}
_BUNDLES = ("/Applications/Alacritty.app/Contents/MacOS", "/Applications/kitty.app/Contents/MacOS")
_NAME = re.compile(r"\w[\w.+-]{0,63}")


class App(NamedTuple):
    """An app is an emulator that can be launched, with its command line."""

    name: str
    """This is also its report's file name."""
    terminal: str
    """Its report calls it this."""
    words: Sequence[str]

    def command(self, size: Size, program: str) -> list[str]:
        columns, rows = map(str, size)
        sized = (word.replace("{columns}", columns).replace("{rows}", rows) for word in self.words)
        return [*sized, program]


def choose(names: Sequence[str], launches: Sequence[str]) -> list[App]:
    """Resolve --apps and --launch. With neither, take every known emulator that is installed."""
    if not names and not launches:
        names = [name for name in COMMANDS if _find(name)]
    apps = [*map(_known, names), *map(_custom, launches)]
    # As file names, which macOS does not tell apart by case.
    folded = [app.name.casefold() for app in apps]
    if twice := next((name for name in folded if folded.count(name) > 1), None):
        raise UsageError(f"{twice} is named twice. Give each --launch a name of its own.")
    if len(apps) < 2:
        raise UsageError(
            f"A comparison needs two emulators. Name them with --apps ({', '.join(COMMANDS)}) "
            "or --launch. To measure one, type `tbench run` in it."
        )
    return apps


def _known(word: str) -> App:
    if (name := word.lower()) not in COMMANDS:
        raise UsageError(
            f"--apps: {word!r} is not one of {', '.join(COMMANDS)}.{suggest(name, COMMANDS)} "
            f"Start any other with --launch '{word}=COMMAND'."
        )
    if not (path := _find(name)):
        raise UsageError(f"--apps: {name} is not installed. Install it, or leave it out.")
    said = tool_output(path, "-version" if name == "xterm" else "--version")
    version = re.search(r"\d[\w.-]*", said)
    terminal = f"{name} {version[0]}" if version else name
    return App(name, terminal, [path, *COMMANDS[name].split()[1:]])


def _custom(text: str) -> App:
    name, _, command = text.partition("=")
    try:
        words = shlex.split(command)
    except ValueError as error:
        raise UsageError(f"--launch {name}: the command is not complete ({error}).") from None
    if not words or not _NAME.fullmatch(name):
        raise UsageError(
            "--launch must be NAME=COMMAND, with a name of letters, digits, '.', '+' or '-'. "
            "For example: --launch 'st=st -g {columns}x{rows} -e'"
        )
    if not (path := _find(os.path.expanduser(words[0]))):
        raise UsageError(f"--launch {name}: there is no program {words[0]}.")
    return App(name, name, [path, *words[1:]])


def _find(program: str) -> str | None:
    return shutil.which(program, path=os.pathsep.join([*os.get_exec_path(), *_BUNDLES]))
