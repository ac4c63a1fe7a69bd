"""Decides which node holds each unit.

There is no leader. At every tick, each node renews its lease if that is due, and reads the
cluster's records. It then gives up the units that belong elsewhere, and takes its own free units
by compare-and-set.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterable, Set
from functools import partial

import anyio

from supervisors.utils import Watchable

from ..base import StoreError
from ..core import logger
from ..durable import Storage
from ..store import Change, Conflict, kinds
from .membership import Membership, NodeStatus, removal_of_node
from .ownership import Ownership
from .units import GroupKind, group_of, shard_of, share_of

TICK = 0.25  # The seconds between two rounds of a node's periodic work.
POLL_SECONDS = 0.01
_RENEWALS_PER_LEASE = 5
# Each new record of a commit takes one of PostgreSQL's locks, of which there are a few thousand.
_UNITS_PER_COMMIT = 128


class Group:
    """A family, actor or task that this node can run. By default, each hook does nothing."""

    kind: GroupKind
    units: set[str]

    def on_gained(self) -> None:
        """This node now holds more of the group's units."""

    async def vacate(self, units: list[str], release: Callable[[str], Awaitable[None]]) -> None:
        """Stop everything that runs in the units, and release each unit as soon as it is empty."""

    async def wait_until_ready(self) -> None:
        """Wait until the units that this node has gained can take messages."""

    def on_retirement_mark(self, mark: str | None) -> None:
        """Called at each read. A node writes a new mark when the actor stops permanently."""

    def units_with_long_turns(self) -> set[str]:
        return set()


