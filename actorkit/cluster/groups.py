"""What is placed: the shards of a family, and what runs on one node alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from supervisors.lowlevel import SupervisorNode
from supervisors.utils import Watchable

from ..core import ActorCell, start_child, stop_node
from ..durable import Erasures, FamilySupervisor
from .calls import Far
from .layout import SHARDS, shard_of
from .placement import TICK, Placement

_BRIEFLY = 0.01
# The turn may be waiting for a member of the very shard that it holds up.
_LONGEST_GRACE = 30


class Shards:
    kind = "family"

    def __init__(self, family: FamilySupervisor, placement: Placement, erasures: Erasures) -> None:
        self._family, self._placement, self._erasures = family, placement, erasures
        self.units = [f"{family.path}//{number:02}" for number in range(SHARDS)]
        family.is_on_this_node = lambda name: shard_of(family.path, name) in placement.held

    def gained(self, unit: str) -> None:
        self._family.recheck_alarms()

    async def ready(self) -> None:
        pass

    def saw_its_retirement(self, mark: str | None) -> None:
        pass

    def is_busy(self, unit: str) -> bool:
        old = anyio.current_time() - TICK
        return any(
            _is_at_work(cell) and cell.turn_loop.began < old for cell in self._cells_of(unit)
        )

    async def vacate(self, unit: str) -> None:
        async with anyio.create_task_group() as tasks:
            for cell in self._cells_of(unit):
                tasks.start_soon(_stop, cell, self._placement)
        # The next owner would wake a member that is only half erased.
        while self._placement.may_wait() and any(
            self._is_in(unit, it) for it in self._erasures.paths
        ):
            with anyio.move_on_after(TICK):
                await self._erasures.changed()

    def _is_in(self, unit: str, path: str) -> bool:
        family, *names = path.split("/")
        return bool(names) and shard_of(family, names[0]) == unit

    def _cells_of(self, unit: str) -> list[ActorCell]:
        family = self._family
        return [cell for name, cell in family.cells() if shard_of(family.path, name) == unit]


def _is_at_work(cell: ActorCell) -> bool:
    """What only waits for a signal, or for another node, loses nothing by running again."""
    turn_loop = cell.turn_loop
    return turn_loop.message is not None and not (
        turn_loop.wait_node.paused or isinstance(turn_loop.wait_node.wait, Far)
    )


async def _stop(cell: ActorCell, placement: Placement) -> None:
    """A turn that is cut off runs again elsewhere, so it is better that it ends here."""
    with anyio.move_on_after(_LONGEST_GRACE):
        while _is_at_work(cell) and placement.may_wait():
            cell.turn_loop.ending = True
            await anyio.sleep(_BRIEFLY)
    cell.begin_stop()
    await cell.wait_terminated()


class Single(Watchable):
    def __init__(self, path: str, kind: str, placement: Placement) -> None:
        super().__init__()
        self.kind, self.units, self._path, self._placement = kind, [path], path, placement
        self.is_retired = self._is_up = False
        self._task_status: Any = None
        self._marks: tuple[str | None, ...] = ()
        self._scope: anyio.CancelScope | None = None

    def gained(self, unit: str) -> None:
        self.notify()

    async def ready(self) -> None:
        while not self._is_up and self._path in self._placement.held:
            await self.changed()

    def started(self, value: object = None) -> None:
        """It is the `task_status` of its work."""
        self._is_up = True
        self._tell_its_starter()
        self.notify()

    def _tell_its_starter(self) -> None:
        task_status, self._task_status = self._task_status, None
        if task_status is not None:
            task_status.started()

    def is_busy(self, unit: str) -> bool:
        return False

    async def vacate(self, unit: str) -> None:
        while self._scope is not None:
            self._scope.cancel()
            await self.changed()
        self.notify()

    def saw_its_retirement(self, mark: str | None) -> None:
        """One from before it was started is not its own."""
        self._marks = (*self._marks[:1], mark)
        if mark not in (None, self._marks[0]):
            self.is_retired = True
            self.units.clear()
            self._placement.give_up(self._path)
            self.notify()

    async def run(self, work: Callable[..., Awaitable[None]], task_status: Any) -> None:
        """Until the work ends by itself. If it is this node's from the start, its failure to start
        is raised to the starter.
        """
        placement, path, self._task_status = self._placement, self._path, task_status
        if path in placement.groups:
            raise ValueError(f"{path} already exists: stop it first, or choose another name")
        placement.groups[path] = self
        placement.sum_up()
        try:
            await placement.settle()
            while not self.is_retired:
                if path not in placement.held:
                    self._tell_its_starter()
                    await self.changed()
                    continue
                try:
                    with anyio.CancelScope() as self._scope:
                        return await work(task_status=self)
                finally:
                    self._scope, self._is_up = None, False
                    self.notify()
        finally:
            placement.withdraw(path)
            self.notify()


async def keep_running(
    parent: SupervisorNode, make: Callable[[], ActorCell], placement: Placement, *, task_status: Any
) -> None:
    """The actor is its parent's own child, beside the task that runs this."""
    cell = make()
    await start_child(parent, cell)
    task_status.started()
    try:
        await cell.wait_terminated()
    finally:
        with anyio.CancelScope(shield=True):
            if not (cell.terminated or parent.is_about_to_stop(cell)):
                await _stop(cell, placement)
            await stop_node(cell)
