"""Decides which node holds each unit.

There is no leader. At every tick, each node renews its lease if that is due, and reads the
cluster's records. It then gives up the units that belong elsewhere, and takes its own free units
by compare-and-set.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, partial

import anyio

from supervisors.utils import Watchable

from ..base import StoreError
from ..codec import dumps
from ..core import logger
from ..durable import Storage
from ..store import Change, Conflict, Expect, Record, kinds
from .membership import Membership, removal_of_node
from .units import GroupKind, group_of, shard_of, stable_hash

TICK = 0.25  # The seconds between two rounds of a node's periodic work.
POLL_SECONDS = 0.01
_RENEWALS_PER_LEASE = 5


class Group:
    """A family, actor or task that this node can run. By default, each hook does nothing."""

    kind: GroupKind
    units: list[str]

    def on_gained(self) -> None:
        """This node now holds one more of the group's units."""

    async def vacate(self, unit: str) -> None:
        """Stop everything that runs in the unit."""

    async def wait_until_ready(self) -> None:
        """Wait until the units that this node has gained can take messages."""

    def on_retirement_mark(self, mark: str | None) -> None:
        """Called at each read. A node writes a new mark when the actor stops permanently."""

    def has_long_turn(self, unit: str) -> bool:
        return False


class Placement(Watchable):
    """Notifies its watchers whenever a unit may have moved, or the lease may be safe again."""

    def __init__(self, storage: Storage, lease: float, notify_others: Callable[[], None]) -> None:
        super().__init__()
        self._storage, self._runtime = storage, storage.runtime
        self.membership = Membership(storage, lease)
        self.groups: dict[str, Group] = {}
        self.pools: set[str] = set()
        self.offered: dict[str, GroupKind] = {}  # The groups and pools of all the nodes.
        self.held: dict[str, int] = {}  # This node's units, each with its fencing number.
        self.is_leaving = False
        self.handover_deadline = math.inf
        self.on_gain: Callable[[], None] = lambda: None
        self._notify_others = notify_others
        self._records: dict[str, Record] = {}
        self._owners: dict[str, str] = {}
        self._releasing: set[str] = set()
        self._settling = anyio.Lock()
        self._refresh, self._needs_refresh = Watchable(), False
        self._announced: tuple[dict[str, GroupKind], bool] | None = None
        self._renew_at = -math.inf

    def unit_of(self, path: str) -> str | None:
        """The unit of a family member, a single actor, or a descendant of either."""
        offered, names = self.offered, path.split("/")
        if len(names) > 1 and offered.get(names[0]) == "family":
            return shard_of(names[0], names[1])
        ancestors = ("/".join(names[:end]) for end in range(1, len(names) + 1))
        return next((each for each in ancestors if offered.get(each) == "actor"), None)

    def owner_of(self, unit: str) -> str | None:
        """The owner as last read. This node counts as the owner only while its lease is safe."""
        if unit in self.held:
            return self.membership.name if self.membership.is_lease_safe() else None
        owner = self._owners.get(unit)
        return None if owner == self.membership.name else owner

    def refresh_soon(self) -> None:
        self._needs_refresh = True
        self._refresh.notify()

    def can_delay_handover(self) -> bool:
        return bool(self.membership.epoch) and self._runtime.loop.time() < self.handover_deadline

    def is_handing_over(self) -> bool:
        return bool(self._releasing) or any(self._belongs_elsewhere(unit) for unit in self.held)

    async def run(self) -> None:
        while True:
            self._needs_refresh = False
            await self.settle()
            with anyio.move_on_after(0 if self._needs_refresh else TICK):
                await self._refresh.changed()

    async def settle(self) -> None:
        async with self._settling:
            try:
                await self._maintain_lease()
                await self._read_records()
                await self._rebalance()
            except StoreError as error:
                logger.debug("the cluster's records cannot be had: %s", error)
            self.notify()

    def on_lease_lost(self) -> None:
        if self.membership.epoch and not self._runtime.closed:
            self.membership.epoch = 0
            logger.error("this node has lost its lease: its actors stop, and it joins again")
            self._runtime.events.emit("node", "", name=self.membership.name, outcome="lost")
            for unit in list(self.held):
                self.give_up(unit)
            self.refresh_soon()

    def give_up(self, unit: str) -> None:
        if self.held.pop(unit, None) is not None:
            self._releasing.add(unit)
            self._runtime.start_soon(partial(self._release, unit, self.groups[group_of(unit)]))
            self.notify()

    def departure_changes(self) -> list[Change]:
        """Delete the units' records too, or their next owner would assume that this node died."""
        own = [
            it for unit, it in self._records.items() if unit in self.held and self.membership.epoch
        ]
        return [*(kinds.delete_one(*it[:3]) for it in own), *removal_of_node(self.membership.name)]

    def add_group(self, path: str, group: Group) -> None:
        self.groups[path] = group
        self.update_offered()

    def remove_group(self, path: str) -> None:
        for unit in self.groups[path].units:
            self.give_up(unit)
        del self.groups[path]
        self.update_offered()
        self.refresh_soon()

    def update_offered(self) -> None:
        membership = self.membership
        others = (it for name, it in membership.heartbeats.items() if name != membership.name)
        offered = {path: kind for other in others for path, kind in other.offers.items()}
        if (offered := offered | self._own_offers()) != self.offered:
            self.offered = offered
            self._runtime.arrived()

    def _own_offers(self) -> dict[str, GroupKind]:
        offers = {path: group.kind for path, group in self.groups.items()}
        return offers | dict.fromkeys(self.pools, "pool")

    async def _maintain_lease(self) -> None:
        membership, now = self.membership, self._runtime.loop.time()
        status = self._own_offers(), self.is_leaving
        if not membership.epoch:
            if self._releasing:
                raise StoreError("its old actors are still stopping")
            # Otherwise the last writes of the old actors would be made under the new lease.
            await self._storage.writer.settled()
            await membership.join(*status)
        elif status != self._announced or now >= self._renew_at:
            try:
                await membership.renew(*status)
            except Conflict:
                self.on_lease_lost()
                raise
        else:
            return
        if status != self._announced:
            self._notify_others()
        self._announced = status
        self._renew_at = now + min(membership.lease / _RENEWALS_PER_LEASE, 1)

    async def _read_records(self) -> None:
        membership, groups = self.membership, list(self.groups.items())
        records = await self._storage.session.read(
            kinds.CLUSTER, [kinds.BEAT, kinds.RETIRED, kinds.UNIT]
        )
        if await membership.observe([it for it in records if it.kind == kinds.BEAT]):
            self._notify_others()
        self._records = {it.key: it for it in records if it.kind == kinds.UNIT}
        owners = {unit: _owner_and_epoch(it.data) for unit, it in self._records.items()}
        self._owners = {unit: it[0] for unit, it in owners.items() if membership.is_alive(*it)}
        marks = {it.key: it.data for it in records if it.kind == kinds.RETIRED}
        for path, group in groups:
            group.on_retirement_mark(marks.get(path))
        self.update_offered()

    async def _rebalance(self) -> None:
        for unit in [unit for unit in self.held if self._belongs_elsewhere(unit)]:
            if not (self.can_delay_handover() and self.groups[group_of(unit)].has_long_turn(unit)):
                self.give_up(unit)
        name = self.membership.name
        wanted = [
            unit
            for group in self.groups.values()
            for unit in group.units
            if unit not in self.held
            and unit not in self._releasing
            and self._owners.get(unit, name) == name
            and not self._belongs_elsewhere(unit)
        ]
        if wanted and self.membership.epoch:
            await self._acquire(wanted)

    async def _acquire(self, units: list[str]) -> None:
        membership = self.membership
        # The keys that this node makes must sort after the keys of the units' previous owner.
        fence, epoch = await self._storage.next_generation(), membership.epoch
        data = dumps({"node": membership.name, "life": epoch, "fence": fence})
        records = [Record(kinds.CLUSTER, kinds.UNIT, unit, data) for unit in units]
        changes: list[Change] = []
        for record in records:
            old = self._records.get(record.key)
            changes += [Expect(*record[:3], old.data if old else None), record]
        await membership.commit(changes)
        self._storage.previous_process_was_killed |= any(unit in self._records for unit in units)
        for record in records if membership.epoch == epoch else ():
            self._records[record.key], self._owners[record.key] = record, membership.name
            if (group := self.groups.get(group_of(record.key))) is None:
                await self._delete_record(record.key)
            else:
                self.held[record.key] = fence
                group.on_gained()
        self.on_gain()
        self._runtime.arrived()
        self._notify_others()

    def _belongs_elsewhere(self, unit: str) -> bool:
        """Shards are spread by rendezvous hashing. Another unit moves only if its node leaves."""
        group, own = group_of(unit), self.membership.name
        others = self.membership.others_offering(group)
        if self.is_leaving or not others or group == unit:
            return self.is_leaving and bool(others)
        return _preferred_node(unit, (own, *others)) != own

    async def _release(self, unit: str, group: Group) -> None:
        await group.vacate(unit)
        await self._delete_record(unit)
        self._releasing.discard(unit)
        self._notify_others()
        self.refresh_soon()

    async def _delete_record(self, unit: str) -> None:
        """Use the writer, so that the deletion follows every write of the unit's actors."""
        record, own = self._records.get(unit), (self.membership.name, self.membership.epoch)
        if record is not None and _owner_and_epoch(record.data) == own:
            # After a failure, this node takes the unit again, or the unit is freed with the lease.
            with suppress(StoreError):
                await self._storage.writer.write(
                    [Expect(*record[:4]), kinds.delete_one(*record[:3])]
                ).wait()


@lru_cache(maxsize=4096)
def _owner_and_epoch(data: str) -> tuple[str, int]:
    fields = json.loads(data)
    return fields["node"], fields["life"]


@lru_cache(maxsize=4096)
def _preferred_node(unit: str, nodes: tuple[str, ...]) -> str:
    return max(nodes, key=lambda node: stable_hash(f"{node} {unit}"))
