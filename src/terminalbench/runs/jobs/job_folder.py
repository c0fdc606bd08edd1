"""This writes runs as one job folder of Harbor's, which `harbor view` opens."""

import json
import os
import shutil
import uuid
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.runs.jobs.job_config import job_config, trial_config
from terminalbench.runs.jobs.trial_result import trial_result
from terminalbench.runs.plan import file_name
from terminalbench.runs.records import Try, last_finished
from terminalbench.runs.store import RUN_EVENTS, RunStore
from terminalbench.trial.log import read_events

_FILES = {
    "trajectory.json": "agent/trajectory.json",
    "terminal.cast": "agent/recording.cast",
    "agent.log": "agent/agent.log",
}
_USAGE = ("n_input_tokens", "n_cache_tokens", "n_output_tokens", "cost_usd")


def write_job(stores: Sequence[RunStore], folder: Path) -> None:
    """The folder appears whole, or not at all."""
    folder = Path(os.path.abspath(folder))
    if os.path.lexists(folder) and (not folder.is_dir() or any(folder.iterdir())):
        raise UsageError(f"{folder}: exists. Name a new folder for the job, such as one within it.")
    if len({store.directory.resolve() for store in stores}) < len(stores):
        raise UsageError("A run is named twice, so its trials would count twice. Give each once.")
    draft = folder.with_name(f".{os.urandom(6).hex()}.draft")
    try:
        draft.mkdir(parents=True)
        job_id, stats = str(uuid.uuid4()), _Stats()
        results = _write_trials(stores, draft, folder, job_id)
        first = next(results)
        for result in chain([first], results):
            stats.add(result)
        plans = [store.plan for store in stores]
        _write(draft / "config.json", job_config(plans, first["config"], folder))
        _write(draft / "result.json", {"id": job_id, **stats.to_json()})
        draft.replace(folder)
    except OSError as error:
        raise UsageError(f"{folder}: cannot be written: {error}.") from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_trials(
    stores: Sequence[RunStore], draft: Path, job: Path, job_id: str
) -> Iterator[Json]:
    numbers: Counter[str] = Counter()
    for store in stores:
        starts = _starts(store)
        for task in store.plan.tasks:
            label = file_name(task.id)
            for attempt in range(1, store.plan.k + 1):
                numbers[label.casefold()] += 1
                name = f"{label}__{numbers[label.casefold()]}"
                own = {"trial_name": name, "trials_dir": str(job), "job_id": job_id}
                last = last_finished(store.tries((task.id, attempt)))
                backend = last.gradings[0][1].conditions.backend if last else None
                config = trial_config(store.plan, label, backend) | own
                started = last and starts.get((task.id, attempt, last.folder.name))
                result = trial_result(store, task, attempt, config, started or store.plan.created)
                _write_trial(draft / name, result, last)
                yield result


def _starts(store: RunStore) -> dict[tuple[str, int, str], str]:
    with suppress(FileNotFoundError):
        events = (e for e in read_events(store.directory / RUN_EVENTS) if e["event"] == "started")
        return {(e["task"], e["attempt"], e["folder"]): e["at"] for e in events}
    return {}


def _write_trial(folder: Path, result: Json, last: Try | None) -> None:
    folder.mkdir()
    _write(folder / "config.json", result["config"])
    _write(folder / "result.json", result)
    if exception := result["exception_info"]:
        (folder / "exception.txt").write_bytes(
            exception["exception_message"].encode(errors="replace")
        )
    if last:
        graded = last.gradings[-1][0]
        for name in ("agent", "artifacts"):
            _copy(last.folder / name, folder / name)
        for ours, theirs in _FILES.items():
            _copy(last.folder / ours, folder / theirs)
        _copy(graded / "verifier", folder / "verifier")
        _copy(graded / "verifier.txt", folder / "verifier" / "test-stdout.txt")


def _copy(source: Path, target: Path) -> None:
    """No link is followed: a run may come from anyone, and the job may go to anyone."""
    if source.is_symlink():
        return
    if source.is_dir():
        for below in source.iterdir():
            _copy(below, target / below.name)
    elif source.is_file():
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.is_dir():  # A sandbox made a folder under the name of one of our files.
            shutil.rmtree(target)
        shutil.copyfile(source, target)


def _write(path: Path, document: Json) -> None:
    path.write_text(json.dumps(document, indent=2))


class _Stats:
    """This sums trials up as Harbor does, for each agent, model and dataset."""

    def __init__(self) -> None:
        self._trials: Counter[str] = Counter()
        self._rewards: dict[str, Any] = defaultdict(lambda: defaultdict(lambda: defaultdict(list)))
        self._exceptions: dict[str, Any] = defaultdict(lambda: defaultdict(list))
        self._usage: dict[str, float | None] = dict.fromkeys(_USAGE, 0)
        self._retries = 0
        self._times: list[str] = []

    def add(self, result: Json) -> None:
        agent, name = result["agent_info"], result["trial_name"]
        model = (agent["model_info"] or {}).get("name")
        group = "__".join(filter(None, (agent["name"], model, result["source"])))
        self._trials[group] += 1
        for key, reward in (result["verifier_result"] or {"rewards": {}})["rewards"].items():
            self._rewards[group][key][reward].append(name)
        if exception := result["exception_info"]:
            self._exceptions[group][exception["exception_type"]].append(name)
        if used := result["agent_result"]:
            self._retries += used["metadata"]["discarded_tries"]
            for key, total in self._usage.items():
                self._usage[key] = None if None in (total, used[key]) else total + used[key]
        times = [*self._times, result["started_at"], result["finished_at"]]
        self._times = [min(times), max(times)]

    def to_json(self) -> Json:
        evals = {group: self._of(group) for group in self._trials}
        cancelled = (raised.get("CancelledError", ()) for raised in self._exceptions.values())
        stats = {
            "n_completed_trials": self._trials.total(),
            "n_errored_trials": sum(each["n_errors"] for each in evals.values()),
            "n_cancelled_trials": sum(map(len, cancelled)),
            "n_retries": self._retries,
            "evals": evals,
        }
        times = dict(zip(("started_at", "finished_at"), self._times, strict=True))
        return times | {"n_total_trials": self._trials.total(), "stats": stats | self._usage}

    def _of(self, group: str) -> Json:
        rewards, exceptions = self._rewards[group], self._exceptions[group]
        # Harbor's means leave out a trial with no verdict, and take a missing named reward as 0.
        judged = sum(map(len, rewards.get("reward", {}).values()))
        means = {
            key: sum(reward * len(names) for reward, names in given.items()) / judged
            for key, given in rewards.items()
        }
        return {
            "n_trials": judged,
            "n_errors": sum(map(len, exceptions.values())),
            "metrics": [means] if judged else [],
            "reward_stats": rewards,
            "exception_stats": exceptions,
        }
