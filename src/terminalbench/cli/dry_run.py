"""`tbench eval --dry-run` checks everything, and says what would run."""

import json
import logging
from collections import Counter
from collections.abc import Sequence

from terminalbench.core.console import print_columns
from terminalbench.core.json_type import Json
from terminalbench.reports.numbers import dollars
from terminalbench.runs.executors import local_concurrency
from terminalbench.runs.forecast import likely_cost, work_left
from terminalbench.runs.launch import CheckedRun, checked_series
from terminalbench.runs.records import add_costs
from terminalbench.runs.series import PlannedRun, subject
from terminalbench.runs.setup import RunSetup
from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)

_WORK = ("take_over", "regrade", "replay", "no_verdict", "run")


async def describe(series: Sequence[PlannedRun], *, goes_on: bool, as_json: bool) -> None:
    has_datasets = len({run.tasks.name for run in series}) > 1
    async with checked_series(series, goes_on=goes_on, is_dry=True) as checked:
        forecasts = [*map(_forecast, checked)]
        for number, (run, forecast) in enumerate(zip(checked, forecasts, strict=True), 1):
            if len(series) > 1:
                label = subject(run.setup.config)
                if has_datasets:
                    label += f" on {run.setup.tasks.name}"
                log.info("Run %d of %d: %s", number, len(series), label)
            if as_json:
                print(json.dumps(forecast), flush=True)
            else:
                _print(forecast, run.setup)
    if len(series) > 1 and not as_json:
        trials = sum(map(_trials, forecasts))
        paid = (one for run, one in zip(checked, forecasts, strict=True) if run.plan.model)
        cost = add_costs(one.get("cost_usd") for one in paid)
        print(f"In all: {trials} trials" + (f", for about {dollars(cost)}." if cost else "."))


def _forecast(run: CheckedRun) -> Json:
    setup = run.setup
    rows = [_row(setup, task) for task in setup.tasks.tasks]
    forecast: Json = {"total": len(rows) * setup.config.k, "tasks": rows}
    if not (run.earlier or run.sources):
        return forecast
    work = work_left(run)
    for row in rows:
        row |= {name: work[row["task"]][name] for name in _WORK}
        row["why"] = run.takeover.refusals.get(row["task"])
    totals = sum(work.values(), Counter[str]())
    return forecast | {
        **{name: totals[name] for name in _WORK},
        "cost_usd": likely_cost(run, work),
    }


def _row(setup: RunSetup, task: Task) -> Json:
    return {
        "task": task.id,
        "sandbox": setup.backends[task.id].name,
        "image": _image(task),
        "agent_seconds": _total(list(map(setup.settings.agent_seconds, task.steps))),
        "verifier_seconds": _total(list(map(setup.settings.verifier_seconds, task.steps))),
    }


def _print(forecast: Json, setup: RunSetup) -> None:
    rows, trials = forecast["tasks"], _trials(forecast)
    print_columns(
        [name.replace("_", " ").upper() for name in rows[0]], [[*row.values()] for row in rows]
    )
    is_local = setup.config.executor == "local"
    place = f"{local_concurrency(setup)} at a time" if is_local else "on Ray"
    lines = [f"Would run {trials} trials of {setup.agent.name}, {place}."]
    if "run" in forecast:
        lines.append(f"Would take over {forecast['take_over']}, and regrade {forecast['regrade']}.")
        if cost := forecast["cost_usd"]:
            lines.append(f"That would cost about {dollars(cost)}, going by earlier attempts.")
        elif cost is None:
            lines.append("The cost is unknown: no earlier attempt of this agent and model has one.")
        if replays := forecast["replay"]:
            lines += [
                f"Would also replay {replays} whose files are not enough, with no model call.",
                "An attempt whose replay differs would have no verdict.",
            ]
        if lost := forecast["no_verdict"]:
            lines.append(
                f"Would give no verdict to {lost} that cannot be regraded. "
                "With --from-same-tests, each task whose tests changed is run again."
            )
    print(*lines, sep="\n", flush=True)


def _trials(forecast: Json) -> int:
    return int(forecast["run" if "run" in forecast else "total"])


def _image(task: Task) -> str:
    image = task.environment.image
    return (image or "(Compose)") if isinstance(image, str) else "(built)"


def _total(seconds: list[float | None]) -> int | None:
    return None if None in seconds else round(sum(filter(None, seconds)))
