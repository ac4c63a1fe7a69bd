"""The prices by which a run with a budget in dollars plans its next request."""

from __future__ import annotations

from ..errors import BadRequest
from ..models.model import Model
from ..usage import Usage

_SAMPLE_TOKENS = 1000


def highest_token_prices(model: Model, summariser: Model | None) -> tuple[float, float]:
    """Return the most dollars that an input token and an output token may cost.

    Raises:
        BadRequest: The price of the model, the summariser or a fallback is unknown.
    """
    for each in summariser._actorkit_with_fallbacks() if summariser else ():
        _token_prices(each)
    inputs, outputs = zip(*map(_token_prices, model._actorkit_with_fallbacks()), strict=True)
    return max(inputs), max(outputs)


def _token_prices(model: Model) -> tuple[float, float]:
    def price_of(sample: Usage) -> float:
        if (cost := model._actorkit_with_cost(sample).cost) is None:
            raise BadRequest(
                f"the budget has a cost limit, but the price of the model {model.name} is unknown."
                " Give the model price=Price(input, output), in dollars for a million tokens"
            )
        return float(cost) / _SAMPLE_TOKENS

    uncached = price_of(Usage(_SAMPLE_TOKENS))
    written = price_of(Usage(_SAMPLE_TOKENS, cache_write_tokens=_SAMPLE_TOKENS))
    return max(uncached, written), price_of(Usage(0, _SAMPLE_TOKENS))
