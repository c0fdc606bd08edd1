"""Reports are read as strict JSON, within limits on size and depth."""

import json
import os
from contextlib import suppress
from typing import Any, NoReturn

from terminalbench.core.json_type import Json
from terminalbench.reports.diagnostics import Diagnostic, InvalidReport, bounded

MAX_BYTES = 128 * 2**20
MAX_DEPTH = 128
MAX_REPORTS = 100
"""One comparison takes at most this many."""
REPORT_NAME = "report.json"


class _UnreadableJson(Exception):
    """A file cannot be read as strict JSON within the limits."""

    def __init__(self, expected: str, actual: str, fix: str, rule: str = "TBV-IO-JSON") -> None:
        self.diagnostic = Diagnostic(rule, "", expected, bounded(actual), fix)


def locate(path: str | os.PathLike[str]) -> str:
    """Return the report's file. A run's folder stands for the report in it."""
    return os.path.join(path, REPORT_NAME) if os.path.isdir(path) else os.fspath(path)


def read_json(path: str | os.PathLike[str]) -> Any:
    """Parse a file. Raises InvalidReport, with exit code 3, unless it is strict JSON."""
    try:
        return _parse(_read(path))
    except _UnreadableJson as refusal:
        raise InvalidReport(os.fspath(path), [refusal.diagnostic]) from None


def _read(path: str | os.PathLike[str]) -> bytes:
    try:
        with open(path, "rb") as file:
            # A pipe has no size, so it is read up to the limit.
            if os.fstat(file.fileno()).st_size <= MAX_BYTES:
                data = file.read(MAX_BYTES + 1)
                if len(data) <= MAX_BYTES:
                    return data
    except OSError as error:
        if _is_retry(os.path.dirname(path)):
            fix = "A retry goes on from a turn of another attempt. Name a run of `tbench eval`."
            raise _UnreadableJson("a run's report", "a retry, which is no score", fix) from None
        fix = f"Check that {os.fspath(path)} exists and that you may read it."
        raise _UnreadableJson("a readable file", error.strerror or str(error), fix) from None
    fix = "Check that this is a report. If it is, keep its bulky data in another file."
    raise _UnreadableJson(f"at most {MAX_BYTES // 2**20} MiB", "a larger file", fix)


def _is_retry(folder: str) -> bool:
    with (
        suppress(OSError, ValueError, AttributeError),
        open(f"{folder or '.'}/run.json", "rb") as plan,
    ):
        return bool(json.load(plan).get("retry"))
    return False


def _parse(data: bytes) -> Any:
    too_deep = _UnreadableJson(f"at most {MAX_DEPTH} levels", "deeper nesting", "Flatten the data.")
    as_utf8 = "Save the file as UTF-8 with no byte order mark."
    if data.startswith(b"\xef\xbb\xbf"):
        raise _UnreadableJson("UTF-8", "a byte order mark", as_utf8)
    try:
        value = json.loads(
            data.decode(), object_pairs_hook=_object, parse_int=_integer, parse_constant=_constant
        )
    except UnicodeDecodeError as error:
        raise _UnreadableJson(
            "UTF-8", f"an invalid byte at offset {error.start}", as_utf8
        ) from None
    except json.JSONDecodeError as error:
        place = f"{error.msg}: line {error.lineno}, column {error.colno}"
        fix = "Mend the syntax, or write the report again if it was cut short."
        raise _UnreadableJson("strict JSON", place if data else "an empty file", fix) from None
    except RecursionError:
        raise too_deep from None
    if _is_too_deep(value):
        raise too_deep
    return value


def _object(pairs: list[tuple[str, Any]]) -> Json:
    members = dict(pairs)
    if len(members) < len(pairs):
        repeated = next(key for key, _ in pairs if members.pop(key, members) is members)
        fix = "Keep one of the members that share this key."
        raise _UnreadableJson("unique keys in each object", repeated, fix, "TBV-IO-DUPLICATE")
    return members


def _integer(digits: str) -> float:
    # `int` refuses thousands of digits. They are valid JSON, and out of range like 1e309.
    return int(digits) if len(digits) < 400 else float(digits)


def _constant(name: str) -> NoReturn:
    raise _UnreadableJson("strict JSON", name, "Write a finite number, or leave the result out.")


def _is_too_deep(value: object) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MAX_DEPTH + 1):
        level = [
            inner
            for outer in level
            for inner in (outer.values() if type(outer) is dict else outer)
            if type(inner) in (dict, list)
        ]
    return bool(level)
