"""The bounded queue between two stages of a pipeline. Deadlock detection can see its waits."""

from __future__ import annotations

from collections import deque
from collections.abc import Collection
from contextlib import suppress
from typing import Generic, TypeVar

from ..waitgraph import Parked, WaitList, WaitNode, current_wait_node, recheck_wait

T = TypeVar("T")


class BufferClosed(Exception):
    """The buffer is closed and empty."""


class BufferSide:
    """The producers or the consumers of a buffer, and the tasks that wait for them."""

    def __init__(self, waiting_text: str) -> None:
        self.waiting_text = waiting_text
        self.wait_nodes: dict[WaitNode, None] = {}
        self.complete = False
        """Whether all nodes are known. Until then any task might join, so no wait is stuck."""
        self.waits: WaitList = {}
        self.sleepers: deque[_BufferWait] = deque()
        """The waits that have not been woken, oldest first."""

    def add(self, wait_node: WaitNode) -> None:
        self.wait_nodes[wait_node] = None
        wait_node.blocked_wait_lists.append(self.waits)

    def remove(self, wait_node: WaitNode) -> None:
        del self.wait_nodes[wait_node]
        wait_node.stop_serving(self.waits)
        # All waiters wait for the same nodes, so one deadlock check covers every waiter.
        if (wait := next((each for each in self.waits if not each.is_over()), None)) is not None:
            recheck_wait(wait.wait_node)

    async def wait(self, wait_node: WaitNode, *, has_deadline: bool = False) -> None:
        """Sleep until this side wakes the calling task, whose node is `wait_node`."""
        self.sleepers.append(wait := _BufferWait(wait_node, self, has_deadline))
        try:
            await wait.park()
        except BaseException:
            with suppress(ValueError):
                self.sleepers.remove(wait)
            self.wake_one()  # If this task was woken and then cancelled, pass the wake-up on.
            raise

    def wake_one(self) -> None:
        while self.sleepers:
            if not (future := self.sleepers.popleft().future).done():
                future.set_result(None)
                return

    def wake_all(self) -> None:
        while self.sleepers:
            self.wake_one()


class _BufferWait(Parked):
    __slots__ = ("_side", "_has_deadline")

    # `Deadlock` is raised in the user's code that is part of the same cycle, not here.
    breakable = False

    def __init__(self, wait_node: WaitNode, side: BufferSide, has_deadline: bool) -> None:
        Parked.__init__(self, wait_node, side.waits)
        self._side, self._has_deadline = side, has_deadline

    def blockers(self) -> Collection[WaitNode]:
        return self._side.wait_nodes if self._side.complete and not self._has_deadline else ()

    def describe(self) -> str:
        return self._side.waiting_text


class Buffer(Generic[T]):
    """Its `producers` are the side that consumers wait for, and the other way round."""

    def __init__(self, capacity: float, when_empty: str, when_full: str) -> None:
        self.producers, self.consumers = BufferSide(when_empty), BufferSide(when_full)
        self.items: deque[T] = deque()
        self._capacity = capacity
        self.is_closed = False

    async def put(self, item: T) -> None:
        while len(self.items) >= self._capacity:
            await self.consumers.wait(current_wait_node())
        self.items.append(item)
        if self.producers.sleepers:
            self.producers.wake_one()

    async def get(self) -> T:
        while not self.items:
            if self.is_closed:
                raise BufferClosed
            await self.producers.wait(current_wait_node())
        return self.take()

    def take(self) -> T:
        if self.consumers.sleepers:
            self.consumers.wake_one()
        return self.items.popleft()

    def close(self) -> None:
        self.is_closed = True
        self.producers.wake_all()
