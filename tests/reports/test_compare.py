"""These tests run `tbench compare` on reports of agents and of emulators."""

import json
import re
import tempfile
from pathlib import Path

import pytest

from support.cli import tbench
from support.reports import agent_run, edited, emulator_run, save
from terminalbench.reports.values import known, unknown

HOSTILE = "<img src=x onerror=alert(1)>|[a](http://b)`*"


@pytest.fixture
def compare(tmp_path):
    def compare(*reports, flags=(), expect=0):
        paths = [save(tmp_path, f"r{number}", report) for number, report in enumerate(reports)]
        return tbench("compare", *paths, *flags, cwd=tmp_path, expect=expect)

    return compare


def as_json(compare, *reports, flags=(), **options):
    return json.loads(compare(*reports, flags=["--format=json", *flags], **options).stdout)


def test_a_real_gap_is_told_from_noise(compare):
    base = agent_run("P " * 20 + "F " * 40, model="base")
    near = agent_run("F " * 2 + "P " * 21 + "F " * 37, model="near")
    far = agent_run("P " * 45 + "F " * 15, model="far")
    said = compare(base, near, far).stdout
    assert "near is within noise of base" in said and "far is ahead of base" in said
    small, large = as_json(compare, base, near, far)["differences"]
    assert (small["lost"], small["gained"]) == (["t0", "t1"], ["t20", "t21", "t22"])
    assert large["accuracy"]["difference"] == pytest.approx(25 / 60)
    assert small["accuracy"]["difference"] < small["accuracy"]["detectable"] < 25 / 60


@pytest.mark.parametrize(
    ("changes", "code"),
    [
        ({"/tasks/0/controls/backend": known("docker")}, 7),
        ({"/tasks/0/controls/backend": unknown("lost")}, 8),
        ({"/results/0/figures/passed": 3}, 4),
    ],
)
def test_no_value_is_shown_unless_every_pair_is_comparable(compare, tmp_path, changes, code):
    report = agent_run("P P F")
    reports = (report, report, edited(report, changes))
    for flags in ([], ["--format=html"]):
        refused = compare(*reports, flags=flags, expect=code)
        assert refused.stdout == "" and "66.7" not in refused.stderr and "r2.json" in refused.stderr
    assert not list(tmp_path.rglob("*.html"))
    assert "entries" not in as_json(compare, *reports, expect=code)


def test_common_tasks_are_compared_only_on_request_and_it_says_so(compare):
    reports = (agent_run("P F P"), agent_run("P P", model="other"))
    assert "--common-tasks" in compare(*reports, expect=7).stderr
    found = as_json(compare, *reports, flags=["--common-tasks"])
    assert found["left_out"] == ["t2"]
    assert [entry["figures"]["accuracy"] for entry in found["entries"]] == [0.5, 1]
    assert re.search("(?i)left out.*t2", compare(*reports, flags=["--common-tasks"]).stdout)


@pytest.mark.parametrize(
    ("old", "new", "threshold", "code"),
    [
        (agent_run("P P P P"), agent_run("P P P F"), 25, 0),
        (agent_run("P P P P"), agent_run("P P P F"), 24, 9),
        (agent_run("P P P P"), agent_run("P P P E"), 24, 9),
        (emulator_run("a", render=100), emulator_run("a", render=89), 10, 9),
        (emulator_run("a", scroll=100), emulator_run("a", scroll=89), 10, 0),
        (emulator_run("a", scroll=1.0), emulator_run("a", scroll=1.1), 10, 0),
    ],
)
def test_a_regression_has_an_exit_code_of_its_own(compare, old, new, threshold, code):
    said = compare(old, new, flags=["--threshold", threshold], expect=code).stdout
    assert ("No regression" in said) == (code == 0)


