"""This gives the page what `tbench compare` says of two runs."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from terminalbench.core.errors import UsageError
from terminalbench.core.json_type import Json
from terminalbench.reports.agent import varied
from terminalbench.reports.comparison.agent_document import blocks
from terminalbench.reports.comparison.compare import NotComparable, compare
from terminalbench.reports.document import Block, Chart
from terminalbench.reports.reading import REPORT_NAME
from terminalbench.reports.validation import load_report
from terminalbench.runs.store import RunStore


def comparison(stores: Sequence[RunStore], vary: Sequence[str], *, common: bool) -> Json:
    """The first is the baseline. A refusal has an `offer`, if there are options that lift it."""
    for store in stores:
        if store.is_being_written() or not (store.directory / REPORT_NAME).exists():
            return {"refusal": "Not compared.", "reasons": [f"{store.run_id} has no report yet."]}
    folders = [str(store.directory) for store in stores]
    try:
        found = compare(folders, vary=vary, common=common)
    except UsageError as error:
        return {"refusal": "Not compared.", "reasons": [str(error)]}
    except NotComparable as refusal:
        answer = refusal.answer
        if "pairs" not in answer:
            return {"refusal": answer["status"], "reasons": [str(refusal)]}
        reasons = [reason["detail"] for reason in answer["pairs"][0]["reasons"]]
        return {"refusal": answer["status"], "reasons": reasons, "offer": _offer(folders)}
    for entry in found["entries"]:  # The page may be sent to others.
        del entry["source"]
    return {"blocks": [*_as_json(blocks(found))]}


def _offer(folders: Sequence[str]) -> Json | None:
    vary = varied.differing([varied.settings(load_report(folder)) for folder in folders])
    for common in (False, True):
        with suppress(NotComparable):
            compare(folders, vary=vary, common=common)
            return {"vary": vary, "common": common}
    return None


def _as_json(document: Iterable[Block]) -> Iterator[Json]:
    """A chart is markup, which the page never takes, so its table stands in for it."""
    for block in document:
        if isinstance(block, Chart):
            yield from _as_json(block.instead)
        else:
            yield {"kind": type(block).__name__, **block._asdict()}
