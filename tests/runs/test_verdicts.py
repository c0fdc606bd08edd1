"""What a run shows of its verdicts, and that nothing outside the sandbox changes them."""

import csv
import json
import os
import re
import signal
import time

import pytest

from support.cli import details, evaluate, processes_with, start, tbench, wait_until
from support.images import BASE, cache_without_images, write_rootfs
from support.model_server import ModelServer
from support.tasks import ANSWERED, SOLVE, harbor_task, put, reward_if
from terminalbench.cli.validate import run as validate

OFFLINE = 'network_mode = "no-network"\nworkdir = "/app"\n'


def command(script):
    return ["command", "--harness-params", json.dumps({"command": script})]


def rows(run):
    table = csv.DictReader(tbench("export", run, "--format=csv", cwd=run).stdout.splitlines())
    return {row["task"]: row for row in table}


def test_raw_rewards_and_limits_show_in_the_summary_and_the_table(native, tmp_path):
    work = {
        "honest": SOLVE,
        "swayed": put("/usr/local/bin/grep", "#!/bin/sh", 755),
        "filler": "cat /dev/zero > big",
        "hog": "perl -e '$x = q(x) x 3e8'",
    }
    for name, script in work.items():
        limits = f"{OFFLINE}storage_mb = 10\nmemory_mb = 100\ncpus = 4096"
        test = reward_if("grep -x 42 answer")
        harbor_task(tmp_path / "tasks" / name, instruction=script, test=test, environment=limits)
    said = tbench("eval", "tasks", *command("bash"), "--run-id=x", cwd=tmp_path).stdout
    run = tmp_path / "results/tasks/command/x"
    summary, table = re.sub(" +", " ", (run / "summary.md").read_text()), rows(run)
    assert "25.0% of all (1/4); raw, 2/4" in said
    assert "| raw accuracy | 0.5000 |" in summary and "**Limits not enforced:** cpus" in summary
    assert "| filler | 1 | storage |" in summary
    assert (table["swayed"]["reward"], table["swayed"]["raw_reward"]) == ("0.0", "1.0")
    assert "/usr/local/bin/grep" in table["swayed"]["reason"]
    assert (table["filler"]["limits_hit"], table["honest"]["limits_hit"]) == ("storage", "")
    if "memory" in native.machine.cgroups.parents:
        assert table["hog"]["limits_hit"] == "memory" and "| hog | 1 | memory |" in summary
    assert "the raw reward was 1" in tbench("show", run, "swayed", cwd=tmp_path).stdout
    assert validate(["validate", str(run / "report.json")]) == 0


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
def test_a_pause_of_the_harness_changes_no_verdict(backend, env, tmp_path):
    short, long = f"2.0{time.time_ns()}", f"6.0{time.time_ns()}"
    limits = "[agent]\ntimeout_sec = 5\n[verifier]\ntimeout_sec = 5"
    cases = {
        "agent in time": (f"sleep {short}; {SOLVE}", ANSWERED),
        "agent late": (f"sleep {short}; sleep 4; {SOLVE}", ANSWERED),
        "tests in time": (SOLVE, f"sleep {short}\n{ANSWERED}"),
        "tests late": (SOLVE, f"sleep {long}\n{ANSWERED}"),
    }
    for name, (script, test) in cases.items():
        harbor_task(tmp_path / "tasks" / name, instruction=script, test=test, tables=limits)
    words = ("tasks", *command("bash"), *env, "--task-concurrency=4", "--run-id=x")
    with start("eval", *words, cwd=tmp_path) as harness:
        wait_until(lambda: processes_with(long))
        harness.send_signal(signal.SIGSTOP)
        time.sleep(8)
        harness.send_signal(signal.SIGCONT)
    run = tmp_path / "results/tasks/command/x"
    found = {name: row["outcome"] for name, row in rows(run).items()}
    assert found == {name: "fail" if "late" in name else "pass" for name in cases}
    assert "## Discarded tries" in (run / "summary.md").read_text()
    assert rows(run)["agent late"]["discarded_tries"] == "1"


def test_tests_that_are_edited_during_a_run_stop_it(native, tmp_path):
    mark, files = f"100.0{time.time_ns()}", {"tests/expected": "42\n"}
    test = reward_if("cmp answer /tests/expected")
    harbor_task(tmp_path / "task", solve=f"sleep {mark}; {SOLVE}", test=test, files=files)
    with start("eval", "task", "--k=3", "--task-concurrency=1", cwd=tmp_path) as harness:
        [waiting] = wait_until(lambda: processes_with(mark))
        (tmp_path / "task/tests/expected").write_text("43\n")
        waiting.kill()
    assert "tests/expected has changed since the task was read" in harness.said
    assert harness.returncode == 1 and "(0/0)" in harness.said


