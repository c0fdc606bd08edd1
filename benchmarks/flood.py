"""What one trial that floods its terminal does to another's turns."""

import argparse
import asyncio
import tempfile
import time
from pathlib import Path

import terminalbench
from support.tasks import harbor_task
from support.timing import report

FLOODS = {"short lines": "yes", "one endless line": "tr '\\0' x < /dev/zero"}


async def time_turns(episode: terminalbench.Episode) -> list[float]:
    seconds = []
    for _ in range(300):
        await asyncio.sleep(0.01)
        started = time.perf_counter()
        await episode.run("echo turn")
        seconds.append(time.perf_counter() - started)
    return seconds


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--env", default="native")
    parser.add_argument("--image", default="host")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        task = harbor_task(Path(scratch, "task"), image=args.image)
        async with terminalbench.Pool(task, env=args.env) as pool:
            quiet = await pool.reset("task")
            alone = report("A command typed and seen, alone", await time_turns(quiet))
            for name, line in FLOODS.items():
                async with await pool.reset("task") as loud:
                    await loud.step(f"{line}\n", wait=0.5)
                    beside = report(f"Beside a flood of {name}", await time_turns(quiet))
                    print(f"  {beside / alone:.2f} times as long")


if __name__ == "__main__":
    asyncio.run(main())
