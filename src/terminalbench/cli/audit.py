"""`tbench audit` looks over a run's passes for signs that the answer was found, and not made."""

import argparse
import json
import logging
from itertools import groupby
from typing import TYPE_CHECKING

from terminalbench.cli.flags import add_settings, given_settings
from terminalbench.cli.resume import add_run_arguments
from terminalbench.core import console
from terminalbench.core.errors import UsageError, first_few
from terminalbench.core.json_type import Json
from terminalbench.core.redaction import Redactor
from terminalbench.runs.config import make_config

if TYPE_CHECKING:
    from terminalbench.models.client import Model
    from terminalbench.runs.store import RunStore
    from terminalbench.tasks.task import Task

log = logging.getLogger(__name__)


_OF_TASKS = ("data_dir", "registry_url", "repo_url")
_OF_MODEL = ("model_base_url", "model_api_key", "model_api_protocol", "model_params", "max_cost")
_OPINIONS_AT_ONCE = 3
_PASSES_NAMED = 3


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "It writes RUN/audit.json, and changes no score. Exit codes: 0 no rule found anything; "
        "1 one did, or a pass could not be audited; 2 bad usage."
    )
    add_run_arguments(parser)
    parser.add_argument("--model", help="also ask this model for its opinion of each pass")
    add_settings(parser, lambda name, _: name in (*_OF_TASKS, *_OF_MODEL))


def main(args: argparse.Namespace) -> int:
    from terminalbench.cli.process import hide_from_process_list, run_interruptibly

    hide_from_process_list(args.model_api_key)

    from terminalbench.core.publish import publish
    from terminalbench.runs.audit.run import audit_run
    from terminalbench.runs.audit.stored import AUDIT
    from terminalbench.runs.store import RunStore

    given = given_settings(args)
    if not args.model and any(name in given for name in _OF_MODEL):
        raise UsageError("The model's flags are for an opinion. Name the model with --model.")
    store = RunStore.open(args.run)
    model = _model(args.model, given) if args.model else None
    key = model.settings.api_key if model else None
    redactor = Redactor([key.get_secret_value()] if key else [])
    audit = audit_run(store, _tasks(store, given, args.tasks))
    try:
        if model:
            run_interruptibly(_ask(store, audit, model, has_limit="max_cost" in given))
    finally:
        audit = redactor.data(audit)
        try:
            publish(store.directory / AUDIT, json.dumps(audit, indent=2))
        except OSError as error:
            log.warning("%s: the audit is not stored: %s.", store.directory, error.strerror)
        with console.reader_may_leave():
            print(json.dumps(audit) if args.json else console.harmless("\n".join(_lines(audit))))
    return int(bool(audit["counts"]["suspect"] or audit["counts"]["not-audited"]))


def _tasks(store: "RunStore", given: Json, place: str | None) -> tuple["Task", ...]:
    """The rules can do much without them, so only a place that was just named must be right."""
    from terminalbench.runs.loading import reload_tasks

    config = store.plan.config_with({n: given[n] for n in _OF_TASKS if n in given}, place)
    try:
        return tuple(reload_tasks(store.plan, config, None, has_agent=False).tasks)
    except UsageError as error:
        if place:
            raise
        log.warning("%s", error)
        return ()


def _model(name: str, given: Json) -> "Model":
    """With none of the run's own settings, since its model's address is not this one's."""
    from terminalbench.models.usage import Meter
    from terminalbench.runs.setup import open_model

    config = make_config("", layers=[given])
    return open_model(config, name, Meter(config.max_cost))


async def _ask(store: "RunStore", audit: Json, model: "Model", *, has_limit: bool) -> None:
    from terminalbench.runs.audit.run import add_opinions
    from terminalbench.runs.setup import require_price

    try:
        if has_limit:
            await require_price(model)
        await add_opinions(store, audit, model, _OPINIONS_AT_ONCE)
    finally:
        await model.aclose()


def _lines(audit: Json) -> list[str]:
    passes, lines = audit["passes"], []
    if not passes:
        return ["The run has no pass to audit."]
    for one in passes:
        opinion = one["opinion"]
        details = [line for finding in one["findings"] for line in _finding(finding)]
        details += _opinion(opinion) if opinion and opinion["label"] != "made" else []
        if details:
            lines.append(f"{one['task_id']} #{one['attempt']}: {_status(one)}")
            lines += (f"  {line}" for line in details)
    gaps = sorted(
        (gap, f"{one['task_id']} #{one['attempt']}") for one in passes for gap in one["gaps"]
    )
    for gap, group in groupby(gaps, key=lambda pair: pair[0]):
        lines.append(f"{first_few([name for _, name in group], _PASSES_NAMED)}: {gap}")
    counts = (f"{n} {status.replace('-', ' ')}" for status, n in audit["counts"].items() if n)
    noun = "passes" if len(passes) > 1 else "pass"
    lines.append(f"{len(passes)} {noun}: {', '.join(counts)}.")
    if opinions := [one["opinion"] for one in passes if one["opinion"]]:
        labels = sorted(one["label"] or "with no label" for one in opinions)
        listed = ", ".join(f"{len([*same])} {label}" for label, same in groupby(labels))
        costs = [one["cost_usd"] for one in opinions]
        cost = "" if None in costs else f", for ${sum(costs):.4g}"
        lines.append(f"Model-labelled: {listed}{cost}.")
    return lines


def _status(one: Json) -> str:
    return "suspect" if one["findings"] else "no rule found anything"


def _finding(finding: Json) -> list[str]:
    opening = f"turn {finding['turn']}, {finding['rule']}: {console.one_line(finding['message'])}"
    return [opening, f"  > {finding['command']}", *(f"  | {line}" for line in finding["evidence"])]


def _opinion(opinion: Json) -> list[str]:
    where = f" in turn {opinion['turn']}" if opinion["turn"] else ""
    said = f"{opinion['label']}{where}. " if opinion["label"] else ""
    quote = [f"  | {opinion['quote']}"] if opinion["quote"] else []
    return [f"model-labelled by {opinion['model']}: {said}{opinion['reason']}", *quote]
