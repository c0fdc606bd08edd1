"""What a result row is called, for a person."""

from terminalbench.reports.numbers import unit_name
from terminalbench.reports.values import Json


def row_name(row: Json) -> str:
    name = " ".join(filter(None, (row["metric"], row["shell"], row.get("variant"))))
    return f"{name} ({unit_name(row['unit'])})"
