"""What the network policy adds to a sandbox's start, and to a large download.

It needs root, for two network namespaces of its own: a machine, and a world with one server.
"""

import argparse
import asyncio
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from support.images import BASE, ensure_base
from support.internet import internet
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Backend, Command
from terminalbench.sandbox.registry import open_backend
from terminalbench.tasks.network import NO_NETWORK, PUBLIC, NetworkPolicy
from terminalbench.tasks.task import Environment

POLICIES = {
    "none": NO_NETWORK,
    "public": PUBLIC,
    "allowlist": NetworkPolicy("allowlist", ("a.test",)),
}
MEGABYTES = 500
DOWNLOAD = (
    "bash",
    "-c",
    r"began=$EPOCHREALTIME; exec 3<>/dev/tcp/a.test/80; "
    rf"printf 'GET /{MEGABYTES} HTTP/1.1\r\nHost: a.test\r\nConnection: close\r\n\r\n' >&3; "
    "echo $began $(dd bs=1M <&3 2>/dev/null | wc -c) $EPOCHREALTIME",
)


async def starts(backend: Backend, rounds: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in POLICIES}
    for _ in range(rounds):
        for name, policy in POLICIES.items():
            began = time.perf_counter()
            sandbox = await backend.start(Environment(BASE, network=policy))
            times[name].append(time.perf_counter() - began)
            await sandbox.close()
    for name, values in times.items():
        print(f"Start, {name}: {1000 * statistics.median(values):.1f} ms")


async def downloads(backend: Backend, link: str) -> None:
    times: dict[str, list[float]] = {"no sandbox": [], "public": [], "allowlist": []}
    for _ in range(3):
        for name, values in times.items():
            if name in POLICIES:
                sandbox = await backend.start(Environment(BASE, network=POLICIES[name]))
                said = (await run(sandbox, Command(DOWNLOAD))).output
                await sandbox.close()
            else:
                said = await asyncio.to_thread(subprocess.check_output, DOWNLOAD, text=True)
            began, size, ended = map(float, said.split())
            assert size > MEGABYTES * 2**20, said
            values.append(ended - began)
    direct = statistics.median(times["no sandbox"])
    for name, seconds in ((name, statistics.median(values)) for name, values in times.items()):
        print(f"{link}, {name}: {MEGABYTES / seconds:.0f} MB/s ({seconds / direct - 1:+.1%})")


async def measure(env: str, link: str) -> None:
    backend = await open_backend(env)
    try:
        await ensure_base(backend)
        if link == "unlimited":
            await starts(backend, 100 if env == "native" else 10)
        await downloads(backend, link)
    finally:
        await backend.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", choices=("native", "docker"), default="native")
    parser.add_argument("--link", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.link:
        import uvloop

        uvloop.run(measure(args.env, args.link))
        return
    with tempfile.TemporaryDirectory() as folder, internet(Path(folder)) as world:
        for link in ("unlimited", "1gbit"):
            if link != "unlimited":
                shaping = ("root", "tbf", "rate", link, "burst", "1mb", "latency", "50ms")
                subprocess.run(
                    [*world.outside, "tc", "qdisc", "add", "dev", "wire", *shaping], check=True
                )
            words = (sys.executable, __file__, f"--env={args.env}", f"--link={link}")
            subprocess.run([*world.before, *words], check=True)


if __name__ == "__main__":
    main()
