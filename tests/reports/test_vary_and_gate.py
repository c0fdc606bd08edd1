"""These tests compare runs that were meant to differ, and judge a change against a baseline."""

import re

import pytest

from support.reports import agent_run, edited, emulator_run, save
from terminalbench.core.errors import UsageError
from terminalbench.reports.agent.varied import MOVES
from terminalbench.reports.comparison.compare import NotComparable
from terminalbench.reports.comparison.compare import compare as compare_files
from terminalbench.reports.comparison.render import render, render_refusal
from terminalbench.reports.values import known, unknown
from terminalbench.runs.config import SETTINGS

HOSTILE = "<img src=x>|[a](http://b)`*\n# c"


@pytest.fixture
def compare(tmp_path):
    def compare(*reports, **options):
        paths = [save(tmp_path, f"r{number}", report) for number, report in enumerate(reports)]
        return compare_files(paths, **options)

    return compare


@pytest.fixture
def refusal(compare):
    def refusal(*reports, **options):
        with pytest.raises(NotComparable) as refused:
            compare(*reports, **options)
        return refused.value

    return refusal


def run(outcomes="P F", overrides=None, **controls):
    report = edited(agent_run(outcomes), {"/run/overrides": known(overrides or {})})
    for task in report["tasks"]:
        task["controls"] |= {name: known(value) for name, value in controls.items()}
    return report


def with_edits(report, *numbers):
    return edited(report, {f"/tasks/{n}/controls/digest": known("sha256:ff") for n in numbers})


LESS_MEMORY = {"cpus": 1, "memory_mb": 64}
SHORTER = {"agent": [9], "verifier": [900]}


@pytest.mark.parametrize(
    ("key", "other", "said"),
    [
        (
            "override_memory_mb",
            run("F F", {"override_memory_mb": 64}, resources=LESS_MEMORY),
            "is 64, against the default",
        ),
        ("agent_timeout", run("P P", {"agent_timeout": 9.0}, timeouts=SHORTER), "is 9, against"),
        ("allow_host", run("P P", {"allow_host": ["a"]}, network="allowlist a"), 'is ["a"]'),
        ("extra_instructions", run("P P", {"extra_instructions": ["Hurry."]}), 'is ["Hurry."]'),
        ("env", run(backend="docker"), 'is "docker", against "native"'),
        ("image", run(image="sha256:2f"), "differs on 2 tasks"),
    ],
)
def test_one_named_difference_is_allowed_and_named(compare, refusal, key, other, said):
    assert f"--vary {key}`" in str(refusal(run(), other))
    assert refusal(run(), other, vary=["override_cpus"]).exit_code == 7
    found = render(compare(run(), other, vary=key.replace("_", "-")), "brief")
    assert f"Varied: {key} {said}" in found and len(found.splitlines()) == 1


@pytest.mark.parametrize(
    ("other", "code"),
    [
        (run("P F", {"override_memory_mb": 64}, resources={"cpus": 2, "memory_mb": 64}), 7),
        (run("P F", resources=LESS_MEMORY), 7),
        (with_edits(run("P F", {"override_memory_mb": 64}, resources=LESS_MEMORY), 0), 7),
        (
            edited(
                run("P F", {"override_memory_mb": 64}),
                {"/tasks/0/controls/resources": unknown("lost")},
            ),
            8,
        ),
    ],
)
def test_nothing_else_is_allowed_with_it(refusal, other, code):
    assert refusal(run(), other, vary=["override_memory_mb"]).exit_code == code


def test_varying_the_flags_allows_no_other_way_of_counting(compare, refusal):
    keeps, fails, older = (
        edited(run(), {"/run/counting": known(f"a flagged trial {rule}")})
        for rule in ("keeps its reward; and more", "fails; and more", "fails")
    )
    assert "fail_flagged is true" in render(compare(keeps, fails, vary=["fail_flagged"]))
    assert refusal(keeps, older, vary=["fail_flagged"]).exit_code == 7


def test_what_was_varied_is_not_listed_as_held_equal(compare):
    one, other = ({"cpus": None, "memory_mb": memory} for memory in (2048, 64))
    reports = (run(resources=one), run("P F", {"override_memory_mb": 64}, resources=other))
    found = compare(*reports, vary=["override_memory_mb"])
    held = render(found).partition("What was held equal")[2]
    assert "no CPU limit" in held and "agent 900 s" in held and not re.search("null|memory", held)


