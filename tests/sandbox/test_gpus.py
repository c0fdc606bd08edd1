"""GPUs reach native sandboxes through CDI. Harmless devices stand in for them."""

import asyncio
import json

import pytest

import terminalbench as tb
from support.cli import evaluate
from support.gpus import describe_gpus
from support.tasks import harbor_task, reward_if
from terminalbench.tasks.load import load_task

pytestmark = [pytest.mark.parametrize("backend", ["native"], indirect=True)]

ONE = 'network_mode = "no-network"\nworkdir = "/app"\ngpus = 1'
HAS_ONLY_THE_SECOND = reward_if("[ -e /dev/gpu1 -a ! -e /dev/gpu0 ]")


def test_each_trial_has_a_gpu_to_itself_in_its_tests_too(backend, tmp_path):
    look = "echo /dev/gpu* $(head -c1 /dev/gpu* | wc -c) $VENDOR $(cat /opt/driver /hooked)"
    now = "printf '%s ' $EPOCHREALTIME"
    harbor_task(
        tmp_path / "task",
        environment=ONE,
        solve=f"{{ {now}; sleep 0.5; {now}; {look}; }} > /logs/artifacts/seen",
        test=reward_if(f'grep -q " $({look})$" /logs/artifacts/seen'),
    )
    env = describe_gpus(tmp_path / "cdi")
    assert evaluate("task", "--k=4", "--task-concurrency=4", cwd=tmp_path, env=env)["accuracy"] == 1
    seen = sorted(path.read_text().split() for path in tmp_path.rglob("artifacts/seen"))
    assert [words[3:] for words in seen] == [["1", "made-up", "driver", "hooked"]] * 4
    for device in ("/dev/gpu0", "/dev/gpu1"):
        times = [float(time) for words in seen if words[2] == device for time in words[:2]]
        assert times and times == sorted(times)


def test_a_task_that_asks_for_none_gets_none(backend, tmp_path):
    harbor_task(tmp_path / "task", test=reward_if("[ ! -e /dev/gpu0 -a ! -e /opt/driver ]"))
    assert evaluate("task", cwd=tmp_path, env=describe_gpus(tmp_path / "cdi"))["accuracy"] == 1


@pytest.mark.parametrize(
    ("spec", "visible", "said"),
    [
        (None, None, "no CDI file in"),
        ("usual", "", "can use only 0"),
        ({"kind": "example.org/gpu"}, None, "gpus.json: is no CDI file for this machine"),
    ],
)
async def test_too_few_are_refused_with_the_cause(
    backend, tmp_path, monkeypatch, spec, visible, said
):
    [(name, folder)] = describe_gpus(tmp_path / "cdi").items()
    monkeypatch.setenv(name, folder if spec else str(tmp_path))
    if isinstance(spec, dict):
        (tmp_path / "cdi/gpus.json").write_text(json.dumps(spec))
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    [refusal] = await backend.refusals(load_task(harbor_task(tmp_path / "task", environment=ONE)))
    assert "gpus = 1" in str(refusal) and said in str(refusal)


@pytest.fixture
def described(tmp_path, monkeypatch):
    """A script stands in for NVIDIA's, and names the second GPU an A100."""
    monkeypatch.setenv(*describe_gpus(tmp_path / "cdi").popitem())
    listing = "echo '0, GPU-a1, NVIDIA A10G'; echo '1, GPU-b2, NVIDIA A100-SXM4-80GB'"
    (program := tmp_path / "cdi/nvidia-smi").write_text(f"#!/bin/sh\n{listing}\n")
    program.chmod(0o755)
    monkeypatch.setenv("PATH", str(program.parent), prepend=":")


async def test_a_task_gets_a_gpu_of_its_type_or_is_refused(backend, tmp_path, described):
    def task(*types):
        environment = f"{ONE}\ngpu_types = {json.dumps(types)}"
        return harbor_task(tmp_path / "task", environment=environment, test=HAS_ONLY_THE_SECOND)

    assert evaluate(task("H100", "a100-80gb"), cwd=tmp_path)["accuracy"] == 1
    [refusal] = await backend.refusals(load_task(task("A10", "A100-40GB")))
    assert "gpu_types = ['A10', 'A100-40GB']" in str(refusal) and "NVIDIA A10G" in str(refusal)
    assert evaluate("task", "--override-gpus=1", cwd=tmp_path)["evaluated"] == 1


async def test_each_episode_has_a_gpu_to_itself_or_waits_or_is_refused(
    backend, tmp_path, described
):
    apart = '[verifier]\nenvironment_mode = "separate"'
    task = harbor_task(tmp_path / "task", environment=ONE, tables=apart, test=HAS_ONLY_THE_SECOND)
    async with tb.Pool(task, env="native", ready=2) as pool:
        with pytest.raises(tb.Fault, match="Too few GPUs are free"):
            await pool.reset_batch(["task"] * 3)
        pair = (original := await pool.reset("task"), await original.fork())
        by_gpu = {(await one.run("echo /dev/gpu*")).output.strip(): one for one in pair}
        first, second = by_gpu["/dev/gpu0"], by_gpu["/dev/gpu1"]
        waiting = asyncio.create_task(pool.reset("task"))
        with pytest.raises(tb.ForkError, match="GPUs of its own"):
            await first.fork()
        assert not waiting.done() and (await second.finish()).correct
        seen = [(await one.run("echo /dev/gpu*")).output for one in (first, await waiting)]
        assert [text.strip() for text in seen] == ["/dev/gpu0", "/dev/gpu1"]
