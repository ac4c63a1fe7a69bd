"""The state of a gate. Each event loop has its own, and a named gate also keeps it in the store."""

from __future__ import annotations

import copy
import json
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Generic, NamedTuple, Self, TypeVar

import anyio

from supervisors.utils import Watchable, check_name

from ..base import Loop
from ..core import EventKind, current_origin, current_runtime
from ..durable import Storage, Transport, storage_of
from ..store import Change, Record, Write, kinds
from ..waitgraph import ExternalWait, current_wait_node
from .guard import Gate

# Rounding can make a timer fire slightly early. Virtual time would then never reach the deadline.
_MARGIN = 1e-6


class GuardState(Watchable):
    """What all calls through one gate share.

    Times in memory are on the event loop's clock, which never jumps. Stored times are seconds since
    the epoch. Gates with the same name must have equal `settings`.
    """

    def __init__(self, loop: Loop, title: str, settings: Hashable) -> None:
        super().__init__()
        self.loop, self.title, self.settings = loop, title, settings
        self.storage: Storage | None = None
        self.owner = ""
        self.is_loaded = True
        self.loading = anyio.Lock(fast_acquire=True)

    def restore(self, head: dict[str, Any], uses: Sequence[Record]) -> None:
        """Merge the stored state into memory. Where the two differ, keep the stricter value.

        `head` is the dict that was last given to `write`, and `uses` are a rate limit's records.
        """
        raise NotImplementedError

    @property
    def cluster(self) -> Transport | None:
        """The cluster with which this state is shared, if there is one."""
        return self.storage.cluster if self.storage and self.is_stored() else None

    async def refresh(self) -> None:
        """Read the changes that other nodes of the cluster have made."""

    def has_waiters(self) -> bool:
        return self.watched is not None

    def is_stored(self) -> bool:
        return self.storage is not None and not self.storage.writer.closed

    def write(self, head: Mapping[str, object], until: float, *more: Change) -> Write | None:
        """Store `head` and `more`. Without a store, or in a cluster, do nothing and return None.

        The record's retention period starts at `until`, the latest time that `head` refers to.
        """
        if self.storage is None or not self.is_stored() or self.cluster is not None:
            return None
        expires = self.to_epoch(max(until, self.loop.time())) + kinds.GUARD.seconds_kept()
        record = Record(self.owner, kinds.GUARD, "", json.dumps(head), None, expires)
        return self.storage.writer.write([record, *more])

    def to_epoch(self, time: float) -> float:
        return time - self.loop.time() + self.loop.now()

    def from_epoch(self, time: float) -> float:
        return time - self.loop.now() + self.loop.time()

    def emit(self, kind: EventKind, outcome: str, detail: str | None = None) -> None:
        if (runtime := current_runtime.get()) is not None:
            path, within = current_wait_node().name, current_origin()
            runtime.events.emit(
                kind, path, name=self.title, outcome=outcome, detail=detail, within=within
            )


# It is covariant, so that a list of different gates is a list of guards to a type checker.
State = TypeVar("State", bound=GuardState, covariant=True)
S = TypeVar("S", bound=GuardState)


class Availability(NamedTuple):
    """When a call could pass a gate, and whether an earlier call fails instead of waiting."""

    ready_at: float
    fails_fast: bool


class _StateHolder(Generic[State]):
    """A rate limit and its weighted copies share one holder, and therefore one state."""

    def __init__(self, kind: str, name: str | None) -> None:
        # The owner of the gate's records. No actor's path begins with a slash.
        self.owner = None if name is None else f"/{kind}/{name}"
        self.state: State | None = None


class StatefulGate(Gate, Generic[State]):
    """A gate with a `GuardState`. A subclass implements `_new_state` and `_new_permit`."""

    _original: StatefulGate[State] | None = None
    """The gate from which this gate was copied, for example for one lent key."""

    def __init__(self, kind: str, name: str | None) -> None:
        if name is not None:
            check_name(name)
        self.name, self._kind = name, kind
        self._title = f"a {kind}" if name is None else f"the {kind} {name}"
        self._holder: _StateHolder[State] = _StateHolder(kind, name)

    def _new_state(self, loop: Loop) -> State:
        raise NotImplementedError

    def _copy_for_key(self, label: str, key_id: str) -> Self:
        clone = copy.copy(self)
        clone._original, clone._title = self, f"{self._title} of {label}"
        clone._holder = _StateHolder(self._kind, self.name and f"{self.name}/{key_id}")
        return clone

    async def _state(self) -> State:
        """The state for the current event loop, loaded from the store if the gate has a name."""
        loop, holder, state = current_wait_node().loop, self._holder, self._holder.state
        if state is None or state.loop is not loop:
            if state is not None and state.has_waiters() and state.loop.runs_in_another_thread():
                raise RuntimeError(
                    f"{state.title} is in use in another thread's event loop: make one for each"
                )
            state = holder.state = self._new_state(loop)
        if holder.owner is not None and not state.is_stored():
            state = holder.state = _attach_to_store(holder.owner, state)
        if not state.is_loaded:
            await _load(state)
        if state.storage is not None and state.cluster is not None:
            await state.refresh()
        return state


def _attach_to_store(owner: str, state: S) -> S:
    """Return the state that all gates of this kind and name share in the system's store."""
    storage = storage_of(current_runtime.get())
    if storage is None or storage.writer.closed:
        return state
    shared: S = storage.guards.setdefault(owner, state)
    if shared.settings != state.settings:
        raise ValueError(f"{state.title} is already in use with other settings: rename one")
    if shared is state:
        state.storage, state.owner, state.is_loaded = storage, owner, False
    return shared


async def wait_for(what: str, changes: Watchable, until: float) -> None:
    """Wait until `changes` is notified, or until the time `until`.

    The wait is shown in the system's tree. It ends with time, so it is never part of a deadlock.
    """
    with ExternalWait(current_wait_node(), {}, f"waits for {what}", tuple, breakable=False):
        with anyio.move_on_at(until + _MARGIN):
            await changes.changed()


async def _load(state: GuardState) -> None:
    async with state.loading:
        if not state.is_loaded and state.storage is not None:
            await state.storage.writer.settled()
            records = await state.storage.session.read(state.owner, [kinds.GUARD, kinds.USE])
            if records and records[0].kind == kinds.GUARD:
                state.restore(json.loads(records[0].data), records[1:])
            state.is_loaded = True
