"""This module checks a run against the conditions of the public Terminal-Bench leaderboard."""

import re
from collections.abc import Iterator

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.build import NOT_RUN
from terminalbench.reports.decision import Decision, Reason, quote, some
from terminalbench.reports.values import is_known

ATTEMPTS = 5
STATUSES = {0: "ELIGIBLE", 7: "NOT_ELIGIBLE", 8: "UNDETERMINED"}


def check_leaderboard(report: Json) -> Decision:
    """The score that the leaderboard would show is `accuracy_all`: errors count as failures."""
    return Decision(list(_reasons(report["run"], report["tasks"])))


def _reasons(run: Json, tasks: list[Json]) -> Iterator[Reason]:
    whole = "Run a whole Terminal-Bench dataset by its name, with no selection of tasks."
    as_written = "Run with the tasks' own timeouts, resources and images."
    if not re.search("terminal[-_]bench", run["dataset"].rpartition("/")[2]):
        finding = f"The dataset {quote(run['dataset'])} is no Terminal-Bench release."
        yield Reason("TBL-DATASET", "/run/dataset", finding, whole)
    for rule, name, is_met, finding, fix in (
        ("TBL-PINNED", "dataset_revision", bool, "The tasks come from no pinned revision.", whole),
        ("TBL-WHOLE", "whole_dataset", bool, "Only some of the dataset's tasks were run.", whole),
        ("TBL-OVERRIDES", "overrides", lambda value: not value, "It overrides {}.", as_written),
    ):
        fact = run[name]
        if not is_known(fact):
            yield Reason(
                f"{rule}-UNKNOWN", f"/run/{name}", f"{name} is unknown ({fact['reason']}).", fix
            )
        elif not is_met(fact["value"]):
            yield Reason(rule, f"/run/{name}", finding.format(quote(fact["value"])), fix)

    if few := [task["id"] for task in tasks if len(task["trials"]) < ATTEMPTS]:
        finding = f"Fewer than {ATTEMPTS} attempts at {some(few)}."
        yield Reason("TBL-ATTEMPTS", "/tasks", finding, f"Run with --k {ATTEMPTS}.")
    elif len({len(task["trials"]) for task in tasks}) > 1:
        finding = "Some tasks have more attempts than others, and so more weight."
        yield Reason("TBL-ATTEMPTS", "/tasks", finding, "Give each task as many attempts.")
    if open_tasks := [
        task["id"] for task in tasks if any(t["stop_reason"] == NOT_RUN for t in task["trials"])
    ]:
        finding = f"Trials have no result at {some(open_tasks)}."
        yield Reason("TBL-UNFINISHED", "/tasks", finding, "Resume the run.")
