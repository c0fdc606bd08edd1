"""Making a sandbox, running a command and resetting it: ours and nitrobox's in turn, as root.

It installs nitrobox. Both get the same root file system, and a network namespace with no route.
"""

import argparse
import asyncio
import os
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path

import terminalbench
from support.peers import install_beside
from support.tasks import harbor_task
from support.timing import report
from support.trials import open_native
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command, Sandbox
from terminalbench.tasks.load import load_task

NITROBOX = "nitrobox==0.1.0"
IMAGE = "terminalbench-benchmark-root:1"
WORK = "echo 42 > /tmp/answer; cat /tmp/answer"
CHECK = "[ ! -e /tmp/answer ] && echo clean"
COMMANDS = 10
BARE = "ours, with no terminal"


async def compare(root: Path, scratch: Path, runs: int) -> None:
    """A sandbox counts as made or reset when its first command has answered."""
    import nitrobox
    from nitrobox.image.store import _image_store_populate

    _image_store_populate(str(root), {"env": {}})  # Or it would ask a registry about the folder.
    config = nitrobox.SandboxConfig(
        str(root), net_isolate=True, env_base_dir=str(scratch / "theirs")
    )
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))

    @contextmanager
    def timed(work: str, tool: str) -> Iterator[None]:
        started = time.perf_counter()
        yield
        seconds[work][tool].append(time.perf_counter() - started)

    def expect(output: str | None, wanted: str) -> None:
        if (output or "").strip() != wanted:
            sys.exit(f"A command printed {output!r}, and not {wanted!r}.")

    async def in_bash(sandbox: Sandbox, line: str) -> str:
        return (await run(sandbox, Command(("bash", "-c", line)))).output

    task = harbor_task(scratch / "task", image=IMAGE)
    environment = load_task(task).environment
    async with terminalbench.Pool(task, env="native") as pool, AsyncExitStack() as stack:
        stack.push_async_callback((backend := await open_native()).close)
        await (await pool.reset("task")).close()
        for number in range(runs):
            with timed("Make a sandbox", "nitrobox"):
                theirs = nitrobox.Sandbox(config, f"box{number}")
                expect(theirs.run(CHECK)[0], "clean")
            with timed("Make a sandbox", "ours"):
                ours = await pool.reset("task")
                expect((await ours.run(CHECK)).output, "clean")
            for _ in range(COMMANDS):
                with timed("Run a command", "nitrobox"):
                    expect(theirs.run(WORK)[0], "42")
                with timed("Run a command", "ours"):
                    expect((await ours.run(WORK)).output, "42")
            with timed("Reset it", "nitrobox"):
                theirs.reset()
                expect(theirs.run(CHECK)[0], "clean")
            with timed("Reset it", "ours"):
                _, ours = await asyncio.gather(ours.close(), pool.reset("task"))
                expect((await ours.run(CHECK)).output, "clean")
            await asyncio.gather(pool.prepare("task"), ours.run(WORK))
            with timed("Reset it", "ours, with a sandbox ready"):
                _, ours = await asyncio.gather(ours.close(), pool.reset("task"))
                expect((await ours.run(CHECK)).output, "clean")
            theirs.delete()
            await ours.close()

            with timed("Make a sandbox", BARE):
                bare = await backend.start(environment)
                expect(await in_bash(bare, CHECK), "clean")
            for _ in range(COMMANDS):
                with timed("Run a command", BARE):
                    expect(await in_bash(bare, WORK), "42")
            with timed("Reset it", BARE):
                _, bare = await asyncio.gather(bare.close(), backend.start(environment))
                expect(await in_bash(bare, CHECK), "clean")
            await bare.close()
    for work, tools in seconds.items():
        for tool, taken in tools.items():
            report(f"{work}: {tool}", taken)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", type=Path, help="a root file system with bash, as from mmdebstrap")
    parser.add_argument("--runs", type=int, default=30)
    parser.add_argument("--scratch", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.scratch:
        asyncio.run(compare(args.root.resolve(), args.scratch, args.runs))
        return
    python = install_beside(NITROBOX) / "python"
    with tempfile.TemporaryDirectory() as scratch:
        subprocess.run(["tar", "-C", args.root, "-cf", f"{scratch}/root.tar", "."], check=True)
        importing = ("image", "import", f"{scratch}/root.tar", IMAGE, "--env=native")
        subprocess.run([python, "-m", "terminalbench", *importing], check=True)
        inside = [python, *sys.argv, f"--scratch={scratch}"]
        variables = os.environ | {"XDG_CACHE_HOME": scratch, "TBENCH_CACHE_DIR": str(cache_dir())}
        subprocess.run(["unshare", "--mount", "--net", *inside], env=variables, check=True)


if __name__ == "__main__":
    main()
