"""A run under fire must end with every verdict right, none paid for twice, and nothing left.

The harness and its sandboxes are killed, and the model answers 429, 500, half a reply or never.
The harness is also suspended for longer than any time limit, other processes take the CPUs, and
one agent in twenty fills the disk. The seed fixes what is drawn; where each blow lands depends on
timing.
"""

import argparse
import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from support.cli import TBENCH, processes_with, wait_until, with_model
from support.docker import docker, made_by
from support.model_server import CUT_SHORT, HANG, ModelServer, Status, json_reply
from support.tasks import harbor_task

ATTEMPTS = 10
_FAULTS = {"429": Status(429), "500": Status(500), "cut short": CUT_SHORT, "hung": HANG}
_FAULT_RATE = 0.08
_TRIES_BETWEEN_SANDBOX_KILLS = 8
_TRIALS_BETWEEN_PAUSES = 200
_TIME_LIMIT = 15
_LIMITS = {
    "environment": 'network_mode = "no-network"\nworkdir = "/app"\ncpus = 1\nstorage_mb = 50',
    "tables": f"[agent]\ntimeout_sec = {_TIME_LIMIT}\n[verifier]\ntimeout_sec = {_TIME_LIMIT}",
}
_FILLS_DISK = 43
"""An answer that is right, but comes with an endless file."""
_MODEL = json.dumps({"retry_delay": 0.05, "max_retries": 1, "request_timeout": 3})


