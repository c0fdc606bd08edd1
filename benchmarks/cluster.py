"""Memory for each live trial on Ray beside the local figure, and the driver's CPU for each trial.

It starts a cluster of two nodes on this machine, which needs root.
"""

import argparse
import asyncio
import json
import os
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

import terminalbench
from support.cli import start, wait_until, with_model
from support.cluster import ENVIRON, cluster
from support.model_server import ModelServer, types_then_finishes
from support.tasks import SOLVE, harbor_task

TURNS = 10
DECLARED = 'network_mode = "no-network"\nworkdir = "/app"\ncpus = 1\nmemory_mb = 1024'
CLUSTER_CPUS = 4
PATIENT_MODEL = json.dumps({"request_timeout": 3600})


def proportional_megabytes() -> float:
    """Of this process and all that it started, which includes the whole cluster."""
    total = 0
    for process in [psutil.Process(), *psutil.Process().children(recursive=True)]:
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total / 1e6


def options_for(executor: str, count: int) -> dict[str, object]:
    return {"executor": executor, "env": "native", "overcommit": max(1, count / CLUSTER_CPUS * 1.1)}


def live_episodes(task: Path, executor: str, count: int) -> float:
    async def hold() -> float:
        before = proportional_megabytes()
        async with terminalbench.Pool(task, **options_for(executor, count)) as pool:
            batch = await pool.reset_batch([task.name] * count)
            started, cpu = time.monotonic(), time.process_time()
            answers = (f"echo {42 + n % 2} > answer" for n in range(count))
            await asyncio.gather(*map(lambda e, line: e.run(line), batch.episodes, answers))
            rate, cpu = count / (time.monotonic() - started), (time.process_time() - cpu) / count
            print(f"{executor}: {rate:.0f} turns a second, {cpu * 1e3:.1f} ms of trainer CPU each")
            used = proportional_megabytes() - before
            rewards = [getattr(ended, "reward", ended) for ended in await batch.finish()]
        if rewards != [1 - n % 2 for n in range(count)]:
            sys.exit(f"Wrong verdicts on {executor}: {rewards}")
        return used / count

    return asyncio.run(hold())


def live_trials(task: Path, executor: str, count: int) -> float:
    """The model keeps each trial waiting at its second turn, until all have come that far."""
    solves, measured = types_then_finishes(f"{SOLVE}\n"), threading.Event()

    def script(messages: list[dict]) -> str:
        if any(message["role"] == "assistant" for message in messages):
            measured.wait()
        return solves(messages)

    flags = [f"--{name}={value}" for name, value in options_for(executor, count).items()]
    flags += [f"--k={count}", f"--task-concurrency={count}", "--fail-under=1", "--progress=none"]
    with ModelServer(script, keep=False) as server:
        before, model = proportional_megabytes(), with_model(server, PATIENT_MODEL)
        with start("eval", task, *model, *flags, cwd=task.parent) as run:
            wait_until(lambda: server.count == 2 * count or run.poll(), 3600)
            used = proportional_megabytes() - before
            measured.set()
            run.wait()
    if run.returncode:
        sys.exit(f"Wrong verdicts on {executor}.")
    return used / count


def compare(what: str, measure: Callable[[Path, str, int], float], task: Path, count: int) -> None:
    local, ray = (measure(task, executor, count) for executor in ("local", "ray"))
    print(f"{count} {what}: {local:.2f} MB each here, {ray:.2f} on Ray ({ray / local:.2f} times)")


def driver_milliseconds(task: Path, results: Path, count: int) -> float:
    """Of CPU for each trial, from the first request to the task's details file."""
    turns = ["seq -s ' ' 1000\n"] * (TURNS - 3) + [f"{SOLVE}\n"]  # Each prints a screenful.
    flags = (f"--k={count}", "--executor=ray", "--fail-under=1", f"--results-dir={results}")
    details = results / "task/scripted/run/details/task.json"
    with (
        ModelServer(types_then_finishes(*turns, duration=0.05), keep=False) as server,
        start("eval", task, *with_model(server), *flags, "--run-id=run", cwd=task.parent) as run,
    ):
        driver = psutil.Process(run.pid)
        wait_until(lambda: server.count, 600)
        before = sum(driver.cpu_times()[:2])
        wait_until(details.exists, 3600)
        seconds = sum(driver.cpu_times()[:2]) - before
    if run.returncode:
        sys.exit("Wrong verdicts on Ray.")
    return seconds / count * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandboxes", type=int, default=500, help="live at once; 0 skips that")
    parser.add_argument("--trials", type=int, default=200, help="for the driver; 0 skips that")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (hidden := Path(scratch, "hidden")).mkdir()
        task = harbor_task(hidden / "task", image="host", environment=DECLARED)
        with cluster(hidden) as nodes:
            nodes.join()
            os.environ.update(ENVIRON)
            if args.sandboxes:
                compare("live trials of a run", live_trials, task, args.sandboxes)
                compare("live episodes of a pool", live_episodes, task, args.sandboxes)
            for what, folder in {"a": Path(scratch), "no": hidden}.items() if args.trials else ():
                each = driver_milliseconds(task, folder / "results", args.trials)
                print(f"The driver's CPU for a trial, with {what} shared folder: {each:.1f} ms")


if __name__ == "__main__":
    main()
