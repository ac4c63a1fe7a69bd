"""What a system keeps for all its memory: locks, ids, and the end of old sessions."""

from __future__ import annotations

from contextlib import suppress
from zlib import crc32

import anyio

from ..core import Runtime, codec_for
from ..durable import records_of
from ..store import Change, Conflict, Expect, Record, kinds
from .scopes import SESSION

_LOCKS = 64
_SWEEP_EVERY = 60
_SWEPT_AT_ONCE = 100


class MemoryService:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.records, self.codec = runtime, records_of(runtime), codec_for(runtime)
        self._locks = [anyio.Lock(fast_acquire=True) for _ in range(_LOCKS)]
        self._microsecond, self._sweep_at = 0, 0.0

    def lock_of(self, owner: str) -> anyio.Lock:
        """Owners share locks, so never take a second."""
        return self._locks[crc32(owner.encode(errors="replace")) % _LOCKS]

    def new_mark(self) -> str:
        """A record's data that differs from all before it."""
        return f'"{self.new_id()}"'

    def new_id(self) -> str:
        """Later ones sort after earlier ones."""
        self._microsecond = max(self._microsecond + 1, int(self.runtime.now() * 1e6))
        return f"{self._microsecond:013x}{self.runtime.random.getrandbits(20):05x}"

    async def touch(self, owner: str) -> list[Change]:
        """A session goes whole, when it has not been written for its retention."""
        if not owner.startswith(SESSION):
            return []
        if (now := self.runtime.now()) >= self._sweep_at:
            await self._sweep(now, but=owner)
        due = now + kinds.SESSION_IN_USE.seconds_kept(self.records.retention)
        return [Record(kinds.MEMORY, kinds.SESSION_IN_USE, owner, self.new_mark(), due)]

    async def _sweep(self, now: float, but: str) -> None:
        self._sweep_at = now + _SWEEP_EVERY
        oldest = await self.records.session.soonest(kinds.MEMORY, _SWEPT_AT_ONCE)
        over = [it for it in oldest if it.due is not None and it.due <= now and it.key != but]
        changes = [each for it in over for each in (Expect(*it[:4]), *kinds.erasure_of(it.key))]
        if changes:
            with suppress(Conflict):  # One has just been written again.
                await self.records.commit(changes)
        if len(over) >= _SWEPT_AT_ONCE - 1:
            self._sweep_at = now


def keeping_of(runtime: Runtime) -> MemoryService:
    return runtime.service(MemoryService)
