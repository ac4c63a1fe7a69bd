"""The one task that writes to the store. It commits the waiting writes in one transaction."""

from __future__ import annotations

import math
import time
from collections.abc import Callable, Sequence

import anyio

from supervisors.utils import is_cancellation_by_scope

from ..base import Future, Loop, StoreError
from ..core import logger
from .interface import Busy, Change, Conflict, Expect, StoreSession

_SLOW_COMMIT = 0.02
_PURGE_EVERY = 60
_PURGE_BATCH = 1000


class Write:
    """Changes that are made together or not at all."""

    __slots__ = ("changes", "after", "done", "error", "_loop", "_callbacks", "_waiters")

    def __init__(self, loop: Loop, changes: Sequence[Change], after: Write | None) -> None:
        self.changes = changes
        self.after = after  # If that earlier write fails, this write fails with it.
        self.done = False
        self.error: StoreError | None = None
        self._loop = loop
        self._callbacks: list[Callable[[StoreError | None], None]] = []
        self._waiters: list[Future] = []

    def then(self, callback: Callable[[StoreError | None], None]) -> None:
        """The callback runs even if no task is waiting, so it can keep memory up to date."""
        if self.done:
            callback(self.error)
        else:
            self._callbacks.append(callback)

    async def ended(self) -> None:
        """Wait for the outcome. A cancellation is delayed, so that the caller always knows it."""
        if self.done:
            return
        self._waiters.append(waiter := self._loop.create_future())
        try:
            await waiter
        except anyio.get_cancelled_exc_class() as error:
            # A shield costs a tenth of a turn, so it is used only after a cancellation. The scope
            # stays cancelled, so the caller's next await raises.
            if not is_cancellation_by_scope(error):
                raise
            with anyio.CancelScope(shield=True):
                await self.ended()

    async def wait(self) -> None:
        await self.ended()
        if self.error is not None:
            raise type(self.error)(*self.error.args) from self.error.__cause__

    def finish(self, error: StoreError | None) -> None:
        self.done, self.error, self.changes, self.after = True, error, (), None
        for callback in self._callbacks:
            callback(error)
        for waiter in self._waiters:
            if not waiter.done():
                waiter.set_result(None)
        self._callbacks, self._waiters = [], []


class Writer:
    def __init__(self, loop: Loop, session: StoreSession) -> None:
        self._loop, self._session = loop, session
        self._waiting: list[Write] = []
        self._newest: Write | None = None
        self._wakeup: Future | None = None
        self.closed = self._failing = False
        self._purge_at = 0.0
        self._busy_since = math.inf
        self.fence: Expect
        """Begins each commit. Even if the store's lock fails, only the newest system can write."""
        self.on_fenced: Callable[[], None] = lambda: None
        self.empty_write = Write(loop, (), None)  # An empty write that has already succeeded.
        self.empty_write.finish(None)

    def write(self, changes: Sequence[Change], after: Write | None = None) -> Write:
        """Writes are made in the order of these calls."""
        write = Write(self._loop, changes, None if after is None or after.done else after)
        if self.closed:
            write.finish(StoreError("the store has closed with its system"))
        else:
            self._waiting.append(write)
            self._newest = write
            self._wake()
        return write

    async def settled(self) -> None:
        """Wait until a read would see every write so far."""
        if self._newest is not None:
            await self._newest.ended()

    def release_gil_if_slow(self) -> None:
        """Release the GIL if a commit is slow.

        An event loop that is never idle takes the GIL back before the database's thread has woken,
        so a commit can take seconds. A real sleep, however short, lets that thread run.
        """
        if self._loop.is_real and self._loop.time() > self._busy_since + _SLOW_COMMIT:
            time.sleep(0)

    def close(self) -> None:
        self.closed = True
        self._wake()

    async def run(self) -> None:
        while self._waiting or not self.closed:
            if not self._waiting:
                self._wakeup = self._loop.create_future()
                await self._wakeup
                continue
            self._busy_since = self._loop.time()
            batch, self._waiting = self._waiting, []
            await self._commit(batch)
            # No timer is needed: a store that is not written does not grow.
            if self._loop.now() >= self._purge_at and not self.closed:
                await self._purge()
            self._busy_since = math.inf

    async def _commit(self, batch: list[Write]) -> None:
        """If the batch fails, try each half, so that one bad write does not fail the others."""
        for write in batch:
            if write.after is not None and write.after.error is not None:
                write.finish(write.after.error)
        batch = [write for write in batch if not write.done]
        error: StoreError | None = None
        fence = self.fence
        try:
            if changes := [change for write in batch for change in write.changes]:
                await self._session.commit([fence, *changes])
        except Exception as failure:
            error = as_store_error(failure)
        if isinstance(error, Conflict) and await self._is_fenced_out(fence):
            error = Busy("another system has taken over the store, or this node's actors")
            self.on_fenced()
        if error is not None and len(batch) > 1 and not isinstance(error, Busy):
            await self._commit(batch[: len(batch) // 2])
            await self._commit(batch[len(batch) // 2 :])
            return
        if batch and not isinstance(error, Conflict):
            if error is not None and not self._failing:
                logger.error("the store cannot be written: %s", error)
            self._failing = error is not None
        for write in batch:
            write.finish(error)

    async def _is_fenced_out(self, fence: Expect) -> bool:
        try:
            found = await self._session.read(fence.owner, [fence.kind], fence.key, fence.key)
        except StoreError:
            return False
        return [record.data for record in found] != [fence.data]

    async def _purge(self) -> None:
        try:
            more = await self._session.purge(self._loop.now(), _PURGE_BATCH) == _PURGE_BATCH
        except Exception:
            more = False  # The next write will fail in the same way, and will report the error.
        self._purge_at = self._loop.now() + (0 if more else _PURGE_EVERY)

    def _wake(self) -> None:
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)


def as_store_error(error: Exception) -> StoreError:
    if isinstance(error, StoreError):
        return error
    wrapped = StoreError(f"the store failed: {error!r}")
    wrapped.__cause__ = error
    return wrapped
