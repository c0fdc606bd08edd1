"""This writes a row for each trial, as CSV and as JUnit XML."""

import csv
import io
import re
from collections.abc import Sequence
from xml.etree import ElementTree

from terminalbench.runs.records import last_finished
from terminalbench.runs.store import RunStore
from terminalbench.tasks.grading import without_escapes
from terminalbench.trial.outcome import flag_kinds

_COUNTS = ("turns", "prompt_tokens", "completion_tokens")
_COLUMNS = (
    *("run", "agent", "model", "task", "category", "attempt", "outcome", "reward", "stop_reason"),
    *("fault", "reason", "flags", *_COUNTS, "cost_usd", "seconds"),
    *("raw_reward", "limits_hit", "limits_not_enforced", "discarded_tries", "refused_hosts"),
    *("provider_failures", "provider_seconds"),
)
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")
_OUTPUT_TAIL = 10_000


def as_csv(stores: Sequence[RunStore]) -> str:
    table = io.StringIO()
    writer = csv.writer(table)
    writer.writerow(_COLUMNS)
    for store in stores:
        plan = store.plan
        run = (store.run_id, plan.agent["name"], plan.model and plan.model["name"])
        for task in plan.tasks:
            for attempt in range(1, plan.k + 1):
                cells: list[object] = [*run, task.id, task.category, attempt]
                if row := store.rows.get((task.id, attempt)):
                    flags = " ".join(flag_kinds(row.flags))
                    cells += (row.outcome, row.reward, row.stop_reason)
                    cells += (row.fault and row.fault.party.value, row.reason, flags)
                    cells += (getattr(row.metrics, name) for name in _COUNTS)
                    cells += (row.spent, round(row.metrics.seconds.total, 3), row.raw_reward)
                    cells += map(" ".join, (row.limits_hit, row.limits_not_enforced))
                    cells += (
                        len(row.discarded),
                        " ".join(dict.fromkeys(r.host for r in row.refused)),
                    )
                    cells += (row.metrics.provider_failures or 0, row.metrics.provider_seconds or 0)
                else:
                    cells += ["not run", *[None] * (len(_COLUMNS) - len(cells) - 1)]
                writer.writerow(map(_inert, cells))
    return table.getvalue()


def as_junit(stores: Sequence[RunStore]) -> str:
    """A failed attempt is a failure, and one with no verdict is an error."""
    suites = ElementTree.Element("testsuites")
    for store in stores:
        plan = store.plan
        name = " ".join(part["name"] for part in (plan.agent, plan.model) if part)
        suite = ElementTree.SubElement(suites, "testsuite", name=name)
        for slot in sorted(store.slots()):
            label = f"{slot[0]} #{slot[1]}" if plan.k > 1 else slot[0]
            case = ElementTree.SubElement(
                suite, "testcase", classname=plan.dataset["name"], name=label
            )
            if (row := store.rows.get(slot)) is None:
                ElementTree.SubElement(case, "error", message="It was not run.")
                continue
            case.set("time", f"{row.metrics.seconds.total:.3f}")
            if not row.correct:
                kind = "error" if row.correct is None else "failure"
                problem = ElementTree.SubElement(case, kind, message="; ".join(row.explanations))
                told = last_finished(store.tries(slot))
                problem.text = without_escapes(told.output())[-_OUTPUT_TAIL:] if told else None
        counts = {f"{kind}s": len(suite.findall(f"*/{kind}")) for kind in ("failure", "error")}
        total = f"{sum(row.metrics.seconds.total for row in store.rows.values()):.3f}"
        for key, value in {"tests": len(suite), **counts, "skipped": 0, "time": total}.items():
            suite.set(key, str(value))
    ElementTree.indent(suites)
    text = ElementTree.tostring(suites, "unicode")
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{_NOT_XML.sub("", text)}\n'


def _inert(cell: object) -> object:
    """A spreadsheet would run text that starts as a formula does."""
    return f"'{cell}" if isinstance(cell, str) and _FORMULA.match(cell) else cell
