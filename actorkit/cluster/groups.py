"""What is placed: the shards of a family, and what runs on one node alone."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import Any

import anyio

from supervisors.branch import Branch
from supervisors.life import Watchable

from ..core import supervised
from ..core.cell import Cell
from ..core.durable.family import Members
from ..core.parent import start_child
from .layout import SHARDS, shard_of
from .placement import Placement

_TO_END_A_TURN = 1.0


class Shards:
    kind = "family"

    def __init__(self, family: Members, placement: Placement) -> None:
        self._family, self._placement = family, placement
        self.units = [f"{family.path}//{number:02}" for number in range(SHARDS)]
        family.is_ours = lambda name: shard_of(family.path, name) in placement.held

    def gained(self, unit: str) -> None:
        self._family.ring_again()

    async def ready(self) -> None:
        pass

    async def vacate(self, unit: str, *, at_once: bool) -> None:
        family = self._family
        cells = [cell for name, cell in family.cells() if shard_of(family.path, name) == unit]
        async with anyio.create_task_group() as tasks:
            for cell in cells:
                tasks.start_soon(_stop, cell, 0 if at_once else _TO_END_A_TURN)


async def _stop(cell: Cell, grace: float) -> None:
    """A turn that is cut off runs again elsewhere, so it is better that it ends here."""
    turns = cell.turns
    with anyio.move_on_after(grace):
        if turns.message is not None and not turns.strand.paused:
            cell.stop_after_this_turn()
            await cell.wait_gone()
    cell.begin_stop()
    await cell.wait_gone()


class Single(Watchable):
    def __init__(self, path: str, kind: str, placement: Placement) -> None:
        super().__init__()
        self.kind, self.units, self._path, self._placement = kind, [path], path, placement
        self.is_retired = self._is_up = False
        self._task_status: Any = None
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

    async def vacate(self, unit: str, *, at_once: bool) -> None:
        while self._scope is not None:
            self._scope.cancel()
            await self.changed()
        self.notify()

    def retire(self) -> None:
        self.is_retired = True
        if self._scope is not None:
            self._scope.cancel()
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


async def keep_running(parent: Branch, make: Callable[[], Cell], *, task_status: Any) -> None:
    """The actor is its parent's own child, beside the task that runs this."""
    cell = make()
    await start_child(parent, cell)
    task_status.started()
    try:
        await cell.wait_gone()
    finally:
        with anyio.CancelScope(shield=True):
            if not (cell.gone or parent.is_about_to_stop(cell)):
                await _stop(cell, _TO_END_A_TURN)
            await supervised.stop(cell)
