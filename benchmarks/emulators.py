"""Our parsed throughput beside kitten's benchmark and vtebench's, in the same windows.

Each tool has payloads of its own, so a row sets like beside like. The last column is our method on
vtebench's very bytes. With no DISPLAY, the windows open on Xvfb.
"""

import argparse
import json
import os
import re
import shlex
import statistics
import subprocess
import sys
import tempfile
from contextlib import nullcontext
from pathlib import Path

from support.cli import TBENCH
from support.terminals import FACTS, virtual_display
from terminalbench.emulator import apps
from terminalbench.emulator.tty import Size

# Our workload, kitten's arguments, and vtebench's benchmark.
ROWS = {
    "ascii": ("--render ascii", None),
    "unicode": ("--render unicode", "unicode"),
    "dense-colour": (None, "dense_cells"),
    "scrollback": ("--render --with-scrollback ascii", None),  # Its own takes minutes in xterm.
    "synchronized": ("ascii", "sync_medium_cells"),
    "long-escapes": ("--render long_escape_codes", None),
    "images": ("--render images", None),
}
COLUMNS = ("Ours", "kitten", "vtebench", "Ours, on vtebench's payload")
MIB = 2**20


def ours(workloads: str, runs: int) -> dict[str, float]:
    flags = [f"--workload={workloads}", f"--runs={runs}", "--warmup=0", "--settle=0"]
    command = [*TBENCH, "run", "--scenario=parsed-throughput", *flags, "--output=report.json"]
    subprocess.run(command, check=True)
    rows = json.loads(Path("report.json").read_text())["results"]
    return {row["variant"]: row["median"] for row in rows}


def kitten(program: Path, words: str, runs: int) -> float:
    command = [program, "__benchmark__", f"--repetitions={runs}", *words.split()]
    said = subprocess.check_output(command, text=True)
    return float(re.search(r"@ \x1b\[\d+m([\d.]+)", said)[1]) * MIB / 1e6  # Its MB are MiB.


def vtebench(program: Path, source: Path, runs: int) -> tuple[float, float]:
    """Its rate and ours, both in its bytes: we count the CR that the kernel adds for it."""
    folder = Path(source.name)
    folder.mkdir()
    for script in (source / name for name in ("setup", "benchmark") if (source / name).exists()):
        printed = subprocess.check_output([script])  # Once, since some take seconds.
        (kept := folder.absolute() / f"{script.name}.bytes").write_bytes(printed)
        (folder / script.name).write_text(f"#!/bin/sh\ncat {shlex.quote(str(kept))}\n")
        (folder / script.name).chmod(0o755)
    flags = [f"--benchmarks={folder}", f"--max-samples={runs}", "--silent", "--dat=times"]
    subprocess.run([program, *flags], check=True)
    milliseconds = statistics.median(map(int, Path("times").read_text().split()[1:]))
    size = -(-MIB // len(printed)) * len(printed)
    share = len(printed) / (len(printed) + printed.count(b"\n"))
    return size / 1e3 / milliseconds, ours(f"./{folder}", runs)[f"user:{folder}"] * share


def measure(args: argparse.Namespace) -> None:
    """This runs inside the window."""
    own, table = ours(",".join(ROWS), args.runs), {}
    for name, (words, benchmark) in ROWS.items():
        theirs = kitten(args.kitten, words, args.runs) if words and args.kitten else None
        pair = (None, None)
        if benchmark and args.vtebench:
            pair = vtebench(args.vtebench, args.benchmarks / benchmark, args.runs)
        table[name] = [own.get(name, "skipped"), theirs, *pair]
    Path("table.json").write_text(json.dumps(table))


def in_window(app: apps.App, args: argparse.Namespace, display: str) -> dict[str, list]:
    peers = {name: getattr(args, name) for name in ("kitten", "vtebench", "benchmarks", "runs")}
    flags = [f"--{name}={value}" for name, value in peers.items() if value]
    line = shlex.join([sys.executable, os.path.abspath(__file__), "--inside", *flags])
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "measure")
        script.write_text(f"#!/bin/sh\nexec {line} 2>said\n")
        script.chmod(0o755)
        env = FACTS | os.environ | {"DISPLAY": display, "LC_ALL": "C.UTF-8"}
        command = app.command(Size(100, 30), str(script))
        subprocess.run(command, cwd=folder, env=env, check=True, stderr=subprocess.DEVNULL)
        if not (table := Path(folder, "table.json")).exists():
            sys.exit(f"{app.name}: {Path(folder, 'said').read_text()}")
        return json.loads(table.read_text())


def main() -> None:
    def path(text: str) -> Path:
        return Path(text).resolve(strict=True)

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--apps", default="xterm,kitty", help="two or more")
    parser.add_argument("--kitten", type=path, help="the program, of kitty 0.33 or later")
    parser.add_argument("--vtebench", type=path, help="the program")
    parser.add_argument("--benchmarks", type=path, help="that folder of vtebench's source")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if bool(args.vtebench) != bool(args.benchmarks):
        parser.error("--vtebench and --benchmarks go together")
    for _, name in ROWS.values():
        if args.benchmarks and name and not (args.benchmarks / name / "benchmark").exists():
            parser.error(f"{args.benchmarks} lacks {name}. Use vtebench's latest source.")
    if args.inside:
        measure(args)
        return
    print(f"| MB/s | Workload | {' | '.join(COLUMNS)} |\n|---|---|{'---:|' * len(COLUMNS)}")
    own_display = os.environ.get("DISPLAY")
    with nullcontext(own_display) if own_display else virtual_display() as display:
        for app in apps.choose(args.apps.split(","), ()):
            for name, rates in in_window(app, args, display).items():
                cells = (f"{rate:.1f}" if isinstance(rate, float) else rate or "" for rate in rates)
                print(f"| {app.terminal} | `{name}` | {' | '.join(cells)} |", flush=True)
    print(f"\nLoad over the last minute: {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores")


if __name__ == "__main__":
    main()
