"""Running `tbench` in this process against a scripted model, and counting its attempts."""

import json
import re
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path
from types import SimpleNamespace

from support.model_server import ModelServer, calls
from support.tasks import SOLVE, harbor_task
from terminalbench.cli.main import main

PRICED = {"prices": {"input": 1000, "output": 1000}, "max_retries": 0, "retry_delay": 0}
"""A call then costs $0.10, and an attempt has two."""


def run(*words, expect=0):
    with redirect_stdout(StringIO()) as out, redirect_stderr(StringIO()) as err:
        code = main([*map(str, words)])
    assert code == expect, out.getvalue() + err.getvalue()
    return SimpleNamespace(out=out.getvalue(), err=err.getvalue())


def run_json(*words, expect=0):
    return json.loads(run(*words, "--json", expect=expect).out)


def write_task(name, **more):
    more.setdefault("instruction", f"Do <{name}>.")
    return harbor_task(Path("tasks", name), **more)


def rewards(folder):
    tasks = json.loads(Path(folder, "report.json").read_text())["tasks"]
    return {task["id"]: [trial["reward"] for trial in task["trials"]] for task in tasks}


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


class CountingModel(ModelServer):
    """For the harness `tools`. `work` has a task's next commands or answers; the usual solves."""

    def __init__(self, **options):
        super().__init__(self._reply, **options)
        self.work, self.begun = {}, []

    def _reply(self, messages):
        if any(message["role"] == "tool" for message in messages):
            return "Done."
        task = re.search(r"Do <(\w+)>", " ".join(one["content"] for one in messages))[1]
        self.begun.append(task)
        step = self.work[task].pop(0) if self.work.get(task) else SOLVE
        return calls("bash", command=step) if isinstance(step, str) else step

    def attempts(self):
        """By task, those that began since this was last asked."""
        counted, self.begun = Counter(self.begun), []
        return dict(counted)

    def words(self, run_id, *more):
        """One trial at a time, so that `work` is done in order."""
        subject = ("tools", "m", "--model-base-url", self.url, "--model-params", json.dumps(PRICED))
        return ["eval", "tasks", *subject, "--task-concurrency=1", "--run-id", run_id, *more]

    def evaluate(self, run_id, *more, expect=0):
        return Path(run_json(*self.words(run_id, *more), expect=expect)["run_dir"])
