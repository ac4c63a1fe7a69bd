"""The supervisor of a family, which wakes members on demand and passivates idle members.

A member is *awake* while it is in memory. To *passivate* a member, or put it to sleep, is to stop
it and leave its state in the store. A member that has stored work also has an *alarm*, a record
that says when to wake it. So a family that opens reads only the alarms that are due, however many
members it has.
"""

from __future__ import annotations

import math
from collections import OrderedDict
from collections.abc import Callable
from functools import partial

import anyio
import attrs

from supervisors.lowlevel import Incarnation, NotRunning, SupervisorNode
from supervisors.utils import Watchable

from ..base import ActorStopped, StoreError
from ..core import Activator, Alarm, Factory, Runtime, current_turn, logger, stop_node
from ..store import Change, Record, kinds
from .cell import DurableActorCell
from .inbox import DurableInbox
from .passivation import has_work_below, is_working, may_sleep_until, next_due_time
from .paths import is_called_from, is_member_name
from .storage import Storage

_ALARMS_PER_READ = 200
# After this long, a member that failed to start, or was stopped with work left, is woken again.
_RETRY_SECONDS = 60
_DELAY_AFTER_FAILED_START = 1.0
# A turn waits only this long for room, because all the members may be waiting for that turn.
_MAX_WAIT_IN_A_TURN = 1.0


@attrs.define(eq=False)
class _AwakeMember:
    cell: DurableActorCell
    has_alarm: bool
    opened: anyio.Event = attrs.Factory(anyio.Event)
    """Set when the member's inbox is open, or when its start has failed."""
    error: Exception | None = None
    waiting_senders: int = 0
    children_due: float = math.inf
    wake_at: float | None = None
    """When to wake the member again. It is None until passivation begins."""


