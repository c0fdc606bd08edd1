import json

from support.atif import atif_errors
from terminalbench.models.usage import Usage
from terminalbench.trial.trajectory import RecordedCall, Trajectory, bash_command

CALL = Usage(80, 20, 10, cost_usd=0.25, calls=1)


def of_a_model():
    trajectory = Trajectory("terminus2", "1", "m")
    trajectory.add_user("the task")
    trajectory.add_agent("one", [bash_command("ls\n", 1)], usage=CALL, reasoning="hmm")
    trajectory.observe("files")
    trajectory.charge(CALL)
    trajectory.add_system("summarised")
    trajectory.add_agent("two", [bash_command("a"), RecordedCall("mark_task_complete")], usage=CALL)
    trajectory.observe("screen")
    return trajectory


def of_an_oracle():
    trajectory = Trajectory("oracle", "1")
    trajectory.add_user("the task")
    trajectory.add_agent("", [bash_command("solve\n")], reasoning="needs a model")
    return trajectory


def of_odd_values():
    trajectory = Trajectory("a\ud800", "1", "m\udcff")
    trajectory.add_user("\0\udc80")
    call = RecordedCall("f", {"\ud800": [float("nan"), ("\udfff", float("inf"))]})
    trajectory.add_agent(
        "\ud83d", [call], usage=Usage(1, 1, 0, float("nan"), 1), reasoning="\ud83d"
    )
    trajectory.observe("\udc80 é")
    return trajectory


def test_harbor_accepts_every_kind_and_refuses_a_broken_one(tmp_path):
    kinds = [of_a_model(), of_an_oracle(), of_odd_values(), Trajectory("nop", "1")]
    broken = of_a_model().to_atif()
    del broken["steps"][0]
    *errors, control = atif_errors([*(kind.to_atif() for kind in kinds), broken], tmp_path)
    assert errors == [[]] * len(kinds)
    assert control


def test_totals_count_calls_that_are_not_turns():
    trajectory = of_a_model()
    assert (trajectory.turns, trajectory.usage.calls) == (2, 3)
    assert trajectory.to_atif()["final_metrics"] == {
        "total_prompt_tokens": 240,
        "total_completion_tokens": 60,
        "total_cached_tokens": 30,
        "total_cost_usd": 0.75,
        "total_steps": 4,
    }


def test_an_unknown_cost_is_left_out():
    trajectory = of_a_model()
    trajectory.charge(Usage(1, 1, cost_usd=None, calls=1))
    assert "total_cost_usd" not in trajectory.to_atif()["final_metrics"]


def test_a_result_names_its_call_only_when_there_was_one():
    steps = of_a_model().to_atif()["steps"]
    assert steps[1]["observation"] == {
        "results": [{"source_call_id": "call_0_1", "content": "files"}]
    }
    assert [call["tool_call_id"] for call in steps[3]["tool_calls"]] == ["call_1_1", "call_1_2"]
    assert steps[3]["observation"] == {"results": [{"content": "screen"}]}


def test_odd_values_still_make_strict_json():
    text = json.dumps(of_odd_values().to_atif(), allow_nan=False, ensure_ascii=False)
    assert "? é".encode() in text.encode()


def test_a_step_is_announced_before_its_commands_run_and_again_after():
    seen = []
    trajectory = Trajectory("a", "1", on_step=seen.append)
    trajectory.add_agent("one", [bash_command("ls\n")], usage=CALL)
    assert trajectory.usage == CALL
    trajectory.observe("files")
    assert [(step["step_id"], "observation" in step) for step in seen] == [(1, False), (1, True)]
