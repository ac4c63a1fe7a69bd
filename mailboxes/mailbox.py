"""The `Mailbox` class, a bounded priority queue."""

from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any, Generic, Literal, Self, TypeVar, get_args

from anyio.lowlevel import checkpoint

from .errors import MailboxClosed, MailboxEmpty, MailboxFull
from .wait_queue import NO_WAITERS, WaitQueue

T = TypeVar("T")
Overflow = Literal["wait", "reject", "drop_oldest", "drop_newest"]
_POLICIES = get_args(Overflow)
_NO_LANE: deque[Any] = deque()
"""The front lane of every mailbox that has no lanes. It stays empty."""


class Mailbox(Generic[T]):
    """A bounded queue. Items leave in order of priority, highest first, and then of arrival.

    `len(mailbox)` is the number of queued items. `async for` takes items until the mailbox is
    closed and empty.

    Args:
        capacity: How many items the mailbox holds.
        overflow: What a put into a full mailbox does. `"wait"` waits for room, and `"reject"`
            raises `MailboxFull`. `"drop_oldest"` and `"drop_newest"` drop an item of the lowest
            priority, which may be the new item.
        on_drop: A function that is called with each dropped item.

    Raises:
        ValueError: `capacity` is not a whole number of at least 1, or `overflow` is unknown.
    """

    __slots__ = (
        "_capacity",
        "_overflow",
        "_on_drop",
        "_size",
        "_closed",
        "_plain_room",
        "_lanes",
        "_priorities",
        "_front",
        "_putters",
        "_getters",
    )

    def __init__(
        self,
        capacity: int = 1024,
        overflow: Overflow = "wait",
        *,
        on_drop: Callable[[T], object] | None = None,
    ) -> None:
        if not isinstance(capacity, int) or capacity < 1:
            raise ValueError(f"capacity must be a whole number of at least 1, not {capacity!r}")
        if overflow not in _POLICIES:
            raise ValueError(f"overflow must be one of {_POLICIES}, not {overflow!r}")
        self._capacity = capacity
        self._overflow = overflow
        self._on_drop = on_drop
        self._size = 0
        self._closed = False
        # Below this size, a put needs no checks. It is 0 while a task waits, and after `close`.
        self._plain_room = capacity
        # Each priority in use has a deque of items, called its lane. Only `_front`, the lane of
        # the highest priority, may be empty. It is kept so that a program that uses a single
        # priority creates a lane only for its first item.
        self._front: deque[T] = _NO_LANE
        self._lanes: dict[float, deque[T]] = {}
        self._priorities: list[float] = []
        self._putters = self._getters = NO_WAITERS

    @property
    def capacity(self) -> int:
        """How many items the mailbox holds. Only `restore` can exceed this number."""
        return self._capacity

    @property
    def overflow(self) -> Overflow:
        """What a put into a full mailbox does."""
        return self._overflow

    @property
    def closed(self) -> bool:
        """Whether `close` has been called."""
        return self._closed

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<Mailbox {self._size}/{self._capacity}{' closed' if self._closed else ''}>"

    async def put(self, item: T, priority: float = 0) -> None:
        """Add an item. If the mailbox is full, follow the `overflow` policy.

        Args:
            item: The item to add.
            priority: Items with a higher number leave first.

        Raises:
            MailboxFull: The mailbox is full, and the policy is `"reject"`.
            MailboxClosed: The mailbox is closed, or was closed during the wait.
            TypeError: `priority` is not a number.

        If the call is cancelled, the item has not been added.
        """
        _check_priority(priority)
        await checkpoint()
        if self._overflow != "wait" or (self._size < self._capacity and not self._putters):
            self.put_nowait(item, priority)
            return
        if self._putters is NO_WAITERS:
            self._putters = WaitQueue()
        await self._wait_in(self._putters, lambda: self._size < self._capacity, priority)
        self._refuse_if_closed()
        self._insert(item, priority)

    def put_nowait(self, item: T, priority: float = 0) -> None:
        """Add an item as `put` does, but without waiting.

        Args:
            item: The item to add.
            priority: Items with a higher number leave first.

        Raises:
            MailboxFull: `put` would wait, or would reject the item.
            MailboxClosed: The mailbox is closed.
            TypeError: `priority` is not a number.
        """
        if self._size < self._plain_room:
            lane = self._lanes.get(priority)
            if lane is not None:
                lane.append(item)
                self._size += 1
                return
        _check_priority(priority)
        self._refuse_if_closed()
        if self._size + len(self._putters) < self._capacity:
            self._insert(item, priority)
        elif self._overflow in ("wait", "reject"):
            raise MailboxFull(f"the mailbox is full: its capacity is {self._capacity}")
        else:
            self._insert(item, priority)
            self._drop_one()

    def restore(self, item: T, priority: float = 0) -> None:
        """Add an item that was accepted earlier, even if the mailbox is full.

        Args:
            item: The item to add. It goes behind the queued items of its priority.
            priority: Items with a higher number leave first.

        Raises:
            MailboxClosed: The mailbox is closed.
            TypeError: `priority` is not a number.
        """
        _check_priority(priority)
        self._refuse_if_closed()
        self._insert(item, priority)

    async def get(self) -> T:
        """Remove and return the next item, waiting for one if necessary.

        Raises:
            MailboxClosed: The mailbox is closed and empty.

        If the call is cancelled, no item has been removed.
        """
        await checkpoint()
        if self._size <= len(self._getters):
            if self._getters is NO_WAITERS:
                self._getters = WaitQueue()
            await self._wait_in(self._getters, lambda: self._size > 0, 0)
        return self.get_nowait()

    def get_nowait(self) -> T:
        """Remove and return the next item without waiting.

        Raises:
            MailboxEmpty: The mailbox is open and empty.
            MailboxClosed: The mailbox is closed and empty.
        """
        if not self._size:
            if self._closed:
                raise MailboxClosed("the mailbox is closed and empty")
            raise MailboxEmpty("the mailbox is empty")
        while not self._front:
            self._drop_lane(self._priorities[-1])
        self._size -= 1
        if not self._plain_room:
            self._putters.wake_first()
        return self._front.popleft()

    def remove(self, item: T) -> bool:
        """Remove one item from anywhere in the mailbox.

        Args:
            item: A value that equals the item to remove.

        Returns:
            Whether there was such an item.
        """
        for priority, lane in self._lanes.items():
            try:
                lane.remove(item)
            except ValueError:
                continue
            self._size -= 1
            if not lane and lane is not self._front:
                self._drop_lane(priority)
            self._putters.wake_first()
            return True
        return False

    def queued(self) -> Iterator[T]:
        """Yield the items in order without removing them. Do not await while iterating."""
        for priority in reversed(self._priorities):
            yield from self._lanes[priority]

    def take_all(self) -> Iterator[T]:
        """Remove all the items at once. The time that this takes does not depend on their number.

        Returns:
            An iterator over the removed items, in order. You may await while iterating.
        """
        lanes = [self._lanes[priority] for priority in reversed(self._priorities)]
        self._front, self._lanes, self._priorities, self._size = _NO_LANE, {}, [], 0
        self._putters.wake_first()
        return (lane.popleft() for lane in lanes for _ in range(len(lane)))

    def close(self) -> None:
        """Make waiting and later puts raise `MailboxClosed`. Queued items can still be taken."""
        self._closed, self._plain_room = True, 0
        self._putters.wake_first()
        self._getters.wake_first()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        try:
            return await self.get()
        except MailboxClosed:
            raise StopAsyncIteration from None

    async def _wait_in(
        self, queue: WaitQueue, is_ready: Callable[[], bool], priority: float
    ) -> None:
        """Wait in the queue until the mailbox is ready for the caller, or is closed."""
        self._plain_room = 0
        try:
            await queue.wait_until(lambda: is_ready() or self._closed, priority)
        finally:
            if not (self._putters or self._getters or self._closed):
                self._plain_room = self._capacity

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise MailboxClosed("the mailbox is closed")

    def _insert(self, item: T, priority: float) -> None:
        if priority not in self._lanes:
            self._lanes[priority] = deque()
            insort(self._priorities, priority)
        self._lanes[priority].append(item)
        self._size += 1
        if not self._front and self._front is not _NO_LANE:
            self._drop_lane(next(p for p in reversed(self._priorities) if not self._lanes[p]))
        self._front = self._lanes[self._priorities[-1]]
        self._getters.wake_first()

    def _drop_lane(self, priority: float) -> None:
        del self._lanes[priority]
        del self._priorities[bisect_left(self._priorities, priority)]
        self._front = self._lanes[self._priorities[-1]]

    def _drop_one(self) -> None:
        lowest = self._priorities[0]
        lane = self._lanes[lowest]
        dropped = lane.popleft() if self._overflow == "drop_oldest" else lane.pop()
        self._size -= 1
        if not lane:
            self._drop_lane(lowest)
        if self._on_drop is not None:
            self._on_drop(dropped)


def _check_priority(priority: float) -> None:
    if not isinstance(priority, int | float) or priority != priority:
        raise TypeError(f"priority must be a number, not {priority!r}")
