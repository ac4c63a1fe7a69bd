"""A system's side of its store: what all its durable actors share."""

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

from mailboxes.mailbox import Overflow
from supervisors.policy import Restart

from ...codec import dumps
from ..cell import Cell, Factory
from ..events import logger
from ..runtime import Runtime
from ..store import OPENING, Change, Conflict, Delete, Expect, Record, Retention, Session
from ..system_codec import codec_for
from . import kinds
from .cell import DurableCell
from .erasing import Eraser
from .family import Members
from .inbox import DurableInbox
from .letters import Letters
from .purging import Purger
from .requests import Requests
from .writer import Writer


class Storage:
    id: str
    """Random, and the same for the whole life of the store."""
    generation: int
    """Higher than that of any system that has opened the store before."""
    follows_a_kill = False

    def __init__(self, runtime: Runtime, session: Session, retention: Retention) -> None:
        self.runtime, self.session, self.retention = runtime, session, retention
        self.codec = codec_for(runtime)
        self.writer = Writer(runtime.loop, session)
        self.letters = Letters(self)
        self.requests = Requests(self)
        self.eraser, self.purger = Eraser(self), Purger(self)
        self.running: set[str] = set()
        """The paths of the durable actors and pipelines that are in memory."""
        self.guards: WeakValueDictionary[str, Any] = WeakValueDictionary()
        """The state of each named guard that is in use."""
        self._serials = itertools.count(1)
        self._since = datetime.fromtimestamp(runtime.now(), UTC).isoformat(timespec="seconds")

    async def open(self, *, is_shared: bool) -> None:
        self._is_shared = is_shared
        self.generation = await self.next_generation()
        # Short, since people type the ids of runs, and in order, since they are listed by it.
        letters = self.runtime.random.choices(string.ascii_lowercase, k=3)
        self.runtime.id = f"{self.generation}{''.join(letters)}"
        if not is_shared and await self.session.soonest(kinds.POST, 1):
            logger.warning("the store holds messages that only a node delivers: pass cluster=...")
        await self.letters.load()
        await self.requests.read_new()
        self.runtime.storage, self.runtime.direct_refs = self, False

    async def next_generation(self) -> int:
        """A system that is alone ends a cluster's leases, and a node ends its fence."""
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

    def start_services(self) -> None:
        self.runtime.start_soon(self.writer.run)
        self.runtime.start_soon(self.requests.run)

    def close(self) -> None:
        self.requests.close()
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

    def new_cell(
        self,
        path: str,
        factory: Factory,
        capacity: int,
        overflow: Overflow,
        rules: tuple[Restart, float, float],
    ) -> Cell:
        return DurableCell(DurableInbox(self, path, capacity, overflow), path, factory, *rules)

    def new_family(
        self, path: str, factory: Factory, awake: int, idle: float, capacity: int
    ) -> Members:
        return Members(self, path, factory, awake, idle, capacity)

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


def _program() -> str:
    folder, file = os.path.split(sys.argv[0])
    return os.path.basename(folder) if file == "__main__.py" else file
