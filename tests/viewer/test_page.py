"""The viewer, in Chromium and Firefox."""

import json
import re
import shutil
import threading
from urllib.parse import urlsplit

import pytest
from playwright.sync_api import expect

from support.browsers import export, opened, served
from support.cli import evaluate, start, tbench, wait_until, with_model
from support.firefox import firefox
from support.images import BASE
from support.model_server import Answer, ModelServer, calls_then_finishes, json_reply
from support.tasks import ANSWERED, SOLVE, harbor_task

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def exported(run_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    tbench("view", run_dir, "--output=run.html", cwd=folder)
    return (folder / "run.html").as_uri()


def box(locator):
    return locator.bounding_box()


def test_from_the_score_to_the_cause_by_keyboard_with_no_network(browser, exported):
    with opened(browser, exported, offline=True) as page:
        expect(page.locator(".figures")).to_contain_text("75.0% (partial)3 of 4 with a verdict")
        expect(page.locator(".figures")).to_contain_text("2 verifier")
        page.keyboard.press("/")
        page.keyboard.type("test_value")
        expect(page.get_by_role("status")).to_have_text("1 of 6 trials")
        for key in ("ArrowDown", "ArrowRight", "Enter"):
            page.keyboard.press(key)

        expect(page.locator(".finding").first).to_have_text("failed: test_value")
        expect(page.locator(".tests li")).to_have_text(["✕test_value", "✓test_exists"])
        expect(page.locator(".instruction")).to_contain_text("<b>bold</b>")
        expect(page.locator(".turn").first).to_contain_text("thinking it over<img src=x")
        assert page.locator("main img, main b, main i").count() == 0
        edited = page.locator(".file", has_text="settings.ini")
        expect(edited.locator(".diff .deleted, .diff .added")).to_have_text(
            ["-name = old", "+name = new"]
        )
        expect(page.locator(".file", has_text="/etc/group")).to_contain_text("-ann:x:1000:")
        expect(page.locator(".bars").first).to_contain_text("Waiting for the model")

        page.keyboard.press("u")
        expect(page.get_by_role("searchbox")).to_have_value("test_value")


def test_the_replay_and_the_turns_follow_each_other_and_a_link_keeps_the_turn(browser, exported):
    with opened(browser, exported, offline=True) as page:
        page.get_by_label("edit, attempt 1").click()
        screen, current = page.locator(".player"), page.locator(".turn[aria-current]")
        expect(current).to_contain_text("Turn 4")
        page.get_by_role("button", name="Turn 1").click()
        expect(screen).to_contain_text("first-2")
        expect(screen).not_to_contain_text("second")
        page.keyboard.press("j")
        expect(screen).to_contain_text("second-4")
        expect(screen).not_to_contain_text("answer")
        page.reload()
        expect(current).to_contain_text("Turn 2")
        expect(screen).to_contain_text("second-4")

        bar = screen.locator(".ap-bar")
        bar.click(position={"x": bar.bounding_box()["width"] - 1, "y": 4})
        expect(current).not_to_contain_text("Turn 2")
        for key in "kkkj":
            page.keyboard.press(key)
        expect(current).to_contain_text("Turn 2")
        expect(screen).not_to_contain_text("answer")


def test_filters_and_replays_at_a_phones_width(browser, exported):
    with opened(browser, exported, viewport={"width": 400, "height": 800}) as page:
        for name, value, count in [
            ("outcome", "pass", 3), ("fault", "verifier", 2), ("category", "files", 2),
        ]:  # fmt: skip
            page.get_by_label(name, exact=True).select_option(value)
            expect(page.get_by_role("status")).to_have_text(f"{count} of 6 trials")
            page.get_by_label(name, exact=True).select_option("")
        page.get_by_text("Failures by cause").click()
        page.get_by_role("button", name="1 test: test_value").click()
        expect(page.get_by_role("status")).to_have_text("1 of 6 trials")
        page.get_by_label("edit, attempt 1").click()
        page.get_by_label("Compare with").select_option(label="Attempt 2: failed")
        expect(page.locator(".player .ap-term")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400
        # 160 columns, each at least 6 pixels wide, and controls that are all in sight.
        assert box(page.locator(".ap-term").first)["width"] >= 6 * 160
        assert box(page.locator(".ap-fullscreen-button").first)["x"] < 400


def test_two_attempts_are_in_step_and_a_link_keeps_the_turn_of_each(browser, exported):
    with opened(browser, exported) as page:
        page.get_by_label("edit, attempt 1").click()
        page.get_by_label("Compare with").select_option(label="Attempt 2: failed")
        expect(page.locator("h2.side")).to_have_text(["Attempt 1 passed", "Attempt 2 failed"])
        expect(page.locator(".turn[aria-current] > button")).to_contain_text(["Turn 3", "Turn 3"])
        page.get_by_role("button", name="Turn 1").first.click()
        page.get_by_role("button", name="Turn 2").last.click()
        page.reload()
        expect(page.locator(".turn[aria-current] > button")).to_contain_text(["Turn 1", "Turn 2"])
        expect(page.locator(".player")).to_contain_text(["first-2", "second-4"])
        expect(page.locator(".player").first).not_to_contain_text("second")
        parted = page.locator(".step", has_text="They part here, at turn 3").locator(".turn")
        expect(parted).to_contain_text(["echo 42", "echo 41"])
        assert box(parted.first)["y"] == box(parted.last)["y"]


def test_in_firefox(exported, tmp_path):
    with firefox(tmp_path) as window:
        window.send("Navigate", url=exported)
        window.click(".cause")
        window.expect("[role=status]", "1 of 6 trials")
        window.click(".row .cell.fail")
        window.expect(".player", "echo 41")
        window.click(".ap-term")
        window.press("kk")
        window.expect(".turn[aria-current]", "Turn 2")
        wait_until(lambda: "echo 41" not in window.texts(".player")[0], 30)
        window.click("optgroup option")
        window.expect(".parting", "turn 3")
        window.press("k")
        window.send("Refresh")
        window.expect(".turn[aria-current]", "Turn 2", "Turn 2")
        window.expect(".player", "second-4", "second-4")
        window.press("u")
        window.expect("[role=status]", "6 of 6 trials")
        window.press("/plain")
        window.expect("[role=status]", "2 of 6 trials")


def test_a_run_is_followed_as_it_goes_and_nothing_moves(native_image, browser, tmp_path):
    harbor_task(tmp_path / "task")
    (tmp_path / "results").mkdir()
    gates = {3: threading.Event(), 4: threading.Event()}

    def script(messages):
        turn = 1 + len(messages) // 2
        if turn in gates:
            gates[turn].wait(120)
        keys = f"seq 50; {SOLVE}; touch /logs/verifier/reward.txt; echo end-$(({turn}))\n"
        return json_reply(keys, done=turn > 2, duration=0.2)

    with (
        ModelServer(script) as server,
        served(tmp_path / "results") as address,
        opened(browser, address, viewport={"width": 1200, "height": 500}) as page,
        start("eval", "task", *with_model(server), cwd=tmp_path),
    ):
        try:
            page.get_by_role("link", name="terminus2").click()
            grid = page.context.new_page()
            grid.goto(page.url)
            grid.get_by_role("searchbox").press_sequentially("ta")
            page.get_by_label("task, attempt 1: running").click()
            expect(page.locator(".player")).to_contain_text("end-2")
            expect(page.locator("main")).to_contain_text("recorded when the agent stops")

            follower = page.context.new_page()
            follower.goto(page.url)
            follower.get_by_role("button", name="Follow the newest turn").click()

            first = page.get_by_role("button", name="Turn 1")
            first.click()
            page.locator(".turns").evaluate("list => { list.scrollTop = 20; scrollTo(0, 300) }")
            before = box(first)
            gates[3].set()
            expect(page.locator(".player .ap-marker")).to_have_count(3)
            gates[4].set()
            expect(page.locator("h2.side")).to_have_text("Attempt 1 passed")
        finally:
            for gate in gates.values():
                gate.set()
        expect(first).to_be_focused()
        assert box(first) == pytest.approx(before, abs=1)
        expect(page.locator(".turn[aria-current]")).to_contain_text("Turn 1")
        expect(page.locator(".player")).to_contain_text("end-1")
        expect(page.locator(".player")).not_to_contain_text("end-2")

        expect(follower.locator(".turn[aria-current]")).to_contain_text("Turn 4")
        expect(follower.locator(".player")).to_contain_text("end-4")
        expect(grid.locator("h1")).not_to_contain_text("running")
        grid.keyboard.type("sk")
        expect(grid.get_by_role("searchbox")).to_have_value("task")
        grid.get_by_label("flag", exact=True).select_option("reward-planted")
        expect(grid.locator(".row .cell.pass.flagged")).to_have_count(1)


def test_an_open_page_follows_a_restart_a_regrade_and_a_removal(browser, run_dir, tmp_path):
    run = shutil.copytree(run_dir, tmp_path / "results/x")
    tasks = shutil.copytree(run_dir.parents[3] / "tasks", tmp_path / "tasks")
    (tasks / "=1+1/tests/test.sh").write_text(f"#!/bin/bash\n{ANSWERED}")
    with opened(browser, "about:blank") as page:
        with served(run.parent) as address:
            page.goto(address)
            page.get_by_label("=1+1, attempt 1").click()
            expect(page.locator("h2.side")).to_have_text("Attempt 1 no verdict")
        tbench("regrade", run, "--tasks", tasks, cwd=tmp_path)
        expect(page.locator("nav.offline")).to_be_visible()
        with served(run.parent, urlsplit(address).port):
            expect(page.locator("h2.side")).to_have_text("Attempt 1 passed")
            here = page.url
            page.goto(f"{here}&beside=2&from=gone")
            expect(page.get_by_role("alert")).to_contain_text("The run gone is not here")
            page.go_back()
            expect(page.locator(".player")).to_contain_text("answer")
            shutil.rmtree(run)
            expect(page.get_by_role("alert")).to_contain_text("is not here")


def test_what_is_partial_or_unknown_is_shown_as_such(browser, run_dir, rough_run, tmp_path):
    cut = shutil.copytree(run_dir, tmp_path / "cut")
    for name in ("result.json", "changes.json"):
        (cut / "trials/edit/attempt-2/try-1" / name).unlink()
    with opened(browser, export(tmp_path, cut, rough_run)) as page:
        row = page.locator("tr", has_text="cut")
        expect(row).to_contain_text(re.compile(r"100.0% \(partial\).*5 of 6incomplete"))
        expect(row.locator("strong")).to_have_count(0)
        row.get_by_role("link").click()
        expect(page.locator(".figures")).to_contain_text("across 2 tasks")
        expect(page.locator(".passes")).to_have_text(["–", "1/1", "2/2"])  # noqa: RUF001
        page.get_by_label("edit, attempt 2: interrupted").click()
        expect(page.locator("main")).to_contain_text("Files changedThey were not recorded.")

        page.get_by_role("link", name="Runs").click()
        page.locator("tr", has_text="rough").get_by_role("link").click()
        for figure in ("Reward above 050.0%", "Mean reward0.25of 2", "Mean of style0.25of 1"):
            expect(page.locator(".figures")).to_contain_text(figure)
        page.get_by_label("late, attempt 1").click()
        expect(page.locator(".turn")).to_contain_text(
            re.compile(r"1[1-9]\.\d s · the time ran out")
        )
        page.go_back()
        page.get_by_label("half, attempt 1").click()
        expect(page.locator("main")).to_contain_text("Tests: 1 skipped, 1 passed")
        expect(page.locator(".file").first).to_contain_text("/app/z/conftest.pyflagged")
        expect(page.locator(".file").first).to_contain_text("+# hook")


def test_among_many_runs_an_attempt_is_offered_its_own_first(browser, run_dir, tmp_path):
    for number in range(22):
        shutil.copytree(run_dir, tmp_path / f"results/r{number:02}")
    with served(tmp_path / "results") as address, opened(browser, address) as page:
        page.locator("tr", has_text="r00").get_by_role("link").click()
        page.get_by_label("edit, attempt 1").click()
        expect(page.locator("optgroup")).to_have_count(22)
        expect(page.locator("optgroup").first).to_have_text("Attempt 2: failed")


def test_of_10000_trials_only_some_are_drawn_and_going_back_keeps_the_place(
    browser, run_dir, tmp_path
):
    large = shutil.copytree(run_dir, tmp_path / "large")
    plan = json.loads((large / "run.json").read_text())
    plan["tasks"] += [plan["tasks"][0] | {"id": f"more-{n}"} for n in range(4997)]
    (large / "run.json").write_text(json.dumps(plan))
    with served(large) as address, opened(browser, address) as page:
        expect(page.get_by_role("status")).to_have_text("10,000 of 10,000 trials")
        expect(page.locator(".row")).to_have_count(150)
        page.keyboard.press("End")
        expect(page.locator(".row")).to_have_count(300)
        cell = page.get_by_label("more-200, attempt 1")
        cell.scroll_into_view_if_needed()
        before = box(cell)
        cell.click()
        expect(page.locator("h2.side")).to_have_text("Attempt 1 not run")
        page.go_back()
        expect(cell).to_be_focused()
        assert box(cell) == before
        page.reload()
        expect(cell).to_be_focused()
        assert box(cell) == before
        page.get_by_role("searchbox").fill("more-4996")
        expect(page.locator(".row")).to_have_count(1)


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("harness", "tool", "field", "more"),
    [
        ("codex", "exec_command", "cmd", {"workdir": "/app"}),
        ("claude_code", "Bash", "command", {"description": "Count"}),
        ("tools", "bash", "command", {}),
    ],
)
def test_the_turns_of_agents_that_call_tools(
    native_image, browser, tmp_path, harness, tool, field, more
):
    def commands(*lines):
        return tuple((tool, {field: line, **more}) for line in lines)

    first = Answer("Counting.", "A thought.", calls=commands("echo one-$((1))\necho two-$((2))"))
    second = Answer("", calls=commands("echo left-$((3))", "echo right-$((4))"))
    with ModelServer(calls_then_finishes(first, second)) as server:
        flags = ("--task=hello-file", "--image", BASE, "--model-base-url", server.url)
        run = evaluate("demo", harness, "scripted", *flags, cwd=tmp_path)["run_dir"]
    with opened(browser, export(tmp_path, run)) as page:
        page.get_by_label("hello-file, attempt 1").click()
        turns = page.locator(".turn")
        expect(turns).to_contain_text(["A thought.Counting.", "left-3", "Done."])
        assert "echo one-$((1))\necho two-$((2))" in turns.first.locator(".keys").inner_text()
        expect(turns.nth(1).locator("pre")).to_contain_text(
            ["left-$", "left-3", "right-$", "right-4"]
        )
        page.keyboard.press("k")
        page.keyboard.press("k")
        expect(turns.first).to_have_attribute("aria-current", "step")
        if harness == "tools":
            expect(page.locator(".player")).to_contain_text("two-2")
            expect(page.locator(".player")).not_to_contain_text("left-3")
        else:  # Theirs is a stream of JSON.
            expect(page.locator(".player")).to_be_hidden()
            page.get_by_text("What the agent's program printed").click()
            expect(page.locator(".player")).to_contain_text('"type"')
