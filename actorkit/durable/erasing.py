"""Deletes what is stored at and below a path: the work of `System.erase`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from supervisors.life import Watchable

from . import kinds
from .store import LAST_KEY, Change, Delete, DeleteAll
from .subject import is_within

if TYPE_CHECKING:
    from .storage import Storage

_OWNERS_IN_A_COMMIT = 100


class Eraser(Watchable):
    """It notifies its watchers whenever an erasure ends."""

    def __init__(self, storage: Storage) -> None:
        super().__init__()
        self._storage, self._runtime = storage, storage.runtime
        self.paths: list[str] = []
        """The paths that are being erased."""
        self.begun = 0
        """How many erasures have begun. What was read before the last one may be deleted."""

    def is_erasing(self, path: str) -> bool:
        """Whether the path is being erased, in whole or in part."""
        return any(is_within(path, it) or is_within(it, path) for it in self.paths)

    async def wait_for(self, path: str) -> None:
        while self.is_erasing(path):
            await self.changed()

    @contextmanager
    def keeping_asleep(self, path: str) -> Iterator[None]:
        """Inside this block, no family wakes a member at, below or above the path."""
        self.paths.append(path)
        self.begun += 1
        try:
            yield
        finally:
            self.paths.remove(path)
            self.notify()
            self._runtime.arrived()  # Requests for the path were passed over, and so were alarms.
            if (family := self._storage.family_above(path)) is not None:
                family.ring_again()

    async def erase(self, path: str) -> None:
        """In a cluster, the node that has the path does the work."""
        check_path("erase", path)
        if (cluster := self._storage.cluster) is not None and await self.is_placed(path):
            await cluster.order(path, "erase")
        else:
            await self.erase_here(path)

    async def is_placed(self, path: str) -> bool:
        """Whether the cluster has given the path to one node."""
        if (cluster := self._storage.cluster) is None:
            return False
        await cluster.settle()  # Another node may have just started or stopped something.
        return cluster.is_durable(path)

    async def erase_here(self, path: str) -> None:
        self.check_stopped(path)
        with self.keeping_asleep(path):
            await self._storage.writer.settled()
            await self._storage.requests.discard(path)
            await self._delete_descendants(path)
            await self._delete(path, await self._last_changes(path))

    def check_stopped(self, path: str) -> None:
        runtime, family = self._runtime, self._storage.family_above(path)
        running = [*self._storage.running, *self._storage.families]
        running += [] if family is None else [cell.path for _, cell in family.cells()]
        running += [] if self._storage.cluster is None else self._storage.cluster.offered()
        # An actor that is not durable may have its own notes erased while it runs.
        running += (other for other in runtime.inboxes if other != path)
        if found := [other for other in running if is_within(other, path)]:
            raise still_running(min(found), path)

    async def _delete_descendants(self, path: str) -> None:
        """A family may be too large for one transaction, so each takes a few whole actors."""
        session, (first, last) = self._storage.session, _range_below(path)
        while owners := await session.owners(first, last, _OWNERS_IN_A_COMMIT):
            await self._delete(path, [change for it in owners for change in _deletion_of(it)])
            first = f"{owners[-1]}\x01"

    async def _last_changes(self, path: str) -> list[Change]:
        family, _, name = path.rpartition("/")
        changes = [*_deletion_of(path), kinds.delete_one(family, kinds.ALARM, name)]
        changes.append(Delete(kinds.MEMORY, kinds.EDITION, *_range_below(path)))
        # A key of the post is a path, then \x01 for a message or \x02 for a signal.
        for unit in await self._storage.session.kinds(kinds.POST):
            changes.append(Delete(kinds.POST, unit, f"{path}\x01", f"{path}\x02{LAST_KEY}"))
            changes.append(Delete(kinds.POST, unit, *_range_below(path)))
        return changes

    async def _delete(self, path: str, changes: list[Change]) -> None:
        # Nothing is awaited in between, and an actor that starts later reads after this write.
        self.check_stopped(path)
        await self._storage.writer.write(changes).wait()


def check_path(verb: str, path: object) -> None:
    if not (isinstance(path, str) and all(path.split("/"))):
        raise TypeError(f"{verb} takes a path, such as ref.path, not {path!r}")


def still_running(running: str, path: str) -> ValueError:
    what = "it" if running == path else path
    return ValueError(f"{running} is running: stop it before you erase {what}")


def _range_below(path: str) -> tuple[str, str]:
    return f"{path}/", f"{path}/{LAST_KEY}"


def _deletion_of(owner: str) -> list[Change]:
    return [
        DeleteAll(owner),
        kinds.delete_one("", kinds.LISTED_JOB, owner),
        kinds.delete_one(kinds.MEMORY, kinds.EDITION, owner),
    ]
