"""Implements `System.purge`, which removes every record of a person.

Each stage can be repeated, so a purge that fails halfway is completed by calling it again.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable

import attrs

from supervisors.lowlevel import current_incarnation

from ..codec import Json
from ..core import Runtime
from ..store import Change, Record, kinds
from .dead_letters import DeadLetterStore
from .eraser import Eraser, check_path, still_running
from .family import Families
from .storage import Storage, storage_for, update_records
from .subject import Subject


class Purger:
    def __init__(self, runtime: Runtime) -> None:
        self._storage, self._runtime = storage_for(runtime, "purge"), runtime
        self._eraser, self._letters = runtime.service(Eraser), runtime.service(DeadLetterStore)
        self.listeners: list[Callable[[Subject], None]] = [self._letters.forget]
        """Each listener drops the subject's data from memory, or gives that data to the writer."""
        self.steps: list[Callable[[Storage, Subject], Awaitable[None]]] = []
        """Each step removes the subject from records whose layout only a higher folder knows."""

    async def purge(self, path: str, sessions: Iterable[str], failure_patterns: bool) -> None:
        check_path("purge", path)
        ids = list(sessions) if isinstance(sessions, Iterable) else [sessions]
        if isinstance(sessions, str) or not all(isinstance(id, str) for id in ids):
            raise TypeError('purge: sessions takes a list of ids, as in sessions=["chat-17"]')
        subject = Subject(path, frozenset(ids), failure_patterns)
        incarnation = current_incarnation.get()
        if (
            incarnation is not None
            and incarnation.node.tree is self._runtime
            and subject.owns(incarnation.node.path)
        ):
            raise ValueError(
                f"{incarnation.node.path} cannot purge itself: tell another actor to do it"
            )
        if (cluster := await self._eraser.cluster_if_placed(path)) is not None:
            await cluster.send_command(path, "purge", subject.to_text())
        else:
            await self.purge_here(subject)

    async def purge_here(self, subject: Subject) -> None:
        storage, path = self._storage, subject.path
        with self._eraser.in_progress(path):
            if (family := self._runtime.service(Families).of_member(path)) is not None:
                await family.stop_member(path.rpartition("/")[2])
            if path in self._runtime.inboxes:
                raise still_running(path, path)
            await self._eraser.erase_here(path)
            for id in sorted(subject.sessions):
                await storage.writer.write(kinds.erasure_of(kinds.session_owner(id))).wait()
            await self.forget_everywhere(subject)
            if letters := await self._letters.delete(subject):
                await self.forget_everywhere(attrs.evolve(subject, letters=frozenset(letters)))
            for step in self.steps:
                await step(storage, subject)
            await self._delete_failure_patterns(subject)
            await self._delete_from_the_cluster(subject)
        await storage.session.compact()

    async def forget_everywhere(self, subject: Subject) -> None:
        """Return when no node has any data of the subject that is only in memory."""
        await self.forget_here(subject)
        if self._storage.cluster is not None:
            await self._storage.cluster.forget_on_other_nodes(subject)

    async def forget_here(self, subject: Subject) -> None:
        for listener in self.listeners:
            listener(subject)
        await self._storage.writer.settled()

    async def _delete_failure_patterns(self, subject: Subject) -> None:
        def plan(record: Record) -> list[Change]:
            is_of_subject = subject.is_in_failure(*signatures_in(kinds.parse(record)))
            return [kinds.delete_one(*record[:3])] if is_of_subject else []

        for kind in await self._storage.session.kinds(kinds.FAILURES):
            await update_records(self._storage, kinds.FAILURES, kind, plan)

    async def _delete_from_the_cluster(self, subject: Subject) -> None:
        """Delete large messages, which are kept for an hour, and records whose key is a path."""
        nodes = {it.key for it in await self._storage.session.read(kinds.CLUSTER, [kinds.NODE])}

        def plan(record: Record) -> list[Change]:
            if record.kind == kinds.LARGE:
                envelope = kinds.parse(record)
                is_of_subject = subject.owns_message(
                    envelope.get("path"), envelope.get("message", {})
                )
            else:
                is_held = record.kind == kinds.UNIT and kinds.parse(record)["node"] in nodes
                is_of_subject = subject.owns(record.key) and not is_held
            return [kinds.delete_one(*record[:3])] if is_of_subject else []

        for kind in (kinds.LARGE, kinds.RETIRED, kinds.UNIT):
            await update_records(self._storage, kinds.CLUSTER, kind, plan)


def signatures_in(fields: Json) -> list[str]:
    """Return the signatures of the failures in a stored pattern or an adaptive tool's habits."""
    changes = (change["signature"] for change in fields.get("changes", ()))
    others = *fields.get("causes", ()), *fields.get("recent", ()), *fields.get("resting", ())
    return [fields.get("signature", ""), *changes, *others]