class Placement(Watchable):
    """Notifies its watchers whenever a unit may have moved, or the lease may be safe again."""

    def __init__(self, storage: Storage, lease: float, notify_others: Callable[[], None]) -> None:
        super().__init__()
        self._storage, self._runtime = storage, storage.runtime
        self.membership = Membership(storage, lease)
        self.groups: dict[str, Group] = {}
        self.pools: set[str] = set()
        self.offered: dict[str, GroupKind] = {}  # The groups and pools of all the nodes.
        self._shards: dict[str, int] = {}  # The number of shards of each offered family.
        self._disputed: set[str] = set()  # The families for which nodes have different numbers.
        self.held: dict[str, int] = {}  # This node's units, each with its fencing number.
        self.is_leaving = False
        self.handover_deadline = math.inf
        self.on_gain: Callable[[], None] = lambda: None
        self._notify_others = notify_others
        self._ownership = Ownership(storage, self.membership)
        self._releasing: set[str] = set()
        self._settling = anyio.Lock()
        self._refresh, self._needs_refresh = Watchable(), False
        self._announced: NodeStatus | None = None
        self._renew_at = -math.inf

    def unit_of(self, path: str) -> str | None:
        """The unit of a family member, a single actor, or a descendant of either."""
        offered, names = self.offered, path.split("/")
        if len(names) > 1 and offered.get(names[0]) == "family":
            return shard_of(names[0], self._shards[names[0]], names[1])
        ancestors = ("/".join(names[:end]) for end in range(1, len(names) + 1))
        return next((each for each in ancestors if offered.get(each) == "actor"), None)

    def owner_of(self, unit: str) -> str | None:
        """The owner as last read. This node counts as the owner only while its lease is safe."""
        if unit in self.held:
            return self.membership.name if self.membership.is_lease_safe() else None
        owner = self._ownership.owner_of(unit)
        return None if owner == self.membership.name else owner

    def refresh_soon(self) -> None:
        self._needs_refresh = True
        self._refresh.notify()

    def can_delay_handover(self) -> bool:
        return bool(self.membership.epoch) and self._runtime.loop.time() < self.handover_deadline

    def is_handing_over(self) -> bool:
        return bool(self._releasing) or any(map(self._misplaced_units, self.groups))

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
            self.give_up(list(self.held))
            self.refresh_soon()

    def give_up(self, units: Iterable[str]) -> None:
        by_group = defaultdict[str, list[str]](list)
        for unit in sorted(units):
            if self.held.pop(unit, None) is not None:
                self._releasing.add(unit)
                by_group[group_of(unit)].append(unit)
        for path, own in by_group.items():
            self._runtime.start_soon(partial(self.groups[path].vacate, own, self._release))
            self.notify()

    def departure_changes(self) -> list[Change]:
        """Delete the units' records too, or their next owner would assume that this node died."""
        own = self.held if self.membership.epoch else ()
        deletions = [kinds.delete_one(kinds.CLUSTER, kinds.UNIT, unit) for unit in own]
        return [*deletions, *removal_of_node(self.membership.name)]

    def add_group(self, path: str, group: Group) -> None:
        self.groups[path] = group
        self.update_offered()

    def remove_group(self, path: str) -> None:
        self.give_up(self.groups[path].units)
        del self.groups[path]
        self.update_offered()
        self.refresh_soon()

    def update_offered(self) -> None:
        membership, own = self.membership, self._own_status()
        others = [it for name, it in membership.heartbeats.items() if name != membership.name]
        offered = {path: kind for other in others for path, kind in other.offers.items()}
        counts = {
            (path, other.shards_of(path))
            for other in others
            for path, kind in other.offers.items()
            if kind == "family"
        }
        self._shards = dict(counts) | own.shards
        self._report_disputes({path for path, count in counts if count != self._shards[path]})
        if (offered := offered | own.offers) != self.offered:
            self.offered = offered
            self._runtime.arrived()

    def _report_disputes(self, families: set[str]) -> None:
        """This can happen only if the stored number is deleted while a node has the family."""
        for path in families - self._disputed:
            logger.error(
                "the nodes disagree about the number of shards of %s, so none takes any more of"
                " its shards: restart the nodes that started it before it was erased",
                path,
            )
        self._disputed = families

    def _own_status(self) -> NodeStatus:
        offers = {path: group.kind for path, group in self.groups.items()}
        return NodeStatus(
            offers=offers | dict.fromkeys(self.pools, "pool"),
            shards={path: len(it.units) for path, it in self.groups.items() if it.kind == "family"},
            leaving=self.is_leaving,
            moves=self._ownership.moves,
        )

    async def _maintain_lease(self) -> None:
        membership, now = self.membership, self._runtime.loop.time()
        status = self._own_status()
        if not membership.epoch:
            if self._releasing:
                raise StoreError("its old actors are still stopping")
            # Otherwise the last writes of the old actors would be made under the new lease.
            await self._storage.writer.settled()
            await membership.join(status)
        elif status != self._announced or now >= self._renew_at:
            try:
                await membership.renew(status)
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
        groups = list(self.groups.items())
        heartbeats, retirements = await self._ownership.read()
        if await self.membership.observe(heartbeats):
            self._notify_others()
        marks = {it.key: it.data for it in retirements}
        for path, group in groups:
            group.on_retirement_mark(marks.get(path))
        self.update_offered()

    async def _rebalance(self) -> None:
        wanted: list[str] = []
        for path, group in self.groups.items():
            if (misplaced := self._misplaced_units(path)) and self.can_delay_handover():
                misplaced -= group.units_with_long_turns()
            self.give_up(misplaced)
            if path not in self._disputed:
                wanted += filter(self._is_free, self._own_share(path) - self.held.keys())
        if wanted and self.membership.epoch:
            await self._acquire(sorted(wanted))

    def _own_share(self, path: str) -> Set[str]:
        """Shards are spread over the nodes. Any other unit moves only if its node leaves."""
        group, others = self.groups[path], self.membership.others_offering(path)
        if others and self.is_leaving:
            return frozenset()
        if others and group.kind == "family" and path not in self._disputed:
            return share_of(self.membership.name, tuple(others), path, len(group.units))
        return group.units

    def _misplaced_units(self, path: str) -> set[str]:
        return (self.held.keys() & self.groups[path].units) - self._own_share(path)

    def _is_free(self, unit: str) -> bool:
        owner = self._ownership.owner_of(unit)
        return owner in (None, self.membership.name) and unit not in self._releasing

    async def _acquire(self, units: list[str]) -> None:
        # The keys that this node makes must sort after the keys of the units' previous owner.
        fence, epoch = await self._storage.next_generation(), self.membership.epoch
        for start in range(0, len(units), _UNITS_PER_COMMIT):
            await self._ownership.take(taken := units[start : start + _UNITS_PER_COMMIT], fence)
            if self.membership.epoch != epoch:
                return
            self.on_gain()
            paths = {group_of(unit) for unit in taken} & self.groups.keys()
            self.held |= {unit: fence for unit in taken if group_of(unit) in paths}
            for path in sorted(paths):
                self.groups[path].on_gained()
            self._runtime.arrived()
            for unit in taken:
                if group_of(unit) not in paths:  # Its group was removed during the commit.
                    await self._ownership.release(unit)
            await self._maintain_lease()  # This announces the moves.
            if self.membership.epoch != epoch:
                return

    async def _release(self, unit: str) -> None:
        await self._ownership.release(unit)
        self._releasing.discard(unit)
        self.refresh_soon()
