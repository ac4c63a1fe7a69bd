"""The two kinds of `Group`: the shards of a family, and an actor or task that runs on one node."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Awaitable, Callable
from functools import partial

import anyio
from anyio.abc import TaskStatus
from anyio.lowlevel import checkpoint

from supervisors.lowlevel import SupervisorNode
from supervisors.utils import Watchable

from ..core import ActorCell, start_child, stop_node
from ..durable import DurableInbox, Erasures, FamilySupervisor
from .calls import RemoteWait
from .placement import POLL_SECONDS, TICK, Group, Placement
from .units import GroupKind, shard_name, shard_of

# The grace is limited, because the turn may be waiting for a member of the shard that it delays.
_MAX_GRACE_SECONDS = 30
_SHARDS_PER_STEP = 64  # Starting the tasks of thousands of shards at once would stall the node.


class FamilyShards(Group):
    def __init__(self, family: FamilySupervisor, placement: Placement, erasures: Erasures) -> None:
        self._family, self._placement, self._erasures = family, placement, erasures
        self.kind = "family"
        self.units = {shard_name(family.path, number) for number in range(family.shards)}
        self._shard_of = shard_of_member = partial(shard_of, family.path, family.shards)
        family.is_on_this_node = lambda name: shard_of_member(name) in placement.held

    def on_gained(self) -> None:
        self._family.recheck_alarms()

    def units_with_long_turns(self) -> set[str]:
        a_tick_ago = anyio.current_time() - TICK
        return {
            self._shard_of(name)
            for name, cell in self._family.cells()
            if _is_working(cell) and cell.turn_loop.began < a_tick_ago
        }

    async def vacate(self, units: list[str], release: Callable[[str], Awaitable[None]]) -> None:
        async def vacate_shard(unit: str) -> None:
            await self._stop_members(cells_by_shard[unit])
            await self._wait_for_erasures(unit)
            await release(unit)

        cells_by_shard = defaultdict[str, list[ActorCell]](list)
        for name, cell in self._family.cells():
            cells_by_shard[self._shard_of(name)].append(cell)
        async with anyio.create_task_group() as tasks:
            for number, unit in enumerate(units, 1):
                tasks.start_soon(vacate_shard, unit)
                if number % _SHARDS_PER_STEP == 0:
                    await checkpoint()

    async def _stop_members(self, cells: list[ActorCell]) -> None:
        async with anyio.create_task_group() as tasks:
            for cell in cells:
                tasks.start_soon(_stop_between_turns, cell, self._placement)

    async def _wait_for_erasures(self, unit: str) -> None:
        """Erasures must finish first, or the next owner would activate a half-erased member."""
        while self._placement.can_delay_handover() and any(
            self._is_in_shard(path, unit) for path in self._erasures.paths
        ):
            with anyio.move_on_after(TICK):
                await self._erasures.changed()

    def _is_in_shard(self, path: str, unit: str) -> bool:
        family, *names = path.split("/")
        return family == self._family.path and bool(names) and self._shard_of(names[0]) == unit


def _is_working(cell: ActorCell) -> bool:
    """A turn that only waits for a signal or for another node loses nothing by running again."""
    turn_loop = cell.turn_loop
    return turn_loop.message is not None and not (
        turn_loop.wait_node.paused or isinstance(turn_loop.wait_node.wait, RemoteWait)
    )


def _mark_suspended(cell: ActorCell) -> None:
    """The actor's watchers get no `Exit`, because it goes on, perhaps on another node."""
    if isinstance(inbox := cell.turn_loop.inbox, DurableInbox) and not cell.terminating:
        inbox.is_suspended = True


async def _stop_between_turns(cell: ActorCell, placement: Placement) -> None:
    """Let the current turn end if there is time, because a cut-off turn runs again elsewhere."""
    _mark_suspended(cell)
    with anyio.move_on_after(_MAX_GRACE_SECONDS):
        while _is_working(cell) and placement.can_delay_handover():
            cell.turn_loop.ending = True
            await anyio.sleep(POLL_SECONDS)
    cell.begin_stop()
    await cell.wait_terminated()


class SingletonGroup(Watchable, Group):
    """One actor or task. Every node offers it, and it runs on the node that holds its unit."""

    def __init__(self, path: str, kind: GroupKind, placement: Placement) -> None:
        super().__init__()
        self.kind, self.units, self._path, self._placement = kind, {path}, path, placement
        self._is_retired = self._is_ready = False
        self._task_status: TaskStatus[None] | None = None
        self._marks: tuple[str | None, ...] = ()  # The first and the latest retirement mark.
        self._scope: anyio.CancelScope | None = None

    def on_gained(self) -> None:
        self.notify()

    async def wait_until_ready(self) -> None:
        while not self._is_ready and self._path in self._placement.held:
            await self.changed()

    def started(self, value: None = None) -> None:
        """The work calls this, because it is given this object as its `task_status`."""
        self._is_ready = True
        self._release_starter()
        self.notify()

    def _release_starter(self) -> None:
        task_status, self._task_status = self._task_status, None
        if task_status is not None:
            task_status.started()

    async def vacate(self, units: list[str], release: Callable[[str], Awaitable[None]]) -> None:
        while self._scope is not None:
            self._scope.cancel()
            await self.changed()
        self.notify()
        await release(self._path)

    def on_retirement_mark(self, mark: str | None) -> None:
        # A mark that was there from the start belongs to an earlier actor with the same path.
        self._marks = (*self._marks[:1], mark)
        if mark not in (None, self._marks[0]):
            self._is_retired = True
            self.units.clear()
            self._placement.give_up([self._path])
            self.notify()

    async def run(
        self, work: Callable[..., Awaitable[None]], task_status: TaskStatus[None]
    ) -> None:
        """Run `work` whenever this node holds the unit, until the work ends or is retired.

        If this node gets the unit at once, a failure to start is raised to the starter.
        """
        placement, path, self._task_status = self._placement, self._path, task_status
        if path in placement.groups:
            raise ValueError(f"{path} already exists: stop it first, or choose another name")
        placement.add_group(path, self)
        try:
            await placement.settle()
            while not self._is_retired:
                if path not in placement.held:
                    self._release_starter()
                    await self.changed()
                    continue
                try:
                    with anyio.CancelScope() as self._scope:
                        return await work(task_status=self)
                finally:
                    self._scope, self._is_ready = None, False
                    self.notify()
        finally:
            placement.remove_group(path)
            self.notify()


async def run_actor(
    parent: SupervisorNode, cell: ActorCell, placement: Placement, task_status: TaskStatus[None]
) -> None:
    """Start the actor as a child of `parent`, and stop it when the calling task is cancelled."""
    await start_child(parent, cell)
    task_status.started()
    try:
        await cell.wait_terminated()
    finally:
        _mark_suspended(cell)
        with anyio.CancelScope(shield=True):
            if not (cell.terminated or parent.is_about_to_stop(cell)):
                await _stop_between_turns(cell, placement)
            await stop_node(cell)
