"""A comparison may let named settings differ. This module knows which controls each one moves."""

from collections.abc import Iterable, Iterator, Sequence

from terminalbench.core.errors import UsageError, suggest
from terminalbench.core.json_type import Json

_AGENT_TIME, _VERIFIER_TIME = "timeouts.agent", "timeouts.verifier"
MOVES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(
        (
            "agent_timeout",
            "max_agent_timeout",
            "execute_timeout_multiplier",
            "harness_params.timeout",
        ),
        (_AGENT_TIME,),
    ),
    **dict.fromkeys(
        ("verifier_timeout", "max_verifier_timeout", "verifier_timeout_multiplier"),
        (_VERIFIER_TIME,),
    ),
    "timeout_multiplier": (_AGENT_TIME, _VERIFIER_TIME),
    **{f"override_{name}": (f"resources.{name}",) for name in ("cpus", "memory_mb", "storage_mb")},
    **dict.fromkeys(
        ("allow_host", "allow_environment_host", "allow_agent_host", "allow_verifier_host"),
        ("network",),
    ),
    **dict.fromkeys(("image", "recipe", "force_build"), ("image",)),
    "env": ("backend",),
}
"""By a setting's key, the controls of a task that follow from it."""

_SEEN_IN_TASKS = ("env", "image")
"""These can differ though neither run names them, as when the default or a base image changes."""
_OTHERS = ("harness", "model", "k", "harness_params", "model_params", "fail_flagged")
_ALIASES = {
    "max_turns": "harness_params.max_turns",
    "agent_timeout_multiplier": "execute_timeout_multiplier",
    "run_timeout_multiplier": "execute_timeout_multiplier",
    "evaluation_timeout_multiplier": "verifier_timeout_multiplier",
    "run_timeout_seconds": "agent_timeout",
    "evaluation_timeout_seconds": "verifier_timeout",
    "sandbox": "env",
    "translation": "model_api_protocol",
}
_FLAGGED_FAILS, _FLAGGED_KEEPS = "a flagged trial fails", "a flagged trial keeps its reward"


def checked_keys(given: Iterable[str], reports: Sequence[Json]) -> list[str]:
    """Spell them as the reports do. A key that is unknown here and to every report is an error."""
    recorded = {key for report in reports for key in (*settings(report), *parameters(report))}
    recorded |= {key.partition(".")[0] for key in recorded}
    known = sorted({*MOVES, *_OTHERS, *_ALIASES.values(), *recorded})
    keys = []
    for word in given:
        head, dot, rest = word.strip().lstrip("-").partition(".")
        key = head.replace("-", "_") + dot + rest
        if (key := _ALIASES.get(key, key)) not in known:
            unlike = ", ".join(differing([*map(settings, reports)])) or "none"
            hint = suggest(key, known) or f" The conditions that differ: {unlike}."
            raise UsageError(f"--vary {word}: is no setting that any of these runs has.{hint}")
        keys.append(key)
    return [*dict.fromkeys(keys)]


def is_varied(key: str, vary: Iterable[str]) -> bool:
    key = _ALIASES.get(key, key)
    return any(key == one or key.startswith(f"{one}.") for one in vary)


def settings(report: Json) -> Json:
    """The run's conditions that are not at their defaults, by their keys in a config file."""
    run = report["run"]
    found = {_ALIASES.get(key, key): value for key, value in _overrides(report).items()}
    for name in ("cpus", "memory_mb"):  # These only say that a limit was not enforced.
        found.pop(name, None)
    if _FLAGGED_FAILS in run["counting"].get("value", ""):
        found["fail_flagged"] = True
    backends = {task["controls"]["backend"].get("value") for task in report["tasks"]}
    return found | {"env": " and ".join(sorted(map(str, backends - {None})))}


def parameters(report: Json) -> Json:
    """The agent's and the model's own settings, with keys such as `model_params.temperature`."""
    return dict(_flattened(report["subject"]["settings"], ""))


def subject(report: Json) -> Json:
    agent, model = (report["subject"][name].get("value") for name in ("agent", "model"))
    attempts = max(len(task["trials"]) for task in report["tasks"])
    return {"harness": agent, "model": model, "k": attempts}


def is_unenforced(key: str, report: Json) -> bool:
    """Whether `key` sets a limit that the run's machine could not enforce as it was declared."""
    return key.startswith("override_") and key.removeprefix("override_") in _overrides(report)


def differing(sides: Sequence[Json]) -> list[str]:
    keys = sorted({key for side in sides for key in side})
    return [key for key in keys if any(side.get(key) != sides[0].get(key) for side in sides)]


def causes(control: str, first: Json, second: Json) -> list[str]:
    """The settings that may account for a difference in `control` between two reports."""
    unlike = differing([_overrides(first), _overrides(second)])
    return [key for key in (*unlike, *_SEEN_IN_TASKS) if is_moved(control, [key])]


def is_moved(control: str, keys: Iterable[str]) -> bool:
    """`control` is a name such as `image` or `resources.cpus`."""
    return is_varied(control, (moved for key in keys for moved in MOVES.get(key, ())))


def without_flagging(counting: str) -> str:
    return counting.replace(_FLAGGED_FAILS, _FLAGGED_KEEPS)


def _overrides(report: Json) -> Json:
    return report["run"]["overrides"].get("value") or {}


def _flattened(values: Json, prefix: str) -> Iterator[tuple[str, object]]:
    for key, value in values.items():
        if isinstance(value, dict):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
