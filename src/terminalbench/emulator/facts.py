"""This module gathers a report's facts about the machine, the terminal and the shells.

A fact is what the user declares, else what Linux or macOS tells, else unknown. None is guessed.
"""

import os
import platform
import re
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from terminalbench.core.json_type import Json
from terminalbench.emulator.subprocesses import tool_output
from terminalbench.emulator.terminal_process import TerminalProcess
from terminalbench.reports.emulator.gate import OVERRIDES
from terminalbench.reports.emulator.rules import REFRESH, facts_agree, is_trimmed_line
from terminalbench.reports.values import fact, is_known, known, unknown

_EXAMPLES = {
    "terminal": "xterm",
    "machine_model": "my-desktop",
    "power_source": "ac",
    "low_power_mode": "false",
    REFRESH: "60",
}
_HOST_FACTS = ("machine_model", "power_source", "low_power_mode", REFRESH)
_PLACEHOLDER = re.compile(
    r"|to be filled.*|default string|system (manufacturer|product name)|not specified|o\.e\.m\.",
    re.IGNORECASE,
)


def _parse_line(text: str) -> str | None:
    return text if is_trimmed_line(text) else None


def _parse_rate(text: str) -> float | None:
    is_plain = len(text) <= 16 and re.fullmatch(r"(0|[1-9][0-9]*)(\.[0-9]+)?", text)
    return float(text) if is_plain and 0 < float(text) <= 1000 else None


def _parse_power_source(text: str) -> str | None:
    return text.lower() if text.lower() in ("ac", "battery", "ups") else None


_READERS: dict[str, tuple[Callable[[str], object], str]] = {
    "terminal": (_parse_line, "one line with no spaces around it"),
    "machine_model": (_parse_line, "one line with no spaces around it"),
    "power_source": (_parse_power_source, "ac, battery or ups"),
    "low_power_mode": ({"true": True, "false": False}.get, "true or false"),
    REFRESH: (_parse_rate, "a plain number above 0 and up to 1000, such as 60"),
}


def declared() -> dict[str, Json]:
    """Read the user's overrides. A mistyped one gives unknown, and never the discovered value."""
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
    found = {"os": known(system), "architecture": known(architecture), **_discover()}
    return found | {name: value for name, value in declared().items() if name in found}


def of_terminal(app: str | None, process: TerminalProcess) -> Json:
    if app:
        return known(app)
    if override := declared().get("terminal"):
        return override
    # An xterm that was started from an editor's terminal passes the editor's name on.
    if (program := os.environ.get("TERM_PROGRAM", "")).strip() and program != process.term_program:
        return known(" ".join(f"{program} {os.environ.get('TERM_PROGRAM_VERSION', '')}".split()))
    if process.is_relay:
        return unknown(f"{process.name} stands in front of the emulator")
    return fact(process.name, "TERM_PROGRAM is not set, and no process was seen to hold the PTY")


def of_shells(paths: Mapping[str, str]) -> Json:
    if not paths:
        return unknown("no shell was measured")
    versions = {name: tool_output(paths[name], "--version").partition("\n")[0] for name in paths}
    if silent := [name for name, version in versions.items() if not version]:
        return unknown(f"`{silent[0]} --version` tells no version")
    return known("|".join(f"{name}={versions[name]}" for name in sorted(versions)))


def how_to_declare(environment: Mapping[str, Json]) -> str | None:
    """Tell the user how to declare the unknown facts. None if none of them has an override."""
    names = [name for name in _READERS if name in environment and not is_known(environment[name])]
    if not names:
        return None
    examples = " ".join(f"{OVERRIDES[name]}={_EXAMPLES[name]}" for name in names)
    return (
        f"Unknown here: {', '.join(names)}. A comparison that needs one of them is UNDETERMINED. "
        f"Declare the true values, as in: export {examples}"
    )


def _discover() -> dict[str, Json]:
    if sys.platform == "darwin":
        return on_macos()
    if sys.platform == "linux":
        return on_linux(Path("/"))
    return dict.fromkeys(_HOST_FACTS, unknown(f"not discovered on {sys.platform}"))