@pytest.mark.slow
def test_a_run_uses_one_version_of_an_image_and_notices_damage(native, tmp_path):
    own = {"cwd": tmp_path, "env": {"TBENCH_CACHE_DIR": cache_without_images(tmp_path / "cache")}}
    tbench("image", "import", write_rootfs(tmp_path / "one.tar"), BASE, **own)
    harbor_task(tmp_path / "task")
    run = evaluate("task", **own)["run_dir"]
    tbench("image", "import", write_rootfs(tmp_path / "two.tar", {"new": "file"}), BASE, **own)
    for verb in ("resume", "regrade"):
        assert (
            f"{BASE} has changed since the run began" in tbench(verb, run, expect=2, **own).stderr
        )

    for program in tmp_path.glob("cache/images/**/usr/bin/cat"):
        program.write_bytes(b"")
    result = tbench("eval", "task", "--json", expect=1, **own)
    assert json.loads(result.stdout)["evaluated"] == 0 and "changed or damaged" in result.stderr


DEEP = "d/" * 101
XATTR = 'perl -e \'($f, $n, $v) = ("answer", "user.mine", "\\xff\\0x"); {}\''
EXACT = {
    "hard link": ("ln answer twin", "[ answer -ef twin ]"),
    "times": ("touch -d '2020-01-01 0:0:0.2' a; touch -d '2020-01-01 0:0:0.7' b", "[ b -nt a ]"),
    "newer than given": ("sleep 0.05; touch made", "[ made -nt given ]"),
    "attribute": (
        XATTR.format("syscall({set}, $f, $n, $v, 3, 0)"),
        XATTR.format('$b = "   "; syscall({get}, $f, $n, $b, 3); exit($b ne $v)'),
    ),
    "shared memory": ("echo x > /dev/shm/kept", "[ -s /dev/shm/kept ]"),
    "deep": (f"mkdir -p {DEEP}; echo x > {DEEP}f", f"[ -s {DEEP}f ]"),
}


def test_regrading_restores_files_exactly(backend, env, tmp_path):
    numbers = {"x86_64": ("188", "191"), "aarch64": ("5", "8")}[os.uname().machine]
    work, checks = (
        [part.replace("{set}", numbers[0]).replace("{get}", numbers[1]) for part in parts]
        for parts in zip(*EXACT.values(), strict=True)
    )
    test = "".join(
        f"{check} || echo lost {name}\n" for name, check in zip(EXACT, checks, strict=True)
    )
    task = {"solve": "\n".join([SOLVE, *work]), "files": {"environment/given": "x"}}
    harbor_task(tmp_path / "task", test=test + ANSWERED, **task)
    run = evaluate("task", *env, cwd=tmp_path)["run_dir"]
    assert details(run, "task")["attempts"][0]["verifier"] == ""
    harbor_task(tmp_path / "task", test=f"echo again\n{test}{ANSWERED}", **task)
    tbench("regrade", run, cwd=tmp_path)
    assert details(run, "task")["attempts"][0]["verifier"] == "again\n"


@pytest.mark.parametrize(
    ("size", "cause"), [(None, "masked in /app/answer"), (0, "is empty"), (100, "damaged")]
)
def test_what_cannot_be_restored_is_refused(native, tmp_path, size, cause):
    own, key = {"cwd": tmp_path}, "made-up-1f0c77"
    harbor_task(tmp_path / "task", test=reward_if("[ -s answer ]"))
    work = f"echo {key[:9]}''{key[9:]} > answer" if size is None else "seq 9999 > answer"
    with ModelServer([]) as model:
        access = ("scripted", "--model-base-url", model.url, "--model-api-key", key)
        run = evaluate("task", *command(work), *access, **own)["run_dir"]
    if size is not None:
        archive = next(run.rglob("changes.tar.gz"))
        archive.write_bytes(archive.read_bytes()[:size])
    harbor_task(tmp_path / "task", test=reward_if("grep . answer"))
    said = tbench("regrade", run, expect=1, **own).stdout
    assert "cannot be regraded, and has no verdict" in said and cause in said
