"""Signals: values that reach a turn in progress without going through the mailbox."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Collection, Hashable, Sequence
from types import UnionType
from typing import Any, Generic, TypeVar, get_args, get_origin

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from mailboxes import MailboxFull
from supervisors.utils import check_name

from ..waitgraph import Parked, WaitNode, current_wait_node, end_pause, refresh_pause

T = TypeVar("T")

_MOST_KEPT = 10_000

SignalKey = tuple[str, Hashable]
TakenSignal = tuple[SignalKey, object]


class Signal(Generic[T]):
    """A kind of signal, for `ref.signal` and `Actor.wait_for`.

    Args:
        name: Identifies the signal. It is printable text without a slash.
        type: The type of the signal's value.

    Raises:
        ValueError: The name is invalid.
    """

    __slots__ = ("name", "type")

    def __init__(self, name: str, type: type[T]) -> None:
        check_name(name)
        self.name = name
        self.type = type

    def __repr__(self) -> str:
        return f"Signal({self.name!r}, {getattr(self.type, '__name__', self.type)})"


def key_of(path: str, signal: Signal[T], id: Hashable) -> SignalKey:
    if not isinstance(signal, Signal):
        raise TypeError(f"{path}: pass a Signal, as in Signal({signal!r}, bool), not {signal!r}")
    if not isinstance(id, Hashable):
        raise TypeError(f"{path}: a signal's id must be hashable, such as text, not {id!r}")
    return signal.name, id


def check_value(path: str, signal: Signal[T], value: T) -> None:
    if not has_shallow_type(value, signal.type):
        raise TypeError(f"{path}: {signal!r} cannot carry a {type(value).__name__}")


def has_shallow_type(value: object, kind: Any) -> bool:
    """A shallow type check. It accepts the value if `isinstance` cannot check the type."""
    if get_origin(kind) is UnionType:
        return any(has_shallow_type(value, member) for member in get_args(kind))
    try:
        return isinstance(value, (float, int) if kind is float else get_origin(kind) or kind)
    except TypeError:
        return True


class Signals:
    """The signals of one inbox that no turn has consumed."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._kept: dict[SignalKey, deque[object]] = {}
        self._count = 0
        self._waiting: dict[SignalKey, list[PausingWait]] = {}

    def check_room(self, key: SignalKey) -> None:
        if self._count >= _MOST_KEPT and (key not in self._waiting or key in self._kept):
            raise MailboxFull(
                f"{self._path} already keeps {_MOST_KEPT:,} signals that no turn took"
            )

    def keep(self, key: SignalKey, value: object) -> None:
        self._kept.setdefault(key, deque()).append(value)
        self._added(key)

    def has(self, key: SignalKey) -> bool:
        return key in self._kept

    def kept(self, key: SignalKey) -> Sequence[object]:
        return self._kept.get(key, ())

    def all(self) -> list[TakenSignal]:
        return [(key, value) for key, values in self._kept.items() for value in values]

    def take_where(self, is_wanted: Callable[[object], bool]) -> tuple[TakenSignal, ...]:
        """Remove and return each signal whose value passes the test."""
        taken: list[TakenSignal] = []
        for key, values in list(self._kept.items()):
            for _ in range(len(values)):
                if is_wanted(value := values.popleft()):
                    taken.append((key, value))
                else:
                    values.append(value)
            if not values:
                del self._kept[key]
        self._count -= len(taken)
        return tuple(taken)

    def remove(self, key: SignalKey, value: object) -> None:
        self._count -= 1
        self._kept[key].remove(value)
        if not self._kept[key]:
            del self._kept[key]

    def give_back(self, taken: tuple[TakenSignal, ...]) -> None:
        """Put back the signals that an aborted turn had taken."""
        for key, value in reversed(taken):
            self._kept.setdefault(key, deque()).appendleft(value)
            self._added(key)

    async def take(
        self, key: SignalKey, actor: WaitNode, timeout: float | None, spent: float = 0
    ) -> object:
        """Wait for a signal. If this is cancelled, it has taken nothing."""
        if key not in self._kept:
            with anyio.move_on_after(None if timeout is None else max(timeout - spent, 0)):
                while key not in self._kept:
                    await self._wait(key, actor)
                    await checkpoint_if_cancelled()  # It may have just lost a `race`.
        if key not in self._kept:
            raise TimeoutError(f"{self._path} got no signal {_label(key)} within {timeout:g} s")
        self.remove(key, value := self._kept[key][0])
        return value

    async def _wait(self, key: SignalKey, actor: WaitNode) -> None:
        wait = PausingWait(f"waits for the signal {_label(key)}", actor)
        self._waiting.setdefault(key, []).append(wait)
        try:
            await wait.paused()
        finally:
            self._waiting[key].remove(wait)
            if not self._waiting[key]:
                del self._waiting[key]

    def _added(self, key: SignalKey) -> None:
        self._count += 1
        for wait in self._waiting.get(key, ()):
            wait.wake()


def _label(key: SignalKey) -> str:
    name, id = key
    return name if id is None else f"{name} (id={id!r})"


class PausingWait(Parked):
    """A wait for the outside world. The timeouts of the turns that depend on it are paused."""

    __slots__ = ("_text", "_actor", "_pausing")

    def __init__(self, text: str, actor: WaitNode) -> None:
        super().__init__(current_wait_node(), {})
        self._text, self._actor = text, actor
        self._pausing = False

    def blockers(self) -> Collection[WaitNode]:
        return ()

    def describe(self) -> str:
        return self._text

    async def paused(self) -> None:
        self._count(1)
        refresh_pause(self._actor)
        try:
            await self.park()
        finally:
            self._resume()

    def wake(self, value: object = None) -> None:
        super().wake(value)
        self._resume()  # At once, so that a closing system sees that there is work.

    def _resume(self) -> None:
        if self._pausing:
            self._count(-1)
            for wait_node in (self.wait_node, self._actor):
                if wait_node.paused:
                    end_pause(wait_node)

    def _count(self, change: int) -> None:
        self._pausing = change > 0
        for counter in (self.wait_node.loop, self.wait_node, self._actor):
            counter.signal_waits += change
