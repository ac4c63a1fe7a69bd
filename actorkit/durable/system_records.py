"""Keeps the records of higher folders: in the store if the system has one, or else in memory."""

from __future__ import annotations

import itertools
import json
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import anyio

from supervisors import Backoff
from supervisors.lowlevel import backoff_seconds
from supervisors.utils import Watchable

from ..base import StoreError
from ..codec import Json
from ..core import Runtime
from ..store import Change, MemorySession, Record, Rejected, Retention, StoreSession
from .storage import storage_of

_STORE_BACKOFF = Backoff(initial=0.1, maximum=10)
_EXPIRY_INTERVAL = 60
# The wall clock may be set, or the machine may sleep, while the event loop's clock does not notice.
_CLOCK_CHECK_INTERVAL = 30


class SystemRecords:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.now = runtime, runtime.now
        self._storage = storage = storage_of(runtime)
        self.is_persistent = storage is not None
        self._memory = MemorySession()
        self._next_expiry_at = 0.0
        self.session: StoreSession = self._memory if storage is None else storage.session
        self.retention = Retention() if storage is None else storage.retention

    @contextmanager
    def running(self, path: str) -> Iterator[None]:
        """Inside this block, `system.erase` refuses the path because it is in use."""
        paths = set() if self._storage is None else self._storage.running
        paths.add(path)
        try:
            yield
        finally:
            paths.discard(path)

    async def get(self, owner: str, kind: str, key: str = "") -> Record | None:
        return next(iter(await self.session.read(owner, [kind], key, key)), None)

    async def get_json(self, owner: str, kind: str, key: str = "") -> Json:
        record = await self.get(owner, kind, key)
        return None if record is None else json.loads(record.data)

    async def commit(self, changes: Sequence[Change]) -> None:
        """Write the changes. If the caller is cancelled, it still waits for the outcome."""
        if self._storage is not None:
            return await self._storage.writer.write(changes).wait()
        self.write_without_waiting(changes)

    def write_without_waiting(self, changes: Sequence[Change]) -> None:
        """The changes may be lost, because nobody learns whether the store has accepted them."""
        if self._storage is not None:
            self._storage.writer.write(changes)
            return
        self._memory.apply(changes)
        if self.now() >= self._next_expiry_at:
            self._next_expiry_at = self.now() + _EXPIRY_INTERVAL
            self._memory.drop_expired(self.now(), None)

    async def commit_with_retries(self, changes: Sequence[Change]) -> None:
        """Retry while the store fails, because a full disk must not use up a restart budget."""
        for failures in itertools.count():
            try:
                return await self.commit(changes)
            except Rejected:
                raise
            except StoreError:
                await anyio.sleep(backoff_seconds(_STORE_BACKOFF, failures, self.runtime.random))

    async def sleep_until(self, time: float, news: Watchable | None = None) -> None:
        """Sleep until `time`, in seconds since the epoch, or until `news` changes."""
        longest = (
            _CLOCK_CHECK_INTERVAL if self.runtime.loop.is_real and time < math.inf else math.inf
        )
        while (left := time - self.now()) > 0:
            with anyio.move_on_after(min(left + 1e-6, longest)):
                return await (anyio.sleep_forever() if news is None else news.changed())
        await anyio.lowlevel.checkpoint()


def records_of(runtime: Runtime) -> SystemRecords:
    return runtime.service(SystemRecords)
