from bisect import bisect_left, insort
from collections import deque
from collections.abc import Callable, Iterator
from typing import Generic, Literal, Self, TypeVar, get_args

from anyio.lowlevel import checkpoint

from .errors import MailboxClosed, MailboxEmpty, MailboxFull
from .line import NOBODY, Line

T = TypeVar("T")
Overflow = Literal["wait", "reject", "drop_oldest", "drop_newest"]
_POLICIES = get_args(Overflow)


class Mailbox(Generic[T]):
    """A bounded queue: higher priority first, then in order of arrival.

    `overflow` says what a put into a full mailbox does: wait for room, raise `MailboxFull`, or
    drop the oldest or the newest item of the lowest priority, counting the new item. `on_drop`
    is called with each dropped item.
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
        # Below this size a put has nothing to think about. It is 0 while anyone waits.
        self._plain_room = capacity
        # One lane for each priority in use. Only the front lane, the highest, may be empty: it
        # is kept so that traffic at a single priority never makes or sorts a lane.
        self._front: deque[T] = deque()
        self._lanes: dict[float, deque[T]] = {0: self._front}
        self._priorities: list[float] = [0]
        self._putters = self._getters = NOBODY

    @property
    def capacity(self) -> int:
        return self._capacity

    @property
    def overflow(self) -> Overflow:
        return self._overflow

    @property
    def closed(self) -> bool:
        return self._closed

    def __len__(self) -> int:
        return self._size

    def __repr__(self) -> str:
        return f"<Mailbox {self._size}/{self._capacity}{' closed' if self._closed else ''}>"

    async def put(self, item: T, priority: float = 0) -> None:
        """Add an item. If this is cancelled, it has put nothing."""
        _check_priority(priority)
        await checkpoint()
        if self._overflow != "wait" or (self._size < self._capacity and not self._putters):
            self.put_nowait(item, priority)
            return
        if self._putters is NOBODY:
            self._putters = Line()
        await self._wait_in(self._putters, self._has_room_or_is_closed, priority)
        self._refuse_if_closed()
        self._insert(item, priority)

    def put_nowait(self, item: T, priority: float = 0) -> None:
        """Add an item, or raise `MailboxFull` where `put` would wait."""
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
        """Add an item that was accepted earlier, even past the capacity."""
        _check_priority(priority)
        self._refuse_if_closed()
        self._insert(item, priority)

    async def get(self) -> T:
        """Take the next item. If this is cancelled, it has taken nothing."""
        await checkpoint()
        if self._size <= len(self._getters):
            if self._getters is NOBODY:
                self._getters = Line()
            await self._wait_in(self._getters, self._has_item_or_is_closed, 0)
        return self.get_nowait()

    def get_nowait(self) -> T:
        """Take the next item, or raise `MailboxEmpty` where `get` would wait."""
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
        """Take the first equal item out of the queue. Returns whether there was one."""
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
        """Look at the items, in order, without taking them. Do not await while iterating."""
        for priority in reversed(self._priorities):
            yield from self._lanes[priority]

    def close(self) -> None:
        """Refuse further puts, and those that are waiting. Queued items can still be taken."""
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

    async def _wait_in(self, line: Line, can_go: Callable[[], bool], priority: float) -> None:
        self._plain_room = 0
        try:
            await line.wait_until(can_go, priority)
        finally:
            if not (self._putters or self._getters or self._closed):
                self._plain_room = self._capacity

    def _has_room_or_is_closed(self) -> bool:
        return self._size < self._capacity or self._closed

    def _has_item_or_is_closed(self) -> bool:
        return self._size > 0 or self._closed

    def _refuse_if_closed(self) -> None:
        if self._closed:
            raise MailboxClosed("the mailbox is closed")

    def _insert(self, item: T, priority: float) -> None:
        if priority not in self._lanes:
            self._lanes[priority] = deque()
            insort(self._priorities, priority)
        self._lanes[priority].append(item)
        self._size += 1
        if not self._front:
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
