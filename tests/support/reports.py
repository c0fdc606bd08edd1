"""Reports to test with, and ways to damage them."""

import copy
import json
from importlib.resources import files
from pathlib import Path

from hypothesis import strategies as st

CONFORMANCE = Path(__file__).parent.parent / "reports" / "conformance"
GONE = object()


def example(name):
    return json.loads((CONFORMANCE / f"{name}.json").read_text())


def schema(name):
    return json.loads((files("terminalbench.reports") / "schemas" / f"{name}.json").read_text())


def edited(report, changes):
    """A copy with the value at each JSON Pointer replaced, or removed if it is GONE."""
    report = copy.deepcopy(report)
    for pointer, value in changes.items():
        *parents, last = pointer.split("/")[1:]
        holder = report
        for name in parents:
            holder = holder[int(name) if isinstance(holder, list) else name]
        key = int(last) if isinstance(holder, list) else last
        if value is GONE:
            del holder[key]
        else:
            holder[key] = value
    return report


def pointers(value, at=""):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield f"{at}/{key}"
            yield from pointers(value[key], f"{at}/{key}")


def save(folder, name, report):
    path = folder / f"{name}.json"
    path.write_text(json.dumps(report))
    return str(path)


ODD_VALUES = [GONE, None, True, 0, -1, 1.5, 10**308, float("inf"), "", "x", [], [[]], {}, {"a": 1}]
json_values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text(max_size=8)
    | st.sampled_from(["known", "unknown", "1.0.0", "\ud800", 10**400]),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(["status", "value", "reason", "id", "~/"]), inner)
    ),
    max_leaves=5,
)


@st.composite
def damaged(draw, report):
    for _ in range(draw(st.integers(1, 3))):
        pointer = draw(st.sampled_from([p for p in pointers(report) if "~" not in p]))
        report = edited(report, {pointer: draw(st.just(GONE) | json_values)})
    return report
