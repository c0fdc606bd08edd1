"""Competition ranks, and the tally of first places."""

from collections.abc import Sequence

from terminalbench.reports.values import Json


def ranks(values: Sequence[float | None], higher_is_better: bool) -> list[int | None]:
    """1 plus the count of strictly better values, so exact ties share a rank: 1, 1, 3."""
    present = [value for value in values if value is not None]

    def rank(value: float) -> int:
        return 1 + sum(other > value if higher_is_better else other < value for other in present)

    return [None if value is None else rank(value) for value in values]


def tally_wins(contests: Sequence[Sequence[int | None]], entries: int) -> list[Json]:
    """From each contest's ranks: how often each entry came first alone, and first with others."""
    wins = [{"alone": 0, "shared": 0} for _ in range(entries)]
    for places in contests:
        firsts = [index for index, rank in enumerate(places) if rank == 1]
        for index in firsts:
            wins[index]["alone" if len(firsts) == 1 else "shared"] += 1
    return wins
