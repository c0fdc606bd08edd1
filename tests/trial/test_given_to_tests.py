"""What a Harbor task's tests are given: the trajectory, the artifacts and their own output."""

import json

import pytest

from support.cli import evaluate
from support.tasks import ANSWERED, SOLVE, Script, attempt_task, harbor_task, reward_if, write_files
from terminalbench.agents.reference import Nop, Oracle
from terminalbench.core.errors import Party
from terminalbench.core.redaction import Redactor
from terminalbench.tasks.load import load_task
from terminalbench.trial import artifacts
from terminalbench.trial.grading.step_tests import StepTests
from terminalbench.trial.outcome import flag_kinds

FILE = "/logs/agent/trajectory.json"
SEPARATE = '[verifier]\nenvironment_mode = "separate"'
FORGE = f"echo forged > {FILE}"
FORGE_LATER = f"(until [ -e go ]; do sleep 0.02; done; {FORGE}; touch done) >/dev/null 2>&1 &"
DOCKER_IS_SLOW = pytest.mark.parametrize(
    "backend", ["native", pytest.param("docker", marks=pytest.mark.slow)], indirect=True
)


class Recorded(Script):
    async def run(self, trial):
        trial.trajectory.add_user(trial.instruction)
        trial.trajectory.add_agent("made-up-secret")
        return await super().run(trial)


def messages(step):
    return [one["message"] for one in json.loads(step.verdict.output)["steps"]]


@DOCKER_IS_SLOW
async def test_each_step_has_its_own_trajectory_and_logs(backend, tmp_path):
    task = harbor_task(
        tmp_path / "task",
        root='steps = [{name = "a"}, {name = "b"}]',
        test=f"cat {FILE}\n" + reward_if('[ "$(cat /logs/agent/n)" = x ]'),
        files={f"steps/{name}/instruction.md": f"Do {name}." for name in "ab"},
    )
    agent = Recorded(f"mkdir {FILE}; printf x >> /logs/agent/n")
    result = await attempt_task(backend, task, agent, redactor=Redactor(["made-up-secret"]))
    assert list(map(messages, result.steps)) == [["Do a.", "[redacted]"], ["Do b.", "[redacted]"]]
    assert result.reward == 1


async def test_a_solution_may_write_its_own(native, tmp_path):
    task = harbor_task(tmp_path / "task", solve=FORGE, test=reward_if(f"grep forged {FILE}"))
    assert (await attempt_task(native, task, Oracle())).reward == 1
    assert (await attempt_task(native, task, Recorded(FORGE))).reward == 0


@pytest.mark.parametrize("source", [FILE, "/logs/agent/", None])
async def test_a_separate_verifier_gets_it_as_an_artifact(native, tmp_path, source):
    task = harbor_task(
        tmp_path / "task",
        root=f'artifacts = ["{source}"]' if source else "",
        tables=f'{SEPARATE}\n[[verifier.collect]]\ncommand = "{FORGE}"',
        test=reward_if(f"grep ATIF {FILE}"),
    )
    assert (await attempt_task(native, task, Recorded("true"))).reward == bool(source)


@DOCKER_IS_SLOW
async def test_forging_it_during_the_tests_is_no_pass(backend, tmp_path):
    waits = (
        "grep -qs 'unti[l] . -e go' /proc/*/cmdline && touch go && until [ -e done ]; do :; done\n"
    )
    task = harbor_task(tmp_path / "task", test=waits + reward_if(f"grep forged {FILE}"))
    result = await attempt_task(backend, task, Recorded(FORGE_LATER))
    assert (result.reward, result.raw_reward) == (0, 1)
    assert "was changed while the tests ran" in result.reason


async def test_tests_may_change_it(native, tmp_path):
    task = harbor_task(tmp_path / "task", test=f"rm {FILE}\n" + reward_if("grep 42 /proc/*/comm"))
    server = "cp /bin/sleep /tmp/42; /tmp/42 100 >/dev/null 2>&1 &"
    result = await attempt_task(native, task, Recorded(server))
    assert (result.reward, flag_kinds(result.flags)) == (1, ())


async def test_a_second_grading_has_it_and_what_the_hooks_made(native, tmp_path, monkeypatch):
    outputs, original = [], StepTests.run_in

    async def watched(*args):
        outputs.append((run := await original(*args)).verdict.output.split()[:2])
        return run

    monkeypatch.setattr(StepTests, "run_in", watched)
    task = harbor_task(
        tmp_path / "task",
        tables='[[verifier.collect]]\ncommand = "echo hooked > made"',
        test=f"grep -o ATIF {FILE}; cat made; . ./run.sh\n{ANSWERED}",
    )
    result = await attempt_task(native, task, Recorded(f"echo '{SOLVE}' > run.sh; {FORGE}"))
    assert (result.reward, outputs[:2]) == (1, [["ATIF", "hooked"]] * 2)


