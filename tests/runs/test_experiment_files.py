"""An experiment's runs are interleaved, share a budget, resume as one, and keep their keys."""

import asyncio
import json
import re
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

from support.experiments import PRICED, CountingModel, contents, run, run_json, write_task
from terminalbench.core.errors import UsageError
from terminalbench.runs.config_files import ConfigFiles
from terminalbench.runs.interleave import Participant, interleave
from terminalbench.runs.series import choose_experiment, configure_series

KEY = "sk-made-up-0123456789"
A = {"model": "a", "model_base_url": "http://127.0.0.1:1/v1", "model_api_key": "${A}"}
B = {"model": "b", "model_base_url": "http://127.0.0.1:2/v1"}


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(document):
    Path("week.json").write_text(json.dumps(document))
    return Path("week.json")


def configs(document, words=(None, None, None), **flags):
    files = ConfigFiles([saved({"datasets": ["t"], "agents": ["tools"]} | document)])
    return [one for _, one in configure_series(choose_experiment(files, *words), files, [flags])]


@pytest.mark.slow
def test_it_shares_a_budget_resumes_as_one_and_grows(native_image, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    for name in "xy":
        write_task(name)
    with CountingModel(key=KEY) as first, CountingModel() as second:
        models = [
            {"model": "m", "model_base_url": first.url, "model_api_key": "${OPENAI_API_KEY}"},
            {"model": "m", "model_base_url": second.url},
        ]
        week = {"datasets": ["tasks"], "agents": ["tools"], "models": models, "run_id": "w"}
        week |= {"model_params": PRICED, "task_concurrency": 1, "max_cost": 0.39}

        def attempts():
            return first.attempts(), second.attempts()

        cut = run_json("eval", "--config", saved(week), expect=1)
        assert attempts() == ({"x": 1}, {"x": 1}) and cut["comparison"] is None
        for what in (cut["experiment"], cut["runs"][1]["run_dir"]):
            assert "has cost $0.4," in run("resume", what, expect=1).err
        said = run("resume", cut["experiment"], "--model-api-key=k", expect=2).err
        assert "several" in said and attempts() == ({}, {})
        done = run_json("resume", cut["experiment"], "--max-cost=5")
        assert attempts() == ({"y": 1}, {"y": 1}) and done["comparison"]["status"] == "COMPARABLE"

        week |= {"max_cost": 5, "agents": ["tools", "nop"]}
        assert len(run_json("eval", "--config", saved(week))["runs"]) == 3
        assert attempts() == ({}, {})
        said = run("eval", "--config", "week.json", "--k=2", expect=2).err
        assert "--from results/experiments/w.json" in said

        more = ("eval", "--config", "week.json", "--k=2", "--run-id=v", "--from=results")
        assert "In all: 6 trials, for about $0.80." in run(*more, "--dry-run").out
        run(*more)
        assert attempts() == ({"x": 1, "y": 1}, {"x": 1, "y": 1})
        moved = week | {"models": [models[1] | {"model_base_url": B["model_base_url"]}]}
        said = run("eval", "--config", saved(moved), "--run-id=u", "--from=results", "--dry-run")
        assert "differs in model_base_url" in said.err
    assert {request.key for request in second.requests} == {"EMPTY"}
    assert not any(KEY.encode() in (data or b"") for data in contents("results").values())


def test_an_added_agent_does_not_rename_anothers_run(native_image):
    write_task("x")
    with CountingModel() as server:
        week = {"datasets": "tasks", "agents": ["tools"], "models": ["m"], "run_id": "w"}
        run("eval", "--config", saved(week | {"model_base_url": server.url}))
        week |= {"agents": ["tools", "terminus2"], "model_base_url": server.url}
        said = run("eval", "--config", saved(week), "--dry-run").out
    assert re.findall(r"Would run (\d)", said) == ["0", "1"]


def test_the_comparison_lets_vary_what_the_file_varies(native_image):
    write_task("x")
    week = {"datasets": ["tasks", {"tasks": "tasks", "override_memory_mb": 99}], "agents": ["nop"]}
    said = run("eval", "--config", saved(week))
    assert "override_memory_mb" in said.out and "NOT" not in said.err


def test_an_entry_wins_over_the_top_and_a_flag_over_both():
    week = {
        "k": 2,
        "model_params": {"temperature": 0, "top_p": 1},
        "datasets": ["t", {"tasks": "u", "k": 3}],
        "agents": ["oracle", "tools", {"harness": "terminus2", "max_turns": 5, "models": "b"}],
        "models": [A | {"model_params": {"temperature": 1}}, B],
    }
    found = configs(week)
    pairs = [("oracle", None), ("tools", "a"), ("tools", "b"), ("terminus2", "b")]
    assert [(c.tasks, c.k, c.harness, c.model) for c in found] == [
        (*source, *pair) for source in [("t", 2), ("u", 3)] for pair in pairs
    ]
    assert found[1].model_params == {"temperature": 1, "top_p": 1}
    assert [c.harness_params for c in found[2:4]] == [{}, {"max_turns": 5}]
    [chosen] = configs(week, words=("u", "tools", "a"), k=9)
    assert (chosen.k, chosen.model_base_url) == (9, A["model_base_url"])


def test_a_key_at_the_top_goes_only_to_the_address_at_the_top():
    top = {"model_base_url": "http://127.0.0.1:3/v1", "model_api_key": "${TOP}"}
    hosted = {"model": "c", "model_base_url": "https://openrouter.ai/api/v1"}
    found = configs(top | {"models": [A, B, hosted, "d"]})
    assert [c.model_api_key for c in found] == ["${A}", "EMPTY", None, "${TOP}"]


def test_a_variable_for_one_model_does_not_draw_anothers_key(monkeypatch):
    week = {"models": ["local", {"model": "anthropic/b", "model_api_key": "${B}"}]}
    assert len(configs(week)) == 2
    monkeypatch.setenv("OPENAI_BASE_URL", B["model_base_url"])
    with pytest.raises(UsageError, match="key of anthropic/b would go"):
        configs(week)


@pytest.mark.parametrize(
    ("document", "flags", "cause"),
    [
        ({"models": [A, B]}, {"model_api_key": "${A}"}, "several servers"),
        ({"models": [A, B]}, {"model_base_url": "http://c/"}, "key of a would go"),
        ({"models": ["openai/a", "anthropic/b"], "model_api_key": "${A}"}, {}, "several servers"),
        (
            {
                "models": [{"model": "a", "model_api_key": "${A}"}, "b"],
                "model_base_url": "http://b",
            },
            {},
            "key of a would go",
        ),
        ({"models": [A | {"model_api_key": KEY}]}, {}, "must name a variable"),
        ({"agents": [{"harness": "tools", "model_api_key": "${A}"}]}, {}, "belongs to a model"),
        ({"models": [A | {"max_cost": 1}]}, {}, r"models\[0\]: max_cost holds for all runs"),
        ({"models": [A | {"base_url": "x"}]}, {}, "Did you mean 'model_base_url'"),
        ({"models": [{"name": "a"}]}, {}, r"week.json: models\[0\]: has no model"),
        ({"models": [A | {"model_base_url": None}]}, {}, "model_base_url is empty"),
        ({"models": [A, A]}, {}, "repeats an earlier entry"),
        ({"models": []}, {}, "from 1 to 100"),
        ({"tasks": "t"}, {}, "both datasets and tasks"),
        ({"agents": [{"harness": "tools", "models": ["c"]}], "models": [A]}, {}, "`models` lacks"),
    ],
)
def test_what_is_refused(document, flags, cause):
    with pytest.raises(UsageError, match=cause) as refusal:
        configs(document, **flags)
    assert KEY not in str(refusal.value)


async def test_runs_take_turns_within_their_limits():
    order, under_way, most = [], Counter(), Counter()

    def participant(name, pending, concurrency):
        async def work(slot, watcher):
            order.append(name)
            for key in (concurrency, "all"):
                under_way[key] += 1
                most[key] = max(most[key], under_way[key])
            await asyncio.sleep(0)
            under_way.subtract((concurrency, "all"))

        slots = iter([("task", number) for number in range(pending)])
        scheduler = SimpleNamespace(pending=pending, slots=lambda: slots, work=work)
        return Participant(scheduler, name, 4, concurrency)

    await interleave([participant("a", 4, 3), participant("b", 2, 3)], None)
    assert "".join(order) == "aaabab"
    await interleave([participant(*one) for one in [("c", 4, 1), ("d", 4, 1), ("e", 4, 3)]], None)
    assert (len(order), most[1], most["all"]) == (18, 1, 3)
