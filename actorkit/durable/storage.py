"""A system's connection to its store, which all that is durable in the system shares."""

from __future__ import annotations

import itertools
import os
import socket
import string
import sys
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

from ..codec import dumps
from ..core import Runtime, codec_for, logger
from ..store import (
    OPENING,
    Change,
    Conflict,
    Delete,
    Expect,
    Record,
    Retention,
    StoreSession,
    Writer,
    kinds,
)
from .erasures import Erasures
from .transport import Transport


class Storage:
    """It is a `Plugin` of the system's `Runtime`. `open_storage` makes it."""

    id: str
    """Random, and the same for as long as the store exists."""
    generation: int
    """Higher than that of any system that has opened the store before."""
    follows_a_kill = False

    def __init__(
        self, runtime: Runtime, session: StoreSession, retention: Retention, is_shared: bool
    ) -> None:
        self.runtime, self.session, self.retention = runtime, session, retention
        self.codec = codec_for(runtime)
        self.writer = Writer(runtime.loop, session)
        self.cluster: Transport | None = None
        self.erasures = Erasures()
        self._is_shared = is_shared
        self.running: set[str] = set()
        """The paths of the durable actors and pipelines that are in memory."""
        self.guards: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The state of each named guard that is in use."""
        self._serials = itertools.count(1)
        self._since = datetime.fromtimestamp(runtime.now(), UTC).isoformat(timespec="seconds")

    async def open(self) -> None:
        self.generation = await self.next_generation()
        # This id begins the id of each run. People type those, and runs are listed in their order.
        letters = self.runtime.random.choices(string.ascii_lowercase, k=3)
        self.runtime.id = f"{self.generation}{''.join(letters)}"
        # Refs outlive a process, so a generated name must differ from all earlier ones.
        self.runtime.serials = itertools.count(self.generation * 10**9 + 1)
        if not self._is_shared and await self.session.soonest(kinds.POST, 1):
            logger.warning("the store holds messages that only a node delivers: pass cluster=...")

    async def next_generation(self) -> int:
        """Take the store over from a system that was alone in it, or from a whole cluster."""
        while True:
            record = await self.get(*OPENING)
            before = {} if record is None else kinds.parse(record)
            with kinds.reading("the system"):
                self.id = before.get("id") or f"{self.runtime.random.getrandbits(128):032x}"
                epoch: int = before.get("generation", 0) + 1
                if not before.get("cluster"):
                    self.follows_a_kill = not before.get("closed", True)
            opening = self._opening(epoch, closed=False)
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

    def close(self, grace: float) -> None:
        if self.cluster is not None:
            self.cluster.close()
        if not self._is_shared:
            self.writer.write([self._opening(self.generation, closed=True)])
        self.writer.close()

    def new_key(self) -> str:
        """Later keys sort after earlier ones, also across systems."""
        return f"{self._epoch:08x}-{next(self._serials):010x}"

    def is_from_this_system(self, key: str) -> bool:
        return key.startswith(f"{self._epoch:08x}-")

    async def get(self, owner: str, kind: str, key: str) -> Record | None:
        return next(iter(await self.session.read(owner, [kind], key, key)), None)

    def _opening(self, generation: int, closed: bool) -> Record:
        data = {
            "id": self.id,
            "generation": generation,
            "closed": closed,
            "pid": os.getpid(),
            "host": socket.gethostname(),
            "program": _program(),  # Its arguments might be secret.
            "since": self._since,
        }
        return Record(*OPENING, dumps(data | ({"cluster": True} if self._is_shared else {})))


def storage_of(runtime: Runtime | None) -> Storage | None:
    first = runtime.plugins[0] if runtime is not None and runtime.plugins else None
    return first if isinstance(first, Storage) else None  # Other plug-ins need it, so it is first.


def storage_for(runtime: Runtime, what: str) -> Storage:
    """Raises a ValueError that names `what` if the system has no store."""
    if (storage := storage_of(runtime)) is None:
        raise ValueError(f'{what} needs a store: write open_system(store="agents.db")')
    return storage


def cluster_of(runtime: Runtime | None) -> Transport | None:
    return None if (storage := storage_of(runtime)) is None else storage.cluster


def _program() -> str:
    folder, file = os.path.split(sys.argv[0])
    return os.path.basename(folder) if file == "__main__.py" else file