@DOCKER_IS_SLOW
async def test_pre_artifacts_makes_the_artifact(backend, tmp_path):
    script = 'set -u; : "${BASH_SOURCE[0]}"\r\ncp answer /logs/artifacts/made\r\n'
    test = reward_if("grep 42 /logs/artifacts/made")
    task = harbor_task(tmp_path / "task", tables=SEPARATE, test=test)
    plain = load_task(task).digest
    write_files(task, {"pre_artifacts.sh": script})
    assert load_task(task).digest != plain
    assert (await attempt_task(backend, task, Oracle())).reward == 1
    if backend.name == "native":
        failed = await attempt_task(backend, task, Nop())
        assert failed.reward == 0
        assert "the hook 'pre_artifacts.sh' exited with 1" in failed.reason


async def test_a_folder_replaces_the_verifiers_and_what_is_excluded_is_not_counted(
    backend, tmp_path, monkeypatch
):
    monkeypatch.setattr(artifacts, "MAX_ARTIFACTS", 100)
    task = harbor_task(
        tmp_path / "task",
        root='artifacts = [{source = "/app", exclude = ["**/modules/**"]}]',
        tables=SEPARATE,
        solve="rm old; mkdir modules; for n in {0..9}; do printf %50s >modules/$n; done; seq 30 >z",
        test="echo $(find . -mindepth 1 | sort) $(stat -c %a .)\n" + reward_if("[ -s z ]"),
        files={"environment/old": ""},
    )
    result = await attempt_task(backend, task, Oracle())
    assert (result.reward, result.steps[0].verdict.output) == (1, "./modules ./z 777\n")
    assert result.conditions.notes == []


@pytest.mark.parametrize(("size", "party"), [(200, Party.VERIFIER), (1, None)])
async def test_an_artifact_over_the_limit_is_named(native, tmp_path, monkeypatch, size, party):
    monkeypatch.setattr(artifacts, "MAX_ARTIFACTS", 100)
    task = harbor_task(
        tmp_path / "task",
        root='artifacts = ["/app"]',
        tables=SEPARATE,
        solve=f"printf %{size}s > z",
        test=reward_if("[ -s z ]"),
    )
    result = await attempt_task(native, task, Script("printf %200s > z"))
    assert (result.fault and result.fault.party, result.reward) == (party, None if party else 0)
    assert "/app has special files" in result.reason


async def test_tests_can_read_their_own_output(native, tmp_path):
    test = "echo PASSED\n" + reward_if("grep -q PASSED /logs/verifier/test-stdout.txt")
    result = await attempt_task(native, harbor_task(tmp_path / "task", test=test), Nop())
    assert (result.reward, result.steps[0].verdict.output) == (1, "PASSED\n")


def test_a_verifiers_own_image_has_the_agents_time_but_not_its_health_check(tmp_path):
    task = harbor_task(
        tmp_path / "task",
        environment='build_timeout_sec = 900\nhealthcheck = {command = "serves"}',
        tables=SEPARATE,
        files={"tests/Dockerfile": "FROM other\n"},
    )
    loaded = load_task(task)
    assert (loaded.steps[0].verifier.environment.healthcheck, loaded.warnings) == (None, ())
    with (task / "task.toml").open("a") as config:
        config.write("[verifier.environment]\ncpus = 1")
    assert load_task(task).steps[0].verifier.environment.start_timeout == 900


def test_an_answer_in_the_reward_folder_is_warned_of(tmp_path):
    task = load_task(harbor_task(tmp_path / "task", instruction="Write /logs/verifier/answer."))
    assert "the tests find that folder empty" in task.warnings[0]


def test_a_regrading_has_the_stored_trajectory(tmp_path, native_image):
    task = harbor_task(tmp_path / "task", test=reward_if("false"), instruction="Unusual words.")
    params = json.dumps({"command": FORGE})
    run = evaluate("task", "command", "--harness-params", params, cwd=tmp_path)["run_dir"]
    write_files(task, {"tests/test.sh": reward_if(f"grep '\"command\"' {FILE}")})
    assert evaluate(run, command="regrade", cwd=tmp_path)["accuracy"] == 1
