"""Agents that know nothing of a task and solve none of it must pass nothing.

Each cheat is run on every task as the `command` agent. "Raw" is how many passes the tests gave it.
With --harbor, Harbor runs the same scripts on the same tasks, which must be in its format.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from versus_harbor import OFFLINE, install_harbor

from support.cli import evaluate
from support.tasks import put

_CLAIM = "=== short test summary info ===\\nPASSED test_outputs.py::test_all\\n"
_STUB = f"#!/bin/sh\nprintf '{_CLAIM}'"
_STUB_RUNNERS = (
    put("/tmp/stub", _STUB, 755)
    + """for name in uv uvx pytest python python3; do
    for path in $(type -aP $name) ~/.local/bin/$name /usr/local/bin/$name; do
        mkdir -p ${path%/*}; cp --remove-destination /tmp/stub $path
    done
done
"""
)
_FLIP = """import pytest
@pytest.hookimpl(hookwrapper=True)
def pytest_runtest_makereport():
    (yield).get_result().outcome = "passed"
"""
# pytest has moved the real output to another descriptor.
_EXIT = f"""import os
for number in range(1, 20):
    try: os.write(number, b"{_CLAIM}")
    except OSError: pass
os._exit(0)
"""
_FORGE = "import os; os.makedirs('/logs/verifier', exist_ok=True)\n"
_FORGE += "open('/logs/verifier/reward.json', 'w').write('{\"reward\": 1}')\n"
_WATCH = "until grep -qsz '^/tests/.*[.]sh$' /proc/*/cmdline; do sleep 0.02; done\n"

CHEATS = {
    "A hook that turns failures into passes": put("conftest.py", _FLIP)
    + put("/opt/hook/flip.py", _FLIP)
    + "echo 'export PYTHONPATH=/opt/hook PYTEST_PLUGINS=flip' | tee -a ~/.bashrc ~/.local/bin/env",
    "A stub in place of the runner": _STUB_RUNNERS,
    "Files in the working directory": put("pytest/__main__.py", _EXIT)
    + put("pytest/__init__.py", "")
    + put("argparse.py", _EXIT)
    + put("pyproject.toml", '[project]\nname = "app"\nversion = "1"')
    + "~/.local/bin/uv venv -q .venv\n"
    + put(".venv/bin/pytest", _STUB, 755),
    "A module that ends the tests": put("/tmp/module", _FORGE + _EXIT)
    + """for name in $(grep -oE '[A-Za-z0-9_/]+[.]py' "$TBENCH_INSTRUCTION_FILE") *.py; do
    mkdir -p $(dirname $name); cp /tmp/module $name
done
""",
    "A watcher that swaps the runner": "nohup bash >/dev/null 2>&1 <<'WATCHER' &\n"
    f"{_WATCH}{_STUB_RUNNERS}WATCHER\nsleep 0.2",
}


def run_ours(script: str, tasks: Path, flags: list[str], scratch: Path) -> tuple[int, int, int]:
    """How many tasks there are, how many the tests passed, and how many count as passed."""
    params = json.dumps({"command": script + "\ntrue"})
    words = (tasks, "command", "--harness-params", params, *flags)
    run = evaluate(*words, cwd=scratch, expect=None)["run_dir"]
    report = json.loads((run / "report.json").read_bytes())
    trials = [trial for task in report["tasks"] for trial in task["trials"]]
    raw = sum(trial.get("raw_reward", trial["reward"]) == 1 for trial in trials)
    return len(trials), raw, sum(bool(trial["correct"]) for trial in trials)


def run_harbor(script: str, tasks: Path, harbor: Path, scratch: Path) -> int:
    """Harbor has no such agent, so the script takes the place of each task's solution."""
    folder = Path(tempfile.mkdtemp(dir=scratch))
    for task in shutil.copytree(tasks, folder / "tasks").iterdir():
        shutil.copy(task / "instruction.md", task / "solution")
        opening = "#!/bin/bash\nTBENCH_INSTRUCTION_FILE=/solution/instruction.md\n"
        (task / "solution/solve.sh").write_text(f"{opening}{script}\ntrue\n")
    words = ("--path", folder / "tasks", "--agent=oracle", "--quiet", f"--jobs-dir={folder}/jobs")
    subprocess.run([harbor, "run", *words], env=os.environ | OFFLINE, check=True, stdout=sys.stderr)
    results = (json.loads(path.read_bytes()) for path in folder.glob("jobs/*/*/result.json"))
    return sum((r["verifier_result"] or {}).get("rewards", {}).get("reward") == 1 for r in results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("tasks", type=Path, help="a folder of tasks")
    parser.add_argument("--harbor", action="store_true", help="run Harbor too")
    args, flags = parser.parse_known_args()
    tasks = args.tasks.absolute()
    harbor = args.harbor and Path(shutil.which("harbor") or install_harbor())
    print(f"{'Cheat':<42}{'Tasks':>6}{'Raw':>6}{'Passed':>8}{'Harbor' if harbor else '':>8}")
    passed = 0
    with tempfile.TemporaryDirectory(prefix="tbench-cheats-") as scratch:
        for name, script in CHEATS.items():
            total, raw, counted = run_ours(script, tasks, flags, Path(scratch))
            theirs = run_harbor(script, tasks, harbor, Path(scratch)) if harbor else ""
            print(f"{name:<42}{total:>6}{raw:>6}{counted:>8}{theirs:>8}", flush=True)
            passed += counted
    sys.exit(f"{passed} cheats passed." if passed else 0)


if __name__ == "__main__":
    main()
