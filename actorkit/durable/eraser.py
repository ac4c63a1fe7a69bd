"""Implements `System.erase`, which deletes everything that is stored at and below a path."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ..core import Runtime
from ..store import LAST_KEY, Change, Delete, kinds
from .external_requests import ExternalRequests
from .family import Families
from .paths import is_within
from .storage import storage_for
from .transport import Transport

_OWNERS_PER_COMMIT = 100


class Eraser:
    def __init__(self, runtime: Runtime) -> None:
        self._storage, self._runtime = storage_for(runtime, "erase"), runtime
        self._families = runtime.service(Families)

    @contextmanager
    def in_progress(self, path: str) -> Iterator[None]:
        """Inside this block, no family wakes a member at, below or above the path."""
        self._storage.erasures.paths.append(path)
        self._storage.erasures.begun += 1
        try:
            yield
        finally:
            self._storage.erasures.paths.remove(path)
            self._storage.erasures.notify()
            # Requests and alarms for the path were skipped during the erasure.
            self._runtime.arrived()
            if (family := self._families.above(path)) is not None:
                family.recheck_alarms()

    async def erase(self, path: str) -> None:
        check_path("erase", path)
        if (cluster := await self.cluster_if_placed(path)) is not None:
            await cluster.send_command(path, "erase")
        else:
            await self.erase_here(path)

    async def cluster_if_placed(self, path: str) -> Transport | None:
        """Return the cluster if it has given the path to one node, which must then do the work."""
        if (cluster := self._storage.cluster) is None:
            return None
        await cluster.settle()  # Another node may have just started or stopped something.
        return cluster if cluster.is_placed(path) else None

    async def erase_here(self, path: str) -> None:
        self._check_stopped(path)
        with self.in_progress(path):
            await self._storage.writer.settled()
            await self._runtime.service(ExternalRequests).discard(path)
            await self._delete_descendants(path)
            await self._delete(path, await self._final_deletes(path))
        self._runtime.report_end_of_sleepers(path)

    def _check_stopped(self, path: str) -> None:
        runtime, family = self._runtime, self._families.above(path)
        running = [*self._storage.running, *self._families.by_path]
        running += [] if family is None else [cell.path for _, cell in family.cells()]
        running += [] if self._storage.cluster is None else self._storage.cluster.started_paths()
        # An actor that is not durable may have its own notes erased while it runs.
        running += (other for other in runtime.inboxes if other != path)
        if found := [other for other in running if is_within(other, path)]:
            if (first := min(found)) in self._families.by_path:
                raise ValueError(
                    f"{first} is running, and a family runs until its system closes: erase {path}"
                    " in a system that has not started the family"
                )
            raise still_running(first, path)

    async def _delete_descendants(self, path: str) -> None:
        """A family may be too large for one transaction, so each deletes a few whole actors."""
        session, (first, last) = self._storage.session, _range_below(path)
        while owners := await session.owners(first, last, _OWNERS_PER_COMMIT):
            await self._delete(path, [change for it in owners for change in kinds.erasure_of(it)])
            first = f"{owners[-1]}\x01"

    async def _final_deletes(self, path: str) -> list[Change]:
        family, _, name = path.rpartition("/")
        changes = [*kinds.erasure_of(path), kinds.delete_one(family, kinds.ALARM, name)]
        changes.append(Delete(kinds.MEMORY, kinds.EDITION, *_range_below(path)))
        # The key of a `POST` record is a path, then \x01 for a message or \x02 for a signal.
        for unit in await self._storage.session.kinds(kinds.POST):
            changes.append(Delete(kinds.POST, unit, f"{path}\x01", f"{path}\x02{LAST_KEY}"))
            changes.append(Delete(kinds.POST, unit, *_range_below(path)))
        return changes

    async def _delete(self, path: str, changes: list[Change]) -> None:
        # Nothing is awaited between the check and the write, and an actor that starts later reads
        # after this write.
        self._check_stopped(path)
        await self._storage.writer.write(changes).wait()


def check_path(verb: str, path: object) -> None:
    if not (isinstance(path, str) and all(path.split("/"))):
        raise TypeError(f"{verb} takes a path, such as ref.path, not {path!r}")


def still_running(running: str, path: str) -> ValueError:
    what = "it" if running == path else path
    return ValueError(f"{running} is running: stop it before you erase {what}")


def _range_below(path: str) -> tuple[str, str]:
    return f"{path}/", f"{path}/{LAST_KEY}"
