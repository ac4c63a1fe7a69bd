"""Which node has which unit: a shard of a family, or one durable actor, job or heartbeat."""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial
from typing import Protocol

import anyio

from supervisors.utils import Watchable

from ..base import StoreError
from ..codec import Json, dumps
from ..core import logger
from ..durable import Storage
from ..store import Change, Conflict, Expect, Record, kinds
from .layout import group_of, number_of, shard_of
from .membership import Membership

TICK = 0.25
_RENEWALS = 5


class Group(Protocol):
    """What this node could run."""

    kind: str
    units: list[str]

    def gained(self, unit: str) -> None: ...
    async def ready(self) -> None:
        """Wait until what it has gained can be reached."""

    def saw_its_retirement(self, mark: str | None) -> None: ...
    def is_busy(self, unit: str) -> bool:
        """Whether a long turn is running in it."""

    async def vacate(self, unit: str) -> None:
        """Stop all of it."""


class Placement(Watchable):
    """It changes when any unit has moved, or this node has become sure of its lease again."""

    def __init__(self, storage: Storage, lease: float, tell_the_others: Callable[[], None]) -> None:
        super().__init__()
        self._storage, self._runtime = storage, storage.runtime
        self.membership = Membership(storage, lease)
        self.groups: dict[str, Group] = {}
        self.kinds: dict[str, str] = {}
        """Of each group or pool that any node offers."""
        self.held: dict[str, int] = {}
        """With its fencing number."""
        self.is_leaving = False
        self.must_be_gone_by = math.inf
        self.on_gain: Callable[[], object] = lambda: None
        self.pools: set[str] = set()
        self._tell_the_others = tell_the_others
        self._records: dict[str, Record] = {}
        self._owners: dict[str, str] = {}
        self._going: set[str] = set()
        self._turn = anyio.Lock()
        self._news, self._has_news = Watchable(), False
        self._announced: Json = None
        self._renew_at = -math.inf

    def unit_of(self, path: str) -> str | None:
        """The path may be a member's, a single actor's, or that of a child of one."""
        kinds, names = self.kinds, path.split("/")
        if len(names) > 1 and kinds.get(names[0]) == "family":
            return shard_of(names[0], names[1])
        above = ("/".join(names[:end]) for end in range(1, len(names) + 1))
        return next((each for each in above if kinds.get(each) == "actor"), None)

    def others_offer(self, path: str) -> bool:
        beats = self.membership.beats.items()
        return any(
            path in it["offers"] and not it["leaving"]
            for name, it in beats
            if name != self.membership.name
        )

    def owner_of(self, unit: str) -> str | None:
        """As last seen. This node has it only while it is sure."""
        if unit in self.held:
            return self.membership.name if self.membership.is_sure() else None
        owner = self._owners.get(unit)
        return None if owner == self.membership.name else owner

    def look_again(self) -> None:
        self._has_news = True
        self._news.notify()

    def may_wait(self) -> bool:
        return bool(self.membership.life) and self._runtime.loop.time() < self.must_be_gone_by

    def is_handing_over(self) -> bool:
        return bool(self._going) or any(self._is_anothers(unit) for unit in self.held)

    async def run(self) -> None:
        while True:
            self._has_news = False
            await self.settle()
            with anyio.move_on_after(0 if self._has_news else TICK):
                await self._news.changed()

    async def settle(self) -> None:
        async with self._turn:
            try:
                await self._keep_the_lease()
                await self._look()
                await self._take_and_give()
            except StoreError as error:
                logger.debug("the cluster's records cannot be had: %s", error)
            self.notify()

    def lose_the_lease(self) -> None:
        if self.membership.life and not self._runtime.closed:
            self.membership.life = 0
            logger.error("this node has lost its lease: its actors stop, and it joins again")
            self._runtime.events.emit("node", "", name=self.membership.name, outcome="lost")
            for unit in list(self.held):
                self.give_up(unit)
            self.look_again()

    def give_up(self, unit: str) -> None:
        if self.held.pop(unit, None) is not None:
            self._going.add(unit)
            self._runtime.start_soon(partial(self._release, unit, self.groups[group_of(unit)]))
            self.notify()

    def departure(self) -> list[Change]:
        """A unit's record that is left behind tells the next owner of a death."""
        own = [
            it for unit, it in self._records.items() if unit in self.held and self.membership.life
        ]
        return [*(kinds.delete_one(*it[:3]) for it in own), *self.membership.departure()]

    def withdraw(self, name: str) -> None:
        for unit in self.groups[name].units:
            self.give_up(unit)
        del self.groups[name]
        self.sum_up()
        self.look_again()

    def sum_up(self) -> None:
        others = (it for name, it in self.membership.beats.items() if name != self.membership.name)
        offered = {name: kind for beat in others for name, kind in beat["offers"].items()}
        if (offered := offered | self._offers()) != self.kinds:
            self.kinds = offered
            self._runtime.arrived()

    def _offers(self) -> dict[str, str]:
        offers = {name: group.kind for name, group in self.groups.items()}
        return offers | dict.fromkeys(self.pools, "pool")

    async def _keep_the_lease(self) -> None:
        membership, now = self.membership, self._runtime.loop.time()
        facts = {"offers": self._offers(), "leaving": self.is_leaving}
        if not membership.life:
            if self._going:
                raise StoreError("its old actors are still stopping")
            await self._storage.writer.settled()  # Or their last writes would get the new fence.
            await membership.join(facts)
        elif facts != self._announced or now >= self._renew_at:
            try:
                await membership.renew(facts)
            except Conflict:
                self.lose_the_lease()
                raise
        else:
            return
        if facts != self._announced:
            self._tell_the_others()
        self._announced, self._renew_at = facts, now + min(membership.lease / _RENEWALS, 1)

    async def _look(self) -> None:
        groups = list(self.groups.items())
        membership, records = (
            self.membership,
            await self._storage.session.read(
                kinds.CLUSTER, [kinds.BEAT, kinds.RETIRED, kinds.UNIT]
            ),
        )
        if await membership.take_note([it for it in records if it.kind == kinds.BEAT]):
            self._tell_the_others()
        self._records = {it.key: it for it in records if it.kind == kinds.UNIT}
        tenures = {unit: _tenure_in(it.data) for unit, it in self._records.items()}
        self._owners = {unit: it[0] for unit, it in tenures.items() if membership.is_alive(*it)}
        marks = {it.key: it.data for it in records if it.kind == kinds.RETIRED}
        for name, group in groups:
            group.saw_its_retirement(marks.get(name))
        self.sum_up()

    async def _take_and_give(self) -> None:
        membership = self.membership
        for unit in [unit for unit in self.held if self._is_anothers(unit)]:
            if not (self.may_wait() and self.groups[group_of(unit)].is_busy(unit)):
                self.give_up(unit)
        wanted = [
            unit
            for group in self.groups.values()
            for unit in group.units
            if unit not in self.held
            and unit not in self._going
            and self._owners.get(unit, membership.name) == membership.name
            and not self._is_anothers(unit)
        ]
        if not (wanted and membership.life):
            return
        # The keys that this node makes must sort after those of the units' last owner.
        fence, life = await self._storage.next_generation(), membership.life
        data = dumps({"node": membership.name, "life": life, "fence": fence})
        changes: list[Change] = []
        for unit in wanted:
            old = self._records.get(unit)
            changes += [
                Expect(kinds.CLUSTER, kinds.UNIT, unit, old.data if old else None),
                Record(kinds.CLUSTER, kinds.UNIT, unit, data),
            ]
        await membership.commit(changes)
        self._storage.previous_process_was_killed |= any(unit in self._records for unit in wanted)
        for unit in wanted if membership.life == life else ():
            self._records[unit], self._owners[unit] = (
                Record(kinds.CLUSTER, kinds.UNIT, unit, data),
                membership.name,
            )
            if (group := self.groups.get(group_of(unit))) is None:
                await self._let_go(unit)
            else:
                self.held[unit] = fence
                group.gained(unit)
        self.on_gain()
        self._runtime.arrived()
        self._tell_the_others()

    def _is_anothers(self, unit: str) -> bool:
        """A shard goes to the node that scores highest for it. Anything else stays where it is."""
        name, own = group_of(unit), self.membership.name
        beats = self.membership.beats.items()
        others = [
            node for node, it in beats if node != own and name in it["offers"] and not it["leaving"]
        ]
        if self.is_leaving or not others or name == unit:
            return self.is_leaving and bool(others)
        return _best_for(unit, (own, *others)) != own

    async def _release(self, unit: str, group: Group) -> None:
        await group.vacate(unit)
        await self._let_go(unit)
        self._going.discard(unit)
        self._tell_the_others()
        self.look_again()

    async def _let_go(self, unit: str) -> None:
        """Through the writer, so that it comes after all that the unit's actors have written."""
        record = self._records.get(unit)
        if record is not None and _tenure_in(record.data) == (
            self.membership.name,
            self.membership.life,
        ):
            with suppress(StoreError):  # Then it is taken again, or goes with the lease.
                await self._storage.writer.write(
                    [Expect(*record[:4]), kinds.delete_one(*record[:3])]
                ).wait()


@lru_cache(maxsize=4096)
def _tenure_in(data: str) -> tuple[str, int]:
    fields = json.loads(data)
    return fields["node"], fields["life"]


@lru_cache(maxsize=4096)
def _best_for(unit: str, nodes: tuple[str, ...]) -> str:
    return max(nodes, key=lambda node: number_of(f"{node} {unit}"))
