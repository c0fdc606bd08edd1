"""A report's facts: what the user declares, else what is discovered, else unknown."""

import os
import platform
import re
import sys
from collections.abc import Callable, Mapping

from terminalbench.emulator import host
from terminalbench.emulator.children import answer_of
from terminalbench.emulator.owner import TerminalProcess
from terminalbench.reports.emulator.context import REFRESH, is_trimmed_line
from terminalbench.reports.emulator.gate import OVERRIDES
from terminalbench.reports.values import Json, fact, is_known, known, unknown


def _line(text: str) -> str | None:
    return text if is_trimmed_line(text) else None


def _rate(text: str) -> float | None:
    is_plain = len(text) <= 16 and re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", text)
    return float(text) if is_plain and 0 < float(text) <= 1000 else None


def _power_source(text: str) -> str | None:
    return text.lower() if text.lower() in ("ac", "battery", "ups") else None


_READERS: dict[str, tuple[Callable[[str], object], str]] = {
    "terminal": (_line, "one line with no spaces around it"),
    "machine_model": (_line, "one line with no spaces around it"),
    "power_source": (_power_source, "ac, battery or ups"),
    "low_power_mode": ({"true": True, "false": False}.get, "true or false"),
    REFRESH: (_rate, "a plain number above 0 and up to 1000, such as 60"),
}
_EXAMPLES = {
    "terminal": "xterm",
    "machine_model": "my-desktop",
    "power_source": "ac",
    "low_power_mode": "false",
    REFRESH: "60",
}


def declared() -> dict[str, Json]:
    """A mistyped override leaves its fact unknown: the user did not want the discovered one."""
    return {
        name: fact(read(os.environ[OVERRIDES[name]]), f"{OVERRIDES[name]} must be {form}")
        for name, (read, form) in _READERS.items()
        if OVERRIDES[name] in os.environ
    }


def of_machine() -> dict[str, Json]:
    system = re.sub(r"\d+$", "", sys.platform)
    if system not in ("darwin", "linux", "freebsd", "openbsd", "netbsd"):
        system = f"other:{system}"
    machine = platform.machine().lower()
    architecture = {"arm64": "aarch64", "amd64": "x86_64"}.get(machine, machine)
    if architecture not in ("aarch64", "x86_64"):
        architecture = f"other:{architecture}"
    found = {"os": known(system), "architecture": known(architecture), **host.discover()}
    return found | {name: value for name, value in declared().items() if name in found}


def of_terminal(app: str | None, owner: TerminalProcess) -> Json:
    if app:
        return known(app)
    if override := declared().get("terminal"):
        return override
    # An xterm that was started from an editor's terminal passes the editor's name on.
    if (program := os.environ.get("TERM_PROGRAM", "")).strip() and program != owner.term_program:
        return known(" ".join(f"{program} {os.environ.get('TERM_PROGRAM_VERSION', '')}".split()))
    if owner.is_relay:
        return unknown(f"{owner.name} stands in front of the emulator")
    return fact(owner.name, "TERM_PROGRAM is not set, and no process was seen to hold the PTY")


def of_shells(paths: Mapping[str, str]) -> Json:
    if not paths:
        return unknown("no shell was measured")
    versions = {name: answer_of(paths[name], "--version").partition("\n")[0] for name in paths}
    if silent := [name for name, version in versions.items() if not version]:
        return unknown(f"`{silent[0]} --version` tells no version")
    return known("|".join(f"{name}={versions[name]}" for name in sorted(versions)))


def how_to_declare(environment: Mapping[str, Json]) -> str | None:
    """None unless a fact that has an override is unknown."""
    names = [name for name in _READERS if name in environment and not is_known(environment[name])]
    if not names:
        return None
    examples = " ".join(f"{OVERRIDES[name]}={_EXAMPLES[name]}" for name in names)
    return (
        f"Unknown here: {', '.join(names)}. A comparison that needs one of them is UNDETERMINED. "
        f"Declare the true values, as in: export {examples}"
    )
