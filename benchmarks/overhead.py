"""What the harness itself costs: a trivial trial, an agent's turn, and starting the command."""

import argparse
import asyncio
import itertools
import sys
import tempfile
import time
from pathlib import Path

from support.cli import TBENCH, evaluate, with_model
from support.model_server import ModelServer, json_reply
from support.tasks import harbor_task, new_trial
from support.timing import report, time_command
from terminalbench.agents.protocol import attempt
from terminalbench.agents.reference import Oracle
from terminalbench.sandbox.registry import open_backend

TURNS = 22


async def time_trials(env: str, task: Path, runs: int) -> list[float]:
    """From the task's files to the record, with the sandbox gone."""
    backend = await open_backend(env)
    seconds = []
    try:
        for _ in range(runs + 1):
            started = time.perf_counter()
            result = await attempt(Oracle(), new_trial(backend, task))
            seconds.append(time.perf_counter() - started)
            if not result.correct:
                sys.exit(f"A trial did not pass: {result.reason}")
    finally:
        await backend.close()
    return seconds[1:]


def time_turns(env: str, task: Path, trials: int) -> list[float]:
    """From one request's arrival at the model to the next: the SDK, parsing, typing and looking."""
    arrivals: list[list[float]] = []

    def script(messages: list[dict[str, str]]) -> str:
        if len(messages) == 1:
            arrivals.append([])
        arrivals[-1].append(time.perf_counter())
        return json_reply("echo 42 > answer\n", done=len(arrivals[-1]) > TURNS - 2)

    with ModelServer(script, keep=False) as server:
        flags = (f"--env={env}", f"--k={trials}", "--task-concurrency=1")
        evaluate(task, *with_model(server), *flags, cwd=task.parent)
    return [b - a for trial in arrivals for a, b in itertools.pairwise(trial)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="native")
    parser.add_argument("--image", default="host", help="any image that has bash")
    parser.add_argument("--runs", type=int, default=40)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = harbor_task(Path(scratch, "task"), image=args.image)
        report("A whole oracle trial", asyncio.run(time_trials(args.env, task, args.runs)))
        report("A turn of terminus2", time_turns(args.env, task, args.runs // 8 + 1))
        one = [*TBENCH, "eval", task, f"--env={args.env}", "--fail-under=1", "--progress=none"]
        report("`tbench eval` of that trial, start to exit", time_command(one, 10, cwd=scratch))
    report("`tbench --help`", time_command([*TBENCH, "--help"], args.runs))


if __name__ == "__main__":
    main()
