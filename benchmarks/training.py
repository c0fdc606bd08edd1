"""The memory of many live native sandboxes that take turns, and the time of a reset and a fork."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path

import psutil

import terminalbench
from support.tasks import harbor_task
from support.timing import report

ROUNDS = 3


def proportional_megabytes() -> float:
    """Of this process and all that it started."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) / 1e6


async def hold(pool: terminalbench.Pool, count: int) -> None:
    before, free, started = proportional_megabytes(), psutil.virtual_memory().available, time.time()
    batch = await pool.reset_batch(["task"] * count)
    print(f"{count} sandboxes started in {time.time() - started:.1f} s")
    started = time.time()
    for turn in range(ROUNDS):
        seen = await asyncio.gather(*(each.run(f"echo $(({turn}+100))") for each in batch.episodes))
        if not all(str(turn + 100) in observation.screen for observation in seen):
            sys.exit("A sandbox missed its turn.")
    print(f"They took {count * ROUNDS / (time.time() - started):.0f} turns a second")
    own = (proportional_megabytes() - before) / count
    whole = (free - psutil.virtual_memory().available) / count / 1e6
    print(f"Each holds {own:.1f} MB (proportional set size), and {whole:.1f} MB with the kernel's")
    await asyncio.gather(*(episode.close() for episode in batch.episodes))


async def time_resets_and_forks(pool: terminalbench.Pool, runs: int) -> None:
    resets, forks = [], []
    for _ in range(runs):
        await pool.prepare("task", 2)
        started = time.perf_counter()
        episode = await pool.reset("task")
        resets.append(time.perf_counter() - started)
        await episode.run(
            "for n in {1..100}; do head -c 100000 /dev/urandom > $n; done; echo 42 > answer"
        )
        started = time.perf_counter()
        fork = await episode.fork()
        forks.append(time.perf_counter() - started)
        await episode.close()
        if not (await fork.finish()).correct:
            sys.exit("A fork lacks the original's files.")
    report("A reset from the pool", resets)
    report("A fork of 10 MB in 100 files, from the pool", forks)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandboxes", type=int, default=500)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = harbor_task(Path(scratch, "task"), image="host")
        async with terminalbench.Pool(task, env="native") as pool:
            await time_resets_and_forks(pool, args.runs)
            await hold(pool, args.sandboxes)


if __name__ == "__main__":
    asyncio.run(main())
