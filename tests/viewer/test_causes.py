"""Failures by cause, and the rewards beside the accuracy."""

import shutil
from pathlib import Path

import pytest

from support.cli import tbench
from terminalbench.reports.agent.breakdown import breakdown, cause_of
from terminalbench.reports.agent.build import missing_trial, trial_entry
from terminalbench.runs.run import write_outputs
from terminalbench.runs.store import RunStore

RELEASED = Path(__file__).parents[1] / "releases/0.1.0/run"


def trial(reward=0, notes=None, stop_reason="completed", **facts):
    return trial_entry(reward == 1, reward, stop_reason=stop_reason, **facts) | (notes or {})


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        (trial(0, {"failed_test": "test_a"}, reason="failed: test_a, test_b"), "test: test_a"),
        (trial(reason="FAIL the port: expected 1, got 2"), "test: the port"),
        (trial(reason="exit code 1: not ok 2 - it sorts"), "test: it sorts"),
        (trial(0.5, reason="Done in 3 s"), "tests: a partial reward"),
        (trial(reason="the tests did not end"), "tests: the tests did not end"),
        (trial(), "tests: no reason was recorded"),
        (trial(0, {"failed_test": "test_a"}, "timeout"), "agent stopped: timeout"),
        (trial(0, {"limits_hit": ["memory"]}, "shell_exited"), "limit: memory"),
        (trial(None, None, "error", fault=("agent", "It broke. See 12.")), "agent fault: It broke"),
        (trial(0, {"raw_reward": 1}, flags=["x: y"]), "flagged: its reward was taken away"),
        (trial(0, {"failed_test": "test_a"}, flags=["x: y"]), "test: test_a"),
    ],
)
def test_a_failure_has_one_cause(failure, cause):
    assert str(cause_of(failure)) == cause


def test_only_trials_with_a_verdict_count_and_a_crash_is_a_reward_of_0():
    crashed = trial(None, fault=("agent", "It broke."))
    late = trial(0.5, {"rewards": {"speed": 0.9}}, "timeout")
    found = breakdown(
        [
            {"id": "a", "trials": [trial(1, None, "timeout"), trial(0, None, "timeout")]},
            {"id": "b", "trials": [crashed, late, late, missing_trial()]},
            {"id": "c", "trials": [missing_trial()]},
        ]
    )
    assert found.reward == pytest.approx((2 / 5, 5)) and found.above_zero == 3
    assert found.named == {"speed": pytest.approx((0.6, 3))}
    assert found.failures == [
        ("agent stopped: timeout", 3, ["b", "a"]),
        ("agent fault: It broke", 1, ["b"]),
    ]
    assert breakdown([{"id": "c", "trials": [missing_trial()]}]) == (None, {}, 0, [])
    assert breakdown([{"id": "a", "trials": [trial(1e308)] * 2}]).reward == (1e308, 2)


def test_a_run_of_the_first_release_has_causes(tmp_path):
    run = shutil.copytree(RELEASED, tmp_path / "run")
    said = tbench("show", run, cwd=run).stdout
    assert "Mean reward: 0.5\n" in said and "above 0" not in said
    assert "1  test: [database] has the new host and port (edit-config)" in said
    write_outputs(RunStore.open(run))
    assert "has the new host and port | edit-config |" in (run / "summary.md").read_text()
