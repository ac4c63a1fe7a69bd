"""A system's side of its store: what all its durable actors share."""

from __future__ import annotations

import itertools
import os
import socket
import string
import sys
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any
from weakref import WeakValueDictionary

from mailboxes.mailbox import Overflow
from supervisors.branch import Branch
from supervisors.node import Node
from supervisors.policy import Restart

from ..codec import dumps
from ..core.cell import Cell, Factory
from ..core.durability import Drainable
from ..core.events import DeadLetter, logger
from ..core.parent import start_or_adopt
from ..core.runtime import Runtime
from ..core.system_codec import codec_for
from . import kinds
from .cell import DurableCell
from .dead_letters import DeadLetterStore
from .erasing import Eraser
from .family import FamilySupervisor
from .inbox import DurableInbox
from .member_keys import MemberKeys
from .purging import Purger
from .requests import Requests
from .store import OPENING, Change, Conflict, Delete, Expect, Record, Retention, Session
from .transport import Transport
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
        self.letters = DeadLetterStore(self)
        self.requests = Requests(self)
        self.eraser, self.purger = Eraser(self), Purger(self)
        self.cluster: Transport | None = None
        self.families: dict[str, FamilySupervisor] = {}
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
        self.runtime.durability, self.runtime.direct_refs = self, False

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
        if self.cluster is not None:
            self.cluster.close()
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

    def family_of(self, path: str) -> FamilySupervisor | None:
        """The family of which the path is a member."""
        return self.families.get(path.rpartition("/")[0])

    def family_above(self, path: str) -> FamilySupervisor | None:
        """The family at or above the path."""
        return self.families.get(path.partition("/")[0])

    # The rest of the core's `Durability` protocol.

    async def spawn(
        self,
        parent: Branch,
        path: str,
        factory: Factory,
        capacity: int,
        overflow: Overflow,
        rules: tuple[Restart, float, float],
    ) -> None:
        def new_cell() -> Cell:
            return DurableCell(DurableInbox(self, path, capacity, overflow), path, factory, *rules)

        cell = new_cell()  # This checks the options, even if another node is to run the actor.
        if self.cluster is None or self.cluster.is_durable(parent.path):
            await start_or_adopt(parent, cell)
        else:
            await self.cluster.place_actor(parent, path, new_cell)

    async def start_family(
        self, parent: Branch, path: str, factory: Factory, awake: int, idle: float, capacity: int
    ) -> None:
        await start_or_adopt(parent, FamilySupervisor(self, path, factory, awake, idle, capacity))
        if self.cluster is not None:
            await self.cluster.settle()

    def is_family(self, node: Node) -> bool:
        return self.families.get(node.path) is node

    def member_keys(self, path: str) -> MemberKeys:
        return MemberKeys(self, path)

    def is_member(self, path: str) -> bool:
        return self.family_of(path) is not None

    def can_wake(self, path: str) -> bool:
        family = self.family_of(path)
        return family is not None and not family.leaving and family.is_ours(path.rpartition("/")[2])

    async def wake(self, path: str, patience: float | None) -> None:
        if (family := self.family_of(path)) is not None:
            await family.wake(path, patience)

    async def erase(self, path: str) -> None:
        await self.eraser.erase(path)

    async def purge(self, path: str, sessions: Iterable[str], failure_patterns: bool) -> None:
        await self.purger.purge(path, sessions, failure_patterns)

    def earlier_dead_letters(self) -> list[DeadLetter]:
        return self.letters.of_earlier_systems()

    async def retry_dead_letter(self, id: str) -> bool:
        return await self.letters.retry(id)

    def new_name(self, stem: str) -> str:
        return f"{stem}~{self.generation * 10**9 + next(self.runtime.serials)}"

    def drainables(self) -> list[Drainable]:
        return [*self.families.values(), self.requests]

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
