"""A process that ignores SIGCHLD gets no exit codes, and hands that on to what it starts."""

import signal
import subprocess
import sys

from support.cli import tbench
from support.programs import require
from support.tasks import harbor_task
from terminalbench.runs.cluster import worker

IGNORING = ["env", "--ignore-signal=CHLD"]


def test_the_library_still_grades(native, tmp_path):
    harbor_task(tmp_path / "task")
    program = "import terminalbench; print(terminalbench.evaluate('task', env='native').accuracy)"
    argv = [*IGNORING, sys.executable, "-c", program]
    assert subprocess.check_output(argv, cwd=tmp_path, timeout=120) == b"1.0\n"


def test_a_command_still_hears_that_a_program_failed(tmp_path):
    require("git")
    arguments = ("tasks", f"file://{tmp_path}/none.git")
    usual = tbench(*arguments, cwd=tmp_path, expect=None)
    assert "does not appear to be a git repository" in usual.stderr
    ignoring = tbench(*arguments, cwd=tmp_path, expect=usual.returncode, before=IGNORING)
    assert ignoring.stderr == usual.stderr


async def test_a_worker_of_ray_still_gets_exit_codes():
    before = signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    try:
        assert subprocess.call(["false"]) == 0
        async with worker.Worker().stack:
            assert subprocess.call(["false"]) == 1
    finally:
        signal.signal(signal.SIGCHLD, before)
