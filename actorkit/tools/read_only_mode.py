"""Read-only mode, which refuses tools that write while a breaker is open."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from ..base import stored_as
from .breaker import Breaker, BreakerOpen, allows_call, open_error
from .circuit import Circuit
from .guard import Admission, Gate, Permit


@stored_as("actorkit.tools.read_only.ReadOnly")
class ReadOnly(BreakerOpen):
    """A tool with `writes=True` was refused, because a breaker of `read_only` is open.

    Like any `BreakerOpen`, it has the attribute `retry_at`.
    """


write_gates: ContextVar[tuple[Gate, ...]] = ContextVar("actorkit.read_only", default=())


@contextmanager
def read_only(*, while_open: Breaker) -> Iterator[None]:
    """In this block, tools with `writes=True` raise `ReadOnly` while a breaker is open.

    Other tools keep working. `run_command` counts as a tool that writes. Put the block around the
    `yield` of a lifespan to cover the actor's turns and its children.

    Args:
        while_open: The breaker to watch.

    Raises:
        TypeError: `while_open` is not a `Breaker`.
    """
    if not isinstance(while_open, Breaker):
        raise TypeError(f"read_only: while_open takes a Breaker, not {while_open!r}")
    token = write_gates.set((*write_gates.get(), _WriteGate(while_open)))
    try:
        yield
    finally:
        write_gates.reset(token)


class _WriteGate(Gate):
    def __init__(self, breaker: Breaker) -> None:
        self._breaker = breaker

    async def _new_permit(self, admission: Admission | None) -> Permit:
        return _WritePermit(self, await self._breaker._state())


class _WritePermit(Permit):
    def __init__(self, gate: _WriteGate, circuit: Circuit) -> None:
        super().__init__(gate)
        self._circuit = circuit

    def is_valid(self) -> bool:
        """Allow a write as the trial, because the breaker might guard no tool that only reads."""
        return allows_call(self._circuit)

    async def renew(self) -> None:
        raise open_error(self._circuit, ReadOnly, "tools that write are refused while ")