@pytest.mark.parametrize(
    ("old", "new", "code"),
    [
        ((100, 101, 102, 103), (70, 71, 72, 73), 9),
        ((100, 101, 102, 103), (70, 71, 72, 104), 0),
        ((100, 101, 102), (70, 71, 104), 9),
    ],
)
def test_with_four_runs_a_side_a_regression_must_be_significant(compare, tmp_path, old, new, code):
    latest = [save(tmp_path, f"new{rate}", emulator_run("a", render=rate)) for rate in new]
    earlier = [emulator_run("a", render=rate) for rate in old]
    found = as_json(compare, *earlier, flags=["--threshold=10%", "--latest", *latest], expect=code)
    assert len(found["regressions"]) == (code == 9)


def test_common_rows_are_compared_only_on_request(compare):
    reports = (emulator_run("a", render=1, scroll=1), emulator_run("b", render=2))
    assert "--common-rows" in compare(*reports, expect=7).stderr
    found = as_json(compare, *reports, flags=["--common-rows"])
    assert found["left_out"] == ["scroll.proxy (ms)"]
    assert [metric["metric"] for metric in found["metrics"]] == ["render.throughput"]


def test_a_file_is_replaced_wherever_it_lies_and_a_stream_is_not(compare):
    reports = (agent_run("P"), agent_run("F"))
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        output = Path(folder, "comparison.json")
        output.write_text("an earlier one")
        compare(*reports, flags=["--output", output])
        written = json.loads(output.read_text())
    assert written == as_json(compare, *reports, flags=["--output=/dev/stdout"])


def test_ranks_follow_each_metrics_direction_and_ties_share_one(compare):
    reports = [
        emulator_run(name, render=v, scroll=v, ceiling=v)
        for name, v in zip("abc", (10, 20, 20), strict=True)
    ]
    found = as_json(compare, *reports, flags=["--baseline=b"])
    values = {metric["metric"].partition(".")[0]: metric["values"] for metric in found["metrics"]}
    ranks = {name: [value["rank"] for value in row] for name, row in values.items()}
    assert ranks == {"render": [3, 1, 1], "scroll": [1, 2, 2], "pty": [None] * 3}
    assert (values["render"][0]["advantage"], values["scroll"][0]["advantage"]) == (0.5, 2)


def test_labels_stay_text_in_markdown(compare):
    said = compare(agent_run({HOSTILE: "P"}, model=HOSTILE), agent_run({HOSTILE: "F"})).stdout
    assert "onerror" in said and not re.search(r"<img|(?<!\\)[\[`]|&gt;\|", said)


def pages():
    samples = [[base + n % 5 for n in range(20)] for base in (40, 90)]
    return {
        "agents": [
            agent_run({HOSTILE: "PP", "b": "PF", "c": "FE"}, model=HOSTILE, category=str),
            agent_run({HOSTILE: "FF", "b": "PP", "c": "PP"}, cost=1, category=str),
        ],
        "emulators": [
            emulator_run(name, render=own, scroll=own[0], memory=own[0])
            for name, own in zip((HOSTILE, "kitty"), samples, strict=True)
        ],
    }


@pytest.mark.parametrize("kind", ["agents", "emulators"])
def test_the_page_in_a_browser(compare, tmp_path, browser, kind):
    compare(*pages()[kind], flags=["--output=page.html"])
    shades = {}
    for scheme, width in (("light", 1200), ("dark", 390)):
        page = browser.new_page(color_scheme=scheme, viewport={"width": width, "height": 800})
        requests = []
        page.on("request", requests.append)
        page.goto((tmp_path / "page.html").as_uri())
        assert len(requests) == 1 and page.locator("img, script, a").count() == 0
        text = page.inner_text("main")
        headings = ["Relative to", "Results at a glance", "Win tally"]
        headings += ["Accuracy against cost", "Task by task"] * (kind == "agents")
        assert all(words in text for words in [HOSTILE, *headings])
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        style = page.evaluate(
            "(s => [s.color, s.backgroundColor])(getComputedStyle(document.body))"
        )
        shades[scheme] = [sum(map(int, re.findall(r"\d+", colour)[:3])) for colour in style]
    assert shades["light"][1] - shades["light"][0] > 500 < shades["dark"][0] - shades["dark"][1]
