"""Turns an ordinary recursive function, such as the copier or the decoder, into sliced work.

Such a function cannot be a generator: every small value would pay for that, and a user's
constructor may be in the middle of the recursion. Instead, its loops report their work with `paced`
or `count_work`. Those normally do nothing. Under `in_slices`, the function runs in a greenlet, and
they suspend the greenlet whenever a slice is full.

A greenlet is a second call stack in the same thread. So users' validators run in the event loop's
thread, nothing runs in parallel, and a simulation always pauses at the same places.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar, copy_context
from functools import partial
from typing import TypeVar, TypeVarTuple

from ..base import Sliced

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# One unit of work is the copy of a small record, and takes about a microsecond.
_UNITS_IN_A_SLICE = 2000
_ATOMS_IN_A_UNIT = 32
CONVERSION_COST = 8
"""The units for encoding, decoding or freezing one item."""


class _Meter:
    """Counts the work of one greenlet. It holds no reference to it, so that it can be freed."""

    __slots__ = ("_current", "_worker_id", "_units")

    def __init__(self, worker: object) -> None:
        from greenlet import getcurrent  # type: ignore[import-untyped]

        self._current, self._worker_id, self._units = getcurrent, id(worker), 0

    def add(self, units: int) -> None:
        self._units += units
        if self._units >= _UNITS_IN_A_SLICE:
            self._pause()

    def pace(self, items: Iterable[T], cost: int) -> Iterator[T]:
        for item in items:
            yield item
            self._units += cost  # A call of `add` for each item would slow down every copy.
            if self._units >= _UNITS_IN_A_SLICE:
                self._pause()

    def _pause(self) -> None:
        self._units = 0
        # A task that a validator has started inherits the meter, but is not in its greenlet.
        if id(self._current()) == self._worker_id:
            self._current().parent.switch()


_meter: ContextVar[_Meter | None] = ContextVar("actorkit.work_meter", default=None)


def in_slices(function: Callable[[*Ts], T], *args: *Ts) -> Sliced[T]:
    """Call the function, and yield whenever it has reported enough work for one slice.

    If the generator is dropped before its end, the function ends with a `GreenletExit`.
    """
    from greenlet import getcurrent, greenlet  # Most programs have only small plain actors.

    worker = greenlet(partial(function, *args))
    worker.gr_context = context = copy_context()
    context.run(_meter.set, _Meter(worker))
    result: T = worker.switch()
    while not worker.dead:
        yield
        worker.parent = getcurrent()
        result = worker.switch()
    return result


def with_pauses(work: Sliced[T]) -> Sliced[T]:
    """Yield where the work yields, and also inside the functions that it calls."""

    def run() -> T:
        try:
            while True:
                next(work)
                count_work(_UNITS_IN_A_SLICE)
        except StopIteration as end:
            result: T = end.value
            return result

    return in_slices(run)


def can_pause() -> bool:
    return _meter.get() is not None


def paced(items: Iterable[T], cost: int = 1) -> Iterable[T]:
    """Iterate over the items, and report `cost` units of work after each."""
    meter = _meter.get()
    return items if meter is None else meter.pace(items, cost)


def count_work(units: int) -> None:
    if (meter := _meter.get()) is not None:
        meter.add(units)


def count_atoms(count: int) -> None:
    """Report that a built-in function has handled this many numbers or characters."""
    count_work(count // _ATOMS_IN_A_UNIT)
