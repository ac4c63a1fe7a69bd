"""What model calls consume, and what that costs."""

from __future__ import annotations

from decimal import Decimal, InvalidOperation

import attrs

from ..base import stored_as
from ..values import ADDED_FIELD, Immutable

Amount = Decimal | int | float | str

_TOKENS_PER_PRICE = 1_000_000


def as_dollars(amount: Amount) -> Decimal:
    try:
        dollars = Decimal(str(amount))  # Through `str`, so that 0.1 means exactly a tenth.
    except InvalidOperation:
        dollars = Decimal("NaN")
    if not dollars.is_finite() or dollars < 0:
        raise ValueError(f'an amount of dollars is a number such as "0.50", not {amount!r:.100}')
    return dollars


def as_optional_dollars(amount: Amount | None) -> Decimal | None:
    return None if amount is None else as_dollars(amount)


def _as_cost(amount: Amount | None) -> Decimal | None:
    return amount if amount is None or isinstance(amount, Decimal) else as_optional_dollars(amount)


@stored_as("Usage")
@attrs.frozen
class Usage(Immutable):
    """What model calls have consumed. Two usages can be added with `+`.

    Only the first four attributes take part in `==` and `repr`.

    Cached input, cache writes and thinking are each counted at their own price. Prices come from
    the list in the `genai-prices` package, which is never updated over the network. At an address
    that the list does not know, a name such as `gpt-4o` gets the price of the model's maker.

    The trace loses the calls of about the last second before a kill. When the run continues, the
    trace shows those calls as "from the record", without tokens or cost, so that no call is counted
    twice. A durable agent's `Result.usage` and `Agent.usage` count every such call once.

    Attributes:
        input_tokens: The tokens of the requests, including those read from or written to a cache.
        output_tokens: The tokens of the replies, including the model's thinking.
        cached_tokens: The input tokens that the provider read from its cache.
        requests: The number of requests.
        cache_write_tokens: The input tokens that the provider wrote to its cache.
        reasoning_tokens: The output tokens that were thinking, if the provider reports them.
        cost: The cost in US dollars, or None if the price of any of the requests is unknown. It is
            an estimate of your bill, without discounts or taxes.
    """

    input_tokens: int = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    requests: int = 0
    cache_write_tokens: int = attrs.field(default=0, kw_only=True, eq=False, **ADDED_FIELD)
    reasoning_tokens: int = attrs.field(default=0, kw_only=True, eq=False, **ADDED_FIELD)
    cost: Decimal | None = attrs.field(
        default=None, converter=_as_cost, kw_only=True, eq=False, **ADDED_FIELD
    )

    @property
    def tokens(self) -> int:
        """The input and output tokens together."""
        return self.input_tokens + self.output_tokens

    def __add__(self, other: Usage) -> Usage:
        if self.cost is not None and other.cost is not None:
            cost: Decimal | None = self.cost + other.cost
        elif self.cost is None and not (self.requests or self.tokens):
            cost = other.cost
        else:
            cost = None if other.requests or other.tokens else self.cost
        return Usage(
            self.input_tokens + other.input_tokens,
            self.output_tokens + other.output_tokens,
            self.cached_tokens + other.cached_tokens,
            self.requests + other.requests,
            cache_write_tokens=self.cache_write_tokens + other.cache_write_tokens,
            reasoning_tokens=self.reasoning_tokens + other.reasoning_tokens,
            cost=cost,
        )


@attrs.frozen
class Price:
    """A model's price, in US dollars for a million tokens.

    Args:
        input: The price of input tokens.
        output: The price of output tokens, which include the model's thinking.
        cache_read: The price of input tokens that are read from a cache. The default is `input`.
        cache_write: The price of input tokens that are written to a cache. The default is `input`.

    Raises:
        ValueError: A price is negative or is not a number.
    """

    input: Decimal = attrs.field(converter=as_dollars)
    output: Decimal = attrs.field(converter=as_dollars)
    cache_read: Decimal | None = attrs.field(
        default=None, converter=as_optional_dollars, kw_only=True
    )
    cache_write: Decimal | None = attrs.field(
        default=None, converter=as_optional_dollars, kw_only=True
    )

    def _cost_of(self, usage: Usage) -> Decimal:
        uncached = max(usage.input_tokens - usage.cached_tokens - usage.cache_write_tokens, 0)
        total = uncached * self.input + usage.output_tokens * self.output
        total += usage.cached_tokens * (self.input if self.cache_read is None else self.cache_read)
        written = self.input if self.cache_write is None else self.cache_write
        return (total + usage.cache_write_tokens * written) / _TOKENS_PER_PRICE