class FamilySupervisor(SupervisorNode):
    def __init__(
        self,
        storage: Storage,
        path: str,
        factory: Factory,
        awake: int,
        idle: float,
        capacity: int,
        shards: int,
    ) -> None:
        self._storage, self._runtime = storage, storage.runtime
        root = self._runtime.root.policy
        policy = attrs.evolve(root, strategy="one_for_one", exhausted="stop", together=True)
        super().__init__(self._runtime, path, policy)
        self.context = self._runtime.root.context.copy()
        self._factory, self._capacity = factory, capacity
        self.shards = shards
        """Into how many parts a cluster splits the family."""
        self._max_awake, self._idle_seconds = awake, idle
        self._members: dict[str, _AwakeMember] = {}
        self._passivating = 0
        self._idle_since: OrderedDict[str, float] = OrderedDict()
        """Since when each idle member has had no work, or has only waited for signals."""
        self._idle_timer: Alarm | None = None
        self._admission = anyio.Lock(fast_acquire=True)
        self._room = Watchable()
        self._next_alarm = -math.inf
        self._is_reading_alarms = True
        self._alarm_watch_scope = anyio.CancelScope()
        self._alarm_sleep = anyio.CancelScope()
        self.is_on_this_node: Callable[[str], bool] = lambda name: True
        """Takes the name of a member. A cluster replaces this function."""

    def cells(self) -> list[tuple[str, DurableActorCell]]:
        return [(name, member.cell) for name, member in self._members.items()]

    def recheck_alarms(self) -> None:
        self._next_alarm = -math.inf
        self._alarm_sleep.cancel()

    def prepare(self, incarnation: Incarnation) -> None:
        if not self.has_started:
            self._runtime.service(Families).add(self)
            self._runtime.start_soon(self._watch_alarms)
            self._runtime.arrived()
        super().prepare(incarnation)

    def on_terminating(self) -> None:
        super().on_terminating()
        self._alarm_watch_scope.cancel()
        self._room.notify()

    def on_terminated(self) -> None:
        super().on_terminated()
        self._runtime.service(Families).remove(self)
        if self._storage.cluster is None:  # Otherwise the members go on, on other nodes.
            self._runtime.report_end_of_sleepers(self.path)

    def has_pending_work(self, last_serial: int) -> bool:
        waking = any(not member.opened.is_set() for member in self._members.values())
        due = self._is_reading_alarms or self._next_alarm <= self._runtime.now()
        return not self.terminating and (due or waking or self._passivating > 0)

    # Waking.

    async def wake(self, path: str, patience: float | None) -> None:
        """Wake the member if possible. It then stays awake until the caller's next await."""
        name = path.rpartition("/")[2]
        if not is_member_name(name):
            return
        while not self.terminating and self.is_on_this_node(name):
            member = self._members.get(name)
            if member is None and self._is_being_erased(name):
                await self._storage.erasures.wait_for(path)
                continue
            if member is None:
                member = await self._admit(
                    name, self._max_wait_for_room() if patience is None else patience
                )
            if member is None:
                continue
            if member.cell.terminating and member.opened.is_set() and member.error is None:
                if is_called_from(path):
                    break  # The member's own clean-up code would wait for itself.
                await member.cell.wait_terminated()
                continue
            member.waiting_senders += 1
            try:
                await member.opened.wait()
            finally:
                member.waiting_senders -= 1
                self.mark_idle(member.cell.inbox)
            if member.error is not None:
                raise member.error
            if not member.cell.inbox.closed:
                return
            if not member.cell.has_started:
                raise ActorStopped(f"{path} failed to start: the log has the reason", path)

    def _is_being_erased(self, name: str) -> bool:
        return self._storage.erasures.overlaps(f"{self.path}/{name}")

    def _may_wake(self, name: str) -> bool:
        return self.is_on_this_node(name) and not self._is_being_erased(name)

    async def stop_member(self, name: str) -> None:
        if (member := self._members.get(name)) is not None:
            await member.opened.wait()
            await stop_node(member.cell)

    def _max_wait_for_room(self) -> float:
        if is_called_from(self.path):
            return 0  # A member would occupy the room that it waits for.
        return math.inf if current_turn.get() is None else _MAX_WAIT_IN_A_TURN

    async def _admit(
        self, name: str, patience: float, has_alarm: bool = False
    ) -> _AwakeMember | None:
        """Wait for room and begin to start the member. Return None if it must no longer start."""
        if (self._admission.locked() or not self._make_room()) and patience:
            with anyio.move_on_after(patience):
                async with self._admission:
                    while not (self.terminating or name in self._members or self._make_room()):
                        await self._room.changed()
        elif not patience:
            self._make_room()
        if self.terminating or name in self._members or not self._may_wake(name):
            return None
        path, policy = f"{self.path}/{name}", self.policy
        inbox = DurableInbox(self._storage, path, self._capacity, "wait", family=self)
        cell = DurableActorCell(inbox, self._factory, "transient", policy.shutdown, policy.startup)
        # The member must not inherit the sender's context variables.
        cell.context = self.context.copy()
        member = self._members[name] = _AwakeMember(cell, has_alarm)
        # Start in a separate task, so that cancelling one sender does not fail the other senders.
        self._runtime.start_soon(partial(self._start, member))
        return member

    async def _start(self, member: _AwakeMember) -> None:
        try:
            await self.add(member.cell)
        except Exception as error:
            path = member.cell.path
            # For example, the member's shard has moved. A sender then tries the new node.
            was_stopped = self.terminating or isinstance(error, NotRunning)
            if not was_stopped:
                logger.error("%s failed to start", path, exc_info=error)
            if not member.opened.is_set():
                member.error = self._runtime.absent(path) if was_stopped else error
            if member.cell.parent is None:  # The cell was never added.
                member.cell.finish_termination()
        else:
            self.mark_idle(member.cell.inbox)
        member.opened.set()
        self.notify()

    def member_opened(self, inbox: DurableInbox) -> None:
        member = self._members[inbox.node.name]
        member.opened.set()
        self.notify()
        if len(inbox.mailbox) and not member.has_alarm:
            # The stored alarm may be set for a later time.
            self._storage.writer.write(inbox.alarm_changes())

    # Alarms.

    def alarm_while_awake(self, inbox: DurableInbox, busy: bool) -> Change:
        busy = busy or has_work_below(inbox.node)
        return self._alarm(inbox.path.rpartition("/")[2], self._runtime.now() if busy else math.inf)

    def alarm_for_child(self, path: str) -> list[Change]:
        """Only the member can spawn its child again, so the child's work must wake the member."""
        if (member := self._members.get(name := path.split("/")[1])) is None:
            return []
        member.has_alarm = True
        return [self._alarm(name, self._runtime.now())]

    def child_terminated(self, inbox: DurableInbox) -> None:
        member = self._members.get(inbox.path.split("/")[1])
        if member is not None and member.cell.terminating:
            member.children_due = min(member.children_due, next_due_time(inbox))

    def _alarm(self, name: str, due: float) -> Change:
        if due == math.inf:
            return kinds.delete_one(self.path, kinds.ALARM, name)
        return Record(self.path, kinds.ALARM, name, "null", due)

    async def _watch_alarms(self) -> None:
        now = self._runtime.now
        with self._alarm_watch_scope:
            while True:
                self._is_reading_alarms, self._next_alarm = True, math.inf
                try:
                    if await self._wake_due_members():
                        continue
                except StoreError as error:
                    logger.error("%s cannot read its alarms: %s", self.path, error)
                    self._next_alarm = now() + _RETRY_SECONDS
                self._is_reading_alarms = False
                self.notify()
                while now() < self._next_alarm:
                    with anyio.CancelScope() as self._alarm_sleep:
                        await anyio.sleep(max(self._next_alarm - now(), 0.001))

    async def _wake_due_members(self) -> bool:
        await self._storage.writer.settled()
        limit = len(self._members) + _ALARMS_PER_READ
        alarms, woken = await self._storage.session.soonest(self.path, limit), []
        while len(alarms) == limit and self._needs_more_alarms(alarms):
            alarms = await self._storage.session.soonest(self.path, limit := 2 * limit)
        for alarm in alarms:
            if alarm.key in self._members or alarm.due is None:
                continue  # An awake member sets its alarm again when it stops.
            if alarm.due > self._runtime.now():
                self._next_alarm = min(self._next_alarm, alarm.due)
                break
            if self._may_wake(alarm.key):
                woken.append(await self._admit(alarm.key, math.inf, has_alarm=True))
        for member in filter(None, woken):
            await member.opened.wait()
        if any(member and member.error for member in woken):
            # The failed member's new alarm may not have been written.
            await anyio.sleep(_DELAY_AFTER_FAILED_START)
        return bool(woken)

    def _needs_more_alarms(self, alarms: list[Record]) -> bool:
        is_due = (alarms[-1].due or 0) <= self._runtime.now()
        return is_due and all(
            it.key in self._members or not self.is_on_this_node(it.key) for it in alarms
        )

    # Passivation.

    def mark_busy(self, inbox: DurableInbox) -> None:
        self._idle_since.pop(inbox.node.name, None)

    def mark_idle(self, inbox: DurableInbox) -> None:
        if inbox.closed or not inbox.turn_loops or is_working(inbox):
            return
        self._idle_since[inbox.node.name] = self._runtime.loop.time()
        self._idle_since.move_to_end(inbox.node.name)
        self._room.notify()
        self._set_idle_timer()

    def member_terminated(self, inbox: DurableInbox) -> None:
        name = inbox.path.rpartition("/")[2]
        member = self._members.pop(name)
        self._idle_since.pop(name, None)
        self._passivating -= member.wake_at is not None
        due = self._next_wake_time(member, inbox)
        if member.has_alarm or due < math.inf or inbox.stored_messages:
            self._storage.writer.write([self._alarm(name, due)])
        elif not inbox.turn_loops:
            # The member never read its messages, and its alarm may have been skipped.
            due = self._runtime.now() + _RETRY_SECONDS
        if due < self._next_alarm:
            self._next_alarm = due
            self._alarm_sleep.cancel()
        self._room.notify()
        self.notify()

    def _next_wake_time(self, member: _AwakeMember, inbox: DurableInbox) -> float:
        if member.wake_at is not None:
            return member.wake_at
        now = self._runtime.now()
        is_handed_over = self.terminating or not self.is_on_this_node(inbox.path.rpartition("/")[2])
        is_unread = member.has_alarm and not member.cell.has_started
        due = now if is_unread else min(next_due_time(inbox), member.children_due)
        return due if due > now else now + (0 if is_handed_over else _RETRY_SECONDS)

    def _make_room(self) -> bool:
        """Passivate idle members until one more member fits, and return whether it fits.

        Members that wait for a signal but cannot sleep are not counted, as they may wait for days.
        """
        for _ in range(len(self._idle_since)):
            if len(self._members) - self._passivating < self._max_awake:
                return True
            self._try_passivate(next(iter(self._idle_since)))
        return len(self._members) - self._passivating - len(self._idle_since) < self._max_awake

    def _set_idle_timer(self) -> None:
        if self._idle_timer is None and self._idle_since:
            since = next(iter(self._idle_since.values()))
            when = since + max(self._idle_seconds, 0.001)
            self._idle_timer = self._runtime.timers.call_at(when, self._passivate_idle_members)

    def _passivate_idle_members(self) -> None:
        self._idle_timer, now = None, self._runtime.loop.time()
        for _ in range(len(self._idle_since)):
            name, since = next(iter(self._idle_since.items()))
            if since + max(self._idle_seconds, 0.001) > now:
                break
            self._try_passivate(name)
        self._set_idle_timer()

    def _try_passivate(self, name: str) -> None:
        """Whether or not this succeeds, the member leaves the front of `_idle_since`."""
        member = self._members[name]
        inbox = member.cell.inbox
        del self._idle_since[name]
        if inbox.closed or is_working(inbox):
            return
        if member.waiting_senders or (wake_at := may_sleep_until(member.cell)) is None:
            # Check the member again after the idle time, but after at least one second.
            self._idle_since[name] = self._runtime.loop.time() + max(1 - self._idle_seconds, 0)
            return
        member.wake_at, inbox.is_suspended = wake_at, True
        self._passivating += 1
        member.cell.begin_stop()


class Families(Activator):
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.by_path: dict[str, FamilySupervisor] = {}
        self.on_added: Callable[[FamilySupervisor], None] = lambda family: None

    def add(self, family: FamilySupervisor) -> None:
        self.by_path[family.path] = family
        self._runtime.drainables.append(family)
        self.on_added(family)

    def remove(self, family: FamilySupervisor) -> None:
        if self.by_path.get(family.path) is family:
            self._runtime.drainables.remove(self.by_path.pop(family.path))

    def of_member(self, path: str) -> FamilySupervisor | None:
        return self.by_path.get(path.rpartition("/")[0])

    def above(self, path: str) -> FamilySupervisor | None:
        """Return the family at or above the path."""
        return self.by_path.get(path.partition("/")[0])

    def manages(self, path: str) -> bool:
        return self.of_member(path) is not None

    def can_activate(self, path: str) -> bool:
        family, name = self.of_member(path), path.rpartition("/")[2]
        return family is not None and not family.terminating and family.is_on_this_node(name)

    async def activate(self, path: str, patience: float | None) -> None:
        if (family := self.of_member(path)) is not None:
            await family.wake(path, patience)
