"""Cold builds of the same Dockerfiles, by `tbench image pull` and by `docker buildx`.

It needs root, since Docker gets a daemon of its own from .ci/docker.sh. We get an empty cache.
Afterwards it compares the files of each pair of images.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import statistics
import subprocess
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from support.cli import TBENCH
from support.images import cache_without_images, write_rootfs
from support.tasks import harbor_task
from support.trials import open_native
from terminalbench.core.paths import cache_dir
from terminalbench.sandbox.commands import run
from terminalbench.sandbox.protocol import Command
from terminalbench.tasks.dockerfile import Dockerfile
from terminalbench.tasks.load import load_task

AT_ONCE = 4
SMALL_BASE = "example/small:1"
FETCHES = re.compile(r"\b(apt|apt-get|pip3?|npm|gem|cargo|go|mvn|curl|wget|clone|install)\b")
LISTING = r"""
cd / && find . -xdev -regextype egrep \
    -regex '\./(proc|sys|dev|tests|logs|\.tb|\.dockerenv|etc/(hosts|hostname|resolv\.conf|mtab))' \
    -prune -o -type f -printf '%p %U:%G %m %s %n\n' -o -printf '%p %U:%G %m %y %l\n'
"""


class Measured(NamedTuple):
    seconds: float
    cpu_seconds: float
    megabytes: float
    built: set[str]
    load: float


def call(*argv, check=True, **options):
    done = subprocess.run([*map(str, argv)], capture_output=True, text=True, **options)
    if check and done.returncode:
        raise SystemExit(f"{argv} failed:\n{done.stdout}{done.stderr}")
    return done


@contextmanager
def own_daemon():
    """Aims `docker` at a new daemon, and gives the folder of its data."""
    script = """trap stop_docker EXIT; . .ci/docker.sh >&2 || exit
        echo "$TBENCH_TEST_DOCKER_HOST" "$DOCKER_CONFIG" "$docker_home/data"; read -r _"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["bash", "-c", script], cwd=Path(__file__).parents[1], **pipes) as shell:
        host, config, data = shell.stdout.readline().split()
        os.environ.pop("DOCKER_CONTEXT", None)
        os.environ.update(DOCKER_HOST=host, DOCKER_CONFIG=config)
        yield Path(data)


def add_base(archive, name):
    """`archive` is a root file system, or what `docker save` wrote of an image of that name."""
    if call("docker", "load", "--input", archive, check=False).returncode:
        call("docker", "import", archive, name)
    call(*TBENCH, "image", "import", archive, name, "--env", "native")


def cheap_tasks(folder):
    """Eight images of eight steps, of which the first four are the same."""
    for image in range(8):
        steps = (f"RUN echo {image * (step >= 4)} > /step{step}" for step in range(8))
        harbor_task(
            folder / f"cheap{image}", image=SMALL_BASE, dockerfile="\n".join(steps), environment=""
        )
    return folder


