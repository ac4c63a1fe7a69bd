"""A system's connection to its store, which all the durable parts of the system share."""

from __future__ import annotations

import itertools
import os
import socket
import string
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

from supervisors.utils import Watchable

from ..codec import dumps
from ..core import Runtime, codec_for, logger
from ..store import (
    OPENING,
    Change,
    Conflict,
    Delete,
    Expect,
    Lookups,
    Record,
    Retention,
    StoreSession,
    Writer,
    kinds,
)
from .paths import is_within
from .transport import Transport

# The page of `update_records` is small, because one record may hold megabytes.
PAGE_SIZE = 50


class Erasures(Watchable):
    """The paths that are being erased. Nothing may wake their actors or deliver to them.

    The watchers are notified whenever an erasure ends.
    """

    def __init__(self) -> None:
        super().__init__()
        self.paths: list[str] = []
        self.begun = 0
        """How many erasures have begun. A record read before the latest may have been deleted."""

    def overlaps(self, path: str) -> bool:
        """Whether the path is being erased, in whole or in part."""
        return any(is_within(path, it) or is_within(it, path) for it in self.paths)

    async def wait_for(self, path: str) -> None:
        while self.overlaps(path):
            await self.changed()


class Storage:
    """A `Plugin` of the system's `Runtime`, created by `open_storage`."""

    id: str
    """The store's random id, which never changes."""
    generation: int
    """A number that is higher than the generation of every system that opened the store before."""
    previous_process_was_killed = False

    def __init__(
        self, runtime: Runtime, session: StoreSession, retention: Retention, is_shared: bool
    ) -> None:
        self.runtime, self.session, self.retention = runtime, session, retention
        self.codec = codec_for(runtime)
        self.writer = Writer(runtime.loop, session)
        self.replies = Lookups(runtime.loop, session, kinds.REPLY)
        self.after_cancelled_writes = self.writer.empty_write
        """Ends after each `Records.write` whose caller was cancelled. Reads wait for it."""
        self.cluster: Transport | None = None
        self.erasures = Erasures()
        self._is_shared = is_shared
        self.running: set[str] = set()
        """The paths of the durable actors and pipelines that are in memory."""
        self.guards: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The state of each named guard that is in use."""
        self._serials = itertools.count(1)
        self._opened_at = datetime.fromtimestamp(runtime.now(), UTC).isoformat(timespec="seconds")

    async def open(self) -> None:
        self.generation = await self.next_generation()
        # This id is the prefix of each run's id, which people type and by which runs are sorted.
        letters = self.runtime.random.choices(string.ascii_lowercase, k=3)
        self.runtime.id = f"{self.generation}{''.join(letters)}"
        # Refs outlive a process, so a generated name must differ from all earlier ones.
        self.runtime.serials = itertools.count(self.generation * 10**9 + 1)
        if not self._is_shared and await self.session.soonest(kinds.POST, 1):
            logger.warning("the store holds messages that only a node delivers: pass cluster=...")

    async def next_generation(self) -> int:
        """Take over the store from an earlier system or cluster, and return a new generation."""
        while True:
            record = await self.get(*OPENING)
            before = {} if record is None else kinds.parse(record)
            with kinds.reading("the system"):
                self.id = before.get("id") or f"{self.runtime.random.getrandbits(128):032x}"
                epoch: int = before.get("generation", 0) + 1
                if not before.get("cluster"):
                    self.previous_process_was_killed = not before.get("closed", True)
            opening = self._opening_record(epoch, closed=False)
            changes: list[Change] = [Expect(*OPENING, record.data if record else None), opening]
            leases = [
                Delete(kinds.CLUSTER, kind)
                for kind in (kinds.NODE, kinds.BEAT)
                if not self._is_shared
            ]
            with suppress(Conflict):
                await self.session.commit([*changes, *leases])
                self._epoch = epoch
                if not self._is_shared:
                    self.writer.fence = Expect(*opening[:4])
                return epoch

    def start(self) -> None:
        self.runtime.start_soon(self.writer.run)
        self.runtime.start_soon(self.replies.run)

    def close(self, grace: float) -> None:
        if self.cluster is not None:
            self.cluster.close()
        if not self._is_shared:
            self.writer.write([self._opening_record(self.generation, closed=True)])
        self.writer.close()
        self.replies.close()

    def new_key(self) -> str:
        """Return a key that sorts after all earlier keys, including the keys of earlier systems."""
        return f"{self._epoch:08x}-{next(self._serials):010x}"

    def is_from_this_system(self, key: str) -> bool:
        return key.startswith(f"{self._epoch:08x}-")

    async def get(self, owner: str, kind: str, key: str) -> Record | None:
        return next(iter(await self.session.read(owner, [kind], key, key)), None)

    def _opening_record(self, generation: int, closed: bool) -> Record:
        data = {
            "id": self.id,
            "generation": generation,
            "closed": closed,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "program": _program_name(),  # The program's arguments might be secret.
            "since": self._opened_at,
        }
        return Record(*OPENING, dumps(data | ({"cluster": True} if self._is_shared else {})))


async def update_records(
    storage: Storage, owner: str, kind: str, plan: Callable[[Record], Sequence[Change]]
) -> None:
    """Make the changes that `plan` returns for each of the owner's records of one kind.

    The records are changed one page at a time. If another writer changes a record meanwhile,
    `plan` is called again for the whole page.
    """
    first = ""
    while page := await storage.session.read(owner, [kind], first, limit=PAGE_SIZE):
        changes: list[Change] = []
        for record in page:
            if planned := plan(record):
                changes += [Expect(*record[:4]), *planned]
        with suppress(Conflict):
            if changes:
                await storage.writer.write(changes).wait()
            first = f"{page[-1].key}\x01"


def storage_of(runtime: Runtime | None) -> Storage | None:
    first = runtime.plugins[0] if runtime is not None and runtime.plugins else None
    # Storage is always the first plug-in, because the other plug-ins need it.
    return first if isinstance(first, Storage) else None


def storage_for(runtime: Runtime, what: str) -> Storage:
    """Return the storage. If the system has no store, raise a ValueError that names `what`."""
    if (storage := storage_of(runtime)) is None:
        raise ValueError(f'{what} needs a store: write open_system(store="agents.db")')
    return storage


def cluster_of(runtime: Runtime | None) -> Transport | None:
    return None if (storage := storage_of(runtime)) is None else storage.cluster


def _program_name() -> str:
    folder, file = os.path.split(sys.argv[0])
    return os.path.basename(folder) if file == "__main__.py" else file
