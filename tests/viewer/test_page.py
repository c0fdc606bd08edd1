"""The viewer, in Chromium."""

import http.client
import json
import shutil
import subprocess
import threading
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from support.cli import TBENCH, start, tbench, with_model
from support.model_server import ModelServer, json_reply
from support.tasks import SOLVE, harbor_task

expect.set_options(timeout=30_000)


@contextmanager
def opened(browser, address, **settings):
    page = browser.new_context(**settings).new_page()
    problems = []
    page.on("pageerror", problems.append)
    page.on("console", lambda said: said.type == "error" and problems.append(said.text))
    page.goto(address)
    yield page
    assert problems == [] and "hacked" not in page.title()
    page.close()


@contextmanager
def served(folder):
    with subprocess.Popen([*TBENCH, "view", folder, "--port=0"], stdout=subprocess.PIPE) as viewer:
        try:
            yield viewer.stdout.readline().decode().strip()
        finally:
            viewer.terminate()


@pytest.fixture(scope="module")
def exported(run_dir, tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    tbench("view", run_dir, "--output=run.html", cwd=folder)
    return (folder / "run.html").as_uri()


def test_from_the_score_to_the_cause_by_keyboard_with_no_network(browser, exported):
    with opened(browser, exported, offline=True) as page:
        expect(page.locator(".figures")).to_contain_text("75.0%3 of 4 with a verdict")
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
        with opened(browser, page.url) as shared:
            expect(shared.locator(".turn[aria-current]")).to_contain_text("Turn 2")

        bar = screen.locator(".ap-bar")
        bar.click(position={"x": bar.bounding_box()["width"] - 1, "y": 4})
        expect(current).not_to_contain_text("Turn 2")


def test_filters_and_two_attempts_side_by_side(browser, exported):
    with opened(browser, exported, viewport={"width": 400, "height": 800}) as page:
        for name, value, count in [
            ("outcome", "pass", 3), ("fault", "verifier", 2), ("category", "files", 2),
        ]:  # fmt: skip
            page.get_by_label(name, exact=True).select_option(value)
            expect(page.get_by_role("status")).to_have_text(f"{count} of 6 trials")
            page.get_by_label(name, exact=True).select_option("")
        page.get_by_label("edit, attempt 1").click()
        page.get_by_label("Compare with").select_option(label="Attempt 2: failed")
        expect(page.locator("h2.side")).to_have_text(["Attempt 1 passed", "Attempt 2 failed"])
        expect(page.locator(".player .ap-term")).to_have_count(2)
        assert page.evaluate("document.documentElement.scrollWidth") <= 400


def test_a_run_is_followed_as_it_goes(native_image, browser, tmp_path):
    harbor_task(tmp_path / "task")
    (tmp_path / "results").mkdir()
    allowed = threading.Event()

    def script(messages):
        if len(messages) > 1:
            allowed.wait(120)
        return json_reply(f"{SOLVE}; touch /logs/verifier/reward.txt\n", done=True, duration=0.3)

    with (
        ModelServer(script) as server,
        served(tmp_path / "results") as address,
        opened(browser, address) as page,
        start("eval", "task", *with_model(server), cwd=tmp_path),
    ):
        page.get_by_role("link", name="terminus2").click()
        page.get_by_label("task, attempt 1: running").click()
        expect(page.locator(".turn")).to_contain_text([SOLVE])
        allowed.set()
        expect(page.locator("h2.side")).to_have_text("Attempt 1 passed")
        page.keyboard.press("u")
        expect(page.locator("h1")).not_to_contain_text("running")
        page.get_by_label("flag", exact=True).select_option("reward-planted")
        expect(page.locator(".row .cell.pass.flagged")).to_have_count(1)


def test_of_10000_trials_only_a_screenful_is_drawn(browser, run_dir, tmp_path):
    large = shutil.copytree(run_dir, tmp_path / "large")
    plan = json.loads((large / "run.json").read_text())
    plan["tasks"] += [plan["tasks"][0] | {"id": f"more-{n}"} for n in range(4997)]
    (large / "run.json").write_text(json.dumps(plan))
    with served(large) as address, opened(browser, address) as page:
        expect(page.get_by_role("status")).to_have_text("10,000 of 10,000 trials")
        expect(page.locator(".row")).to_have_count(150)
        page.keyboard.press("End")
        expect(page.locator(".row")).to_have_count(300)
        page.get_by_role("searchbox").fill("more-4996")
        expect(page.locator(".row")).to_have_count(1)


def test_the_server_gives_only_results_and_only_under_its_own_name(run_dir):
    def ask(path, host="localhost"):
        connection = http.client.HTTPConnection(address.split("/")[2])
        connection.request("GET", path, headers={"Host": host})
        reply = connection.getresponse()
        return reply.status, reply.read().decode()

    with served(run_dir) as address:
        key = json.loads(ask("/document?of=runs")[1])[0]["key"]
        assert ask("/run.json")[0] == ask("/../../etc/passwd")[0] == 404
        for task, attempt in (("../..", "1"), ("edit", "1/../attempt-2"), ("edit", "9")):
            assert ask(f"/document?of=trial&of={key}&of={task}&of={attempt}") == (200, "null")
        assert ask("/document?of=runs", host="elsewhere.example")[0] == 403
