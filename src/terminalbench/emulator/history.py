"""Emulator reports are put in order by the time at which they were made."""

import re
from datetime import datetime

from terminalbench.reports.values import Json


def made_at(report: Json) -> datetime:
    # The protocol also allows a leap second and the year 0, which `datetime` does not.
    text = re.sub(r"(?<=T\d\d:\d\d:)60", "59", report["meta"]["timestamp"].upper())
    return datetime.fromisoformat(max(text, "0002-01-01T00:00:00Z"))
