"""Tasks that wait their turn at a mailbox."""

from bisect import bisect_left, insort
from collections.abc import Callable

import anyio
import attrs


@attrs.define(order=True)
class _Place:
    rank: float
    ticket: int
    woken: anyio.Event = attrs.field(factory=anyio.Event, order=False, eq=False)


class Line(list[_Place]):
    """Waiting tasks, by priority and then by arrival.

    Nothing is handed to a sleeping task: the first in line is woken and helps itself. So a
    cancellation at any moment, even asyncio's, which pierces shields, cannot lose an item.
    """

    __slots__ = ("_tickets",)

    def __init__(self) -> None:
        self._tickets = 0

    async def wait_until(self, can_go: Callable[[], bool], priority: float = 0) -> None:
        self._tickets += 1
        place = _Place(-priority, self._tickets)
        insort(self, place)
        try:
            while not (self[0] is place and can_go()):
                place.woken = anyio.Event()
                await place.woken.wait()
        finally:
            del self[bisect_left(self, place)]
            self.wake_first()

    def wake_first(self) -> None:
        if self:
            self[0].woken.set()


NOBODY = Line()
"""Stands for the line of a mailbox at which nobody has waited yet. It is never joined."""
