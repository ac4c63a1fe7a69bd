"""Changing stored records one page at a time, while other writers are at work."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from ..store import Change, Conflict, Expect, Record
from .storage import Storage

# Small, because one record may hold megabytes.
PAGE_SIZE = 50


async def revise(
    storage: Storage, owner: str, kind: str, plan: Callable[[Record], Sequence[Change]]
) -> None:
    """Make the changes that `plan` returns for each of the owner's records of one kind.

    If another writer changes a record meanwhile, `plan` is called again for its whole page.
    """
    first = ""
    while page := await storage.session.read(owner, [kind], first, limit=PAGE_SIZE):
        changes: list[Change] = []
        for record in page:
            if planned := plan(record):
                changes += [Expect(*record[:4]), *planned]
        try:
            if changes:
                await storage.writer.write(changes).wait()
        except Conflict:
            continue
        first = f"{page[-1].key}\x01"
