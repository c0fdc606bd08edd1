"""verifiers 0.3.1 calls this, and its arguments become a pool of episodes."""

import os
import re
from collections.abc import Sequence
from typing import Any

from terminalbench.api.training.pool import Pool
from terminalbench.api.verifiers.tasks import read_tasks
from terminalbench.core.errors import UsageError, needs_extra
from terminalbench.core.settings import checked_value, count
from terminalbench.tasks.datasets.fetch import TERMINAL_BENCH_2, is_git_url
from terminalbench.tasks.datasets.resolve import list_tasks

_BACKENDS = ("auto", "native", "docker", "sandbox")


def load_environment(
    dataset: str = "terminal-bench-core",
    dataset_version: str = "0.1.1",
    registry_url: str | None = None,
    task_ids: Sequence[str] | None = None,
    exclude_task_ids: Sequence[str] | None = None,
    runs_dir: str | None = "runs",
    timeout_multiplier: float | None = 1.0,
    agent_timeout_sec: float | None = None,
    test_timeout_sec: float | None = None,
    backend: str = "auto",
    max_turns: int = 100,
    docker_image: str | None = None,
    tb_image_base: str | None = None,
    no_rebuild: bool = False,
    cleanup: bool = False,
    pass_env: Sequence[str] | None = None,
    allow_host: Sequence[str] | None = None,
) -> Any:
    """A `verifiers.MultiTurnEnv`. docs/trainers.md explains the arguments."""
    if backend not in _BACKENDS:
        raise UsageError(f"backend: must be one of {', '.join(_BACKENDS)}, not {backend!r}.")
    is_hosted = backend == "sandbox" or (backend == "auto" and bool(docker_image or tb_image_base))
    turns = checked_value(count, max_turns, "max_turns")
    source = dataset if _needs_no_version(dataset) else f"{dataset}=={dataset_version}"
    options: Any = {
        "registry_url": registry_url,
        "sample_ids": task_ids,
        "exclude": _excluded(source, registry_url, exclude_task_ids),
        "results_dir": runs_dir,
        "timeout_multiplier": timeout_multiplier,
        "agent_timeout": agent_timeout_sec,
        "verifier_timeout": test_timeout_sec,
        "pass_env": pass_env,
        "allow_host": allow_host,
        "env": "prime" if is_hosted else backend,
    }
    if is_hosted and docker_image:
        options["image"] = docker_image
    elif is_hosted and tb_image_base:
        version = dataset.partition("==")[2] or dataset_version
        options["push_to"] = f"{tb_image_base}:{{task}}-{version}"
    pool, tasks = Pool(source, **options), read_tasks(source, options)
    with needs_extra("verifiers", "The environment"):
        import verifiers
    if not hasattr(verifiers, "MultiTurnEnv"):
        raise UsageError(
            f"load_environment needs verifiers 0.3.1, and {verifiers.__version__} is installed. "
            "Use the taskset, as docs/trainers.md shows, or run `pip install verifiers==0.3.1`."
        )
    from terminalbench.api.verifiers.multi_turn import MultiTurnTerminalEnv

    return MultiTurnTerminalEnv(pool, tasks, turns, removes_images=cleanup)


def _needs_no_version(dataset: str) -> bool:
    is_named_whole = dataset in ("demo", TERMINAL_BENCH_2) or re.search(r"==|@|/|^[.~]", dataset)
    return bool(is_named_whole or is_git_url(dataset) or os.path.exists(dataset))


def _excluded(source: str, registry_url: str | None, words: Sequence[str] | None) -> list[str]:
    """Each word is an id or a regular expression, and need not match any task."""
    if not words:
        return []
    ids = [task.id for task in list_tasks(source, registry_url=registry_url)]
    found: list[str] = []
    for word in [words] if isinstance(words, str) else words:
        try:
            found += [word] if word in ids else filter(re.compile(word).fullmatch, ids)
        except re.error as error:
            raise UsageError(
                f"exclude_task_ids: {word!r} is no id or regular expression: {error}."
            ) from None
    return found
