"""A semaphore whose waits are visible to deadlock detection, and which can lend values."""

from __future__ import annotations

import sys
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from itertools import chain, count
from operator import attrgetter
from types import FrameType, TracebackType
from typing import Any, Generic, TypeVar, cast

import attrs
from anyio.lowlevel import checkpoint

from supervisors.utils import check_count

from ..base import Loop
from ..core import annotate, current_priority, current_runtime
from ..durable import cluster_of
from ..masking import Scrubber
from ..waitgraph import Parked, WaitList, WaitNode, current_wait_node
from .guard import Gate
from .key_selector import KeySelector, copy_guards_for_keys

T = TypeVar("T")
V = TypeVar("V")

# Tasks and threads that start inside a block inherit its slot, so `current` works in them.
_held: ContextVar[tuple[SemaphoreSlot, ...]] = ContextVar("actorkit.held_slots", default=())
lent_by_name: ContextVar[dict[str, object] | None] = ContextVar("actorkit.lent", default=None)
"""The lent values in a worker process, whose semaphores are not the caller's objects."""


@attrs.frozen
class SemaphoreStatistics:
    """The state of a semaphore, as `Semaphore.statistics` returns it.

    Attributes:
        size: The number of slots.
        holders: The name of the task that holds each occupied slot.
        waiters: The names of the waiting tasks, in the order in which they will enter.
    """

    size: int
    holders: tuple[str, ...]
    waiters: tuple[str, ...]

    @property
    def free(self) -> int:
        """The number of slots that nobody holds."""
        return self.size - len(self.holders)


