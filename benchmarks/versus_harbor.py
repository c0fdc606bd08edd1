"""terminalbench and Harbor in turn, on one task, image and scripted model.

It installs Harbor, runs both tools on that Python, and uses the daemon that `docker` would. A run
counts only if all of it passed.
"""

import argparse
import itertools
import json
import os
import select
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

import floor
from support.cli import TBENCH
from support.model_server import ModelServer, json_reply
from support.peers import install_beside
from support.tasks import harbor_task
from support.timing import time_command

HARBOR = "harbor==0.26.0"
OFFLINE = {
    "HARBOR_TELEMETRY": "0",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "OPENAI_API_KEY": "made-up",
}
RECIPE = "FROM debian:12-slim\nRUN apt-get update && apt-get install -y tmux asciinema\n"
RECIPE += "WORKDIR /app\n"  # Harbor does not make a task's working directory.
TOOLS = {
    "Harbor": "Harbor on Docker",
    "Harbor on ours": "Harbor on our sandbox",
    "native": "Ours, native",
    "docker": "Ours on Docker",
}
TURNS = 22
WORK = {
    "One oracle trial": (1, False),
    "16 oracle trials at once": (16, False),
    f"One trial of {TURNS} turns": (1, True),
    f"16 trials of {TURNS} turns": (16, True),
}


@dataclass(frozen=True)
class Measured:
    to_exit: float
    to_verdict: float
    megabytes: float
    turns: list[float]


def share_image(image: str | None, scratch: Path) -> str:
    """The same image for Docker and for the native sandbox."""
    if not image:
        image = "terminalbench-benchmark:1"
        subprocess.run(["docker", "build", "-qt", image, "-"], input=RECIPE.encode(), check=True)
    subprocess.run(["docker", "save", "-o", scratch / "image.tar", image], check=True)
    importing = ("image", "import", scratch / "image.tar", image, "--env=native")
    subprocess.run([*TBENCH, *importing], check=True, stdout=subprocess.DEVNULL)
    return image


def tbench_beside(harbor: Path) -> list:
    return [harbor.resolve().with_name("python"), *TBENCH[1:]]


def command(tool: str, harbor: Path, task: Path, out: Path, trials: int, url: str | None) -> list:
    if tool.startswith("Harbor"):
        agent = ["terminus-2", "--model=openai/scripted", f"--ak=api_base={url}"] if url else []
        sizes = [f"--n-attempts={trials}", f"--n-concurrent={trials}", f"--jobs-dir={out}"]
        env = "docker" if tool == "Harbor" else "terminalbench.harbor:Environment"
        return [
            harbor,
            "run",
            "--path",
            task,
            "--quiet",
            f"--env={env}",
            *sizes,
            "--agent",
            *(agent or ["oracle"]),
        ]
    agent = ["terminus2", "scripted", f"--model-base-url={url}"] if url else []
    sizes = [f"--k={trials}", f"--task-concurrency={trials}", f"--results-dir={out}"]
    return [*tbench_beside(harbor), "eval", task, *agent, f"--env={tool}", *sizes]


def harness_megabytes(process: psutil.Process) -> float:
    """Proportional set size, of the tool's Python processes: no sandbox, and no daemon."""
    total = 0
    with suppress(psutil.Error):
        for member in [process, *process.children(recursive=True)]:
            with suppress(psutil.Error):
                if member == process or member.name().startswith("python"):
                    total += member.memory_full_info().pss
    return total / 1e6


