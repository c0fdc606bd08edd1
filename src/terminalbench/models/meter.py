"""The cost limit of a whole run."""

from terminalbench.core.errors import Fault, Party


class Meter:
    """A trial that it cuts off gets no verdict: grading it would blame the agent for our budget."""

    def __init__(self, limit: float | None = None) -> None:
        self.limit = limit
        self.spent = 0.0
        self.under_way: dict[object, float] = {}
        """What each reply that is still streaming has cost."""

    @property
    def exhausted(self) -> str | None:
        """A message, once the limit is reached."""
        return self._complaint(self.spent)

    def check(self) -> None:
        if message := self._complaint(self.spent + sum(self.under_way.values())):
            raise Fault(Party.HARNESS, message, stops_run=True)

    def charge(self, cost: float) -> None:
        self.spent += cost

    def _complaint(self, spent: float) -> str | None:
        if self.limit is None or spent < self.limit:
            return None
        return f"The run has cost ${spent:.4g}, and --max-cost is {self.limit:g}."
