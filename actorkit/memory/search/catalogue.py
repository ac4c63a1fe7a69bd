"""The indexes of the scopes in use. The records are the truth, and an index follows them."""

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
from ..service import keeping_of
from .index import Index
from .ranking import Entry, Pool, Probe
from .words import telling

T = TypeVar("T")

_LARGE = 1000
_MOST_INDEXES = 1000
_MOST_ROWS = 500_000


@attrs.define
class Edit:
    """Changes to one scope. A note that is put without a vector loses the one that it had."""

    put: dict[str, Entry] = attrs.Factory(dict)
    vectors: dict[str, bytes] = attrs.Factory(dict)
    removed: set[str] = attrs.Factory(set)


class Catalogue:
    """Its callers hold the owner's lock. `model` is the name of their embedder, if any."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime, self._keeping = runtime, keeping_of(runtime)
        self._records = self._keeping.records
        self._indexes: dict[tuple[str, str], tuple[str, Index]] = {}

    async def gather(self, owner: str, model: str, probe: Probe) -> tuple[Pool, int]:
        """With the number of notes that have no vector to compare."""
        index = await self._index(owner, model)
        usable = len(index.embedded) if probe.vector is None or index.fits(probe.vector) else 0
        pool = await self.work(len(index.entries), partial(index.gather, probe))
        return pool, len(index.rows) - usable

    async def twins_of(
        self, owner: str, model: str, entries: Sequence[Entry]
    ) -> tuple[list[list[Entry]], int]:
        """With the number of notes."""
        index = await self._index(owner, model)
        lookups = (index.twins_of(telling(it.terms) or it.terms) for it in entries)
        return await self.work(_size_of(entries), lambda: list(lookups)), len(index.rows)

    async def write(
        self, owner: str, model: str, edit: Edit, commit: Callable[[list[Change]], Awaitable[None]]
    ) -> None:
        size = 20 * len(edit.removed) + _size_of(edit.put.values())
        changes = await self.work(size, partial(self._changes_of, owner, model, edit))
        before, edition = await self._edition(owner), self._keeping.new_mark()
        changes.append(Record(kinds.MEMORY, kinds.EDITION, owner, edition))
        await commit([*changes, *await self._keeping.touch(owner)])
        known, index = self._indexes.pop((owner, model), (None, Index()))
        is_sparse = len(index.entries) > 2 * len(index.rows) + _LARGE
        if known == before and not is_sparse and all(map(index.fits, edit.vectors.values())):
            await self.work(size, partial(_apply, index, edit))
            self._keep(owner, model, edition, index, has_grown=True)

    async def work(self, size: int, function: Callable[[], T]) -> T:
        """In a thread, unless it is small: a thread would let virtual time run on."""
        loop = self._runtime.loop
        if size < _LARGE or not loop.is_real:
            return function()
        return await to_thread.run_sync(function)

    def _changes_of(self, owner: str, model: str, edit: Edit) -> list[Change]:
        changes: list[Change] = [
            kinds.delete_one(owner, kinds.NOTE, id) for id in sorted(edit.removed)
        ]
        for id in sorted({*edit.removed, *edit.put} - edit.vectors.keys()):
            changes.append(kinds.delete_one(owner, kinds.VECTOR, id))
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
        known, index = self._indexes.pop((owner, model), (None, Index()))
        if known != edition:
            index = Index()
            for kind in (kinds.NOTE, kinds.VECTOR)[: 2 if model else 1] if edition else ():
                async for page in Pages(self._records.session, owner, kind, list):
                    size = sum(20 + len(each.data) // 20 for each in page)
                    await self.work(size, partial(_load, index, model, page))
        index.drop_expired(self._runtime.now())
        self._keep(owner, model, edition, index, has_grown=known != edition)
        return index

    def _keep(self, owner: str, model: str, edition: str, index: Index, has_grown: bool) -> None:
        indexes = self._indexes
        indexes[owner, model] = edition, index
        # Counting all rows at each search would be a fifth of the work of a thousand agents.
        rows = sum(len(it.entries) for _, it in indexes.values()) if has_grown and edition else 0
        while len(indexes) > _MOST_INDEXES or (rows > _MOST_ROWS and len(indexes) > 1):
            rows -= len(indexes.pop(next(iter(indexes)))[1].entries)


def catalogue_for(runtime: Runtime) -> Catalogue:
    storage = storage_of(runtime)
    if (link := getattr(storage and storage.session, "link", None)) is None:
        return Catalogue(runtime)
    from .postgres import PostgresCatalogue

    return PostgresCatalogue(runtime, link)


def _size_of(entries: Iterable[Entry]) -> int:
    return sum(20 + len(each.terms) // 4 for each in entries)


def vector_in(record: Record, model: str) -> bytes | None:
    name, text = json.loads(record.data)
    return b64decode(text) if name == model else None


def _load(index: Index, model: str, page: list[Record]) -> None:
    for record in page:
        if record.kind == kinds.NOTE:
            index.put(Entry.of(note_from(record)))
        elif (vector := vector_in(record, model)) is not None:
            index.put_vector(record.key, vector)


def _apply(index: Index, edit: Edit) -> None:
    for id in edit.removed:
        index.remove(id)
    for entry in edit.put.values():
        index.put(entry)
    for id, vector in edit.vectors.items():
        index.put_vector(id, vector)