def measure(tool: str, harbor: Path, task: Path, trials: int, has_model: bool) -> Measured:
    arrivals: list[float] = []

    def script(messages: list[dict[str, str]]) -> str:
        arrivals.append(time.perf_counter())
        turn = 1 + sum(message["role"] == "assistant" for message in messages)
        return json_reply("echo 42 > answer\n", done=turn > TURNS - 2)

    with tempfile.TemporaryDirectory() as scratch, ModelServer(script, keep=False) as server:
        out, peak = Path(scratch, "out"), 0.0
        argv = command(tool, harbor, task, out, trials, server.url if has_model else None)
        with Path(scratch, "log").open("w+") as log:
            started = time.time()
            process = subprocess.Popen(argv, env=os.environ | OFFLINE, stdout=log, stderr=log)
            watched, ended = psutil.Process(process.pid), os.pidfd_open(process.pid)
            while not select.select([ended], [], [], 0.7)[0]:
                if trials > 1 and has_model:  # Looking takes time from the shorter runs.
                    peak = max(peak, harness_megabytes(watched))
            to_exit = time.time() - started
            os.close(ended)
            process.wait()
            log.seek(0)
            said = log.read()
        if tool.startswith("Harbor"):  # The earliest that it could know.
            verdicts = {p: float(p.read_text()) for p in out.glob("*/*/verifier/reward.txt")}
        else:
            verdicts = {p: json.loads(p.read_text())["reward"] for p in out.rglob("result.json")}
        if list(verdicts.values()) != [1] * trials or len(arrivals) != has_model * trials * TURNS:
            sys.exit(f"{tool}: {[*verdicts.values()]} after {len(arrivals)} requests.\n{said}")
        to_verdict = max(path.stat().st_mtime for path in verdicts) - started
    return Measured(to_exit, to_verdict, peak, [b - a for a, b in itertools.pairwise(arrivals)])


def print_row(what: str, samples: dict[str, list[float]], unit: str, scale: float = 1) -> None:
    cells = []
    for tool in TOOLS:
        values = [value * scale for value in samples[tool]]
        middle = statistics.median(values)
        low, _, high = (
            statistics.quantiles(values) if len(values) > 9 else (min(values), 0, max(values))
        )
        spread = f" ({low:.3g} to {high:.3g})" if len(values) > 1 else ""
        ratio = statistics.median(samples["Harbor"]) * scale / middle
        cells.append(f"{middle:.3g} {unit}{spread}" + (f", {ratio:.1f}x" * (tool != "Harbor")))
    print(f"| {what} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--harbor", type=Path, help="its program, installed beside terminalbench")
    parser.add_argument("--image", help="one of Docker's that has bash, tmux, asciinema and /app")
    parser.add_argument("--runs", type=int, default=3, help="of each tool, for each row")
    parser.add_argument("--rows", type=int, nargs="+", default=range(1, 5), help="from 1 to 4")
    args = parser.parse_args()
    harbor = args.harbor or install_beside(HARBOR) / "harbor"
    with tempfile.TemporaryDirectory() as scratch:
        image = share_image(args.image, Path(scratch))
        task = harbor_task(Path(scratch, "task"), image=image, environment='workdir = "/app"')
        (task / "environment").mkdir()
        for tool in ("native", "docker"):  # Not timed: what is fetched or copied once.
            measure(tool, harbor, task, 1, has_model=True)
        print(f"{os.cpu_count()} cores, {args.runs} runs. In brackets, the range or the quartiles.")
        print(f"| Work | {' | '.join(TOOLS.values())} |\n|---|{'---|' * len(TOOLS)}")
        helps = {
            tool: [*([harbor] if "Harbor" in tool else tbench_beside(harbor)), "--help"]
            for tool in TOOLS
        }
        print_row("`--help`", {t: time_command(argv, 5) for t, argv in helps.items()}, "s")

        for what, (trials, has_model) in (list(WORK.items())[row - 1] for row in args.rows):
            runs = defaultdict(list)
            for _, tool in itertools.product(
                range(args.runs), TOOLS
            ):  # A change of load meets all.
                runs[tool].append(measure(tool, harbor, task, trials, has_model))

            def of(name: str, runs: dict = runs) -> dict[str, list[float]]:
                return {tool: [getattr(run, name) for run in runs[tool]] for tool in TOOLS}

            if has_model and trials == 1:
                turns = {tool: sum(lists, []) for tool, lists in of("turns").items()}  # noqa: RUF017
                print_row("A turn, from one request to the next", turns, "ms", 1e3)
                continue
            print_row(f"{what}, start to exit", of("to_exit"), "s")
            print_row(f"{what}, start to last verdict", of("to_verdict"), "s")
            if has_model:
                print_row("The harness's peak memory in that", of("megabytes"), "MB")
    print("\nThe floor on this machine:", flush=True)
    floor.main(image)


if __name__ == "__main__":
    main()
