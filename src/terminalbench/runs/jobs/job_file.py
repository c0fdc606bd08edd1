"""This reads Harbor's job file as an experiment. Each key is honoured, harmless or refused."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.models.providers import PROVIDERS
from terminalbench.runs.config import merge
from terminalbench.runs.experiment import Experiment, Settings
from terminalbench.runs.jobs.agents import read_agents
from terminalbench.runs.jobs.datasets import read_sources
from terminalbench.runs.jobs.keys import checked, refuse, refuse_if_set, take
from terminalbench.tasks.documents import read_text
from terminalbench.tasks.fields import Field, settings
from terminalbench.tasks.reading import LoggedReading

OUR_ENVIRONMENT = "terminalbench.harbor:Environment"

TIMEOUTS = {
    "timeout_multiplier": "timeout_multiplier",
    "agent_timeout_multiplier": "execute_timeout_multiplier",
    "verifier_timeout_multiplier": "verifier_timeout_multiplier",
    "agent_setup_timeout_multiplier": "agent_setup_timeout_multiplier",
    "environment_build_timeout_multiplier": "environment_build_timeout_multiplier",
}
RESOURCES = {
    name: name
    for name in (
        *("force_build", "override_cpus", "override_gpus"),
        *("override_memory_mb", "override_storage_mb"),
    )
}
VERIFIER_TIMEOUTS = {
    "override_timeout_sec": "verifier_timeout",
    "max_timeout_sec": "max_verifier_timeout",
}

_TOP = TIMEOUTS | {
    "job_name": "run_id",
    "jobs_dir": "results_dir",
    "n_attempts": "k",
    "artifacts": "artifacts",
}
_REFUSED = {
    "install_only": "every trial is run and graded. --dry-run checks a job without running it",
    "override_error_policy": "who caused a fault decides how it counts. Remove it",
    "user_agent": "there are no simulated users",
    "source_jobs": "`tbench regrade RUN` applies corrected tests to a run of ours",
}
_HARMLESS = ("debug", "skip_credential_checks", "plugins")
KEYS = {
    *(*_TOP, *_REFUSED, *_HARMLESS, "schema_version", "orchestrator", "n_concurrent_trials"),
    *("quiet", "retry", "environment", "verifier", "metrics", "agents", "datasets", "tasks"),
    *("extra_instructions", "extra_instruction_paths"),
}
_APPENDED = (
    *("agents", "datasets", "tasks", "metrics", "extra_instructions", "extra_instruction_paths"),
    *("include_exceptions", "exclude_exceptions", "extra_allowed_hosts", "extra_docker_compose"),
)
_AGENTS_ENDINGS = {
    *("AgentTimeoutError", "NonZeroAgentExitCodeError", "AgentSafetyRefusalError"),
    *("ContextWindowExceededError", "ContextLengthExceededError", "ContentPolicyViolationError"),
    *("OutputTokenExceededError", "OutputLengthExceededError"),
}


def read_job(documents: Sequence[tuple[Path, dict[str, Any]]]) -> Experiment:
    """Several files are laid over each other, as Harbor does. One error has all the problems."""
    document: dict[str, Any] = {}
    for _, layer in documents:
        document = _laid_over(document, layer)
    file = Path(" + ".join(str(path) for path, _ in documents))
    reading = LoggedReading(file, {})
    top = settings(reading, file, document)
    if top["schema_version"].raw not in (None, 1):
        top["schema_version"].expected("1, or upgrade terminalbench")
    chosen = take(top, _TOP) | _scheduling(top) | _instructions(top)
    if (every := chosen.get("timeout_multiplier", 1)) != 1:  # Harbor's scales builds too.
        chosen.setdefault("environment_build_timeout_multiplier", every)
    chosen |= _environment(top["environment"]) | _verifier(top["verifier"])
    refuse_if_set(top, _REFUSED)
    for metric in top["metrics"].elements():
        if metric["type"].text() not in (None, "mean"):
            metric.warn("is not computed. Each trial's rewards are kept, and so is their mean.")
        metric.finish("kwargs", strict=True)
    experiment = Experiment(read_sources(top), read_agents(top["agents"]), chosen)
    if any(subject.model for subject in experiment.subjects):
        _warn_of_keys(top["environment"]["env"], chosen.get("sandbox_env", {}))
    top.finish(*_HARMLESS, *(key for key in document if key.startswith("x-")), strict=True)
    reading.check()
    return experiment


def _laid_over(below: dict[str, Any], above: dict[str, Any], name: str = "") -> dict[str, Any]:
    laid = dict(below)
    if name == "environment" and above.keys() & {"type", "import_path"}:
        laid |= {"type": None, "import_path": None}
    for key, value in above.items():
        earlier = laid.get(key)
        if isinstance(earlier, dict) and isinstance(value, dict):
            value = _laid_over(earlier, value, key)
        elif key in _APPENDED and value and isinstance(earlier, list) and isinstance(value, list):
            value = earlier + value
        laid[key] = value
    return laid


def _instructions(top: Field) -> Settings:
    paragraphs = []
    for field in top["extra_instruction_paths"].elements():
        try:
            paragraphs += [read_text(Path(path).expanduser()) for path in [field.text()] if path]
        except UsageError as error:
            field.problem(f"cannot be read: {error}")
    paragraphs += top["extra_instructions"].texts()
    return checked(top, "extra_instructions", [each for each in paragraphs if each.strip()])


def _scheduling(top: Field) -> Settings:
    """Older files have these keys in `orchestrator`."""
    layers = []
    for table in (top["orchestrator"], top):
        layers += [take(table, {"n_concurrent_trials": "task_concurrency"}), _retry(table["retry"])]
        if (quiet := table["quiet"].flag()) is not None:
            layers.append({"progress": "none" if quiet else "auto"})
    top["orchestrator"].finish("type", "kwargs", strict=True)
    return merge(layers)


def _retry(table: Field) -> Settings:
    chosen = take(table, {"max_retries": "max_retries"})
    include, exclude = table["include_exceptions"], table["exclude_exceptions"]
    only, never = set(include.texts()), set(exclude.texts())
    # Harbor's own list of exclusions has all of the agent's endings, unless the file replaces it.
    is_replaced = "exclude_exceptions" in dict(table.items())
    retried = (only & _AGENTS_ENDINGS if only else {"AgentTimeoutError"}) - never
    if chosen.get("max_retries") and is_replaced and retried:
        fix = f"Add {', '.join(sorted(retried))} to it"
        refuse(exclude, f"an agent gets no second try after an ending of its own. {fix}")
    table.finish("wait_multiplier", "min_wait_sec", "max_wait_sec", strict=True)
    return chosen


def _environment(table: Field) -> Settings:
    names = {"env": "sandbox_env", "extra_allowed_hosts": "allow_environment_host"}
    chosen = take(table, RESOURCES | names) | _backend(table)
    mounts = table["mounts"] if table["mounts"].present else table["mounts_json"]
    chosen |= merge(checked(each, "mounts", _expanded(each.raw)) for each in mounts.elements())
    for key in ("cpu_enforcement_policy", "memory_enforcement_policy"):
        if (table[key].text() or "auto").lower() not in ("auto", "limit"):
            refuse(table[key], "a task's resources are always its limits. Make it auto or limit")
    refuse_if_set(
        table,
        {
            "override_tpu": "there are no TPUs",
            "extra_docker_compose": "put its content in the task's environment/docker-compose.yaml",
            "stream": "`tbench view` follows a run as it goes. Remove it",
        },
    )
    table.finish("delete", "suppress_override_warnings", "mounts_json", strict=True)
    return chosen


def _warn_of_keys(field: Field, variables: Iterable[str]) -> None:
    """They are still passed, since a task's own tests may call a model."""
    known = {name for provider in PROVIDERS.values() for name in provider.key_variables}
    if keys := ", ".join(sorted(known.intersection(variables))):
        field.warn(f"lets the agent read {keys}. It has a token, so remove what no task needs.")


