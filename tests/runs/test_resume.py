"""Nothing is lost, and nothing is paid for twice."""

import os
import shutil
import signal
import subprocess

import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st

from support.cli import (
    TBENCH,
    details,
    evaluate,
    processes_with,
    start,
    tbench,
    wait_until,
    with_model,
)
from support.images import fetch, server
from support.model_server import HANG, ModelServer, Status, json_reply, types_then_finishes
from support.programs import missing, require
from support.tasks import ANSWERED, SOLVE, harbor_task, reward_if
from terminalbench.core.errors import UsageError
from terminalbench.core.paths import cache_dir
from terminalbench.runs.run import write_outputs
from terminalbench.runs.store import RunStore
from terminalbench.trial.log import read_events

solves = types_then_finishes(SOLVE + "\n", duration=0.5)


def results(run):
    return {path: path.read_bytes() for path in run.glob("trials/*/*/*/result.json")}


@pytest.mark.slow
@pytest.mark.exhaustive_on_docker
def test_two_interruptions_lose_nothing_and_repeat_nothing(tmp_path, env):
    for number in range(10):
        harbor_task(tmp_path / f"tasks/t{number}", instruction=f"Task number {number}.")
    run = tmp_path / "results/tasks/scripted/x"
    stuck = {f"number {number}." for number in range(6, 10)}

    def script(messages):
        return (
            HANG if any(word in messages[0]["content"] for word in stuck) else json_reply(done=True)
        )

    with ModelServer(script) as model:
        with start("eval", "tasks", *with_model(model), *env, "--run-id=x", cwd=tmp_path) as first:
            wait_until(lambda: len(results(run)) == 6 and model.count == 16)
            held = tbench("resume", run, cwd=tmp_path, expect=2)
            first.send_signal(signal.SIGINT)
        assert f"tbench resume {run.relative_to(tmp_path)}" in first.said
        assert first.returncode == 130 and "another tbench is running it" in held.stderr
        assert "**Evaluated:** 6/10" in (run / "summary.md").read_text()
        six = results(run)
        with start("resume", run, cwd=tmp_path) as second:
            wait_until(lambda: model.count == 20)
            second.kill()
        stuck.clear()
        result = evaluate(run, "--task-concurrency=2", command="resume", cwd=tmp_path)
    assert (result["evaluated"], model.count, len(results(run))) == (10, 28, 10)
    assert results(run).items() >= six.items()
    statuses = [one["status"] for one in details(run, "t9")["attempts"][0]["tries"]]
    assert statuses == ["interrupted", "interrupted", "finished"]


@pytest.mark.exhaustive_on_docker
def test_only_the_fault_runs_again_in_a_moved_folder(tmp_path, env):
    for name in ("passes", "fails", "faults", "overruns"):
        limit = "[agent]\ntimeout_sec = 3" if name == "overruns" else ""
        harbor_task(tmp_path / "tasks" / name, instruction=f"This one {name}.", tables=limit)
    outage = True

    def script(messages):
        task = messages[0]["content"]
        if "one faults" in task and outage:
            return Status(504)
        if "one overruns" in task and len(messages) > 1:
            return json_reply("sleep 60\n", duration=60)
        return json_reply(done=True) if "one fails" in task else solves(messages)

    with ModelServer(script) as model:
        args = ("tasks", *with_model(model), *env, "--max-retries=0")
        first = evaluate(*args, cwd=tmp_path, expect=1)
        moved = shutil.move(first["run_dir"], tmp_path / "moved here")
        outage = False
        model.requests.clear()
        second = evaluate(".", command="resume", cwd=moved)
    assert (first["evaluated"], second["evaluated"], second["accuracy"]) == (3, 4, 0.75)
    assert all("one faults" in request.messages[0]["content"] for request in model.requests)
    assert "504" in details(moved, "faults")["attempts"][0]["tries"][0]["fault"]["message"]
    [overrun] = details(moved, "overruns")["attempts"]
    assert (overrun["stop_reason"], overrun["reward"], len(overrun["tries"])) == ("timeout", 1, 1)


