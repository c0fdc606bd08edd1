"""This writes a run's `summary.md`, from its report alone."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from terminalbench.core.json_type import Json
from terminalbench.reports.agent.breakdown import Breakdown, breakdown
from terminalbench.reports.agent.build import NOT_RUN
from terminalbench.reports.agent.figures import Counts, Totals, count_task, share
from terminalbench.reports.document import Block, Bullets, Heading, Paragraph, Table, markdown
from terminalbench.reports.numbers import NOTHING, count, dollars, duration, percent, percent_range
from terminalbench.reports.values import shorten

_MAX_LISTED = 1000
_MAX_CAUSES = 50


def summary(report: Json) -> str:
    return "<!-- terminalbench.summary.v1 -->\n" + markdown(_blocks(report))


def _blocks(report: Json) -> Iterator[Block]:
    [result], tasks = report["results"], report["tasks"]
    figures = result["figures"]
    agent, model = (report["subject"][name].get("value", "unknown") for name in ("agent", "model"))
    yield Heading(f"{report['run']['dataset']} Evaluation Results", 1)
    yield Paragraph(model or agent, "Model:")
    yield Paragraph(agent, "Agent:")
    if translation := report["run"]["overrides"].get("value", {}).get("translation"):
        yield Paragraph(str(translation), "Translated:")
    origins = Counter(trial.get("taken_from") for task in tasks for trial in task["trials"])
    if taken := [f"{number} from {run}" for run, number in origins.items() if run]:
        yield Paragraph(", ".join(taken[:_MAX_LISTED]), "Taken over:")
    yield Paragraph(str(figures["total"]), "Total:")
    yield Paragraph(f"{figures['evaluated']}/{figures['total']}", "Evaluated:")
    yield Paragraph(str(figures["errors"]), "Error:")
    yield Paragraph(
        f"These count trials, of {count(len(tasks), 'task')}. An error is a trial with no verdict."
    )
    parts = breakdown(tasks)
    yield from _metrics(figures, Counts.joined(map(count_task, tasks)).raw_passed, parts)
    yield from _findings(tasks, parts)
    if any(entry["category"] for entry in figures["categories"]):
        yield Heading("Categories")
        columns = ("Category", "Tasks", "Passed", "Evaluated", "Total", "Of evaluated", "Of all")
        yield Table(columns, [*map(_category_row, figures["categories"])])
    yield Heading("Tasks")
    head = (
        "Task",
        "Passed",
        "Evaluated",
        "Total",
        "Cost",
        "Time",
        "Cost per pass",
        "Time per pass",
    )
    yield Table(head, [*map(_task_row, tasks)])
    yield Heading("What this run does not show")
    yield Bullets(result["measurement"]["excluded_claims"])
    yield Paragraph(" ".join(result["measurement"]["limitations"]))


def _metrics(figures: Json, raw_passed: int, parts: Breakdown) -> Iterator[Block]:
    passed, evaluated, total = (figures[name] for name in ("passed", "evaluated", "total"))
    accuracy, accuracy_all = figures["accuracy"], figures["accuracy_all"]
    raw = share(raw_passed, evaluated)
    meaning = f"{percent(raw)} of evaluated ({raw_passed}/{evaluated}), as the tests alone had it"
    yield Heading("Metrics")
    yield Table(
        ("Metric", "Value", "Meaning"),
        [
            (
                "accuracy",
                _fraction(accuracy),
                f"{percent(accuracy)} of evaluated ({passed}/{evaluated})",
            ),
            (
                "accuracy_all",
                _fraction(accuracy_all),
                f"{percent(accuracy_all)} of all ({passed}/{total}); errors count as failures",
            ),
            *([("raw accuracy", _fraction(raw), meaning)] if raw_passed != passed else []),
            *_rewards(parts, passed, total),
            (
                "95% interval across tasks",
                percent_range(figures["across_tasks"]),
                "Accuracy on other tasks like these",
            ),
            (
                "95% interval across re-runs",
                percent_range(figures["across_reruns"]),
                "Long-run accuracy on these same tasks; needs two attempts at each",
            ),
            ("standard error", _fraction(figures["standard_error"]), "Across tasks"),
            (
                "cost per pass",
                dollars(figures["cost_usd_per_pass"]),
                _over("cost", dollars, figures["cost_usd"]),
            ),
            (
                "time per pass",
                duration(figures["seconds_per_pass"]),
                _over("time", duration, figures["seconds"]),
            ),
        ],
        text_columns=3,
    )
    if len(figures["pass_k"]) > 1:
        yield Table(
            ("k", "pass@k: any of k passes", "pass^k: all k pass", "Tasks with k verdicts"),
            [
                (str(row["k"]), percent(row["any"]), percent(row["all"]), str(row["tasks"]))
                for row in figures["pass_k"]
            ],
        )


def _rewards(parts: Breakdown, passed: int, total: int) -> Iterator[tuple[str, str, str]]:
    if parts.above_zero != passed:
        above = share(parts.above_zero, total)
        meaning = f"{percent(above)} of all ({parts.above_zero}/{total}), as leaderboards count"
        yield "reward above 0", _fraction(above), meaning
    if mean := parts.reward:
        yield "mean reward", f"{mean.value:.4g}", f"Of {count(mean.trials, 'evaluated trial')}"
    for name, mean in parts.named.items():
        over = f"Of {count(mean.trials, 'evaluated trial')}, at the tasks that report it"
        yield f"mean of {shorten(name)}", f"{mean.value:.4g}", over


def _causes(parts: Breakdown) -> Iterator[Block]:
    if parts.failures:
        yield Heading("Failures by cause")
        shown = parts.failures[:_MAX_CAUSES]
        rows = [(group.cause, group.places, str(group.trials)) for group in shown]
        yield Table(("Cause", "Tasks", "Failures"), rows, text_columns=2)
    if rest := parts.failures[_MAX_CAUSES:]:
        trials = sum(group.trials for group in rest)
        yield Paragraph(f"And {count(trials, 'failure')} with {count(len(rest), 'other cause')}.")


def _over(name: str, show: Callable[[float], str], total: float | None) -> str:
    if total is None:
        return f"The {name} of some trials is unknown"
    return f"{show(total)} for all trials, divided by the passes"


class _Listing:
    """This is a table of attempts, which shows only the first of many."""

    def __init__(self, title: str, *head: str) -> None:
        self._title, self._head = title, ("Task", "Attempt", *head)
        self._rows: list[tuple[str, ...]] = []
        self._left_out = 0

    def add(self, *row: str) -> None:
        if len(self._rows) < _MAX_LISTED:
            self._rows.append(row)
        else:
            self._left_out += 1

    def blocks(self) -> Iterator[Block]:
        if self._rows:
            yield Heading(self._title)
            yield Table(self._head, self._rows, text_columns=5)
        if self._left_out:
            yield Paragraph(f"And {self._left_out} more, which report.json lists.")


def _findings(tasks: Iterable[Json], parts: Breakdown) -> Iterator[Block]:
    faults = _Listing("Faults", "Party", "Counted as", "Message")
    flags, failures = _Listing("Flags", "Flag"), _Listing("Failures", "Agent stopped", "Reason")
    discarded, limits = (
        _Listing("Discarded tries", "Party", "Message"),
        _Listing("Limits hit", "Limit"),
    )
    refused = _Listing("Refused connections", "Refusal")
    stops: Counter[str] = Counter()
    unenforced: Counter[str] = Counter()
    failed_tries = seconds_lost = 0
    for task in tasks:
        for number, trial in enumerate(task["trials"], 1):
            place, stop = (task["id"], str(number)), trial["stop_reason"]
            stops[stop] += 1
            for flag in trial["flags"]:
                flags.add(*place, flag)
            for earlier in trial.get("discarded", ()):
                discarded.add(*place, earlier["party"], earlier["message"])
            for limit in trial.get("limits_hit", ()):
                limits.add(*place, limit)
            for refusal in trial.get("refused", ()):
                refused.add(*place, refusal)
            failed_tries += trial.get("provider_failures", 0)
            seconds_lost += trial.get("provider_seconds", 0)
            unenforced.update(trial.get("limits_not_enforced", ()))
            if (fault := trial["fault"]) and stop != NOT_RUN:
                counted = {None: "no verdict", False: "failure", True: "pass"}[trial["correct"]]
                faults.add(*place, fault["party"], counted, fault["message"])
            elif trial["correct"] is False:
                failures.add(*place, stop or NOTHING, trial["reason"] or "")
    if stops[NOT_RUN]:
        yield Paragraph(f"{count(stops[NOT_RUN], 'trial')} did not finish.", "Incomplete:")
    if early := [
        f"{why} ({n})"
        for why, n in stops.items()
        if why not in (None, "completed", "error", NOT_RUN)
    ]:
        yield Paragraph(", ".join(early), "Stopped early:")
    if failed_tries:
        lost = f"{count(failed_tries, 'request')}. That took {duration(seconds_lost)}"
        yield Paragraph(
            f"{lost}, which was not counted as the agent's time.", "The provider failed:"
        )
    if unenforced:
        named = (f"{name} ({count(n, 'trial')})" for name, n in unenforced.items())
        yield Paragraph(", ".join(named), "Limits not enforced:")
    yield from _causes(parts)
    for listing in (faults, discarded, limits, refused, flags, failures):
        yield from listing.blocks()


def _category_row(entry: Json) -> list[str]:
    counts = (str(entry[name]) for name in ("tasks", "passed", "evaluated", "total"))
    shares = (percent(entry[name]) for name in ("accuracy", "accuracy_all"))
    return [entry["category"] or "(none)", *counts, *shares]


def _task_row(task: Json) -> list[str]:
    _, (total, evaluated, passed, _), cost, seconds = Totals.of(task)
    return [
        task["id"],
        *map(str, (passed, evaluated, total)),
        dollars(cost),
        duration(seconds),
        dollars(share(cost, passed)),
        duration(share(seconds, passed)),
    ]


def _fraction(value: float | None) -> str:
    return NOTHING if value is None else f"{value:.4f}"