def _expanded(mount: object) -> object:
    """Harbor hands a mount to Compose, which fills in the variables of its source."""
    if isinstance(mount, dict) and isinstance(mount.get("source"), str):
        return mount | {"source": os.path.expandvars(mount["source"])}
    return mount


def _backend(table: Field) -> Settings:
    kind, path, kwargs = table["type"].text(), table["import_path"].text(), table["kwargs"]
    name = path or kind or "docker"
    if name == OUR_ENVIRONMENT:
        chosen = take(kwargs, {"backend": "env"})
        for key in ("allow_host", "pass_env"):
            given = kwargs[key].raw
            chosen |= checked(
                kwargs[key], key, given.split(",") if isinstance(given, str) else given
            )
        kwargs.finish(strict=True)
        return chosen
    if name != "docker":
        return {"env": f"harbor:{name}"} | take(table, {"kwargs": "env_params"})
    for key, field in kwargs.items():
        if key != "keep_containers":
            refuse(field, "it is a setting of Harbor's own Docker environment. Remove it")
    return {}


def _verifier(table: Field) -> Settings:
    names = {"env": "verifier_env", "extra_allowed_hosts": "allow_verifier_host"}
    chosen = take(table, VERIFIER_TIMEOUTS | names)
    own = "the task's own tests grade it"
    refuse_if_set(
        table,
        {
            "disable": "every trial is graded. Remove it",
            "import_path": own,
            "kwargs": own,
        },
    )
    table.finish("include_logs", "exclude_logs", strict=True)
    return chosen
