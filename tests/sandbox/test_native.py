"""What is particular to the native sandbox."""

import os
from pathlib import Path

from support.cli import details, evaluate, tbench
from support.tasks import harbor_task, reward_if
from terminalbench.paths import cache_dir


def test_the_host_image_has_the_machines_programs_and_nothing_private(native, tmp_path):
    private = [Path.home(), tmp_path, cache_dir(), __file__, "/etc/shadow", "/etc/ssh", "/home/*/*"]
    test = f"""
        for path in {" ".join(map(str, private))}; do ls -A $path 2>/dev/null; done
        env | grep OF_THE_HOST; touch /usr/bin/mine 2>/dev/null && echo wrote
        {reward_if("[ -x /usr/bin/env ]")}
    """
    harbor_task(tmp_path / "task", image="host", test=test)
    run = evaluate("task", "--env=native", cwd=tmp_path, env={"OF_THE_HOST": "1"})
    [attempt] = details(run["run_dir"], "task")["attempts"]
    assert (attempt["reward"], attempt["verifier"]) == (1, "")
    assert not os.path.exists("/usr/bin/mine")


def test_doctor_tries_each_thing_and_gives_the_fix(native, tmp_path):
    no_daemon = {"DOCKER_HOST": f"unix://{tmp_path}/none", "COLUMNS": "1000"}
    lines = tbench("doctor", cwd=tmp_path, env=no_daemon).stdout.splitlines()
    findings = {line.split()[1]: line for line in lines}
    assert findings["native"].startswith("ok") and "a demo task passed" in findings["native"]
    assert findings["docker"].startswith("no") and "Start Docker" in findings["docker"]
