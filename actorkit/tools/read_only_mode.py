"""Going on without writing, while a service is in trouble."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..base import stored_as
from .breaker import Breaker, BreakerOpen, lets_in, refusal
from .circuit import Circuit
from .gate import Entrance, Gate, Pass


@stored_as("actorkit.tools.read_only.ReadOnly")
class ReadOnly(BreakerOpen):
    """A tool with `writes=True` was refused, because a breaker of `read_only` is open."""


_bans: ContextVar[tuple[Gate, ...]] = ContextVar("actorkit.read_only", default=())


@contextmanager
def read_only(*, while_open: Breaker) -> Iterator[None]:
    """In this block, tools with `writes=True` raise `ReadOnly` while the breaker is open.

    Around the `yield` of a lifespan, it covers the actor's turns and the children that it spawns.
    """
    if not isinstance(while_open, Breaker):
        raise TypeError(f"read_only: while_open takes a Breaker, not {while_open!r}")
    token = _bans.set((*_bans.get(), _Ban(while_open)))
    try:
        yield
    finally:
        _bans.reset(token)


def bans_on_writing() -> tuple[Gate, ...]:
    return _bans.get()


class _Ban(Gate):
    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        return _Leave(self, await self._breaker._lasting.state())


class _Leave(Pass):
    def __init__(self, ban: _Ban, circuit: Circuit) -> None:
        super().__init__(ban)
        self._circuit = circuit

    def is_good(self) -> bool:
        """Once the time is up a write may be the trial: perhaps no other tool has the breaker."""
        return lets_in(self._circuit)

    async def renew(self) -> None:
        raise refusal(self._circuit, ReadOnly, "tools that write are refused while ")
