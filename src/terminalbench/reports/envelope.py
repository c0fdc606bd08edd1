"""Both kinds of report share an envelope: versions, the producer, facts, claims and extensions."""

import re
import time
from collections.abc import Sequence

from terminalbench import __version__
from terminalbench.core.json_type import Json
from terminalbench.reports.diagnostics import Constraint, Findings, child
from terminalbench.reports.profiles import CLAIM_FIELDS, METHOD_FIELDS, Profile, profiles
from terminalbench.reports.values import is_boolean, is_positive, is_text, known

EMULATOR_SCHEMA = "urn:tbench:schema:report:v1"
AGENT_SCHEMA = "urn:tbench:schema:agent-report:v1"
WIRE_VERSION = "1.0.0"
PROTOCOL = {"id": "urn:tbench:protocol:reporting", "version": "1.0.0"}

TEXT = Constraint(is_text, "a non-empty string")
BOOLEAN = Constraint(is_boolean, "true or false")
POSITIVE = Constraint(is_positive, "a number above 0")

_LABEL = "[a-z0-9]+(?:-+[a-z0-9]+)*"
_TIMESTAMP = (
    "([0-9]{4})-(0[1-9]|1[0-2])-([0-9]{2})[Tt](?:[01][0-9]|2[0-3]):[0-5][0-9]:(?:[0-5][0-9]|60)"
    r"(?:\.[0-9]+)?(?:[Zz]|[+-](?:[01][0-9]|2[0-3]):[0-5][0-9])"
)


def _is_timestamp(value: object) -> bool:
    # Not `datetime`, which has neither the year 0000 nor leap seconds. RFC 3339 has both.
    if not isinstance(value, str) or not (match := re.fullmatch(_TIMESTAMP, value)):
        return False
    year, month, day = map(int, match.groups())
    is_leap = year % 4 == 0 and (year % 100 != 0 or year % 400 == 0)
    return 1 <= day <= (31, 28 + is_leap, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31)[month - 1]


TIMESTAMP = Constraint(_is_timestamp, "a real time with its zone, such as 2026-03-14T09:26:53Z")


def now() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def envelope(schema: str) -> Json:
    return {
        "$schema": schema,
        "wire_version": WIRE_VERSION,
        "producer": {"name": "terminalbench", "version": known(__version__)},
        "protocol": dict(PROTOCOL),
    }


def check_envelope(found: Findings, value: object, schema: str, body: Sequence[str]) -> Json | None:
    head = ("$schema", "wire_version", "producer", "protocol")
    root = found.members("", value, (*head, *body), ("extensions",))
    if root is None:
        return None
    if root.get("$schema") != schema:
        fix = f"Name {EMULATOR_SCHEMA} for an emulator, or {AGENT_SCHEMA} for an agent."
        found.add("TBV-WIRE-SCHEMA", "/$schema", schema, root.get("$schema"), fix)
    if root.get("wire_version", WIRE_VERSION) != WIRE_VERSION:
        fix = "Use a validator that knows this wire version, or write the report as 1.0.0."
        found.add("TBV-WIRE-MAJOR", "/wire_version", WIRE_VERSION, root["wire_version"], fix)
    producer = found.members("/producer", root.get("producer"), ("name", "version"))
    if producer is not None:
        found.expect("TBV-PRODUCER-NAME", "/producer/name", producer.get("name"), TEXT)
        check_fact(found, "/producer/version", producer.get("version"), TEXT)
    protocol = found.members("/protocol", root.get("protocol"), PROTOCOL)
    if protocol is not None and any(protocol.get(name) != PROTOCOL[name] for name in PROTOCOL):
        fix = "Copy the protocol's id and version exactly."
        found.add("TBV-PROTOCOL", "/protocol", PROTOCOL, protocol, fix)
    if "extensions" in root:
        _check_extensions(found, root["extensions"])
    return root


def _check_extensions(found: Findings, extensions: object) -> None:
    if not isinstance(extensions, dict):
        fix = "Write an object keyed by namespace, or leave extensions out."
        found.add("TBV-EXTENSION-TYPE", "/extensions", "an object", extensions, fix)
        return
    for key in extensions:
        if not re.fullmatch(rf"{_LABEL}(?:\.{_LABEL})+", key):
            expected = "two or more dotted labels of a-z, 0-9 and inner hyphens"
            fix = "Use a reversed domain name, such as com.example.runner."
            found.add("TBV-EXTENSION-NAMESPACE", child("/extensions", key), expected, key, fix)


def check_fact(found: Findings, pointer: str, fact: object, constraint: Constraint) -> None:
    if not isinstance(fact, dict):
        fix = 'Write {"status": "known", "value": ...} or {"status": "unknown", "reason": ...}.'
        found.add("TBV-FACT-TYPE", pointer, "a fact", fact, fix)
    elif check_status(found, "TBV-FACT", pointer, fact, ("value",)) and not constraint.accepts(
        fact.get("value")
    ):
        fix = f"Write {constraint.description}, or mark the fact as unknown."
        found.expect("TBV-FACT-VALUE", f"{pointer}/value", fact.get("value"), constraint, fix)


def check_status(
    found: Findings, family: str, pointer: str, value: Json, when_known: Sequence[str]
) -> bool:
    """Check a fact or a workload, apart from what it says when known. True if it is known."""
    status = value.get("status")
    if status == "known":
        found.members(pointer, value, ("status", *when_known))
    elif status == "unknown":
        found.members(pointer, value, ("status", "reason"))
        fix = "Say why it is unknown."
        found.expect(f"{family}-REASON", f"{pointer}/reason", value.get("reason"), TEXT, fix)
    else:
        found.members(pointer, value, ("status",), ("reason", *when_known))
        fix = "Say whether it is known or unknown."
        found.add(f"{family}-STATUS", f"{pointer}/status", "known or unknown", status, fix)
    return status == "known"


def find_profile(found: Findings, pointer: str, schema: str, row: Json) -> Profile | None:
    name, wanted = (
        row["measurement"].get("profile_id"),
        (schema, row.get("metric"), row.get("unit")),
    )
    fitting = [p.profile_id for p in profiles().values() if (p.schema, p.metric, p.unit) == wanted]
    if name in fitting:
        return profiles()[name]
    expected = " or ".join(fitting) or "a registered metric, unit and profile"
    fix = "Use the metric, unit and id of a profile that `tbench-validate profiles` lists."
    found.add("TBV-PROFILE-UNSUPPORTED", f"{pointer}/profile_id", expected, name, fix)
    return None


def check_contract(found: Findings, pointer: str, measurement: Json, profile: Profile) -> None:
    copy = (
        "Copy the immutable profile field exactly; "
        "choose a different profile for different semantics."
    )
    for rule, names, fix in (
        ("TBV-PROFILE-VERSION", ("profile_version",), "Use the registered version, or upgrade."),
        ("TBV-CLAIM-BOUNDARY", CLAIM_FIELDS, copy),
        ("TBV-PROFILE-MISMATCH", METHOD_FIELDS, copy),
    ):
        for name in names:
            if measurement.get(name) != (expected := getattr(profile, name)):
                found.add(rule, f"{pointer}/{name}", expected, measurement.get(name), fix)
