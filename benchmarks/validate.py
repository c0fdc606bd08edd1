"""This benchmark times `tbench-validate validate`, start to exit, on usual and huge reports."""

import random
import sys
import tempfile
from pathlib import Path

from support.reports import agent_run, emulator_run, save
from support.timing import report, time_command

COMMAND = [sys.executable, "-m", "terminalbench.cli.validate"]


def main() -> None:
    chance = random.Random(0)
    samples = [chance.uniform(90, 110) for _ in range(20)]
    reports = {"An emulator's report": emulator_run("xterm", render=samples, scroll=samples)}
    for tasks in (89, 200, 2_000, 20_000):
        outcomes = " ".join("".join(chance.choices("PPPFFE", k=5)) for _ in range(tasks))
        reports[f"An agent's, of {tasks * 5:,} trials"] = agent_run(outcomes)
    with tempfile.TemporaryDirectory() as scratch:
        for name, content in reports.items():
            path = save(Path(scratch), "report", content)
            report(name, time_command([*COMMAND, "validate", path], 9))


if __name__ == "__main__":
    main()
