"""Everything that can be set for a run. Flags, config files and stored runs all come from here."""

import json
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.tasks.network import normalise_host

RECIPES = {"terminalbench2_docker_ac": "ailabdocker/ac-terminal2:{task}"}
"""AgentCompass's sets of prebuilt images."""

Check = Callable[[Any], Any]
"""Takes a flag's text or a config file's value. Raises ValueError with what was expected."""


def text(value: Any) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int) or not str(value).strip():
        raise ValueError("text")
    return str(value)


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


def hosts(value: Any) -> tuple[str, ...]:
    return tuple(map(normalise_host, texts(value)))


def variable_names(value: Any) -> tuple[str, ...]:
    if not all(re.fullmatch(r"[^=\s\0]+", name) for name in texts(value)):
        raise ValueError("a variable's name, with no value")
    return texts(value)


LISTS = (texts, hosts, variable_names)
"""The checks of the options that may be repeated."""


def switch(value: Any) -> bool:
    if not isinstance(value, bool):
        raise ValueError("true or false")
    return value


def number(expected: str, accepts: Callable[[float], bool], kind: type = float) -> Check:
    def check(value: Any) -> Any:
        try:
            parsed = math.nan if isinstance(value, bool) else float(value)
        except (TypeError, ValueError, OverflowError):
            parsed = math.nan
        if not (math.isfinite(parsed) and accepts(parsed) and kind(parsed) == parsed):
            raise ValueError(expected)
        return kind(parsed)

    return check


def json_object(value: Any) -> dict[str, Any]:
    example = """a JSON object, such as '{"name": 1}'"""
    try:
        parsed = json.loads(value) if isinstance(value, str) else value
        json.dumps(parsed, allow_nan=False)
    except (ValueError, TypeError, RecursionError) as error:
        raise ValueError(f"{example} ({error})") from None
    if not isinstance(parsed, dict):
        raise ValueError(example)
    return parsed


def folder_name(value: Any) -> str:
    name = text(value)
    if "/" in name or name in (".", "..") or not name.isprintable() or len(os.fsencode(name)) > 200:
        raise ValueError("the name of one folder")
    return name


def one_of(*choices: str) -> Check:
    def check(value: Any) -> Any:
        if value not in choices:
            raise ValueError(f"one of {', '.join(choices)}")
        return value

    return check


positive = number("a number above 0", lambda n: n > 0)
fraction = number("a fraction from 0 to 1", lambda n: 0 <= n <= 1)
count = number("a whole number from 1 to 100000", lambda n: 1 <= n <= 100_000, int)
whole = number("a whole number, 0 or more", lambda n: n >= 0, int)


def option(default: Any, check: Check, usage: str, help: str, *, on_resume: bool = False) -> Any:
    """`usage` is the group, then the flags, then a name for the value if there is one."""
    group, *words = usage.split()
    about = {
        "check": check,
        "group": group,
        "flags": [word for word in words if word.startswith("-")],
        "metavar": next((word for word in words if not word.startswith("-")), None),
        "help": help,
        "on_resume": on_resume,
    }
    if default == {}:
        return field(default_factory=dict, metadata=about)
    return field(default=default, metadata=about)


