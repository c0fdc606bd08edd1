"""Times one trivial oracle trial, start to exit, in terminalbench and in Harbor on one daemon.

    bin/benchmark docker_vs_harbor [--harbor PATH] [--image NAME] [--trials N] [--runs N]

The daemon is the one that `docker` would use. A run counts only if every trial in it passed.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TASK = {
    "instruction.md": "Write 42 to /tmp/answer.\n",
    "solution/solve.sh": "#!/bin/bash\necho 42 > /tmp/answer\n",
    "tests/test.sh": (
        '#!/bin/bash\nif [ "$(cat /tmp/answer)" = 42 ]; then echo 1; else echo 0; fi'
        " > /logs/verifier/reward.txt\n"
    ),
}
OFFLINE = {"HARBOR_TELEMETRY": "0", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}


def write_task(folder: Path, image: str) -> None:
    (folder / "environment").mkdir(parents=True)
    for name, text in (TASK | {"task.toml": f'[environment]\ndocker_image = "{image}"\n'}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)


def timed(*argv: object) -> tuple[float, str]:
    started = time.perf_counter()
    done = subprocess.run(
        list(map(str, argv)), env=os.environ | OFFLINE, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{argv[0]} failed:\n{done.stdout}{done.stderr}")
    return time.perf_counter() - started, done.stdout


def ours(task: Path, results: Path, trials: int) -> tuple[float, int]:
    seconds, printed = timed(
        *(sys.executable, "-m", "terminalbench", "eval", task, "--env=docker", "--json"),
        *(f"--k={trials}", f"--task-concurrency={trials}", f"--results-dir={results}"),
    )
    return seconds, round(json.loads(printed)["accuracy_all"] * trials)


def harbors(harbor: str, task: Path, results: Path, trials: int) -> tuple[float, int]:
    seconds, _ = timed(
        *(harbor, "run", "--path", task, "--agent=oracle", "--quiet", "--jobs-dir", results),
        *(f"--n-attempts={trials}", f"--n-concurrent={trials}"),
    )
    rewards = results.glob("*/*/verifier/reward.txt")
    return seconds, sum(path.read_text().strip() == "1" for path in rewards)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--harbor", default="harbor", help="its program, if not on PATH")
    parser.add_argument("--image", default="debian:12-slim", help="any image that has bash")
    parser.add_argument("--trials", type=int, default=1, help="how many at once")
    parser.add_argument("--runs", type=int, default=3, help="timed runs of each")
    args = parser.parse_args()
    harbor = shutil.which(args.harbor) or parser.error(
        f"{args.harbor} was not found. Install Harbor, and name its program with --harbor."
    )

    times: dict[str, list[float]] = {"terminalbench": [], "Harbor": []}
    with tempfile.TemporaryDirectory() as scratch:
        task = Path(scratch, "answer")
        write_task(task, args.image)
        # Not timed: the pull, our toolkit's upload, and each program's first reading from disk.
        ours(task, Path(scratch, "warm"), 1)
        timed(harbor, "run", "--help")
        for run in range(args.runs):  # In turn, so that a change of load meets both.
            measured = (
                ours(task, Path(scratch, f"ours-{run}"), args.trials),
                harbors(harbor, task, Path(scratch, f"harbor-{run}"), args.trials),
            )
            for name, (seconds, passed) in zip(times, measured, strict=True):
                if passed != args.trials:
                    sys.exit(f"Only {passed} of {args.trials} trials passed in {name}.")
                times[name].append(seconds)

    print(f"{args.trials} at once on {args.image}, {os.cpu_count()} cores, {args.runs} runs")
    medians = {name: statistics.median(seconds) for name, seconds in times.items()}
    for name, seconds in times.items():
        print(f"{name:<14}{medians[name]:7.2f} s  ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"Harbor takes {medians['Harbor'] / medians['terminalbench']:.1f} times as long")


if __name__ == "__main__":
    main()
