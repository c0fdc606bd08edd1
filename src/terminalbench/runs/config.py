"""This is all that can be set for a run. Flags, config files and the library come from here."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from terminalbench.core.settings import (
    Check,
    Effect,
    assignments,
    count,
    folder_name,
    fraction,
    json_object,
    number,
    positive,
    setting,
    settings_of,
    switch,
    text,
    texts,
    variable_names,
    whole,
)
from terminalbench.runs.artifacts import artifact_list
from terminalbench.runs.mounts import mount_list
from terminalbench.runs.shards import shard_name
from terminalbench.runs.variables import as_control, as_stored, to_mask
from terminalbench.tasks.network import normalise_host
from terminalbench.trial.config import TrialConfig, absolute_paths

RECIPES = {"terminalbench2_docker_ac": "ailabdocker/ac-terminal2:{task}"}
"""AgentCompass's sets of prebuilt images."""
NO_KEY = "EMPTY"
"""As a model's key, it keeps the provider's variable from being sent."""


def _hosts(value: Any) -> tuple[str, ...]:
    return tuple(map(normalise_host, texts(value)))


def _megabytes(least: int) -> Check:
    return number(f"a whole number of MB, from {least} to 2^30", lambda n: least <= n <= 2**30, int)


# fmt: off
@dataclass(frozen=True)
class RunConfig(TrialConfig):
    """This is a run's settings, checked. `make_config` makes one from what a user gave."""

    tasks: str
    harness: str = "oracle"
    model: str | None = None

    sample_ids: tuple[str, ...] = setting((), texts, "tasks --task ID|GLOB",
        "run only these tasks; repeat it for several", Effect.SELECTION)
    exclude: tuple[str, ...] = setting((), texts, "tasks --exclude ID|GLOB",
        "leave these tasks out", Effect.SELECTION)
    category: tuple[str, ...] = setting((), texts, "tasks --category NAME",
        "run only tasks of this category", Effect.SELECTION)
    difficulty: tuple[str, ...] = setting((), texts, "tasks --difficulty NAME",
        "run only tasks of this difficulty", Effect.SELECTION)
    n_tasks: int | None = setting(None, count, "tasks --n-tasks N",
        "run only the first N of those", Effect.SELECTION)
    shard: str | None = setting(None, shard_name, "tasks --shard I/N",
        "run only part I of N of those; `tbench merge` joins the parts", Effect.SELECTION)
    extra_instructions: tuple[str, ...] = setting((), texts, "tasks --extra-instruction TEXT",
        "add this paragraph to every instruction; repeat it for several", Effect.OVERRIDE)
    registry_url: str | None = setting(None, text, "tasks --registry-url URL",
        "where dataset names are looked up", Effect.NONE)
    repo_url: str | None = setting(None, text, "tasks --repo-url URL",
        "a mirror of the dataset's git repository", Effect.NONE)
    data_dir: str | None = setting(None, text, "tasks --data-dir DIR",
        "where datasets are kept (default: your cache)", Effect.NONE)

    env: str = setting("auto", text, "sandbox --env --sandbox NAME",
        "auto (native or docker), native, docker, prime, inproc, harbor:NAME or an installed one",
        Effect.CONDITION)
    env_params: Mapping[str, Any] = setting({}, json_object, "sandbox --env-params JSON",
        "the back end's own settings", Effect.CONDITION)
    image: str | None = setting(None, text, "sandbox --image IMAGE",
        "run every task on this image; `host` is this machine's programs", Effect.OVERRIDE)
    recipe: str | None = setting(None, text, "sandbox --recipe NAME",
        "terminalbench2_docker_ac: run each task on AgentCompass's image of it", Effect.OVERRIDE,
        choices=tuple(RECIPES))
    force_build: bool = setting(False, switch, "sandbox --force-build",
        "build a task's Dockerfile even if it names a prebuilt image", Effect.OVERRIDE)
    override_cpus: float | None = setting(None, positive, "sandbox --override-cpus N",
        "in place of each task's own", Effect.OVERRIDE)
    override_memory_mb: int | None = setting(None, _megabytes(6), "sandbox --override-memory-mb MB",
        "in place of each task's own", Effect.OVERRIDE)
    override_storage_mb: int | None = setting(None, _megabytes(1),
        "sandbox --override-storage-mb MB",
        "in place of each task's own", Effect.OVERRIDE)
    override_gpus: int | None = setting(None, whole, "sandbox --override-gpus N",
        "in place of each task's own; 0 runs a task without its GPUs", Effect.OVERRIDE)
    mounts: Mapping[str, str] = setting({}, mount_list, "sandbox --mounts --mount SOURCE:TARGET",
        "show the agent this file or folder, read-only; also as Harbor's JSON", Effect.OVERRIDE)
    sandbox_env: Mapping[str, str] = setting({}, assignments, "sandbox --sandbox-env KEY=VALUE",
        "set this variable in every sandbox; repeat it for several", Effect.OVERRIDE)
    verifier_env: Mapping[str, str] = setting({}, assignments,
        "sandbox --verifier-env --ve KEY=VALUE",
        "the same, for the tests alone", Effect.OVERRIDE)
    artifacts: tuple[Mapping[str, Any], ...] = setting((), artifact_list, "sandbox --artifact PATH",
        "keep this file or folder of every sandbox; repeat it for several", Effect.OVERRIDE)
    environment_build_timeout_multiplier: float | None = setting(None, positive,
        "sandbox --environment-build-timeout-multiplier X",
        "scales the time in which a sandbox must be built and ready", Effect.NONE)
    allow_host_access: bool = setting(False, switch, "sandbox --allow-host-access",
        "let Compose files have privileged mode, the host's network or its paths", Effect.PLAN)
    pass_env: tuple[str, ...] = setting((), variable_names, "sandbox --pass-env NAME",
        "let tasks read this variable of yours; repeat it for several", Effect.NONE, is_secret=True)
    allow_host: tuple[str, ...] = setting((), _hosts, "sandbox --allow-host HOST",
        "let sandboxes and builds reach this name, *.suffix, address or range", Effect.OVERRIDE)
    allow_environment_host: tuple[str, ...] = setting((), _hosts,
        "sandbox --allow-environment-host HOST",
        "the same, but not in a phase with its own policy", Effect.OVERRIDE)
    allow_agent_host: tuple[str, ...] = setting((), _hosts, "sandbox --allow-agent-host HOST",
        "the same, while the agent works", Effect.OVERRIDE)
    allow_verifier_host: tuple[str, ...] = setting((), _hosts, "sandbox --allow-verifier-host HOST",
        "the same, while the tests run", Effect.OVERRIDE)

    harness_params: Mapping[str, Any] = setting({}, json_object, "agent --harness-params JSON",
        "the harness's own settings", Effect.SUBJECT)
    model_base_url: str | None = setting(None, text, "agent --model-base-url URL",
        "the model's endpoint (default: the provider's usual variable)", Effect.NONE)
    model_api_key: str | None = setting(None, text, "agent --model-api-key KEY",
        "never stored (default: the provider's usual variable)", Effect.NONE, is_secret=True)
    model_api_protocol: str | None = setting(None, text, "agent --model-api-protocol NAME",
        "what the server speaks: openai-chat, openai-responses or anthropic", Effect.CONDITION)
    model_params: Mapping[str, Any] = setting({}, json_object, "agent --model-params JSON",
        "added to each request, such as a temperature", Effect.SUBJECT)

    k: int = setting(1, count, "limits --k N",
        "attempts at each task", Effect.PLAN)
    task_concurrency: int | None = setting(None, count, "limits --task-concurrency N",
        "trials at once (default: from the free memory and the cores)", Effect.NONE)
    executor: str = setting("local", text, "limits --executor NAME",
        "local, or ray for the cluster that RAY_ADDRESS names", Effect.NONE,
        choices=("local", "ray"))
    overcommit: float = setting(1.0, number("a number, 1 or more", lambda n: n >= 1),
        "limits --overcommit X",
        "on Ray, reserve only 1/X of the CPUs and memory that a task declares", Effect.NONE)
    max_cost: float | None = setting(None, positive, "limits --max-cost USD",
        "stop the run at this cost; it can be resumed with a higher one", Effect.NONE)
    max_retries: int = setting(2, whole, "limits --max-retries N",
        "more tries after a fault of the sandbox or the model", Effect.NONE)

    results_dir: str = setting("results", text, "results --results-dir DIR",
        "the run lands in DIR/<dataset>/<model or harness>/<ID>", Effect.PLAN)
    run_id: str | None = setting(None, folder_name, "results --run-id ID",
        "(default: the date and time)", Effect.PLAN)
    from_runs: tuple[str, ...] = setting((), absolute_paths, "results --from RUN",
        "take over each attempt that still holds from this run, or from the runs below a folder",
        Effect.PLAN)
    from_any_address: bool = setting(False, switch, "results --from-any-address",
        "with --from: the model of this name at another address was the same one", Effect.PLAN)
    from_same_tests: bool = setting(False, switch, "results --from-same-tests",
        "with --from: regrade nothing, and run each task again whose tests changed", Effect.PLAN)
    fail_under: float | None = setting(None, fraction, "results --fail-under X",
        "exit with 1 below this accuracy (default: 0, and 1 for one TaskSpec file)", Effect.NONE)
    progress: str = setting("auto", text, "results --progress MODE",
        "auto, plain or none", Effect.NONE, choices=("auto", "plain", "none"))

    def changed(self, effect: Effect) -> dict[str, Any]:
        """The settings of that effect which are not at their defaults."""
        values = {name: getattr(self, name) for name in settings_of(RunConfig)}
        values |= {name: as_control(values[name], name) for name in VARIABLES}
        return {
            name: value
            for name, value in values.items()
            if SETTINGS[name].effect is effect and SETTINGS[name].is_changed(value)
        }

    def without_secrets(self) -> Self:
        """Return the config as it may be stored."""
        changes: dict[str, Any] = {one: as_stored(getattr(self, one), one) for one in VARIABLES}
        return replace(self, **changes)

    def secret_variables(self) -> dict[str, str]:
        """The values that `without_secrets` leaves out."""
        return merge(to_mask(getattr(self, name), name) for name in VARIABLES)


