"""A trend shows each terminal's medians over time, where the gate pairs them with the newest."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from statistics import median

from terminalbench.core.json_type import Json
from terminalbench.emulator.files import made_at
from terminalbench.reports.decision import Decision, Reason
from terminalbench.reports.document import Block, Bullets, Cell, Heading, Paragraph, Table
from terminalbench.reports.emulator.regression import MIN_POINTS
from terminalbench.reports.emulator.rows import is_higher_better, row_name, rows_by_identity
from terminalbench.reports.numbers import count, number
from terminalbench.reports.validation import gate

_BARS = "▁▂▃▄▅▆▇█"
_MOST_BARS = 30


class Trend:
    """A trend holds the document's blocks, and the gate's reasons for the rows that it left out."""

    def __init__(self, reports: Mapping[Path, Json], noise_percent: float) -> None:
        self._noise = noise_percent
        self.compared_rows = 0
        self.refusals = Decision([])
        families: dict[str, dict[Path, Json]] = {}
        for path in sorted(reports, key=lambda path: made_at(reports[path])):
            families.setdefault(_terminal_family(reports[path]), {})[path] = reports[path]
        self.blocks: list[Block] = [
            Paragraph(
                "The newest median is set against the median of the earlier ones. "
                f"A change of up to {noise_percent:g}% counts as noise. "
                "The command tbench aa tells how large the noise is on your machine."
            )
        ]
        for name, family in families.items():
            self.blocks += [Heading(name), *self._section(family)]

    def _section(self, family: Mapping[Path, Json]) -> Iterator[Block]:
        *earlier, newest = family
        first, last = family[next(iter(family))]["meta"], family[newest]["meta"]
        if not earlier:
            yield Paragraph(f"Only one report so far: {newest}.")
            return
        yield Paragraph(
            f"{count(len(family), 'report')}, from {first['timestamp']} ({first['terminal']}) "
            f"to {last['timestamp']} ({last['terminal']})."
        )
        indexed = {path: rows_by_identity(family[path]) for path in earlier}
        lines, refused = [], dict[Reason, dict[Path, None]]()
        for key, row in rows_by_identity(family[newest]).items():
            medians = []
            for path in (path for path in earlier if key in indexed[path]):
                old = indexed[path][key]
                decision = gate(
                    family[path] | {"results": [old]}, family[newest] | {"results": [row]}
                )
                if not decision.reasons:
                    medians.append(old["median"])
                for reason in decision.reasons:
                    refused.setdefault(reason._replace(pointer=""), {})[path] = None
            if medians:
                lines.append(self._line(row, medians))
        self.compared_rows += len(lines)
        self.refusals.reasons.extend(refused)
        if lines:
            head = ("Result", "History", "Verdict", "Reports", "Earlier", "Newest", "Change")
            yield Table(head, lines, text_columns=3)
        elif not refused:
            yield Paragraph(f"No earlier report has a row that {newest} has.")
        if refused:
            yield Paragraph(f"The gate left out rows of these reports (A), against {newest} (B):")
            yield Bullets(
                [
                    f"{', '.join(map(str, paths))}: {reason.finding} {reason.fix}"
                    for reason, paths in refused.items()
                ]
            )

    def _line(self, row: Json, earlier: Sequence[float]) -> list[str | Cell]:
        before, after = median(earlier), row["median"]
        # Rounded, so that 100 to 105 is 5% and no more.
        percent = round((after / before - 1) * 100, 9) if before else None
        is_steady = after == before if percent is None else abs(percent) <= self._noise
        if is_steady or (row["unit"] == "pct" and round(abs(after - before), 9) <= MIN_POINTS):
            verdict = Cell("steady")
        else:
            is_better = (after > before) == is_higher_better(row)
            verdict = Cell("better" if is_better else "worse", strong=True)
        return [
            row_name(row),
            self._sparkline([*earlier, after][-_MOST_BARS:]),
            verdict,
            str(len(earlier) + 1),
            number(before),
            number(after),
            "from 0" if percent is None and after else f"{percent or 0:+z.1f}%",
        ]

    def _sparkline(self, values: Sequence[float]) -> str:
        """Draw the values as bars, on a scale at which changes within the noise stay low."""
        low = min(values)
        span = max(max(values) - low, low / 25 * self._noise) or 1
        return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in values)


def _terminal_family(report: Json) -> str:
    """Return the name without its version, so that one history spans upgrades."""
    name: str = report["meta"]["terminal"]
    return re.sub(r"\s+v?\d\S*$", "", name)