@pytest.mark.parametrize(
    ("overrides", "said"),
    [
        ({}, "is the same in every run"),
        ({"override_memory_mb": 2048}, "changed no task's conditions"),
        ({"override_memory_mb": 64, "memory_mb": "not enforced as declared"}, "not enforced"),
    ],
)
def test_a_setting_that_did_nothing_is_pointed_out(compare, overrides, said):
    assert said in render(compare(run(), run("P P", overrides), vary=["override_memory_mb"]))


def test_bad_keys_and_options_are_refused(compare):
    assert {key.partition(".")[0] for key in MOVES} <= SETTINGS.keys()
    for options, said in [
        ({"vary": ["memory_mb"]}, "Did you mean 'override_memory_mb'"),
        ({"vary": ["digest"]}, "is no setting"),
        ({"beyond_noise": True}, "--threshold"),
        ({"threshold": float("nan")}, "--threshold"),
    ]:
        with pytest.raises(UsageError, match=said):
            compare(run(), run(), **options)
    with pytest.raises(UsageError, match="runs of agents"):
        compare(emulator_run("a", render=1), emulator_run("b", render=1), vary=["env"])


def test_differing_agent_parameters_always_show(compare):
    reports = (
        edited(run(), {"/subject/settings": {"model_params": {"seed": 1, **own}}})
        for own in ({}, {"temperature": 0.5})
    )
    said = render(compare(*reports))
    assert "model_params.temperature is 0.5, against the default" in said and "seed" not in said


def test_a_change_in_partial_rewards_shows(compare):
    old, new = (
        edited(agent_run("F " * 7), {f"/tasks/{n}/trials/0/reward": reward for n in range(7)})
        for reward in (0.9, 0.4)
    )
    assert re.search(r"Mean reward: -50\.0 .*p = 0\.016\), beyond noise", render(compare(old, new)))
    assert "Mean reward" not in render(compare(run(), run("F F")))


GATE = {"common": True, "threshold": 2}


def test_edited_added_and_removed_tasks_are_left_out_and_listed_as_text(compare):
    old = agent_run({HOSTILE: "P", "b": "P", "c": "P", "d": "P", "gone": "P", "broken": "E"})
    new = agent_run({HOSTILE: "F", "b": "P", "c": "P", "d": "P", "new": "F", "broken": "F"})
    found = compare(old, with_edits(new, 0), **GATE)
    reasons = {"edited": [HOSTILE], "added": ["new"], "removed": ["gone"], "no verdict": ["broken"]}
    assert found["left_out_by_reason"] == reasons and not found["regressions"]
    said = render(found)
    assert "Added: new. Removed: gone." in said and not re.search(r"<img|(?<!\\)[\[`]|\n# c", said)


@pytest.mark.parametrize(
    ("old", "new", "options", "said"),
    [
        ("P P P", with_edits(agent_run("P P P"), 0, 1), {}, "Only 1 of the baseline's 3"),
        ("P P P", with_edits(agent_run("P P P"), 0, 1, 2), {"min_shared": 0}, "Only 0"),
        ("P F F", with_edits(agent_run("F F F"), 0), {}, "not even failing them all"),
        ("P " * 5 + "F " * 9, agent_run("F " * 14), {"beyond_noise": True}, "needs six"),
        (
            "P P P",
            edited(agent_run("P P N"), {"/tasks/2/controls/image": unknown("x")}),
            {},
            "resume",
        ),
    ],
)
def test_the_gate_does_not_pass_when_it_could_not_have_failed(refusal, old, new, options, said):
    refused = refusal(agent_run(old), new, **GATE, **options)
    assert refused.exit_code == 8 and said in render_refusal(str(refused))


def test_a_change_cannot_pass_by_breaking_a_task(compare):
    [found] = compare(agent_run("P P P"), agent_run("P P E"), **GATE)["regressions"]
    assert found["name"] == "accuracy_all"


@pytest.mark.parametrize(
    ("worse", "threshold", "beyond_noise", "is_regression"),
    [(5, 2, False, True), (5, 2, True, False), (7, 2, True, True), (7, 12, True, False)],
)
def test_a_fall_may_have_to_be_beyond_noise(compare, worse, threshold, beyond_noise, is_regression):
    old, new = agent_run("PPP " * 20), agent_run("PPF " * worse + "PPP " * (20 - worse))
    found = compare(old, new, threshold=threshold, beyond_noise=beyond_noise)
    assert bool(found["regressions"]) is is_regression
