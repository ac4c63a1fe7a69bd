"""Writes notes to the store, and keeps a search index for each scope that is in use.

The records are the source of truth, and an index is a cache of them. Every write gives its scope a
new *edition*. An index that was built for another edition is rebuilt, so writes by other processes
are noticed.
"""

from __future__ import annotations

import json
from base64 import b64decode, b64encode
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

import attrs
from anyio import to_thread

from ...codec import dumps
from ...core import Runtime
from ...durable import storage_of
from ...store import Change, Pages, Record, kinds
from ..notes import note_from, record_of
from ..service import MemoryService
from .index import Index
from .ranking import Candidates, IndexedNote, SearchQuery

T = TypeVar("T")

_LARGE = 1000
_MAX_INDEXES = 1000
_MAX_ROWS = 500_000


@attrs.define
class Edit:
    """Changes to one scope, by note id. A note that is put without a vector loses its vector."""

    put: dict[str, IndexedNote] = attrs.Factory(dict)
    vectors: dict[str, bytes] = attrs.Factory(dict)
    removed: set[str] = attrs.Factory(set)


class Catalogue:
    """The search indexes of one system.

    Call the methods that take an `owner` only while you hold that owner's lock. `model` is the name
    of the caller's embedder, or an empty string if there is no embedder.
    """

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._service = runtime, runtime.service(MemoryService)
        self._records = self._service.records
        self._indexes: dict[tuple[str, str], tuple[str, Index]] = {}

    async def candidates(
        self, owner: str, model: str, query: SearchQuery
    ) -> tuple[Candidates, int]:
        """Return the candidates, and the number of notes that have no comparable vector."""
        index = await self._index(owner, model)
        usable = (
            len(index.embedded)
            if query.vector is None or index.accepts_size_of(query.vector)
            else 0
        )
        candidates = await self.compute(len(index.entries), partial(index.candidates, query))
        return candidates, len(index.rows) - usable

    async def similar_notes(
        self, owner: str, model: str, entries: Sequence[IndexedNote]
    ) -> tuple[list[list[IndexedNote]], int]:
        """Return the stored notes that resemble each entry, and the scope's number of notes."""
        index = await self._index(owner, model)
        lookups = (index.similar_to(entry) for entry in entries)
        return await self.compute(_cost_of(entries), lambda: list(lookups)), len(index.rows)

    async def write(
        self, owner: str, model: str, edit: Edit, commit: Callable[[list[Change]], Awaitable[None]]
    ) -> None:
        cost = 20 * len(edit.removed) + _cost_of(edit.put.values())
        changes = await self.compute(cost, partial(self._changes_of, owner, model, edit))
        before, edition = await self._edition(owner), self._service.new_version()
        changes.append(Record(kinds.MEMORY, kinds.EDITION, owner, edition))
        await commit([*changes, *await self._service.extend_retention(owner)])
        cached_edition, index = self._indexes.pop((owner, model), (None, Index()))
        # Update the index in place if that is possible. Otherwise the next search rebuilds it.
        is_sparse = len(index.entries) > 2 * len(index.rows) + _LARGE
        if (
            cached_edition == before
            and not is_sparse
            and all(map(index.accepts_size_of, edit.vectors.values()))
        ):
            await self.compute(cost, partial(_apply, index, edit))
            self._cache(owner, model, edition, index, has_grown=True)

    async def compute(self, cost: int, function: Callable[[], T]) -> T:
        """Call `function`, in a thread if its estimated cost is high.

        A simulation never uses a thread, because virtual time would advance while the thread works.
        """
        if cost < _LARGE or not self._runtime.loop.is_real:
            return function()
        return await to_thread.run_sync(function)

    def _changes_of(self, owner: str, model: str, edit: Edit) -> list[Change]:
        without_vector = {*edit.removed, *edit.put} - edit.vectors.keys()
        changes: list[Change] = [
            *(kinds.delete_one(owner, kinds.NOTE, id) for id in sorted(edit.removed)),
            *(kinds.delete_one(owner, kinds.VECTOR, id) for id in sorted(without_vector)),
        ]
        for id, entry in edit.put.items():
            changes.append(record := record_of(owner, entry.note))
            if id in edit.vectors:
                data = dumps([model, b64encode(edit.vectors[id]).decode()])
                changes.append(record._replace(kind=kinds.VECTOR, data=data))
        return changes

    async def _edition(self, owner: str) -> str:
        record = await self._records.get(kinds.MEMORY, kinds.EDITION, owner)
        return "" if record is None else record.data

    async def _index(self, owner: str, model: str) -> Index:
        edition = await self._edition(owner)
        cached_edition, index = self._indexes.pop((owner, model), (None, Index()))
        if cached_edition != edition:
            index = Index()
            for kind in (kinds.NOTE, kinds.VECTOR)[: 2 if model else 1] if edition else ():
                async for page in Pages(self._records.session, owner, kind, list):
                    cost = sum(20 + len(each.data) // 20 for each in page)
                    await self.compute(cost, partial(_load, index, model, page))
        index.drop_expired(self._runtime.now())
        self._cache(owner, model, edition, index, has_grown=cached_edition != edition)
        return index

    def _cache(self, owner: str, model: str, edition: str, index: Index, has_grown: bool) -> None:
        """Cache the index, and evict the least recently used indexes if the cache is too large."""
        indexes = self._indexes
        indexes[owner, model] = edition, index
        # With a thousand agents, counting the rows at every search would be a fifth of the work.
        rows = sum(len(it.entries) for _, it in indexes.values()) if has_grown and edition else 0
        while len(indexes) > _MAX_INDEXES or (rows > _MAX_ROWS and len(indexes) > 1):
            rows -= len(indexes.pop(next(iter(indexes)))[1].entries)


def catalogue_for(runtime: Runtime) -> Catalogue:
    storage = storage_of(runtime)
    if (link := getattr(storage and storage.session, "link", None)) is None:
        return Catalogue(runtime)
    from .postgres import PostgresCatalogue

    return PostgresCatalogue(runtime, link)


def _cost_of(entries: Iterable[IndexedNote]) -> int:
    return sum(20 + len(each.terms) // 4 for each in entries)


def vector_in(record: Record, model: str) -> bytes | None:
    name, text = json.loads(record.data)
    return b64decode(text) if name == model else None


def _load(index: Index, model: str, page: list[Record]) -> None:
    for record in page:
        if record.kind == kinds.NOTE:
            index.put(IndexedNote.of(note_from(record)))
        elif (vector := vector_in(record, model)) is not None:
            index.put_vector(record.key, vector)


def _apply(index: Index, edit: Edit) -> None:
    for id in edit.removed:
        index.remove(id)
    for entry in edit.put.values():
        index.put(entry)
    for id, vector in edit.vectors.items():
        index.put_vector(id, vector)
