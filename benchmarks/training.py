"""The time of a reset and of a fork, and many live native episodes that take turns."""

import argparse
import asyncio
import sys
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

import psutil

import terminalbench
from support.tasks import SOLVE, harbor_task
from support.timing import report
from terminalbench.sandbox.native.sandbox import NativeSandbox

ROUNDS = 3
FILES = 100
SERVER = "python3 -m http.server > log 2>&1 & until : > /dev/tcp/127.0.0.1/8000; do sleep 0.5; done"


def proportional_megabytes() -> float:
    """Of this process and all that it started."""
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    return sum(process.memory_full_info().pss for process in family) / 1e6


async def hold(pool: terminalbench.Pool, count: int) -> None:
    before, free, started = proportional_megabytes(), psutil.virtual_memory().available, time.time()
    batch = await pool.reset_batch(["task"] * count)
    print(f"{count} episodes started in {time.time() - started:.1f} s")
    started = time.time()
    for turn in range(ROUNDS):
        seen = await asyncio.gather(*(each.run(f"echo $(({turn}+100))") for each in batch.episodes))
        if not all(observation.output == f"{turn + 100}\n" for observation in seen):
            sys.exit("An episode missed its turn.")
    print(f"They took {count * ROUNDS / (time.time() - started):.0f} turns a second")
    own = (proportional_megabytes() - before) / count
    whole = (free - psutil.virtual_memory().available) / count / 1e6
    print(f"Each holds {own:.1f} MB (proportional set size), and {whole:.1f} MB with the kernel's")
    await asyncio.gather(*(each.run(SOLVE) for each in batch.episodes[::2]))
    started = time.time()
    rewards = [getattr(result, "reward", result) for result in await batch.finish()]
    wrong = [reward for number, reward in enumerate(rewards) if reward != 1 - number % 2]
    print(f"They were graded in {time.time() - started:.1f} s, with {len(wrong)} wrong verdicts")
    if wrong:
        sys.exit(f"The first was: {wrong[0]}")


async def time_resets(pool: terminalbench.Pool, runs: int) -> None:
    resets = []
    for _ in range(runs):
        await pool.prepare("task")
        started = time.perf_counter()
        episode = await pool.reset("task")
        resets.append(time.perf_counter() - started)
        await episode.close()
    report("A reset from the pool", resets)


async def time_forks(pool: terminalbench.Pool, label: str, work: str, runs: int) -> None:
    """Each is the first fork of a new episode, which is the dearest."""
    forks, sharing, share_files = [], [], NativeSandbox.share_files

    async def timed(*sandboxes: NativeSandbox) -> bool:
        started = time.perf_counter()
        if is_shared := await share_files(*sandboxes):
            sharing.append(time.perf_counter() - started)
        return is_shared

    for _ in range(runs):
        await pool.prepare("task", 2)
        episode = await pool.reset("task")
        await episode.run(f"{work}; {SOLVE}")
        started = time.perf_counter()
        with patch.object(NativeSandbox, "share_files", timed):
            fork = await episode.fork()
        forks.append(time.perf_counter() - started)
        await episode.close()
        if not (await fork.finish()).correct:
            sys.exit("A fork lacks the original's files.")
    report(f"A fork of {label}, from the pool", forks)
    if sharing:
        report("  Of that, the files", sharing)


def writing(megabytes: int, files: int) -> str:
    return f"head -c {megabytes}MB /dev/zero | split -a 4 -b {megabytes * 10**6 // files}"


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sandboxes", type=int, default=2000)
    parser.add_argument("--runs", type=int, default=20)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = harbor_task(Path(scratch, "task"), image="host")
        async with terminalbench.Pool(task, env="native") as pool:
            if args.runs:
                few = max(args.runs // 4, 2)
                await time_resets(pool, args.runs)
                await time_forks(pool, f"10 MB in {FILES} files", writing(10, FILES), args.runs)
                await time_forks(pool, f"1 GB in {FILES} files", writing(1000, FILES), few)
                await time_forks(pool, "10 MB in 10,000 files", writing(10, 10_000), few)
                await time_forks(pool, "a web server, by replay", SERVER, few)
            if args.sandboxes:
                await hold(pool, args.sandboxes)


if __name__ == "__main__":
    asyncio.run(main())
