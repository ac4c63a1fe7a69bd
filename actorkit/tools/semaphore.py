from __future__ import annotations

import sys
from bisect import bisect_left, insort
from collections.abc import Collection, Iterable, Sequence
from contextlib import AsyncExitStack
from contextvars import ContextVar
from itertools import chain, count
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
from .gate import Gate
from .keyed import Keys, guards_for

T = TypeVar("T")
V = TypeVar("V")

# Tasks and threads that are started inside a block inherit its slot, for `current`.
_held: ContextVar[tuple[_Slot, ...]] = ContextVar("actorkit.held_slots", default=())
lent_by_name: ContextVar[dict[str, Any] | None] = ContextVar("actorkit.lent_by_name", default=None)
"""In a worker process, whose semaphores are other objects than the caller's."""


@attrs.frozen
class SemaphoreStatistics:
    size: int
    holders: tuple[str, ...]
    waiters: tuple[str, ...]

    @property
    def free(self) -> int:
        return self.size - len(self.holders)


class Semaphore(Generic[T]):
    """Lets `size` tasks in at a time: by the priority of their turns, then in order of arrival.

    It may be made at module level: it serves one event loop at a time, and starts afresh in a new
    one. A cancelled wait has taken nothing.
    """

    def __init__(self: Semaphore[None], size: int, *, name: str | None = None) -> None:
        self.name, self._is_named = name or "semaphore", bool(name)
        check_count(f"the size of the semaphore {self.name}", size)
        self._size = size
        self._values: tuple[Any, ...] = ()
        self._state: _State | None = None
        self.each: list[tuple[Any, ...]] = []
        """For each lent value, its own copies of the guards that `of` was given."""

    @staticmethod
    def of(
        values: Iterable[V], *, each: Gate | Sequence[Gate] = (), name: str | None = None
    ) -> Semaphore[V]:
        """A semaphore that lends each holder one of `values`, which are treated as secrets.

        Each value gets its own copy of the rate limits and breakers in `each`, and a holder is lent
        the one that can be used soonest.
        """
        title = f"the semaphore {name}" if name else "a semaphore"
        if isinstance(values, str | bytes):
            raise TypeError(f"{title} takes a list of values, not a single one")
        lent = tuple(values)
        if not lent:
            raise ValueError(f"{title} needs at least one value to lend")
        semaphore = Semaphore(len(lent), name=name)
        semaphore._values = lent
        semaphore.each = guards_for(lent, each, semaphore.name) if each else []
        return cast("Semaphore[V]", semaphore)

    @property
    def current(self) -> T:
        """The value that is lent to the caller: in a tool that this guards, or in its block."""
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
        state = self._state
        holders = [slot.holder.name for slot in state.slots if slot.holder] if state else []
        waiters = [wait.wait_node.name for wait in state.line] if state else []
        return SemaphoreStatistics(self._size, tuple(holders), tuple(waiters))

    def __repr__(self) -> str:
        return f"<Semaphore {self.name}: {self.statistics().free} of {self._size} free>"

    async def __aenter__(self) -> T:
        wait_node = current_wait_node()
        state, block = self._state_in(wait_node.loop), sys._getframe(1)
        slot = await state.acquire(wait_node)
        slot.block = block
        runtime = current_runtime.get() if self._is_named else None
        cluster = None if runtime is None or runtime.closed else cluster_of(runtime)
        if state.keys is not None or cluster is not None:
            try:
                async with AsyncExitStack() as guards:
                    keys, choices = state.keys, list(range(self._size))
                    if keys is not None:
                        choices = await keys.choose(slot, state.spare)
                    if cluster is not None:
                        slot.lent, give_back = await cluster.claim(self.name, choices)
                        guards.callback(give_back)
                    for guard in (
                        self.each[slot.index if slot.lent is None else slot.lent] if keys else ()
                    ):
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

    def _state_in(self, loop: Loop) -> _State:
        state = self._state
        if state is None or state.loop is not loop:
            if state and state.slots and state.loop.runs_in_another_thread():
                raise RuntimeError(
                    f"the semaphore {self.name} is in use in another thread's event loop:"
                    " make one for each loop"
                )
            state = self._state = _State(self, loop)
        return state

    def _slot_to_release(self, block: FrameType) -> _Slot:
        own = [
            slot
            for slot in (*reversed(current_wait_node().holds), *reversed(_still_held()))
            if isinstance(slot, _Slot) and slot.state.semaphore is self
        ]
        # An abandoned async generator is closed in a task that knows nothing of its past.
        everyones = self._state.slots if self._state else {}
        same_block = (slot for slot in chain(own, everyones) if slot.block is block)
        slot = next(chain(same_block, own, everyones if len(everyones) == 1 else ()), None)
        if slot is None:
            raise RuntimeError(f"the semaphore {self.name} must be left where it was entered")
        return slot