@dataclass(frozen=True)
class _Shorthands:
    """Each of these stands for a key within another setting."""

    max_turns: int | None = setting(None, number("a whole number, 1 or more", lambda n: n > 0, int),
        "agent --max-turns N",
        "short for that harness parameter", Effect.SUBJECT, short_for="harness_params")
    push_to: str | None = setting(None, text, "sandbox --push-to REPOSITORY",
        "for prime: where the images that tasks build are kept", Effect.PLAN,
        short_for="env_params")
# fmt: on


SETTINGS = settings_of(RunConfig) | settings_of(_Shorthands)
VARIABLES = [name for name, one in SETTINGS.items() if one.check is assignments]
"""The settings that hold variables."""


def make_config(
    tasks: str,
    harness: str = "oracle",
    model: str | None = None,
    layers: Iterable[Mapping[str, Any]] = (),
) -> RunConfig:
    """Merge layers of checked values, each by its setting's name. Later layers win."""
    return RunConfig(tasks, harness, model, **merge(map(_written_out, layers)))


def merge(layers: Iterable[Mapping[str, Any]]) -> dict[str, Any]:
    """Later layers win, key by key inside the JSON objects."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for name, value in layer.items():
            earlier = merged.get(name)
            both = isinstance(earlier, dict) and isinstance(value, dict)
            merged[name] = merge([earlier or {}, value]) if both else value
    return merged


def _written_out(layer: Mapping[str, Any]) -> dict[str, Any]:
    whole_ones = {name: value for name, value in layer.items() if not SETTINGS[name].short_for}
    keys = (
        {owner: {name: value}}
        for name, value in layer.items()
        if (owner := SETTINGS[name].short_for) and value is not None
    )
    return merge([whole_ones, *keys])
