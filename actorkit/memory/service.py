"""The state that all the memories and sessions of one system share.

It provides a lock for each owner, makes unique ids, and deletes expired sessions.
"""

from __future__ import annotations

from contextlib import suppress
from zlib import crc32

import anyio

from ..core import Runtime, codec_for
from ..durable import records_of
from ..store import Change, Conflict, Expect, Record, kinds

_LOCK_COUNT = 64
_SWEEP_INTERVAL = 60
_SWEEP_BATCH = 100


class MemoryService:
    def __init__(self, runtime: Runtime) -> None:
        self.runtime, self.records, self.codec = runtime, records_of(runtime), codec_for(runtime)
        self._locks = [anyio.Lock(fast_acquire=True) for _ in range(_LOCK_COUNT)]
        self._last_microsecond, self._next_sweep = 0, 0.0

    def lock_of(self, owner: str) -> anyio.Lock:
        """Several owners share each lock, so never take a second lock while you hold one."""
        return self._locks[crc32(owner.encode(errors="replace")) % _LOCK_COUNT]

    def new_version(self) -> str:
        """Return JSON text that differs from all earlier results, for use as a record's data."""
        return f'"{self.new_id()}"'

    def new_id(self) -> str:
        """Return an id that sorts after all earlier ids."""
        self._last_microsecond = max(self._last_microsecond + 1, int(self.runtime.now() * 1e6))
        return f"{self._last_microsecond:013x}{self.runtime.random.getrandbits(20):05x}"

    async def extend_retention(self, owner: str) -> list[Change]:
        """If the owner is a session, return the change that postpones its expiry.

        A session is deleted whole when nothing has been written to it for its retention period.
        This method also deletes such sessions from time to time.
        """
        if not owner.startswith(kinds.SESSION):
            return []
        if (now := self.runtime.now()) >= self._next_sweep:
            await self._delete_expired_sessions(now, keep=owner)
        due = now + kinds.SESSION_IN_USE.seconds_kept(self.records.retention)
        return [Record(kinds.MEMORY, kinds.SESSION_IN_USE, owner, self.new_version(), due)]

    async def _delete_expired_sessions(self, now: float, keep: str) -> None:
        self._next_sweep = now + _SWEEP_INTERVAL
        expired = [
            record
            for record in await self.records.session.soonest(kinds.MEMORY, _SWEEP_BATCH)
            if record.due is not None and record.due <= now and record.key != keep
        ]
        if expired:
            with suppress(Conflict):  # One of the sessions has just been written to again.
                await self.records.commit(
                    [
                        each
                        for it in expired
                        for each in (Expect(*it[:4]), *kinds.erasure_of(it.key))
                    ]
                )
        if len(expired) >= _SWEEP_BATCH - 1:  # The batch was full, so more may have expired.
            self._next_sweep = now