def _still_held() -> tuple[_Slot, ...]:
    return tuple(slot for slot in _held.get() if slot.holder is not None)


def lent_values() -> dict[str, Any]:
    """What is lent to the caller, by the names of the semaphores."""
    slots = [slot for slot in _still_held() if slot.state.lends]
    lenders = {slot.state.semaphore for slot in slots}
    values = {slot.name: slot.value for slot in slots}
    if len(values) < len(lenders):
        raise ValueError("semaphores that lend values to one process tool need different names")
    return values


class _Slot:
    __slots__ = ("state", "index", "lent", "holder", "block", "guards")

    def __init__(self, state: _State, index: int, holder: WaitNode) -> None:
        self.state = state
        self.index = index
        self.lent: int | None = None
        """In a cluster: the index of the value that no other node has."""
        self.guards: AsyncExitStack | None = None
        self.holder: WaitNode | None = holder
        self.block: FrameType | None = None

    @property
    def value(self) -> Any:
        index = self.index if self.lent is None else self.lent
        return self.state.semaphore._values[index] if self.state.lends else None

    @property
    def name(self) -> str:
        return self.state.semaphore.name

    def describe_leak(self) -> str:
        assert self.holder is not None
        return f"{self.holder.name} still holds {self.describe()}"

    def describe(self) -> str:
        own = sum(slot.holder is self.holder for slot in self.state.slots)
        return f"{self.name} ({own} of {self.state.size})"


class _State:
    """A semaphore in one event loop. A slot passes straight from its holder to the next."""

    def __init__(self, semaphore: Semaphore[Any], loop: Loop) -> None:
        self.semaphore = semaphore
        self.loop = loop
        self.size = semaphore._size
        self.lends = bool(semaphore._values)
        self.slots: dict[_Slot, None] = {}
        self.line: list[_AwaitingSlot] = []
        self.waits: WaitList = {}
        self.spare = list(range(len(semaphore._values)))
        """The indexes of the values that are not lent, the longest unused first."""
        self.keys = Keys(semaphore.each, loop.time) if semaphore.each else None
        loop.semaphores.add(self)
        if self.lends:
            self._scrubber = Scrubber(semaphore._values)
            loop.scrubbers.add(self._scrubber)
        if loop.simulator is not None:
            loop.simulator.leak_checks.append(lambda: [slot.describe_leak() for slot in self.slots])
        self._tickets = count()

    async def acquire(self, wait_node: WaitNode) -> _Slot:
        if len(self.slots) < self.size:
            slot = self._give(wait_node)
            try:
                await checkpoint()
            except BaseException:
                self.release(slot)
                raise
            return slot
        wait = _AwaitingSlot(wait_node, self, (-current_priority(), next(self._tickets)))
        insort(self.line, wait, key=_rank)
        try:
            return cast(_Slot, await wait.park())
        except BaseException:
            index = bisect_left(self.line, wait.rank, key=_rank)
            if self.line[index : index + 1] == [wait]:
                del self.line[index]
            annotate(held_by=sorted({slot.holder.name for slot in self.slots if slot.holder})[:10])
            if wait.value is not None:  # asyncio can cancel a task that has been woken.
                self.release(wait.value)
            raise

    def release(self, slot: _Slot) -> None:
        assert slot.holder is not None
        slot.holder.holds.remove(slot)
        slot.holder.stop_serving(self.waits)
        slot.holder = slot.block = None
        del self.slots[slot]
        if self.lends:
            self.spare.append(slot.index if self.keys is None else self.keys.offer(slot.index))
        while self.line:
            wait = self.line.pop(0)
            if not wait.is_over():
                wait.wake(self._give(wait.wait_node))
                return

    def _give(self, wait_node: WaitNode) -> _Slot:
        slot = _Slot(self, self.spare.pop(0) if self.lends else 0, wait_node)
        self.slots[slot] = None
        wait_node.holds.append(slot)
        wait_node.serves.append(self.waits)
        return slot


class _AwaitingSlot(Parked):
    __slots__ = ("_state", "rank", "through")

    def __init__(self, wait_node: WaitNode, state: _State, rank: tuple[float, int]) -> None:
        super().__init__(wait_node, state.waits)
        self._state = state
        self.rank = rank
        self.through = state.semaphore.name

    def blockers(self) -> Collection[WaitNode]:
        return [slot.holder for slot in self._state.slots if slot.holder is not None]

    def describe(self) -> str:
        return f"waits for {self.through}"


def _rank(wait: _AwaitingSlot) -> tuple[float, int]:
    return wait.rank
