"""This finds a model's prices and context size, from the user or in genai-prices' data."""

from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from decimal import Decimal

from genai_prices import data_snapshot, types

from terminalbench.models.settings import Prices
from terminalbench.models.usage import Tokens, Usage


class PriceList:
    """This turns counts of tokens into dollars, for one model."""

    def __init__(self, name: str, base_url: str, own: Prices | None) -> None:
        self._listed = _look_up(name, base_url)
        rates = {f"{kind}_mtok": Decimal(str(usd)) for kind, usd in own or () if usd is not None}
        self._own = types.ModelPrice(**rates) if rates else None
        self.context_limit = self._listed.context_window if self._listed else None

    @property
    def priced(self) -> bool:
        return self._current() is not None

    def usage(self, tokens: Tokens | None, guess: Callable[[], Tokens]) -> Usage:
        """The usage of one call. Without the server's counts its cost is unknown."""
        cost = self.cost(tokens) if tokens else None
        estimate = self.cost(guess()) or 0 if cost is None else cost
        tokens = tokens or Tokens(0, 0)
        return Usage(tokens.prompt, tokens.completion, tokens.cache_read, cost, 1, estimate)

    def cost(self, tokens: Tokens) -> float | None:
        prices = self._current()
        if prices is None:
            return None
        counts = types.Usage(
            input_tokens=tokens.prompt,
            output_tokens=tokens.completion,
            cache_read_tokens=tokens.cache_read,
            cache_write_tokens=tokens.cache_write,
        )
        try:
            return float(prices.calc_price(counts)["total_price"])
        except ValueError:  # The counts contradict each other: more cached tokens than tokens.
            return None

    def _current(self) -> types.ModelPrice | None:
        if self._own is not None:
            return self._own
        # Some providers' prices depend on the hour.
        return self._listed.get_prices(datetime.now(UTC)) if self._listed else None


def _look_up(name: str, base_url: str) -> types.ModelInfo | None:
    """The entry of the provider at this address, else that of the model's maker."""
    snapshot = data_snapshot.get_snapshot()
    for reference, url in ((name, base_url), (name.rpartition("/")[2], None)):
        with suppress(LookupError):
            return snapshot.find_provider_model(reference, None, None, url)[1]
    return None