def processor() -> str:
    if sys.platform == "darwin":
        return tool_output("sysctl", "-n", "machdep.cpu.brand_string")
    return _cpu(_read(Path("/proc/cpuinfo")))


def on_macos() -> dict[str, Json]:
    source = re.search(r"drawing from '(AC|Battery|UPS) Power'", tool_output("pmset", "-g", "batt"))
    # The second is its name on Macs that also have a high power mode, which is 2.
    mode = re.search(r"^\s*(?:low)?powermode\s+(\d)", tool_output("pmset", "-g"), re.MULTILINE)
    displays = tool_output("system_profiler", "-json", "SPDisplaysDataType")
    return {
        "machine_model": fact(
            tool_output("sysctl", "-n", "hw.model") or None, "sysctl has no model"
        ),
        "power_source": fact(source and source[1].lower(), "pmset names no power source"),
        "low_power_mode": fact(mode and mode[1] == "1", "pmset lists no low power mode"),
        REFRESH: _one_rate(re.findall(r"@ (\d+(?:\.\d+)?) ?Hz", displays), "system_profiler"),
    }


def on_linux(root: Path) -> dict[str, Json]:
    processors = _read(root / "proc/cpuinfo")
    board, cpu = _board(root), _cpu(processors)
    model = board and " ".join((f"{board} / {cpu}" if cpu else board).split())
    # A virtual machine has no battery, although the laptop that it runs on may be on one.
    is_physical = bool(board) and not re.search(r"\bhypervisor\b", processors)
    supplies = [
        {name: _read(supply / name) for name in ("type", "online", "status")}
        for supply in sorted(root.glob("sys/class/power_supply/*"))
        if _read(supply / "scope") != "Device"  # Such as a mouse.
    ]
    is_desktop = is_physical and not any(supply["type"] == "Battery" for supply in supplies)
    profile = _read(root / "sys/firmware/acpi/platform_profile") or tool_output(
        "powerprofilesctl", "get"
    )
    saves_power = profile in ("low-power", "power-saver") if profile or is_desktop else None
    rates = re.findall(r"(\d+\.\d+)\*", tool_output("xrandr", "--current")) or re.findall(
        r"(\d+\.\d+) Hz \(.*current", tool_output("wlr-randr")
    )
    return {
        "machine_model": fact(model or None, "the firmware names no model"),
        "power_source": fact(_power_source(supplies, is_desktop), "no power supply is visible"),
        "low_power_mode": fact(saves_power, "no power profile is visible"),
        REFRESH: _one_rate(rates, "xrandr or wlr-randr"),
    }


def _cpu(processors: str) -> str:
    found = re.search(r"^model name\s*:(.+)", processors, re.MULTILINE)
    return found[1].strip() if found else ""


def _board(root: Path) -> str:
    for fields in (("sys_vendor", "product_name"), ("board_vendor", "board_name")):
        names = [_read(root / "sys/class/dmi/id" / field) for field in fields]
        if not any(map(_PLACEHOLDER.fullmatch, names)):
            return " ".join(names)
    return _read(root / "sys/firmware/devicetree/base/model")


def _power_source(supplies: list[dict[str, str]], is_desktop: bool) -> str | None:
    draining = {supply["type"] for supply in supplies if supply["status"] == "Discharging"}
    if "UPS" in draining:
        return "ups"
    if any(supply["online"] == "1" and supply["type"] != "Battery" for supply in supplies):
        return "ac"
    if "Battery" in draining:
        return "battery"
    is_fed = any(supply["status"] in ("Charging", "Full") for supply in supplies)
    return "ac" if is_desktop or is_fed else None


def _one_rate(found: list[str], source: str) -> Json:
    rates = sorted({float(rate) for rate in found} - {0})
    if not rates:
        return unknown(f"no refresh rate came from {source}")
    if not facts_agree(REFRESH, rates[0], rates[-1]):
        return unknown(f"the displays differ: {', '.join(f'{rate:g}' for rate in rates)} Hz")
    return known(rates[-1])


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip("\0 \n")
    except OSError:
        return ""
