"""Leases: named locks in the store, which expire unless their holder keeps renewing them.

Each lease has two records. One holds the expiry, and changes at each renewal. The other holds only
the fence number, and a durable turn checks it when the turn commits.
"""

from __future__ import annotations

import json
import math
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import anyio

from supervisors.lowlevel import current_incarnation
from supervisors.utils import Watchable, check_name

from ..actors import System
from ..base import StoreError, stored_as
from ..core import (
    ActorCell,
    ActorMessage,
    Alarm,
    Runtime,
    TurnLoop,
    current_turn,
    current_turn_loop,
    logger,
)
from ..durable import StoredCommitCondition, cluster_of, records_of
from ..store import Conflict, Expect, Record, kinds
from ..waitgraph import ExternalWait, current_wait_node
from .times import check_finite_seconds

_RENEWALS_PER_TTL = 3
_CLUSTER_POLL_INTERVAL = 0.25


@stored_as("actorkit.schedule.lease.LeaseLost")
class LeaseLost(Exception):
    """The lease expired or was taken over.

    The `hold_lease` block has been cancelled, and the turn that held the lease cannot commit.
    """


@stored_as("Lease")
class Lease:
    """A lease that `hold_lease` has acquired.

    Attributes:
        name: The name of the lease.
        fence: A number that is higher for each new holder. Send it with your writes, so that the
            receiver can refuse an earlier holder.
    """

    def __init__(self, name: str, fence: int) -> None:
        self.name, self.fence = name, fence

    def __repr__(self) -> str:
        return f"<Lease {self.name} #{self.fence}>"

    def _actorkit_identity(self) -> str:
        """Leave out the fence, so that a turn which runs again matches its recorded tool calls."""
        return self.name


@asynccontextmanager
async def hold_lease(
    system: System, name: str, *, ttl: float = 30, take_over: bool = False
) -> AsyncIterator[Lease]:
    """Wait for a lease, and keep renewing it while the `async with` block runs.

    The lease is taken by compare-and-set, and is renewed three times in each `ttl`. Deadlock
    detection does not cover the wait.

    A turn keeps the lease until the turn has committed, and cannot commit once it has lost the
    lease. For a durable turn, the store checks that in the same transaction. A lease that is held
    around the `yield` of a lifespan covers every turn of the actor.

    Args:
        system: The system whose store holds the lease.
        name: The name of the lease. Each name has one holder at a time.
        ttl: How many seconds the lease lasts without a renewal. If the holder is killed, the lease
            is free after at most this time.
        take_over: Whether to take the lease from its current holder instead of waiting.

    Yields:
        The `Lease`. In a durable turn, pass a tool the `Lease` and not its `fence`, because the
        number changes when the turn runs again.

    Raises:
        LeaseLost: The lease expired or was taken over. The block is cancelled first.
        ValueError: The name or `ttl` is invalid.

    If the block is cancelled, the lease is released. Inside a turn, it is released only when the
    turn ends. A lease that was being taken at the moment of a cancellation is free after at most
    `ttl` seconds.
    """
    if not isinstance(system, System):
        raise TypeError(f"hold_lease takes the system first, not {system!r}")
    check_name(name)
    check_finite_seconds(f"the lease {name}: ttl", ttl)
    held_lease = await system._runtime.service(_LeaseTable).acquire(name, ttl, take_over)
    try:
        with anyio.CancelScope() as held_lease.block:
            yield Lease(name, held_lease.fence)
        held_lease.check()
    finally:
        held_lease.block = None
        await held_lease.leave()


class _LeaseTable(Watchable):
    """The leases that one system holds. It notifies its watchers when a lease is released."""

    def __init__(self, runtime: Runtime) -> None:
        super().__init__()
        self.runtime, self.records = runtime, records_of(runtime)
        self.held: dict[str, _HeldLease] = {}
        self.release_count = 0
        runtime.before_commit.append(TurnLoop.check_commit_conditions)

    async def acquire(self, name: str, ttl: float, take_over: bool) -> _HeldLease:
        await anyio.lowlevel.checkpoint()
        while True:
            releases_before = self.release_count
            record = await self.records.get(kinds.LEASES, kinds.LEASE, name)
            if (own := self.held.get(name)) is not None and own.is_kept_for(current_turn.get()):
                own.check()
                return own
            stored = {"fence": 0, "until": 0} if record is None else json.loads(record.data)
            if take_over or stored["until"] <= self.records.now():
                with suppress(Conflict):
                    return await self._take(name, ttl, stored["fence"] + 1, record)
            # A release during the read has already notified its watchers, so read again.
            elif name in self.held or self.release_count == releases_before:
                await self._wait(name, stored["until"])

    async def _take(self, name: str, ttl: float, fence: int, old: Record | None) -> _HeldLease:
        held_lease = _HeldLease(self, name, ttl, fence, old and old.data)
        await held_lease.write(ttl, Record(kinds.LEASES, kinds.FENCE, name, str(fence)))
        if (earlier := self.held.get(name)) is not None:
            earlier.lose()
        self.held[name] = held_lease
        held_lease.begin()
        return held_lease

    async def _wait(self, name: str, until: float) -> None:
        with ExternalWait(
            current_wait_node(), {}, f"waits for the lease {name}", tuple, breakable=False
        ):
            if cluster_of(self.runtime) is not None:  # A release on another node does not wake us.
                until = min(until, self.records.now() + _CLUSTER_POLL_INTERVAL)
            await self.records.sleep_until(until, self)