class Semaphore(Generic[T]):
    """Lets at most `size` tasks in at a time. Use it as a tool's guard, or with `async with`.

    Tasks enter in the order of their turns' priority, and then of their arrival. A cancelled wait
    takes no slot. A semaphore may be made at module level: it serves one event loop at a time, and
    starts empty in a new event loop.

    Entering the semaphore raises `Deadlock` if the wait could never end. It raises `RuntimeError`
    if the semaphore is in use in another thread's event loop.

    Args:
        size: The number of slots.
        name: The name in errors and in the system's tree. In a cluster, a named semaphore applies
            to all nodes together.

    Raises:
        ValueError: `size` is not a whole number of at least 1.
    """

    def __init__(self: Semaphore[None], size: int, *, name: str | None = None) -> None:
        self.name, self._is_named = name or "semaphore", bool(name)
        check_count(f"the size of the semaphore {self.name}", size)
        self._size = size
        self._values: tuple[object, ...] = ()
        self._state: _SemaphoreState | None = None
        self.each: list[tuple[Any, ...]] = []
        """For each lent value, its own copies of the guards that were passed to `of`."""

    @staticmethod
    def of(
        values: Iterable[V], *, each: Gate | Sequence[Gate] = (), name: str | None = None
    ) -> Semaphore[V]:
        """Return a semaphore that lends each holder one of `values`, such as API keys.

        Get the value with `async with keys as key`. In a guarded tool, read `keys.current`, which
        also works in a thread or a process.

        A lent value is a secret, as is each string in a lent tuple, list, dict or record. Its text
        is replaced by `***` in any error that leaves the block or that actorkit reports, so it
        reaches no event and no log. The URL-encoded text is recognised too, but no other encoding.

        With `each`, a caller is lent the value that can be used soonest. The caller waits for that
        value, unless every value's breaker is open and has `when_open="fail"`. If the guards have
        names, the state of a text value is stored under a hash of the value.

        Args:
            values: The values to lend.
            each: Rate limits and breakers, of which each value gets its own copies. The attribute
                `each` lists those copies.
            name: As for `Semaphore`.

        Returns:
            A semaphore with one slot for each value.

        Raises:
            TypeError: `values` is a single string, or `each` contains another kind of guard.
            ValueError: `values` is empty.
        """
        title = f"the semaphore {name}" if name else "a semaphore"
        if isinstance(values, str | bytes):
            raise TypeError(f"{title} takes a list of values, not a single one")
        lent = tuple(values)
        if not lent:
            raise ValueError(f"{title} needs at least one value to lend")
        semaphore = Semaphore(len(lent), name=name)
        semaphore._values = lent
        semaphore.each = copy_guards_for_keys(lent, each, semaphore.name) if each else []
        return cast("Semaphore[V]", semaphore)

    @property
    def current(self) -> T:
        """The value that is lent to the caller, in a guarded tool or an `async with` block.

        Raises:
            RuntimeError: The caller does not hold this semaphore.
        """
        for slot in reversed(_held.get()):
            if slot.state.semaphore is self and slot.holder is not None:
                return cast(T, slot.value)
        if self.name in (lent := lent_by_name.get() or {}):
            return cast(T, lent[self.name])
        raise RuntimeError(
            f"the semaphore {self.name} is not held here: add it to the tool's guards, or read"
            " `current` inside its `async with` block"
        )

    def statistics(self) -> SemaphoreStatistics:
        """Return the size, and the names of the tasks that hold a slot or wait for a slot.

        Returns:
            A record with `size`, the number of `free` slots, and the names of the `holders` and the
            `waiters`.
        """
        state = self._state
        holders = [slot.holder.name for slot in state.slots if slot.holder] if state else []
        waiters = [wait.wait_node.name for wait in state.queue] if state else []
        return SemaphoreStatistics(self._size, tuple(holders), tuple(waiters))

    def __repr__(self) -> str:
        return f"<Semaphore {self.name}: {self.statistics().free} of {self._size} free>"

    async def __aenter__(self) -> T:
        wait_node = current_wait_node()
        state, frame = self._state_in(wait_node.loop), sys._getframe(1)
        slot = await state.acquire(wait_node)
        slot.frame = frame
        runtime = current_runtime.get() if self._is_named else None
        cluster = None if runtime is None or runtime.closed else cluster_of(runtime)
        if state.keys is not None or cluster is not None:
            try:
                async with AsyncExitStack() as guards:
                    keys, choices = state.keys, list(range(self._size))
                    if keys is not None:
                        choices = await keys.choose(slot, state.spare)
                    if cluster is not None:
                        slot.claimed_index, release_claim = await cluster.claim(self.name, choices)
                        guards.callback(release_claim)
                    index = slot.index if slot.claimed_index is None else slot.claimed_index
                    for guard in self.each[index] if keys else ():
                        await guards.enter_async_context(guard)
                    slot.guards = guards.pop_all()
            except BaseException:
                state.release(slot)
                raise
        _held.set((*_still_held(), slot))
        return cast(T, slot.value)

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        slot = self._slot_to_release(sys._getframe(1))
        try:
            if slot.guards is not None:
                await slot.guards.__aexit__(kind, error, trace)
        finally:
            slot.state.release(slot)
            _held.set(_still_held())
            if error is not None and slot.state.lends:
                slot.state.loop.scrub(error)

    def _state_in(self, loop: Loop) -> _SemaphoreState:
        state = self._state
        if state is None or state.loop is not loop:
            if state and state.slots and state.loop.runs_in_another_thread():
                raise RuntimeError(
                    f"the semaphore {self.name} is in use in another thread's event loop:"
                    " make one for each loop"
                )
            state = self._state = _SemaphoreState(self, loop)
        return state

    def _slot_to_release(self, frame: FrameType) -> SemaphoreSlot:
        own = [
            slot
            for slot in (*reversed(current_wait_node().holds), *reversed(_still_held()))
            if isinstance(slot, SemaphoreSlot) and slot.state.semaphore is self
        ]
        # Another task may close an abandoned async generator, so also search all slots by frame.
        all_slots = self._state.slots if self._state else {}
        same_frame = (slot for slot in chain(own, all_slots) if slot.frame is frame)
        slot = next(chain(same_frame, own, all_slots if len(all_slots) == 1 else ()), None)
        if slot is None:
            raise RuntimeError(f"the semaphore {self.name} must be left where it was entered")
        return slot


def _still_held() -> tuple[SemaphoreSlot, ...]:
    return tuple(slot for slot in _held.get() if slot.holder is not None)


def lent_values() -> dict[str, object]:
    """The values that are lent to the caller, by the names of their semaphores."""
    slots = [slot for slot in _still_held() if slot.state.lends]
    lenders = {slot.state.semaphore for slot in slots}
    values = {slot.name: slot.value for slot in slots}
    if len(values) < len(lenders):
        raise ValueError("semaphores that lend values to one process tool need different names")
    return values