# fmt: off
@dataclass(frozen=True)
class Options:
    """Those marked `on_resume` cannot change a score, so a resumed run may change them."""

    tasks: str
    harness: str = "oracle"
    model: str | None = None

    sample_ids: tuple[str, ...] = option((), texts, "tasks --task ID|GLOB",
        "run only these tasks; repeat it for several")
    exclude: tuple[str, ...] = option((), texts, "tasks --exclude ID|GLOB",
        "leave these tasks out")
    category: tuple[str, ...] = option((), texts, "tasks --category NAME",
        "run only tasks of this category")
    difficulty: tuple[str, ...] = option((), texts, "tasks --difficulty NAME",
        "run only tasks of this difficulty")
    registry_url: str | None = option(None, text, "tasks --registry-url URL",
        "where dataset names are looked up", on_resume=True)
    repo_url: str | None = option(None, text, "tasks --repo-url URL",
        "a mirror of the dataset's git repository", on_resume=True)
    data_dir: str | None = option(None, text, "tasks --data-dir DIR",
        "where datasets are kept (default: your cache)", on_resume=True)

    env: str = option("auto", text, "sandbox --env --sandbox NAME",
        "auto, native, docker, prime or inproc; auto takes native or docker")
    image: str | None = option(None, text, "sandbox --image IMAGE",
        "run every task on this image; `host` is this machine's programs")
    recipe: str | None = option(None, one_of(*RECIPES), "sandbox --recipe NAME",
        "terminalbench2_docker_ac: run each task on AgentCompass's image of it")
    push_to: str | None = option(None, text, "sandbox --push-to REPOSITORY",
        "for prime: where the images that tasks build are kept")
    allow_host_access: bool = option(False, switch, "sandbox --allow-host-access",
        "let Compose files have privileged mode, the host's network or its paths")
    pass_env: tuple[str, ...] = option((), variable_names, "sandbox --pass-env NAME",
        "let tasks read this variable of yours; repeat it for several", on_resume=True)
    allow_host: tuple[str, ...] = option((), hosts, "sandbox --allow-host HOST",
        "let sandboxes and builds reach this name, *.suffix, address or range")
    allow_environment_host: tuple[str, ...] = option((), hosts,
        "sandbox --allow-environment-host HOST", "the same, but not in a phase with its own policy")
    allow_agent_host: tuple[str, ...] = option((), hosts, "sandbox --allow-agent-host HOST",
        "the same, while the agent works")
    allow_verifier_host: tuple[str, ...] = option((), hosts, "sandbox --allow-verifier-host HOST",
        "the same, while the tests run")

    harness_params: Mapping[str, Any] = option({}, json_object, "agent --harness-params JSON",
        "the harness's own settings")
    model_base_url: str | None = option(None, text, "agent --model-base-url URL",
        "the model's endpoint (default: the provider's usual variable)", on_resume=True)
    model_api_key: str | None = option(None, text, "agent --model-api-key KEY",
        "never stored (default: the provider's usual variable)", on_resume=True)
    model_api_protocol: str | None = option(None, text, "agent --model-api-protocol NAME",
        "openai-chat, openai-responses or anthropic")
    model_params: Mapping[str, Any] = option({}, json_object, "agent --model-params JSON",
        "added to each request, such as a temperature")

    k: int = option(1, count, "limits --k N",
        "attempts at each task")
    task_concurrency: int | None = option(None, count, "limits --task-concurrency N",
        "trials at once (default: from the free memory and the cores)", on_resume=True)
    executor: str = option("local", one_of("local", "ray"), "limits --executor NAME",
        "local, or ray for the cluster that RAY_ADDRESS names", on_resume=True)
    agent_timeout: float | None = option(None, positive, "limits --agent-timeout SECONDS",
        "in place of each task's own")
    verifier_timeout: float | None = option(None, positive, "limits --verifier-timeout SECONDS",
        "in place of each task's own")
    timeout_multiplier: float = option(1.0, positive, "limits --timeout-multiplier X",
        "scales both timeouts")
    execute_timeout_multiplier: float | None = option(None, positive,
        "limits --agent-timeout-multiplier X", "scales the agent's alone")
    verifier_timeout_multiplier: float | None = option(None, positive,
        "limits --verifier-timeout-multiplier X", "scales the verifier's alone")
    max_cost: float | None = option(None, positive, "limits --max-cost USD",
        "stop the run at this cost; it can be resumed with a higher one", on_resume=True)
    max_trial_cost: float | None = option(None, positive, "limits --max-trial-cost USD",
        "stop an agent at this cost, and grade its work")
    max_retries: int = option(2, whole, "limits --max-retries N",
        "more tries after a fault of the sandbox or the model", on_resume=True)

    results_dir: str = option("results", text, "results --results-dir DIR",
        "the run lands in DIR/<dataset>/<model or harness>/<ID>")
    run_id: str | None = option(None, folder_name, "results --run-id ID",
        "(default: the date and time)")
    fail_under: float | None = option(None, fraction, "results --fail-under X",
        "exit with 1 below this accuracy (default: 0, and 1 for one TaskSpec file)", on_resume=True)
    fail_flagged: bool = option(False, switch, "results --fail-flagged",
        "give 0 to an attempt that is flagged for tampering")
    keep_changes_mb: int = option(100, whole, "results --keep-changes-mb MB",
        "keep an attempt's changed files up to this size, for regrading", on_resume=True)
    progress: str = option("auto", one_of("auto", "plain", "none"), "results --progress MODE",
        "auto, plain or none", on_resume=True)
# fmt: on


SETTABLE = {item.name: item for item in fields(Options) if item.metadata}


def checked(name: str, value: object, where: str) -> Any:
    """`where` is the flag, or the file and key, for the message."""
    try:
        return SETTABLE[name].metadata["check"](value)
    except ValueError as error:
        shown = "that" if name in ("model_api_key", "pass_env") else repr(value)[:200]
        raise UsageError(f"{where}: must be {error}, not {shown}.") from None
