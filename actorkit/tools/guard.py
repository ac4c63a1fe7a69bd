"""The interfaces for writing a guard.

Most guards are plain async context managers: see `Guard`. Subclass `Gate` if the guard's permission
can expire while the call waits for a later guard, as with a rate limit or a breaker.
`read_only_mode.py` has the shortest example of a `Gate`.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from contextvars import ContextVar
from types import TracebackType

from anyio.lowlevel import checkpoint

from ..codec import Arguments

Guard = AbstractAsyncContextManager[object]
"""Any async context manager that can be entered many times, also by several tasks at once.

Write a class with `__aenter__` and `__aexit__`, and list an instance in `@tool(guards=[...])`. The
result of an `@asynccontextmanager` function is refused, because it can be entered only once.

Each attempt of the tool enters the guards in order, and leaves them in reverse order. A retry
enters them again. `__aenter__` waits to delay the attempt, or raises to refuse it. That wait does
not count against the tool's timeout, and the value that `__aenter__` returns is ignored.

`__aexit__` gets the attempt's error, which may be a cancellation, or `StartOver` if the body never
began. It should return None, so that the error is not suppressed. Both methods run in the event
loop, also for a tool that runs in a thread or a process.
"""

current_admission: ContextVar[Admission | None] = ContextVar("actorkit.admission", default=None)
held_permits: ContextVar[tuple[Permit, ...]] = ContextVar("actorkit.held_permits", default=())
"""The permits of the current task, including those that it inherited when it was started."""


class StartOver(Exception):
    """A permit has expired, so the attempt must leave all its guards and enter them again.

    The tool catches this error, and does not count it as a failed attempt.
    """


class Permit:
    """One call's permission to pass a `Gate`. Subclasses keep the state of that call.

    The methods are called in this order:

    1. `is_valid` and `renew` alternate until the permit is valid. Then the call enters later
       guards.
    2. Just before the tool's body, `is_valid` is called again. An invalid permit is renewed if
       `can_renew_in_place` allows it. Otherwise the attempt starts over with new permits.
    3. `begin` is called before the body, and `record_outcome` after it.
    4. `release` is called last, also if the call was refused or cancelled before it began.

    Every method has a default, so override only the methods that you need.
    """

    def __init__(self, gate: Gate) -> None:
        self.gate = gate
        self.is_running = False

    def is_valid(self) -> bool:
        """Whether the call may begin now. It is called many times, so it must change nothing."""
        return True

    def can_renew_in_place(self) -> bool:
        """Whether `renew` may wait while the call still holds its other guards."""
        return False

    async def renew(self) -> None:
        """Wait until the permit may be valid, or raise an error to refuse the call.

        Override this together with `is_valid`. Otherwise an invalid permit causes an endless loop.
        """

    def begin(self) -> None:
        """Note that the body begins now. An override must call `super().begin()`."""
        self.is_running = True

    def record_outcome(self, error: BaseException | None) -> None:
        """Receive the body's error, or None after a success. It is called at most once.

        The error may be a cancellation. Leave any work that must await to `release`.
        """

    def finish(self, error: BaseException | None) -> None:
        if self.is_running:
            self.is_running = False
            self.record_outcome(error)

    async def release(self) -> None:
        """Give back what the call has reserved and not used, and save any changed state."""


class Admission:
    """The last guard of every attempt. It checks all permits again just before the body begins.

    `announce` records in a durable turn that the call has begun. `is_pending` is true until the
    body begins.
    """

    def __init__(
        self,
        tool: str,
        arguments: Arguments,
        announce: Callable[[], Awaitable[None]] | None,
        is_retry: bool,
    ) -> None:
        self.tool, self.arguments, self.is_retry = tool, arguments, is_retry
        self.permits: list[Permit] = []
        self.is_pending = True
        self._announce = announce

    async def __aenter__(self) -> None:
        if self.permits:
            await self._renew_expired()
        if self._announce is not None:
            await self._announce()
            await self._renew_expired()
        self.is_pending = False
        for permit in self.permits:
            permit.begin()

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.finish(error)

    def finish(self, error: BaseException | None) -> None:
        """Give the outcome to every permit at once, before any `release` waits for the store."""
        for permit in self.permits:
            permit.finish(error)

    async def _renew_expired(self) -> None:
        while expired := next((permit for permit in self.permits if not permit.is_valid()), None):
            if not expired.can_renew_in_place():
                raise StartOver
            await expired.renew()


def pending_admission() -> Admission | None:
    """The admission of the tool whose guards are being entered, or None in a tool's body."""
    admission = current_admission.get()
    return admission if admission is not None and admission.is_pending else None


class Gate:
    """The base class of guards that are checked again just before the tool's body begins.

    A subclass implements `_new_permit`, and puts its rules in a subclass of `Permit`. The gate
    holds only the state that all calls share. To keep that state in the store, subclass
    `StatefulGate`.
    """

    async def _new_permit(self, admission: Admission | None) -> Permit:
        """Make the permit for one attempt. The permit need not be valid yet.

        Args:
            admission: The tool's name and arguments, and whether this attempt is a retry. It is
                None if the gate is used in a plain `async with` block.
        """
        raise NotImplementedError

    async def __aenter__(self) -> None:
        await checkpoint()
        permit = await self._new_permit(admission := pending_admission())
        try:
            while not permit.is_valid():
                await permit.renew()
        except BaseException:
            await permit.release()
            raise
        if admission is None:
            permit.begin()
        else:
            admission.permits.append(permit)
        held_permits.set((*held_permits.get(), permit))

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        permit = next((held for held in reversed(held_permits.get()) if held.gate is self), None)
        if permit is not None:  # It is None if another task closes an abandoned async generator.
            held_permits.set(tuple(held for held in held_permits.get() if held is not permit))
            permit.finish(error)
            await permit.release()