class SemaphoreSlot:
    __slots__ = ("state", "index", "claimed_index", "holder", "frame", "guards")

    def __init__(self, state: _SemaphoreState, index: int, holder: WaitNode) -> None:
        self.state = state
        self.index = index
        self.claimed_index: int | None = None
        """In a cluster, the index of the value that was claimed. It replaces `index`."""
        self.guards: AsyncExitStack | None = None
        self.holder: WaitNode | None = holder
        self.frame: FrameType | None = None

    @property
    def value(self) -> object:
        index = self.index if self.claimed_index is None else self.claimed_index
        return self.state.semaphore._values[index] if self.state.lends else None

    @property
    def name(self) -> str:
        return self.state.semaphore.name

    def describe(self) -> str:
        own = sum(slot.holder is self.holder for slot in self.state.slots)
        return f"{self.name} ({own} of {self.state.size})"


class _SemaphoreState:
    """The slots and the queue in one event loop. A released slot goes directly to a waiter."""

    def __init__(self, semaphore: Semaphore[Any], loop: Loop) -> None:
        self.semaphore = semaphore
        self.loop = loop
        self.size = semaphore._size
        self.lends = bool(semaphore._values)
        self.slots: dict[SemaphoreSlot, None] = {}
        self.queue: list[_SlotWait] = []
        self.waits: WaitList = {}
        self.spare = list(range(len(semaphore._values)))
        """The indexes of the values that are not lent, least recently used first."""
        self.keys = KeySelector(semaphore.each, loop.time) if semaphore.each else None
        loop.semaphores.add(self)
        if self.lends:
            self._scrubber = Scrubber(semaphore._values)
            loop.scrubbers.add(self._scrubber)
        if loop.simulator is not None:
            loop.simulator.leak_checks.append(self._describe_leaks)
        self._arrivals = count()

    async def acquire(self, wait_node: WaitNode) -> SemaphoreSlot:
        if len(self.slots) < self.size:
            slot = self._grant(wait_node)
            try:
                await checkpoint()
            except BaseException:
                self.release(slot)
                raise
            return slot
        wait = _SlotWait(wait_node, self, (-current_priority(), next(self._arrivals)))
        insort(self.queue, wait, key=attrgetter("rank"))
        try:
            return cast(SemaphoreSlot, await wait.park())
        except BaseException:
            index = bisect_left(self.queue, wait.rank, key=attrgetter("rank"))
            if self.queue[index : index + 1] == [wait]:
                del self.queue[index]
            annotate(held_by=sorted({slot.holder.name for slot in self.slots if slot.holder})[:10])
            if wait.value is not None:  # asyncio can cancel a task that has been woken.
                self.release(wait.value)
            raise

    def release(self, slot: SemaphoreSlot) -> None:
        assert slot.holder is not None
        slot.holder.holds.remove(slot)
        slot.holder.stop_serving(self.waits)
        slot.holder = slot.frame = None
        del self.slots[slot]
        if self.lends:
            self.loop.keep_scrubber(self._scrubber)
            self.spare.append(slot.index if self.keys is None else self.keys.offer(slot.index))
        while self.queue:
            wait = self.queue.pop(0)
            if not wait.is_over():
                wait.wake(self._grant(wait.wait_node))
                return

    def _describe_leaks(self) -> list[str]:
        return [f"{it.holder.name} still holds {it.describe()}" for it in self.slots if it.holder]

    def _grant(self, wait_node: WaitNode) -> SemaphoreSlot:
        slot = SemaphoreSlot(self, self.spare.pop(0) if self.lends else 0, wait_node)
        self.slots[slot] = None
        wait_node.holds.append(slot)
        wait_node.blocked_wait_lists.append(self.waits)
        return slot


class _SlotWait(Parked):
    __slots__ = ("_state", "rank", "semaphore_name")

    def __init__(
        self, wait_node: WaitNode, state: _SemaphoreState, rank: tuple[float, int]
    ) -> None:
        super().__init__(wait_node, state.waits)
        self._state = state
        self.rank = rank
        self.semaphore_name = state.semaphore.name

    def blockers(self) -> Collection[WaitNode]:
        return [slot.holder for slot in self._state.slots if slot.holder is not None]

    def describe(self) -> str:
        return f"waits for {self.semaphore_name}"
