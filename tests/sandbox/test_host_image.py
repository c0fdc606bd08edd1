"""The image `host` shows only what any user of the machine may read."""

import os

import pytest

from support.cli import details, evaluate
from support.programs import missing, require
from support.tasks import harbor_task, write_files

LOOK = "cd /usr/local; cat open private closed/inner; ls tasks results/*; cat tasks/*/tests/*"


@pytest.mark.parametrize("is_own_mount", [False, True], ids=["in /usr", "mounted on /usr/local"])
def test_private_files_tasks_and_results_are_hidden(native, tmp_path, is_own_mount):
    """The files lie in a mount namespace of the test's own."""
    if os.geteuid():
        missing("a mount namespace needs root")
    files = {
        "open": "for everyone\n",
        "private": "made-up secret",
        "closed/inner": "made-up secret",
    }
    local = write_files(tmp_path / "upper/local", files)
    harbor_task(local / "tasks/one", image="host", solve=LOOK, test="# hidden tests\n" * 2 + "exit")
    harbor_task(local / "tasks/two", image="host", test="# hidden tests")
    for path, mode in {
        "..": 0o755,
        ".": 0o755,
        "open": 0o644,
        "private": 0o600,
        "closed": 0o700,
    }.items():
        (local / path).chmod(mode)
    (tmp_path / "work").mkdir()
    layers = f"lowerdir=/usr,upperdir={tmp_path}/upper,workdir={tmp_path}/work"
    script = f"mount -t overlay -o {layers} overlay /usr"
    if is_own_mount:
        script += " && mount --bind /usr/local /usr/local"
    before = [require("unshare"), "--mount", "sh", "-c", f'{script} && exec "$@"', "sh"]
    words = ("/usr/local/tasks", "--task=one", "--results-dir=/usr/local/results", "--run-id=x")
    evaluate(*words, cwd=tmp_path, before=before, expect=1)
    steps = details(local / "results/tasks/oracle/x", "one")["attempts"][0]["trajectory"]["steps"]
    seen = steps[-1]["observation"]["results"][0]["content"]
    assert "for everyone" in seen
    assert not any(word in seen for word in ("made-up secret", "hidden tests", "oracle", "two"))
