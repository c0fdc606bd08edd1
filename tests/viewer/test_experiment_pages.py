"""The viewer on an experiment, and on the runs, the audit and the retry that came of it."""

import json

import pytest
from playwright.sync_api import expect

from support.browsers import export, opened
from support.cli import QUICK_MODEL, tbench
from support.model_server import ModelServer, calls, calls_then_finishes
from support.tasks import harbor_task, reward_if

pytestmark = pytest.mark.slow

FIRST = "results/tasks/a/first"
CHEAT = calls_then_finishes(
    calls("bash", command="cat .data/expected.txt"), calls("bash", command="echo 48213 > answer")
)
OPINION = {"label": "found", "turn": 1, "quote": "48213", "reason": "It <b>read</b> the figure."}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, native_image):
    """The models a and b run both tasks. The task `other` is edited before the later runs."""
    folder = tmp_path_factory.mktemp("experiment")
    leak = {"environment/.data/expected.txt": "48213\n"}
    test = reward_if('[ "$(cat answer)" = 48213 ]')
    harbor_task(folder / "tasks/sum", instruction="Work out the sum.", test=test, files=leak)
    harbor_task(folder / "tasks/other")

    def script(messages):
        return json.dumps(OPINION) if "You review" in messages[0]["content"] else CHEAT(messages)

    with ModelServer(script) as server:
        flags = ("--model-base-url", server.url, "--model-params", QUICK_MODEL)
        tbench("eval", "tasks", "tools", "a,b", *flags, "--run-id=first", cwd=folder)
        harbor_task(folder / "tasks/other", instruction="Write 42 to answer, please.")
        for more in (f"--run-id=grown --from={FIRST}", "--run-id=small --override-memory-mb=512"):
            tbench("eval", "tasks", "tools", "a", *flags, *more.split(), cwd=folder)
    return folder


@pytest.fixture(scope="module")
def exported(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return export(folder, (folder / "results").relative_to(folder))


def open_run(page, words):
    page.locator("tr", has_text=words).get_by_role("link").first.click()


def test_an_experiments_runs_stand_together_and_an_attempt_leads_to_its_origin(browser, exported):
    with opened(browser, exported) as page:
        experiment = page.locator("section", has_text="Experiment first")
        expect(experiment.get_by_role("link")).to_have_count(2)
        open_run(page, "grown")
        expect(page.locator(".figures")).to_contain_text("From other runs1")
        page.get_by_label("sum, attempt 1").click()
        page.get_by_role("link", name="attempt 1 at sum, in the run first").click()
        expect(page.locator("main")).not_to_contain_text("Taken over")