class Chaos:
    def __init__(self, folder: Path, env: str, image: str, trials: int, seed: int) -> None:
        self._folder, self._env, self._trials = folder, env, trials
        self._chance = random.Random(seed)
        self._run = folder / "results/tasks/scripted/chaos"
        self._mark = f"86400.{self._chance.randrange(10**9)}"
        self._harnesses: list[int] = []
        self.events: Counter[str] = Counter()
        self._answers = {f"t{n}": self._chance.choice((41, 42)) for n in range(trials // ATTEMPTS)}
        self._answers |= dict.fromkeys(list(self._answers)[1::20], _FILLS_DISK)
        for name, answer in self._answers.items():
            instruction = f"Write <{answer}>."
            harbor_task(folder / "tasks" / name, image=image, instruction=instruction, **_LIMITS)

    def endure(self, kills: int) -> list[str]:
        """What went wrong."""
        moments = sorted(self._chance.sample(range(1, self._trials * 9 // 10), kills))
        with ModelServer(self._reply, keep=False) as model, _busy_cpus():
            flags = (f"--k={ATTEMPTS}", f"--env={self._env}", "--run-id=chaos")
            words = ["eval", "tasks", *with_model(model, _MODEL), *flags]
            while code := self._drive(words, moments):
                if code not in (1, -signal.SIGKILL) or len(self._harnesses) > kills + 20:
                    return [
                        f"tbench ended with {code}: {(self._folder / 'log').read_text()[-2000:]}"
                    ]
                words = ["resume", str(self._run)]
        return [*self._wrong_verdicts(), *self._leftovers()]

    def _reply(self, messages: list[dict[str, str]]) -> object:
        if self._chance.random() < _FAULT_RATE:
            name = self._chance.choice(list(_FAULTS))
            self.events[f"replies {name}"] += 1
            return _FAULTS[name]
        if len(messages) == 1:
            work = f"echo {41 if 'Write <41>' in messages[0]['content'] else 42} > answer"
            if f"Write <{_FILLS_DISK}>" in messages[0]["content"]:
                work += "; cat /dev/zero > filler"
            keys = f"setsid sleep {self._mark} & {work}; echo done-$((1+1))\n"
            return json_reply(keys, duration=0.05)
        is_done = any("done-2" in message["content"] for message in messages)
        return json_reply(done=True) if is_done else json_reply("", duration=0.05)

    def _drive(self, words: list[str], moments: list[int]) -> int:
        """Run the harness until it ends, or until the next moment to kill it."""
        with (self._folder / "log").open("a") as log:
            argv = [*TBENCH, *words]
            harness = subprocess.Popen(argv, cwd=self._folder, stdout=log, stderr=log)
        self._harnesses.append(harness.pid)
        while harness.poll() is None:
            time.sleep(self._chance.uniform(0.1, 0.3) + len(self._answers) / 100)
            ended = len(self._results())
            if moments and ended >= moments[0]:
                del moments[0]
                harness.kill()
                self.events["harness killed"] += 1
                break
            if ended // _TRIES_BETWEEN_SANDBOX_KILLS > self.events["sandboxes killed"]:
                self._kill_a_sandbox(harness.pid)
            if (ended + _TRIALS_BETWEEN_PAUSES - 10) // _TRIALS_BETWEEN_PAUSES > self.events[
                "pauses"
            ]:
                harness.send_signal(signal.SIGSTOP)
                time.sleep(_TIME_LIMIT + 1)
                harness.send_signal(signal.SIGCONT)
                self.events["pauses"] += 1
        return harness.wait()

    def _kill_a_sandbox(self, harness: int) -> None:
        with suppress(psutil.Error, IndexError, subprocess.CalledProcessError):
            if self._env == "docker":
                shape = '{{.Label "terminalbench.owner"}} {{.ID}}'
                lines = docker("ps", "--filter=label=terminalbench=sandbox", "--format", shape)
                ours = [line.split()[1] for line in lines.splitlines() if f"-{harness}-" in line]
                docker("kill", self._chance.choice(ours))
            else:
                family = psutil.Process(harness).children(recursive=True)
                self._chance.choice([p for p in family if _leads_a_sandbox(p)]).kill()
            self.events["sandboxes killed"] += 1

    def _results(self) -> list[Path]:
        return list(self._run.glob("trials/*/*/*/result.json"))

    def _wrong_verdicts(self) -> list[str]:
        verdicts: dict[Path, list[bool]] = {}
        for path in self._results():
            result = json.loads(path.read_bytes())
            if result["correct"] is None:
                self.events[f"tries lost to the {result['fault']['party']}"] += 1
            else:
                self.events["disk fillers stopped"] += "storage" in result["metrics"]["limits_hit"]
                verdicts.setdefault(path.parent.parent, []).append(result["correct"])
        wrong = [
            f"{attempt}: has the verdicts {found}"
            for attempt, found in verdicts.items()
            if found != [self._answers[attempt.parent.name] == 42]
        ]
        self.events["right verdicts"] = len(verdicts) - len(wrong)
        figures = json.loads((self._run / "report.json").read_bytes())["results"][0]["figures"]
        passes = ATTEMPTS * list(self._answers.values()).count(42)
        if (len(verdicts), figures["evaluated"], figures["passed"]) != (
            *[self._trials] * 2,
            passes,
        ):
            wrong.append(f"{len(verdicts)} verdicts are stored, and the report says {figures}")
        return wrong

    def _leftovers(self) -> list[str]:
        def find() -> list[str]:
            left = [f"process {process.pid}" for process in processes_with(self._mark)]
            left += [
                p.mountpoint for p in psutil.disk_partitions(True) if "/sandboxes/" in p.mountpoint
            ]
            if self._env == "docker":
                left += [kind for pid in self._harnesses for kind in made_by(pid)]
            return left

        with suppress(AssertionError):
            wait_until(lambda: not find(), 20)
        return [f"left behind: {thing}" for thing in find()]


@contextmanager
def _busy_cpus() -> Iterator[None]:
    argv = [
        sys.executable,
        "-c",
        "import os\nparent = os.getppid()\nwhile os.getppid() == parent: pass",
    ]
    loops = [subprocess.Popen(argv) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def _leads_a_sandbox(process: psutil.Process) -> bool:
    """The first process of a PID namespace that lies within the supervisor's."""
    with suppress(OSError), open(f"/proc/{process.pid}/status") as status:
        ids = next(line.split()[1:] for line in status if line.startswith("NSpid"))
        return len(ids) == 3 and ids[-1] == "1"
    return False


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--env", choices=("native", "docker"), default="native")
    parser.add_argument("--image", default="host")
    parser.add_argument("--trials", type=int, default=1000, help=f"a multiple of {ATTEMPTS}")
    parser.add_argument("--kills", type=int, default=20, help="of the harness")
    parser.add_argument("--seed", type=int, default=1)
    args = parser.parse_args()
    folder, started = Path(tempfile.mkdtemp(prefix="tbench-chaos-")), time.monotonic()
    chaos = Chaos(folder, args.env, args.image, args.trials, args.seed)
    problems = chaos.endure(args.kills)
    for name, count in sorted(chaos.events.items()):
        print(f"{count:6}  {name}")
    print(f"It took {time.monotonic() - started:.0f} s.")
    if problems:
        sys.exit("\n".join([*problems, f"The run is in {folder}"]))
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
