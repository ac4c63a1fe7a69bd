"""A mailbox between two stages of a pipeline, whose waits the graph can see."""

from __future__ import annotations

from collections.abc import Collection
from typing import Generic, TypeVar

from mailboxes import Mailbox, MailboxEmpty, MailboxFull

from ..core.strand import Strand, WaitList, current_strand
from ..core.waits import Watched, reconsider

T = TypeVar("T")


class Side:
    """The strands that put into a buffer, or those that take from it."""

    def __init__(self) -> None:
        self.strands: dict[Strand, None] = {}
        self.waits: WaitList = {}

    def add(self, strand: Strand) -> None:
        if strand not in self.strands:
            self.strands[strand] = None
            strand.serves.append(self.waits)

    def remove(self, strand: Strand) -> None:
        if strand in self.strands:
            del self.strands[strand]
            strand.stop_serving(self.waits)
            # Those that wait for this side all wait for the same strands: one check covers them.
            if (wait := next(iter(self.waits), None)) is not None:
                reconsider(wait.strand)


class Buffer(Generic[T]):
    """Its waits never get `Deadlock`: that goes to the user's code in the same cycle."""

    def __init__(self, capacity: int, when_empty: str, when_full: str) -> None:
        self.mailbox = Mailbox[T](capacity)
        self.producers, self.consumers = Side(), Side()
        self.complete = False
        """All who will ever put or take are known. Until then, anyone may."""
        self._when_empty, self._when_full = when_empty, when_full

    async def put(self, item: T) -> None:
        try:
            self.mailbox.put_nowait(item)
        except MailboxFull:
            with self._wait(self.consumers, self._when_full):
                await self.mailbox.put(item)

    async def get(self) -> T:
        """Raises `MailboxClosed` at the end."""
        try:
            return self.mailbox.get_nowait()
        except MailboxEmpty:
            with self._wait(self.producers, self._when_empty):
                return await self.mailbox.get()

    def _wait(self, side: Side, text: str) -> Watched:
        box = self.mailbox
        blocked_at = 0 if side is self.producers else box.capacity

        def blockers() -> Collection[Strand]:
            blocked = self.complete and len(box) == blocked_at and not box.closed
            return side.strands if blocked else ()

        return Watched(current_strand(), side.waits, text, blockers, breakable=False)
