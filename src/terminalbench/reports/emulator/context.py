"""The rules for an emulator report's environment, and for the `meta` that repeats it."""

import re

from terminalbench.reports.diagnostics import Findings, Kind, one_of
from terminalbench.reports.envelope import BOOLEAN, POSITIVE, TEXT, TIMESTAMP, check_fact
from terminalbench.reports.values import Json, is_known, is_number, is_text

ENVIRONMENT = "/run_context/environment"
REFRESH = "display_refresh_hz"
SYNC = "synchronized_output_supported"

FACTS = {
    "os": TEXT,
    "architecture": TEXT,
    "terminal": TEXT,
    "shell": TEXT,
    "machine_model": TEXT,
    "power_source": TEXT,
    "low_power_mode": BOOLEAN,
    REFRESH: POSITIVE,
    SYNC: TEXT,
}
_META_REQUIRED = dict.fromkeys(("timestamp", "os", "runner", "terminal", "shell", SYNC), TEXT)
_META_OPTIONAL = {
    **dict.fromkeys(
        ("frame_skip_risk_note", "power_source", "machine_model", "cpu", "gpu", "meta_notes"), TEXT
    ),
    "low_power_mode": BOOLEAN,
    REFRESH: POSITIVE,
}


def _named_or_other(*names: str) -> Kind:
    pattern = "|".join((*names, "other:[a-z0-9][a-z0-9._-]*"))
    return Kind(
        lambda value: isinstance(value, str) and bool(re.fullmatch(pattern, value)),
        f"one of {', '.join(names)}, or other:<lowercase name>",
    )


def is_trimmed_line(value: object) -> bool:
    return is_text(value) and value == value.strip() and not {"\r", "\n"} & set(value)


_SYNC_STATES = one_of("supported", "unsupported", "no_reply")
_SPELLINGS = {
    "os": (
        "TBV-CONTROL-OS",
        _named_or_other("darwin", "linux", "freebsd", "openbsd", "netbsd", "windows"),
    ),
    "architecture": ("TBV-CONTROL-ARCH", _named_or_other("aarch64", "x86_64")),
    "machine_model": ("TBV-CONTROL-MACHINE", Kind(is_trimmed_line, "one line, trimmed")),
    "power_source": ("TBV-CONTROL-POWER", one_of("ac", "battery", "ups")),
    SYNC: ("TBV-ENV-SYNC", _SYNC_STATES),
}


def facts_agree(name: str, first: object, second: object) -> bool:
    if name == REFRESH and first != second and is_number(first) and is_number(second):
        from decimal import Decimal

        # As written, not as doubles, in which 60 - 59.9 is more than 0.1.
        return abs(Decimal(str(first)) - Decimal(str(second))) <= Decimal("0.1")
    return first == second and isinstance(first, bool) == isinstance(second, bool)


def check_context(found: Findings, root: Json) -> None:
    environment = _check_environment(found, root.get("run_context"))
    meta = _check_meta(found, root.get("meta"))
    if environment is None or meta is None:
        return
    for name in FACTS:
        fact = environment.get(name)
        if name == "architecture" or not is_known(fact):
            continue
        if name not in meta or not facts_agree(name, fact.get("value"), meta[name]):
            pointer, fix = f"{ENVIRONMENT}/{name}/value", f"Write this value in /meta/{name} too."
            found.add("TBV-CONTEXT-PARITY", pointer, f"as /meta/{name}", fact.get("value"), fix)


def _check_environment(found: Findings, value: object) -> Json | None:
    context = found.members("/run_context", value, ("environment",))
    if context is None:
        return None
    environment = found.members(ENVIRONMENT, context.get("environment"), FACTS)
    if environment is None:
        return None
    for name, kind in FACTS.items():
        fact = environment.get(name)
        check_fact(found, f"{ENVIRONMENT}/{name}", fact, kind)
        if name in _SPELLINGS and is_known(fact):
            rule, spelling = _SPELLINGS[name]
            found.expect(rule, f"{ENVIRONMENT}/{name}/value", fact.get("value"), spelling)
    return environment


def _check_meta(found: Findings, value: object) -> Json | None:
    meta = found.members("/meta", value, _META_REQUIRED, _META_OPTIONAL)
    if meta is None:
        return None
    for name, kind in (_META_REQUIRED | _META_OPTIONAL).items():
        if name in meta or name in _META_REQUIRED:
            found.expect("TBV-META-TYPE", f"/meta/{name}", meta.get(name), kind)
    found.expect("TBV-META-TIMESTAMP", "/meta/timestamp", meta.get("timestamp"), TIMESTAMP)
    found.expect("TBV-META-SYNC", f"/meta/{SYNC}", meta.get(SYNC), _SYNC_STATES)
    return meta
