"""`--from` repeats no model call, and gives no attempt a second chance."""

import json
import shutil
from pathlib import Path

import pytest

import terminalbench
from support.cli import details
from support.experiments import CountingModel, contents, rewards, run, run_json, write_task
from support.model_server import Status
from support.tasks import ANSWERED, SOLVE, harbor_task, reward_if
from terminalbench.core.errors import Fault, Party
from terminalbench.core.redaction import Redactor
from terminalbench.runs.regrade import files
from terminalbench.runs.task_digests import agent_digest
from terminalbench.tasks.load import load_task

BROKEN = reward_if("false")


@pytest.fixture
def model(native_image, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with CountingModel() as server:
        yield server


def test_a_mended_task_is_regraded_and_only_new_attempts_are_paid_for(model):
    for name in ("same", "reworded", "solved"):
        write_task(name)
    write_task("mended", test=BROKEN)
    first = model.evaluate("first")
    before, _ = contents(first), model.attempts()
    write_task("mended")
    write_task("reworded", instruction="Do <reworded> now.")
    write_task("solved", solve=f"true; {SOLVE}")
    flags = ("--from", first, "--k=2", "--max-cost=1.1")

    dry = run_json(*model.words("second", *flags, "--dry-run"))
    assert (dry["take_over"], dry["regrade"], dry["run"]) == (2, 1, 5)
    assert dry["cost_usd"] == pytest.approx(1) and not first.with_name("second").exists()

    said = run(*model.words("second", *flags)).out
    second = first.with_name("second")
    assert model.attempts() == {"same": 1, "mended": 1, "solved": 1, "reworded": 2}
    assert "Cost: $1.6000, of which $1.0000 in this run" in said and contents(first) == before
    assert all(both == [1, 1] for both in rewards(second).values())
    taken, own = details(second, "mended")["attempts"]
    assert (taken["origin"], own["origin"]) == ({"run": str(first), "attempt": 1}, None)
    [entry, *_] = json.loads((second / "report.json").read_text())["tasks"]
    assert [trial.get("taken_from") for trial in entry["trials"]] == ["first", None]
    assert [verdict["reward"] for verdict in taken["verdicts"]] == [0, 1]

    shutil.rmtree(first)
    shutil.rmtree(second / "trials/same/attempt-2")
    assert run_json("resume", second)["evaluated"] == 8 and model.attempts() == {"same": 1}
    assert "COMPARABLE" in run("compare", second, second).out


def test_a_task_that_no_attempt_can_be_regraded_at_is_run_again(model):
    def evaluate(name, test, *flags):
        files = {f"steps/{step}/instruction.md": "Do it." for step in "ab"}
        tables = '[[steps]]\nname = "a"\n[[steps]]\nname = "b"'
        harbor_task(Path("task"), test=test, tables=tables, files=files)
        agent = ("command", "--harness-params", json.dumps({"command": SOLVE}))
        return run_json("eval", "task", *agent, "--env=native", "--run-id", name, *flags)

    first = evaluate("first", BROKEN)
    second = evaluate("second", ANSWERED, "--from", first["run_dir"])
    [attempt] = details(Path(second["run_dir"]), "task")["attempts"]
    assert (first["accuracy"], attempt["reward"], attempt["origin"]) == (0, 1, None)


def test_attempts_are_taken_in_their_order_and_each_only_once(model):
    write_task("a")
    model.work["a"] = ["true", Status(504), SOLVE, "true"]
    first = model.evaluate("first", "--k=3", "--max-retries=0", expect=1)
    model.attempts()
    # The third had a verdict, but the second's place is not given to it.
    lower = model.evaluate("lower", "--k=2", "--from", first)
    assert (rewards(lower), model.attempts()) == ({"a": [0, 0]}, {"a": 1})
    assert len(details(lower, "a")["attempts"][1]["tries"]) == 2

    later = model.evaluate("later")
    model.attempts()
    pooled = model.evaluate("pooled", "--k=4", *(f"--from={one}" for one in (later, lower, first)))
    assert (rewards(pooled), model.attempts()) == ({"a": [0, 0, 1, 1]}, {})
    origins = [Path(one["origin"]["run"]).name for one in details(pooled, "a")["attempts"]]
    assert origins == ["first", "lower", "first", "later"]


@pytest.mark.slow
def test_an_attempt_with_damaged_files_is_replayed_and_with_no_log_either_has_no_verdict(model):
    for name in ("damaged", "lost"):
        write_task(name, test=BROKEN)
    first = model.evaluate("first", "--k=2")
    (first / "trials/lost/attempt-2/try-1/events.jsonl").write_text("")
    for name in ("damaged", "lost"):
        (first / f"trials/{name}/attempt-2/try-1/changes.tar.gz").write_text("?")
        write_task(name)
    model.attempts()
    said = run(*model.words("second", "--k=2", "--from", first), expect=1).err
    second = first.with_name("second")
    assert model.attempts() == {} and "--from-same-tests" in said
    assert rewards(second) == {"damaged": [1, 1], "lost": [1, None]}
    assert run_json("resume", second, expect=1)["evaluated"] == 3

    # Which tasks run again does not depend on which attempts could be regraded.
    whole = model.evaluate("whole", "--k=2", "--from", second, "--from-same-tests")
    assert model.attempts() == {"damaged": 2, "lost": 2}
    assert rewards(whole) == {"damaged": [1, 1], "lost": [1, 1]}


@pytest.mark.slow
def test_an_agent_that_broke_its_sandbox_stays_failed(model):
    limited = 'network_mode = "no-network"\nworkdir = "/app"\nstorage_mb = 5'
    write_task("a", test=BROKEN, environment=limited)
    model.work["a"] = [f"{SOLVE}; head -c 30000000 /dev/urandom > big; sleep 20"]
    first = model.evaluate("first")
    assert details(first, "a")["attempts"][0]["fault"]["party"] == "agent" and model.attempts()
    write_task("a", environment=limited)
    [attempt] = details(model.evaluate("second", "--from", first), "a")["attempts"]
    assert (attempt["correct"], attempt["fault"]["party"], model.attempts()) == (False, "agent", {})


def test_a_regrading_that_is_cut_off_gives_no_old_verdict_and_resumes(model, monkeypatch):
    async def fails(*_):
        raise Fault(Party.HARNESS, "The disk is full.")

    write_task("a", test=reward_if("true"))
    model.work["a"] = ["true"]
    first = model.evaluate("first")
    write_task("a", test=ANSWERED)
    with monkeypatch.context() as outage:
        outage.setattr(files._Restorer, "_restore", fails)
        second = model.evaluate("second", "--from", first, expect=1)
    assert rewards(second) == {"a": [None]}
    run("resume", second)
    assert (rewards(second), model.attempts()) == ({"a": [0]}, {"a": 1})


@pytest.mark.slow
def test_only_a_setting_that_the_agent_meets_makes_it_run_again(model):
    write_task("a")
    first = model.evaluate("first")

    def forecast(*flags):
        said = run(*model.words("x", "--from", first, "--dry-run", "--json", *flags))
        [done] = (name for name in ("take_over", "regrade", "run") if json.loads(said.out)[name])
        return done, said.err + str(json.loads(said.out)["tasks"][0]["why"])

    other_prices = '--model-params={"prices": {"input": 1, "output": 1}}'
    for flags, expected, cause in [
        ([other_prices, "--env=native", "--max-retries=9"], "take_over", ""),
        (["--from-same-tests"], "take_over", ""),
        (["--verifier-timeout=5"], "regrade", ""),
        (["--verifier-timeout=5", "--from-same-tests"], "run", "its tests have changed"),
        (["--override-memory-mb=99"], "run", "differs in override_memory_mb."),
        (['--model-params={"temperature": 1}'], "run", "differs in model_params.temperature."),
        (["--max-turns=3"], "run", "differs in harness_params.max_turns."),
    ]:
        done, said = forecast(*flags)
        assert done == expected and cause in said, flags
    record = first / "trials/a/attempt-1/try-1/result.json"
    stored = json.loads(record.read_text())
    for key, cause in [("image", "its image has changed"), ("backend", "it ran on other")]:
        record.write_text(
            json.dumps(stored | {"conditions": stored["conditions"] | {key: "other"}})
        )
        assert forecast() == ("run", cause)


def test_a_model_at_another_address_is_another_model_unless_it_is_said_to_have_moved(model):
    write_task("a")
    first = model.evaluate("first")
    with CountingModel() as moved:
        said = run(*moved.words("second", "--from", first)).err
        assert moved.attempts() == {"a": 1} and f"it was {model.url}" in said
        assert "--from-any-address" in said
        moved.evaluate("both", "--k=2", "--from=results", "--from-any-address")
        assert moved.attempts() == {}


def test_the_agents_digest_covers_all_but_the_tests_and_holds_no_secret(tmp_path, monkeypatch):
    def digest(secret="first", is_reference=False, **changes):
        changes["tables"] = '[environment.env]\nA = "${A}"\n' + changes.get("tables", "")
        task = load_task(write_task("a", **changes), environ={"A": secret})
        return agent_digest(task, Redactor(passed={"A": secret}), is_reference=is_reference)

    monkeypatch.chdir(tmp_path)
    usual = digest()
    assert digest(test=BROKEN, solve="true", tables="[verifier]\ntimeout_sec = 9") == usual
    assert digest(secret="second") == usual
    assert digest(is_reference=True) != digest(is_reference=True, solve="true")
    for change in ("B = 'b'", "[agent]\ntimeout_sec = 9", "[agent]\nuser = 'ann'"):
        assert digest(tables=change) != usual
    assert digest(environment="memory_mb = 99") != digest(environment="")


def test_what_is_no_source_is_refused_with_the_cause(model):
    write_task("a")
    old = Path(__file__).parents[1] / "releases/0.1.0/run"
    for source, cause in [(old, "terminalbench 0.1.0"), ("tasks", "holds no run")]:
        assert cause in run(*model.words("x", "--from", source), expect=2).err
    assert not model.count and not Path("results").exists()


def test_the_library_takes_over_and_shards(model):
    for name in "ab":
        write_task(name)
    part = terminalbench.evaluate("tasks", shard="2/2")
    assert [trial.task_id for trial in part.trials] == ["b"]
    whole = terminalbench.evaluate("tasks", from_runs=[part.run_dir])
    assert [bool(whole.details(name)["attempts"][0]["origin"]) for name in "ab"] == [False, True]
