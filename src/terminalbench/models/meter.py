"""The cost limit of a whole run."""

from terminalbench.errors import Fault, Party


class Meter:
    """A trial that it cuts off gets no verdict: grading it would blame the agent for our budget."""

    def __init__(self, limit: float | None = None) -> None:
        self.limit = limit
        self.spent = 0.0

    @property
    def exhausted(self) -> str | None:
        """A message, once the limit is reached."""
        return self._complaint(self.spent)

    def check(self, under_way: float = 0) -> None:
        """`under_way` is what replies that are still streaming have cost."""
        if message := self._complaint(self.spent + under_way):
            raise Fault(Party.HARNESS, message, stops_run=True)

    def charge(self, cost: float | None) -> None:
        self.spent += cost or 0

    def _complaint(self, spent: float) -> str | None:
        if self.limit is None or spent < self.limit:
            return None
        return f"The run has cost ${spent:.4g}, and --max-cost is {self.limit:g}."
