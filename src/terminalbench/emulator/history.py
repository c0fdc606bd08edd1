"""What several reports of one terminal say about when they were made, and by what."""

import re
from datetime import datetime

from terminalbench.reports.values import Json


def made_at(report: Json) -> datetime:
    # The protocol also allows a leap second and the year 0, which `datetime` does not.
    text = re.sub(r"(?<=T\d\d:\d\d:)60", "59", report["meta"]["timestamp"].upper())
    return datetime.fromisoformat(max(text, "0002-01-01T00:00:00Z"))


def terminal_family(report: Json) -> str:
    """Its name without its version, so that one history spans upgrades."""
    name: str = report["meta"]["terminal"]
    return re.sub(r"\s+v?\d\S*$", "", name)
