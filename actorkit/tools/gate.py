"""Guards whose permission can go stale: rate limits and breakers.

A call may wait for a later guard long after an earlier one let it in. So just before its body
begins, each such guard is asked once more.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from anyio.lowlevel import checkpoint


class Pass:
    """One entry into a gate."""

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.has_begun = False

    def is_good(self) -> bool:
        return True

    async def renew(self) -> None:
        """Wait until it is good, or raise."""

    def begin(self) -> None:
        self.has_begun = True

    async def end(self, error: BaseException | None) -> None:
        """If it has not begun, the error is another guard's."""


_passes: ContextVar[tuple[Pass, ...]] = ContextVar("passes", default=())


class Entrance:
    """A tool's last guard. `announce` records in a durable turn that the call has begun."""

    def __init__(
        self,
        tool: str,
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        announce: Callable[[], Awaitable[None]] | None = None,
    ) -> None:
        self.tool, self.args, self.kwargs = tool, args, kwargs
        self.passes: list[Pass] = []
        self.is_open = True
        self._announce = announce

    async def __aenter__(self) -> None:
        await self._confirm()
        if self._announce is not None:
            await self._announce()
            await self._confirm()
        self.is_open = False
        for each in self.passes:
            each.begin()

    async def __aexit__(self, *exit: object) -> None:
        pass

    async def _confirm(self) -> None:
        while stale := next((each for each in self.passes if not each.is_good()), None):
            await stale.renew()


current_entrance: ContextVar[Entrance | None] = ContextVar("entrance", default=None)


class Gate:
    _serves_keys = False
    _template: Gate | None = None
    """Of a copy, such as that for one lent key."""

    async def _new_pass(self, entrance: Entrance | None) -> Pass:
        """One that is not good yet."""
        raise NotImplementedError

    async def _outlook(self) -> Callable[[], tuple[float, bool]]:
        """A function that says when a call could enter, and whether it would fail until then."""
        raise NotImplementedError

    def _for_key(self, label: str, id: str) -> Self:
        raise NotImplementedError

    async def __aenter__(self) -> None:
        await checkpoint()
        if (entrance := current_entrance.get()) is not None and not entrance.is_open:
            entrance = None
        own = await self._new_pass(entrance)
        try:
            while not own.is_good():
                await own.renew()
        except BaseException as error:
            await own.end(error)
            raise
        own.begin() if entrance is None else entrance.passes.append(own)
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
            await own.end(error)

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
