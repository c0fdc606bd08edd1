"""The viewer on an experiment, and on the runs, the audit and the retry that came of it."""

import json

import pytest
from playwright.sync_api import expect

from support.browsers import export, opened
from support.cli import QUICK_MODEL, tbench
from support.model_server import ModelServer, calls, calls_then_finishes
from support.tasks import harbor_task, reward_if
from terminalbench.runs.reading.conversations import conversations
from terminalbench.runs.store import RunStore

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
        tbench("audit", FIRST, "--model=judge", *flags, cwd=folder, expect=None)
        tbench("retry", FIRST, "sum", "--attempt=1", "--turn=1", "--run-id=again", cwd=folder)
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


def test_an_audit_leads_to_the_turn_and_an_opinion_is_marked(browser, exported):
    with opened(browser, exported) as page:
        open_run(page, "tools · atasks · first")
        expect(page.locator(".figures")).to_contain_text("1 suspect1 model-labelled as found")
        page.get_by_label("audit", exact=True).select_option("suspect")
        page.locator(".row .cell.flagged").click()
        finding, opinion = page.locator(".sign").first, page.locator(".sign").last
        expect(finding).to_contain_text("cat .data/expected.txt")
        expect(opinion).to_contain_text("model-labelled found, by judge: It <b>read</b>")
        finding.get_by_role("button", name="Go to turn 1").click()
        expect(page.locator(".turn[aria-current]")).to_contain_text("suspect")
        command = f"tbench retry {FIRST} sum --attempt 1 --turn 1"
        expect(page.locator(".command code")).to_have_text(command)


def test_a_refused_comparison_offers_to_vary_the_setting_and_leave_out_the_task(browser, exported):
    with opened(browser, exported) as page:
        open_run(page, "small")
        page.get_by_label("Compare with").select_option(label="tools · b (first)")
        expect(page.locator("h2")).to_have_text("NOT_COMPARABLE")
        expect(page.locator("main")).not_to_contain_text("%")
        page.get_by_role("link", name="with override_memory_mb varied, on the tasks").click()
        expect(page.locator(".finding", has_text="left out")).to_contain_text("Edited: other")
        expect(page.locator(".finding", has_text="override_memory_mb").first).to_contain_text("512")
        expect(page.locator("main")).to_contain_text("no CPU limit")


def test_a_replayed_turn_is_not_for_training(folder):
    [line] = conversations(RunStore.open(folder / "results/tasks/a/retries/again"), 0, True)
    replies = [message for message in line["messages"] if message["role"] == "assistant"]
    assert [reply.get("weight") for reply in replies] == [0, None, None]


def test_a_retry_is_no_score_and_leads_to_the_turn_that_it_goes_on_from(browser, exported):
    with opened(browser, exported) as page:
        expect(page.locator("tr", has_text="again")).not_to_contain_text("%")
        open_run(page, "again")
        expect(page.locator(".figures")).to_contain_text("Passed1 of 1")
        expect(page.locator("main")).not_to_contain_text("%")
        page.get_by_label("sum, attempt 1").click()
        expect(page.locator(".turn", has_text="replayed")).to_contain_text(["Turn 1"])
        page.get_by_role("link", name="turn 1 of attempt 1 at sum, in the run first").click()
        expect(page.locator("main")).not_to_contain_text("no score")
        expect(page.locator(".turn[aria-current]")).to_contain_text("Turn 1")
