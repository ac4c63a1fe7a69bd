"""The state of a guard: one for each event loop, and for a named guard also in the store."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, Generic, TypeVar

import anyio

from supervisors.utils import Watchable, check_name

from ..base import Loop
from ..core import EventKind, current_origin, current_runtime
from ..durable import Transport, storage_of
from ..store import Change, Record, kinds
from ..waitgraph import Watched, current_wait_node

if TYPE_CHECKING:
    from ..durable import Storage
    from ..store import Write


# A timer may ring a rounding error early, and virtual time would then never get there.
_MARGIN = 1e-6


class GuardState(Watchable):
    """Its times are on the event loop's clock, which never jumps."""

    def __init__(self, loop: Loop, title: str, settings: object) -> None:
        super().__init__()
        self.loop, self.title, self.settings = loop, title, settings
        self.storage: Storage | None = None
        self.owner = ""
        self.is_loaded = True
        self.loading = anyio.Lock(fast_acquire=True)

    def absorb(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        """Add what the store knows. Where memory is stricter, memory holds."""
        raise NotImplementedError

    @property
    def cluster(self) -> Transport | None:
        """If it is shared with other nodes."""
        return self.storage.cluster if self.storage and self.is_stored() else None

    async def refresh(self) -> None:
        """Hear what other nodes have found."""

    def has_waiters(self) -> bool:
        return self.watched is not None

    def is_stored(self) -> bool:
        return self.storage is not None and not self.storage.writer.closed

    def write(self, head: dict[str, Any], until: float, *more: Change) -> Write | None:
        """`until` is the last moment that the head speaks of."""
        if self.storage is None or not self.is_stored() or self.cluster is not None:
            return None
        expires = self.to_epoch(max(until, self.loop.time())) + kinds.GUARD.seconds_kept()
        record = Record(self.owner, kinds.GUARD, "", json.dumps(head), None, expires)
        return self.storage.writer.write([record, *more])

    def to_epoch(self, time: float) -> float:
        return time - self.loop.time() + self.loop.now()

    def from_epoch(self, time: float) -> float:
        return time - self.loop.now() + self.loop.time()

    async def wait(self, until: float = math.inf, news: Watchable | None = None) -> None:
        """Until then, or until a change of this state or of `news`."""
        await wait_for(self.title, news or self, until)

    def emit(self, kind: EventKind, outcome: str, detail: str | None = None) -> None:
        if (runtime := current_runtime.get()) is not None:
            path, within = current_wait_node().name, current_origin()
            runtime.events.emit(
                kind, path, name=self.title, outcome=outcome, detail=detail, within=within
            )


State = TypeVar("State", bound=GuardState)


class StatefulGuard(Generic[State]):
    def __init__(self, kind: str, name: str | None, make: Callable[[Loop], State]) -> None:
        self._owner = None if name is None else f"/{kind}/{name}"  # No actor's path begins so.
        self._make = make
        self._state: State | None = None

    async def state(self) -> State:
        loop, state = current_wait_node().loop, self._state
        if state is None or state.loop is not loop:
            if state is not None and state.has_waiters() and state.loop.runs_in_another_thread():
                raise RuntimeError(
                    f"{state.title} is in use in another thread's event loop: make one for each"
                )
            state = self._state = self._make(loop)
        if self._owner is not None and not state.is_stored():
            state = self._state = self._bound(self._owner, state)
        if not state.is_loaded:
            await _load(state)
        if state.storage is not None and state.cluster is not None:
            await state.refresh()
        return state

    def _bound(self, owner: str, state: State) -> State:
        """Guards of one name are one guard in their store."""
        storage = storage_of(current_runtime.get())
        if storage is None or storage.writer.closed:
            return state
        shared: State = storage.guards.setdefault(owner, state)
        if shared.settings != state.settings:
            raise ValueError(f"{state.title} is already in use with other settings: rename one")
        if shared is state:
            state.storage, state.owner, state.is_loaded = storage, owner, False
        return shared


async def wait_for(what: str, news: Watchable, until: float) -> None:
    """It shows in the tree. Time ends it, so it is never part of a deadlock."""
    with Watched(current_wait_node(), {}, f"waits for {what}", tuple, breakable=False):
        with anyio.move_on_at(until + _MARGIN):
            await news.changed()


def check_guard_name(name: str | None) -> None:
    if name is not None:
        check_name(name)


async def _load(state: GuardState) -> None:
    async with state.loading:
        if not state.is_loaded and state.storage is not None:
            await state.storage.writer.settled()
            records = await state.storage.session.read(state.owner, [kinds.GUARD, kinds.USE])
            if records and records[0].kind == kinds.GUARD:
                state.absorb(json.loads(records[0].data), records[1:])
            state.is_loaded = True
