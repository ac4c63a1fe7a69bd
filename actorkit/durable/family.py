"""The supervisor of a family: it wakes members, and puts idle ones to sleep.

A member with stored work has an alarm in the store. So opening a family reads only the alarms
that are due, however many members there are.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio
import attrs

from supervisors.branch import Branch
from supervisors.life import Life, Watchable, current_life

from ..base import ActorStopped, StoreError
from ..core import supervised
from ..core.cell import Factory
from ..core.events import logger
from ..core.family import is_member_name
from ..core.message import current_turn
from ..core.timers import Alarm
from . import kinds
from .cell import DurableCell
from .inbox import DurableInbox
from .passivation import has_work_below, is_working, may_sleep_until, next_work
from .store import Change, Record

if TYPE_CHECKING:
    from .storage import Storage

_ALARMS_AT_ONCE = 200
# When a member that failed to start, or was stopped with work left, is woken for it.
_SECOND_CHANCE = 60
_AFTER_A_FAILED_START = 1.0
# Another actor waits no longer for room, because the members may all be waiting for it.
_PATIENCE_IN_A_TURN = 1.0


@attrs.define(eq=False)
class _Member:
    cell: DurableCell
    has_alarm: bool
    opened: anyio.Event = attrs.Factory(anyio.Event)
    """Its inbox is open, or it has failed."""
    error: Exception | None = None
    wanted: int = 0
    children_due: float = math.inf
    wake_at: float | None = None
    """Set when it is put to sleep."""


class FamilySupervisor(Branch):
    def __init__(
        self, storage: Storage, path: str, factory: Factory, awake: int, idle: float, capacity: int
    ) -> None:
        self._storage, self._runtime = storage, storage.runtime
        root = self._runtime.root.policy
        policy = attrs.evolve(root, strategy="one_for_one", exhausted="stop", together=True)
        super().__init__(self._runtime, path, policy)
        self.context = self._runtime.root.context.copy()
        self._factory, self._awake, self._idle, self._capacity = factory, awake, idle, capacity
        self._members: dict[str, _Member] = {}
        self._going = 0
        self._resting: OrderedDict[str, float] = OrderedDict()
        """Since when each has had nothing to do, or only waited for signals."""
        self._idle_timer: Alarm | None = None
        self._line = anyio.Lock(fast_acquire=True)
        self._room = Watchable()
        self._next_alarm = -math.inf
        self._ringing = True
        self._alarms = anyio.CancelScope()
        self._nap = anyio.CancelScope()
        self.is_ours: Callable[[str], bool] = lambda name: True
        """In a cluster, the other members are other nodes'."""

    def cells(self) -> list[tuple[str, DurableCell]]:
        return [(name, member.cell) for name, member in self._members.items()]

    def ring_again(self) -> None:
        self._next_alarm = -math.inf
        self._nap.cancel()

    def prepare(self, life: Life) -> None:
        if not self.established:
            self._storage.families[self.path] = self
            if self._storage.cluster is not None:
                self._storage.cluster.place_family(self)
            self._runtime.start_soon(self._ring_alarms)
            self._runtime.arrived()
        super().prepare(life)

    def on_leaving(self) -> None:
        super().on_leaving()
        self._alarms.cancel()
        self._room.notify()

    def on_gone(self) -> None:
        super().on_gone()
        if self._storage.families.get(self.path) is self:
            del self._storage.families[self.path]

    def has_pending_work(self, last_serial: int) -> bool:
        waking = any(not member.opened.is_set() for member in self._members.values())
        due = self._ringing or self._next_alarm <= self._runtime.now()
        return not self.leaving and (due or waking or self._going > 0)

    # Waking.

    async def wake(self, path: str, patience: float | None) -> None:
        """If it can be woken, the member stays awake until the caller's next await."""
        name = path.rpartition("/")[2]
        if not is_member_name(name):
            return
        while not self.leaving and self.is_ours(name):
            member = self._members.get(name)
            if member is None and self._is_being_erased(name):
                await self._storage.eraser.wait_for(path)
                continue
            if member is None:
                member = await self._admit(name, self._patience() if patience is None else patience)
            if member is None:
                continue
            if member.cell.leaving and member.opened.is_set() and member.error is None:
                if _is_called_from(path):
                    break  # Its own clean-up would wait for itself.
                await member.cell.wait_gone()
                continue
            member.wanted += 1
            try:
                await member.opened.wait()
            finally:
                member.wanted -= 1
                self.rests(member.cell.turns.inbox)
            if member.error is not None:
                raise member.error
            if not member.cell.turns.inbox.closed:
                return
            if not member.cell.established:
                raise ActorStopped(f"{path} failed to start: the log has the reason", path)

    def _is_being_erased(self, name: str) -> bool:
        return self._storage.eraser.is_erasing(f"{self.path}/{name}")

    async def stop_member(self, name: str) -> None:
        if (member := self._members.get(name)) is not None:
            await member.opened.wait()
            await supervised.stop(member.cell)

    def _patience(self) -> float:
        if _is_called_from(self.path):
            return 0  # It would hold the very room that it waits for.
        return math.inf if current_turn.get() is None else _PATIENCE_IN_A_TURN

    async def _admit(self, name: str, patience: float, has_alarm: bool = False) -> _Member | None:
        """Begin to start the member, unless somebody else has meanwhile."""
        if (self._line.locked() or not self._make_room()) and patience:
            with anyio.move_on_after(patience):
                async with self._line:
                    while not (self.leaving or name in self._members or self._make_room()):
                        await self._room.changed()
        elif not patience:
            self._make_room()
        if self.leaving or name in self._members or not self.is_ours(name):
            return None
        if self._is_being_erased(name):
            return None
        path, policy = f"{self.path}/{name}", self.policy
        inbox = DurableInbox(self._storage, path, self._capacity, "wait", self)
        cell = DurableCell(inbox, path, self._factory, "transient", policy.shutdown, policy.startup)
        cell.context = self.context.copy()  # Not that of whoever happened to wake it.
        member = self._members[name] = _Member(cell, has_alarm)
        # In a task of its own, so that one sender's cancellation does not fail the others.
        self._runtime.start_soon(partial(self._start, member))
        return member

    async def _start(self, member: _Member) -> None:
        try:
            await self.add(member.cell)
        except Exception as error:
            path = member.cell.path
            if not self.leaving:
                logger.error("%s failed to start", path, exc_info=error)
            if not member.opened.is_set():
                member.error = self._runtime.absent(path) if self.leaving else error
            if member.cell.parent is None:  # It was never added.
                member.cell.forget()
        else:
            self.rests(member.cell.turns.inbox)
        member.opened.set()
        self.notify()

    def member_opened(self, inbox: DurableInbox) -> None:
        member = self._members[inbox.node.name]
        member.opened.set()
        self.notify()
        if len(inbox.mailbox) and not member.has_alarm:
            self._storage.writer.write(inbox.alarm())  # It may have been set for a later day.

    # Alarms.

    def alarm_while_awake(self, inbox: DurableInbox, busy: bool) -> Change:
        busy = busy or has_work_below(inbox.node)
        return self._alarm(inbox.path.rpartition("/")[2], self._runtime.now() if busy else math.inf)

    def alarm_for_child(self, path: str) -> list[Change]:
        """Only its member can spawn it again, so the member must be woken for its work."""
        if (member := self._members.get(name := path.split("/")[1])) is None:
            return []
        member.has_alarm = True
        return [self._alarm(name, self._runtime.now())]

    def child_gone(self, inbox: DurableInbox) -> None:
        member = self._members.get(inbox.path.split("/")[1])
        if member is not None and member.cell.leaving:
            member.children_due = min(member.children_due, next_work(inbox))

    def _alarm(self, name: str, due: float) -> Change:
        if due == math.inf:
            return kinds.delete_one(self.path, kinds.ALARM, name)
        return Record(self.path, kinds.ALARM, name, "null", due)

    async def _ring_alarms(self) -> None:
        now = self._runtime.now
        with self._alarms:
            while True:
                self._ringing, self._next_alarm = True, math.inf
                try:
                    if await self._wake_those_due():
                        continue
                except StoreError as error:
                    logger.error("%s cannot read its alarms: %s", self.path, error)
                    self._next_alarm = now() + _SECOND_CHANCE
                self._ringing = False
                self.notify()
                while now() < self._next_alarm:
                    with anyio.CancelScope() as self._nap:
                        await anyio.sleep(max(self._next_alarm - now(), 0.001))

    async def _wake_those_due(self) -> bool:
        await self._storage.writer.settled()
        limit = len(self._members) + _ALARMS_AT_ONCE
        alarms, woken = await self._storage.session.soonest(self.path, limit), []
        while len(alarms) == limit and self._are_all_for_others(alarms):
            alarms = await self._storage.session.soonest(self.path, limit := 2 * limit)
        for alarm in alarms:
            if alarm.key in self._members or alarm.due is None:
                continue  # It sets its alarm anew when it leaves.
            if alarm.due > self._runtime.now():
                self._next_alarm = min(self._next_alarm, alarm.due)
                break
            if self.is_ours(alarm.key) and not self._is_being_erased(alarm.key):
                woken.append(await self._admit(alarm.key, math.inf, has_alarm=True))
        for member in filter(None, woken):
            await member.opened.wait()
        if any(member and member.error for member in woken):
            await anyio.sleep(_AFTER_A_FAILED_START)  # Its new alarm may not have been written.
        return bool(woken)

    def _are_all_for_others(self, alarms: list[Record]) -> bool:
        is_due = (alarms[-1].due or 0) <= self._runtime.now()
        return is_due and all(it.key in self._members or not self.is_ours(it.key) for it in alarms)

    # Sleeping.

    def works(self, inbox: DurableInbox) -> None:
        self._resting.pop(inbox.node.name, None)

    def rests(self, inbox: DurableInbox) -> None:
        if inbox.closed or not inbox.takers or is_working(inbox):
            return
        self._resting[inbox.node.name] = self._runtime.loop.time()
        self._resting.move_to_end(inbox.node.name)
        self._room.notify()
        self._watch_the_idle()

    def member_gone(self, inbox: DurableInbox) -> None:
        name = inbox.path.rpartition("/")[2]
        member = self._members.pop(name)
        self._resting.pop(name, None)
        self._going -= member.wake_at is not None
        due = self._next_waking(member, inbox)
        if member.has_alarm or due < math.inf or inbox.stored_messages:
            self._storage.writer.write([self._alarm(name, due)])
        elif not inbox.takers:  # It never read its messages, and its alarm may have been skipped.
            due = self._runtime.now() + _SECOND_CHANCE
        if due < self._next_alarm:
            self._next_alarm = due
            self._nap.cancel()
        self._room.notify()
        self.notify()

    def _next_waking(self, member: _Member, inbox: DurableInbox) -> float:
        if member.wake_at is not None:
            return member.wake_at
        now = self._runtime.now()
        is_handed_on = self.leaving or not self.is_ours(inbox.path.rpartition("/")[2])
        is_unread = member.has_alarm and not member.cell.established
        due = now if is_unread else min(next_work(inbox), member.children_due)
        return due if due > now else now + (0 if is_handed_on else _SECOND_CHANCE)

    def _make_room(self) -> bool:
        """Those that wait for a signal and cannot sleep do not count: they may wait for days."""
        for _ in range(len(self._resting)):
            if len(self._members) - self._going < self._awake:
                return True
            self._try_sleep(next(iter(self._resting)))
        return len(self._members) - self._going - len(self._resting) < self._awake

    def _watch_the_idle(self) -> None:
        if self._idle_timer is None and self._resting:
            since = next(iter(self._resting.values()))
            when = since + max(self._idle, 0.001)
            self._idle_timer = self._runtime.timers.call_at(when, self._sleep_the_idle)

    def _sleep_the_idle(self) -> None:
        self._idle_timer, now = None, self._runtime.loop.time()
        for _ in range(len(self._resting)):
            name, since = next(iter(self._resting.items()))
            if since + max(self._idle, 0.001) > now:
                break
            self._try_sleep(name)
        self._watch_the_idle()

    def _try_sleep(self, name: str) -> None:
        """Either way, it is no longer the first of those that rest."""
        member = self._members[name]
        inbox = member.cell.turns.inbox
        del self._resting[name]
        if inbox.closed or is_working(inbox):
            return
        if member.wanted or (wake_at := may_sleep_until(member.cell)) is None:
            # Looked at again after a while, which is at least a second.
            self._resting[name] = self._runtime.loop.time() + max(1 - self._idle, 0)
            return
        member.wake_at = wake_at
        self._going += 1
        member.cell.begin_stop()


def _is_called_from(path: str) -> bool:
    life = current_life.get()
    return life is not None and f"{life.node.path}/".startswith(f"{path}/")