class _HeldLease(StoredCommitCondition):
    """Renews and releases one lease. It is also a commit condition of the turns that it covers."""

    def __init__(
        self, table: _LeaseTable, name: str, ttl: float, fence: int, data: str | None
    ) -> None:
        self.name, self.fence = name, fence
        self.block: anyio.CancelScope | None = None
        self.message: ActorMessage | None = None
        self._table, self._runtime, self._ttl = table, table.runtime, ttl
        self._data = data
        self._until = -math.inf
        self._alarm: Alarm | None = None
        self._turn_loop: TurnLoop | None = None
        self._is_lost = self._is_leaving = False
        self._renewal_scope = anyio.CancelScope()
        self._write_lock = anyio.Lock(fast_acquire=True)

    def check(self) -> None:
        if self._runtime.loop.time() >= self._until:
            self.lose()
        if self._is_lost:
            raise LeaseLost(f"the lease {self.name} (#{self.fence}) ran out or was taken over")

    def is_kept_for(self, message: ActorMessage | None) -> bool:
        """Whether this message's turn has left the block but keeps the lease until it commits."""
        return self.block is None and message is not None and self.message is message

    def covers(self, message: ActorMessage | None) -> bool:
        return self.message is None or self.message is message

    def condition(self) -> Expect:
        return Expect(kinds.LEASES, kinds.FENCE, self.name, str(self.fence))

    def lose(self) -> None:
        if not self._is_lost:
            self._is_lost = True
            self._renewal_scope.cancel()
            if self.block is not None:
                self.block.cancel()
            logger.error("the lease %s (#%d) is lost", self.name, self.fence)
            self._runtime.events.emit("lease", "", name=self.name, outcome="lost")

    def begin(self) -> None:
        message, incarnation = current_turn.get(), current_incarnation.get()
        if (turn_loop := current_turn_loop()) is not None:
            self.message, self._turn_loop = message, turn_loop
        elif incarnation is not None and isinstance(incarnation.node, ActorCell):
            self._turn_loop = incarnation.node.turn_loop
        if self._turn_loop is not None:
            self._turn_loop.commit_conditions += (self,)
        self._runtime.start_soon(self._renew)

    async def write(self, seconds: float, *more: Record) -> None:
        """Extend the lease by compare-and-set, or release it if `seconds` is 0.

        The time counts from before the write, so the holder never overestimates what is left.
        """
        records, until = self._table.records, self._runtime.loop.time() + seconds
        data = json.dumps({"fence": self.fence, "until": records.now() + seconds if seconds else 0})
        expected = Expect(kinds.LEASES, kinds.LEASE, self.name, self._data)
        await records.commit([expected, Record(kinds.LEASES, kinds.LEASE, self.name, data), *more])
        self._data, self._until = data, until
        self._cancel_alarm()
        if seconds and not self._is_lost:
            self._alarm = self._runtime.timers.call_at(until, self.lose)

    async def leave(self) -> None:
        if self.message is not None and self.message.consumer is self._turn_loop:
            self._table.notify()  # Another branch of the turn may be waiting for it.
            if not self._is_leaving:
                self._is_leaving = True
                self._runtime.start_soon(self._release_after_the_turn)
        else:
            await self._release()

    async def _release_after_the_turn(self) -> None:
        assert self._turn_loop is not None
        while self._turn_loop.message is self.message or self.block is not None:
            await self._turn_loop.inbox.changed()
        await self._release()

    async def _release(self) -> None:
        self._renewal_scope.cancel()
        if self._turn_loop is not None:
            self._turn_loop.commit_conditions = tuple(
                each for each in self._turn_loop.commit_conditions if each is not self
            )
        with anyio.CancelScope(shield=True):
            async with self._write_lock:
                # After an error, the lease has another holder or will expire by itself.
                with suppress(StoreError):
                    await self.write(0)
        self._cancel_alarm()
        if self._table.held.get(self.name) is self:
            del self._table.held[self.name]
        self._table.release_count += 1
        self._table.notify()

    async def _renew(self) -> None:
        with self._renewal_scope:
            while not self._runtime.closed:
                await anyio.sleep(self._ttl / _RENEWALS_PER_TTL)
                try:
                    self.check()
                    async with self._write_lock:
                        await self.write(self._ttl)
                except (Conflict, LeaseLost):
                    self.lose()
                except StoreError:
                    pass  # The next renewal may still succeed before the lease expires.

    def _cancel_alarm(self) -> None:
        if self._alarm is not None:
            self._runtime.timers.cancel(self._alarm)
