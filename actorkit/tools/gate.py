"""Guards whose permission can go stale: rate limits and breakers.

A call may wait for a later guard long after an earlier one let it in. So just before its body
begins, each such guard is asked once more.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Any, NamedTuple, Self

from anyio.lowlevel import checkpoint


class StartOver(Exception):
    """A guard that had let the call in now wants it to wait, which it must do holding nothing."""


class Outlook(NamedTuple):
    ready_at: float
    fails_until_then: bool


class Pass:
    """One entry into a gate."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.is_in_call = False

    def is_good(self) -> bool:
        return True

    def renews_in_place(self) -> bool:
        """Whether it may wait while its call holds the later guards."""
        return False

    async def renew(self) -> None:
        """Wait until it is good, or raise."""

    def begin(self) -> None:
        self.is_in_call = True

    def hear(self, error: BaseException | None) -> None:
        """Given the outcome of its call, at most once."""

    def finish(self, error: BaseException | None) -> None:
        if self.is_in_call:
            self.is_in_call = False
            self.hear(error)

    async def leave(self) -> None:
        """Called last, also if the call never began."""


_passes: ContextVar[tuple[Pass, ...]] = ContextVar("actorkit.passes", default=())


def passes_held() -> tuple[Pass, ...]:
    """By the calling task, and by those that it works for."""
    return _passes.get()


class Entrance:
    """A tool's last guard. `announce` records in a durable turn that the call has begun."""

    def __init__(
        self,
        tool: str,
        arguments: tuple[tuple[Any, ...], dict[str, Any]],
        announce: Callable[[], Awaitable[None]] | None,
        is_retry: bool,
    ) -> None:
        self.tool, self.arguments, self.is_retry = tool, arguments, is_retry
        self.passes: list[Pass] = []
        self.is_open = True
        self._announce = announce

    async def __aenter__(self) -> None:
        if self.passes:
            await self._confirm()
        if self._announce is not None:
            await self._announce()
            await self._confirm()
        self.is_open = False
        for each in self.passes:
            each.begin()

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self.finish(error)

    def finish(self, error: BaseException | None) -> None:
        """All hear at once, before any of them waits for the store."""
        for each in self.passes:
            each.finish(error)

    async def _confirm(self) -> None:
        while stale := next((each for each in self.passes if not each.is_good()), None):
            if not stale.renews_in_place():
                raise StartOver
            await stale.renew()


def open_entrance() -> Entrance | None:
    """That of the tool whose guards are being entered."""
    entrance = current_entrance.get()
    return entrance if entrance is not None and entrance.is_open else None


current_entrance: ContextVar[Entrance | None] = ContextVar("actorkit.entrance", default=None)


class Gate:
    _serves_keys = False
    _template: Gate | None = None
    """Of a copy, such as that for one lent key."""

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        raise NotImplementedError

    async def _outlook(self) -> Callable[[], Outlook]:
        """A function that says, whenever it is asked, when this call could enter."""
        raise NotImplementedError

    def _for_key(self, label: str, id: str) -> Self:
        raise NotImplementedError

    async def __aenter__(self) -> None:
        await checkpoint()
        own = await self._new_pass(entrance := open_entrance())
        try:
            while not own.is_good():
                await own.renew()
        except BaseException:
            await own.leave()
            raise
        if entrance is None:
            own.begin()
        else:
            entrance.passes.append(own)
        _passes.set((*_passes.get(), own))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        own = next((each for each in reversed(_passes.get()) if each.gate is self), None)
        if own is not None:  # An abandoned async generator is closed in another context.
            _passes.set(tuple(each for each in _passes.get() if each is not own))
            own.finish(error)
            await own.leave()

    def _own_pass(self, verb: str) -> Pass:
        for each in reversed(_passes.get()):
            gate: Gate | None = each.gate
            while gate is not None and gate is not self:
                gate = gate._template
            if gate is self:
                return each
        raise RuntimeError(
            f"{verb} belongs in a tool that {self!r} guards (not in a process), or in its block"
        )