def test_a_changed_task_is_refused_by_name_and_a_moved_one_is_not(tmp_path, env):
    harbor_task(tmp_path / "tasks/same")
    script = harbor_task(tmp_path / "tasks/edited") / "tests/test.sh"
    run = evaluate("tasks", *env, cwd=tmp_path)["run_dir"]
    original = script.read_text()
    script.write_text(original.replace("42", "43"))
    said = tbench("resume", run, cwd=tmp_path, expect=2).stderr
    assert "edited: its tests" in said and "same:" not in said
    script.write_text(original)
    harbor_task(tmp_path / "tasks/added-since")
    (tmp_path / "tasks").rename(tmp_path / "elsewhere")
    assert "--tasks" in tbench("resume", run, cwd=tmp_path, expect=2).stderr
    moved = evaluate(
        run, "--tasks=elsewhere", "--task-concurrency=7", command="resume", cwd=tmp_path
    )
    assert moved["total"] == 2


@pytest.mark.other_users
@pytest.mark.exhaustive_on_docker
def test_regrading_needs_no_model_and_keeps_both_verdicts(tmp_path, env):
    given = {"environment/old": "x", "environment/dir/old": "x"}
    harbor_task(tmp_path / "task", test=reward_if("false"), files=given)
    work = (
        f"{SOLVE}; rm -r old dir /bin/yes; ln -s answer link; chmod 700 answer; chown ann answer\n"
    )
    with ModelServer(types_then_finishes(work, duration=0.5)) as model:
        run = evaluate("task", *with_model(model), *env, cwd=tmp_path)["run_dir"]
    assert "Nothing to regrade" in tbench("regrade", run, cwd=tmp_path).stdout

    state = (
        '[ "$(cat link; ls; ls /bin/yes; stat -c "%a %U" answer)" = "42\nanswer\nlink\n700 ann" ]'
    )
    harbor_task(tmp_path / "task", test=reward_if(state), files=given)
    assert "task #1: fail -> pass" in tbench("regrade", run, cwd=tmp_path).stdout
    [attempt] = details(run, "task")["attempts"]
    before, after = attempt["verdicts"]
    assert (attempt["reward"], before["reward"], after["reward"]) == (1, 0, 1)
    assert before["task_digest"] != after["task_digest"]
    assert (
        attempt["metrics"]["calls"] == 3 and attempt["trajectory"]["agent"]["name"] == "terminus2"
    )
    assert evaluate(run, command="resume", cwd=tmp_path)["accuracy"] == 1

    harbor_task(tmp_path / "task", instruction="Something else.", files=given)
    assert "only a new run" in tbench("regrade", run, cwd=tmp_path, expect=2).stderr


def test_a_task_that_needs_live_processes_is_not_regraded(tmp_path, native):
    solve = f"{server(8080)} & {fetch(8080)}"
    harbor_task(tmp_path / "task", solve=solve, test=reward_if(fetch(8080) + " >&2"))
    run = evaluate("task", cwd=tmp_path)["run_dir"]
    harbor_task(tmp_path / "task", solve=solve, test=reward_if("cat </dev/tcp/127.0.0.1/8080 >&2"))
    said = tbench("regrade", run, cwd=tmp_path, expect=1).stdout
    assert "cannot be regraded, and has no verdict" in said and "live processes" in said


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL], ids=["SIGINT", "SIGKILL"])
def test_a_signal_in_any_phase_leaves_nothing_and_spares_other_runs(tmp_path, env, number):
    mark, other = (f"{9000 + n}.{os.getpid()}" for n in range(2))
    stall = f"setsid sleep {mark} & sleep {mark}"
    health = f"[environment.healthcheck]\ncommand = '{stall}'\ntimeout_sec = 500"
    harbor_task(tmp_path / "tasks/starting", tables=health)
    harbor_task(tmp_path / "tasks/working", solve=stall)
    harbor_task(tmp_path / "tasks/grading", test=stall)
    harbor_task(tmp_path / "bystander", solve=f"sleep {other}; {SOLVE}")
    with start("eval", "bystander", *env, "--fail-under=1", cwd=tmp_path) as bystander:
        [waiting] = wait_until(lambda: processes_with(other))
        with start("eval", "tasks", *env, cwd=tmp_path) as harness:
            wait_until(lambda: len(processes_with(mark)) == 6)
            os.killpg(harness.pid, number)
        if number == signal.SIGINT:
            assert harness.returncode == 130
        else:
            wait_until(lambda: not processes_with(mark), 60)
        assert processes_with(mark) == []
        tbench("clean", cwd=tmp_path)
        waiting.terminate()
    assert bystander.returncode == 0


