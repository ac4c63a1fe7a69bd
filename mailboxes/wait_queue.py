"""The queue of the tasks that wait to put an item into a mailbox, or to get an item from it."""

from bisect import bisect_left, insort
from collections.abc import Callable
from itertools import count

import anyio
import attrs


@attrs.define(order=True)
class _Waiter:
    negated_priority: float
    arrival: int = attrs.field(factory=count().__next__)
    woken: anyio.Event = attrs.field(factory=anyio.Event, order=False, eq=False)


class WaitQueue(list[_Waiter]):
    """Waiting tasks, in order of priority and then of arrival.

    No item is handed to a sleeping task. The first task is woken, and then takes or puts the item
    itself. A cancellation therefore cannot lose an item at any moment. That includes a native
    asyncio cancellation, which ignores anyio's shields.
    """

    __slots__ = ()

    async def wait_until(self, is_ready: Callable[[], bool], priority: float = 0) -> None:
        waiter = _Waiter(-priority)
        insort(self, waiter)
        try:
            while not (self[0] is waiter and is_ready()):
                waiter.woken = anyio.Event()
                await waiter.woken.wait()
        finally:
            del self[bisect_left(self, waiter)]
            self.wake_first()

    def wake_first(self) -> None:
        if self:
            self[0].woken.set()


NO_WAITERS = WaitQueue()
"""Every mailbox shares this empty queue until a task has to wait. No task ever joins it."""