def chosen_tasks(source, folder, count, skip):
    """Evenly spaced by name, among those that fit on a small machine.

    Those start as most of the set's do, up to the second RUN, and fetch nothing else later.
    """
    steps = {}
    for path in sorted(source.glob("*/environment/Dockerfile")):
        stages = Dockerfile.parse(path.read_text(errors="replace")).stages
        lines = [" ".join(one.line.split()) for s in stages for one in (s.start, *s.steps)]
        runs = [number for number, line in enumerate(lines, 1) if line.startswith("RUN")]
        if len(runs) > 1:
            steps[path.parents[1]] = (tuple(lines[: runs[1]]), lines[runs[1] :])
    [(usual, _)] = Counter(start for start, _ in steps.values()).most_common(1)
    known = set(" ".join(usual).split())

    def fetches_more(line):
        commands = filter(FETCHES.search, re.split(r"&&|;|\|", line))
        words = (word for command in commands for word in command.split() if word[0] != "-")
        return line.startswith("FROM") or (line.startswith("RUN") and not known.issuperset(words))

    fitting = [
        task
        for task, (start, rest) in steps.items()
        if start == usual and not any(map(fetches_more, rest)) and not re.search(skip, task.name)
    ]
    print(f"{len(fitting):,} of {len(steps):,} Dockerfiles fit the rule.", flush=True)
    for number in range(min(count, len(fitting))):
        task = fitting[number * len(fitting) // min(count, len(fitting))]
        shutil.copytree(task, folder / task.name, symlinks=True)
    return usual[0].split()[1]


def by_us(tasks):
    flags = ("--env", "native", "--task-concurrency", AT_ONCE)
    said = call(*TBENCH, "image", "pull", tasks, *flags, check=False).stdout
    return set(re.findall(r"(?m)^ready  (.+)", said))


def by_buildx(tasks):
    def build(task):
        # The daemon's bridge leads nowhere, and the host's network is also the fastest.
        flags = ("--network=host", "--tag", tag(task.name))
        done = call("docker", "buildx", "build", *flags, task / "environment", check=False)
        return None if done.returncode else task.name

    with ThreadPoolExecutor(AT_ONCE) as pool:
        return set(filter(None, pool.map(build, sorted(tasks.iterdir()))))


def by_bake(tasks):
    """One command for all, which spares Docker a client for each."""
    targets = {
        task.name: {"context": str(task / "environment"), "tags": [tag(task.name)]}
        for task in tasks.iterdir()
    }
    plan = json.dumps({"target": targets})
    call("docker", "buildx", "bake", "--file=-", *targets, input=plan, cwd=tasks)
    return set(targets)


def tag(name):
    return f"built:{name}"


def forget_builds():
    call(*TBENCH, "image", "prune", "--env", "native")
    if built := call("docker", "images", "--quiet", "built").stdout.split():
        call("docker", "rmi", "--force", *set(built))
    call("docker", "builder", "prune", "--all", "--force")


def megabytes(folder):
    """Docker removes a step's folder after its build has ended, so wait until nothing changes."""
    before = None
    for _ in range(60):
        now = call("du", "-sxk", folder, check=False)
        if not now.returncode and now.stdout == before:
            return int(now.stdout.split()[0]) * 1024 / 1e6
        before = now.stdout
        time.sleep(1)
    raise SystemExit(f"The size of {folder} did not settle in a minute.\n{now.stderr}")


def cpu_seconds():
    """Of all that we started, Docker's daemon included."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children(recursive=True)):
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


def measured(build, tasks, store):
    before = megabytes(store)
    os.sync()  # Or it would wait for what the other wrote.
    cpu_before, started = cpu_seconds(), time.perf_counter()
    built = build(tasks)
    seconds, cpu = time.perf_counter() - started, cpu_seconds() - cpu_before
    return Measured(seconds, cpu, megabytes(store) - before, built, os.getloadavg()[0])


def compare(title, tasks, builders, rounds):
    """We go first, and so are the ones to fill any cache of packages."""
    results = {name: [] for name in builders}
    for _ in range(rounds):
        for number, (name, (build, store)) in enumerate(builders.items()):
            if number != 1:  # Our images stay for the comparison with Docker's.
                forget_builds()
            results[name].append(last := measured(build, tasks, store))
            if not last.built:
                raise SystemExit(f"{name} built nothing. Check that --base suits the Dockerfiles.")
            print(f"{name}: {last.seconds:.2f} s, {last.megabytes:.1f} MB", flush=True)
            if number == 1 and len(results[name]) == rounds:
                both = results[name][-1].built & results["Ours"][-1].built
                different = asyncio.run(differences(tasks, sorted(both)))
    print(f"\n{title}")
    ours = statistics.median(one.seconds for one in results["Ours"])
    for name, rows in results.items():
        times, cpu, sizes, built, loads = zip(*rows, strict=True)
        middle = statistics.median(times)
        print(
            f"  {name:<14}{middle:8.2f} s ({min(times):.2f} to {max(times):.2f}, n={rounds})"
            f"{middle / ours:7.2f} times ours {statistics.median(sizes):9.1f} MB"
            f"{statistics.median(cpu):8.1f} s of CPU"
            f"   built {min(map(len, built))} of {len([*tasks.iterdir()])}, load {max(loads):.1f}"
        )
    print(f"  {len(different)} paths differ in owner, mode, size or links in {len(both)} images")
    for path, count in different.most_common(20):
        print(f"    {path} in {count}")


async def differences(tasks, names):
    """In how many pairs of images each path differs."""
    backend, found = await open_native(), Counter()
    try:
        for name in names:
            how = ("--rm", "--user=0", "--network=none", "--entrypoint=sh")
            theirs = call("docker", "run", *how, tag(name), "-c", LISTING).stdout
            sandbox = await backend.start(load_task(tasks / name).environment)
            ours = await run(sandbox, Command(("sh", "-c", LISTING), user="0"), limit=2**28)
            await sandbox.close()
            lines = set(theirs.splitlines()) ^ set(ours.output.splitlines())
            found.update({line.split()[0][1:] for line in lines})
    finally:
        await backend.close()
    return found


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="of the cheap builds")
    parser.add_argument("--set", type=Path, help="a folder of Harbor tasks, to build some of once")
    parser.add_argument("--base", type=Path, help="an archive of the image that those start from")
    parser.add_argument("--count", type=int, default=30, help="how many of them")
    parser.add_argument("--skip", default="^$", help="leave out those whose names match this")
    args = parser.parse_args()
    if bool(args.set) != bool(args.base):
        parser.error("--set and --base go together")
    cache_dir().mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache_dir()) as folder, own_daemon() as data:
        scratch = Path(folder)
        os.environ["TBENCH_CACHE_DIR"] = cache_without_images(scratch / "cache")
        builders = {"Ours": (by_us, scratch / "cache/images"), "buildx build": (by_buildx, data)}
        print("Docker", call("docker", "version", "--format={{.Server.Version}}").stdout.strip())
        add_base(write_rootfs(scratch / "small.tar"), SMALL_BASE)
        harbor_task(scratch / "warm/up", image=SMALL_BASE, dockerfile="RUN true")
        for build, _ in builders.values():
            build(scratch / "warm")
        if args.rounds:
            with_bake = builders | {"buildx bake": (by_bake, data)}
            compare(
                "8 images of 8 cheap steps", cheap_tasks(scratch / "cheap"), with_bake, args.rounds
            )
        if args.set:
            add_base(args.base, chosen_tasks(args.set, scratch / "real", args.count, args.skip))
            compare(f"Dockerfiles of {args.set.name}", scratch / "real", builders, 1)


if __name__ == "__main__":
    main()