def test_what_a_killed_supervisor_leaves_goes_at_the_next_start(tmp_path, native):
    mark = f"9002.{os.getpid()}"
    harbor_task(tmp_path / "task", solve=f"sleep {mark}")
    with start("eval", "task", cwd=tmp_path) as harness:
        [sleeper] = wait_until(lambda: processes_with(mark))
        family = [parent for parent in sleeper.parents() if parent.pid != os.getpid()]
        family = family[: [parent.pid for parent in family].index(harness.pid) + 1]
        folder = cache_dir() / "sandboxes" / os.path.basename(family[-4].cwd())
        assert folder.is_dir()
        for process in reversed(family[-2:]):
            process.suspend()
        for process in family[-2:]:
            process.kill()
    wait_until(lambda: not processes_with(mark))
    tbench("clean", cwd=tmp_path)
    wait_until(lambda: not folder.exists())
    for parent in native.machine.cgroups.folders():
        assert not [name for name in os.listdir(parent) if folder.name in name]


def test_a_full_disk_stops_the_run_and_it_can_be_resumed(tmp_path, native):
    if os.geteuid():
        missing("mounting a small disk needs root")
    harbor_task(tmp_path / "task", test=f"yes | head -c 30000\n{ANSWERED}")
    (tmp_path / "small").mkdir()
    command = " ".join(TBENCH)
    script = f"""
        mount -t tmpfs -o size=300k tmpfs small
        {command} eval task --k 12 --results-dir small --run-id x; echo exit $?
        mount -o remount,size=50m small
        {command} resume small/task/oracle/x; echo exit $?
    """
    private = [require("unshare"), "--mount", "sh", "-c", script]
    said = subprocess.run(private, cwd=tmp_path, capture_output=True, text=True)
    assert "The disk is full" in said.stderr and "Traceback" not in said.stderr
    assert "exit 1" in said.stdout and "100.0% of all (12/12)" in said.stdout
    assert said.stdout.endswith("exit 0\n")


@pytest.fixture
def finished_run(tmp_path, native):
    harbor_task(tmp_path / "task")
    return evaluate("task", "--k=2", cwd=tmp_path)["run_dir"]


@seed(4)
@settings(
    deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.data())
def test_a_store_cut_off_at_any_byte_never_gives_a_wrong_result(finished_run, data):
    files = sorted(path for path in finished_run.rglob("*.*") if path.stat().st_size)
    path = data.draw(st.sampled_from(files))
    whole = path.read_bytes()
    events = list(read_events(path)) if path.suffix == ".jsonl" else None
    path.write_bytes(whole[: int(data.draw(st.floats(0, 1, exclude_max=True)) * len(whole))])
    try:
        if path.name == "run.json":
            with pytest.raises(UsageError, match="no whole run"):
                RunStore.open(finished_run)
            return
        store = RunStore.open(finished_run)
        assert [row.reward for row in store.rows.values()] == [1] * (
            2 - (path.name == "result.json")
        )
        store.details_path("task").unlink()
        write_outputs(store)
        if events is not None:
            kept = list(read_events(path))
            assert kept == events[: len(kept)]
        if path == finished_run / "events.jsonl":
            store.log("later")
            assert [*read_events(path)][-1]["event"] == "later"
    finally:
        path.write_bytes(whole)
