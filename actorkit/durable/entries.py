"""Writes and reads the entries of the `Log`s and `Table`s in a scratchpad.

A collection appears in the JSON of its scratchpad, or of an enclosing entry, only as a marker. Each
of its entries is a separate record with the key `collection/position/revision`. So a turn writes
only the entries that it has changed.

Each save is a numbered *revision*. A changed entry gets a new record, and a removed entry gets a
tombstone. The old record is *garbage*, and is deleted once no kept checkpoint needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import groupby
from operator import itemgetter
from typing import NoReturn

import attrs

from ..base import Sliced, SliceMeter, StoreError
from ..codec import (
    ENTRIES_KEY,
    Codec,
    Entries,
    Json,
    Pair,
    TypeHint,
    TypeMismatch,
    Unparsed,
    difference,
    pack_pairs,
)
from ..store import Change, Delete, Record, kinds
from ..values import ABSENT, Log, Table, Version, paced

_TOMBSTONE = '{"$gone":true}'

Garbage = dict[int, list[Delete]]
"""The changes that delete old records, by the first revision that no longer needs the records."""
_Collection = Log[object] | Table[object, object]


@attrs.define(eq=False)
class StoredCollection:
    """A stored `Log` or `Table`. `inner` has the collections inside each of its entries."""

    id: str
    version: Version | None = None
    inner: dict[int, list[StoredCollection]] = attrs.Factory(dict)

    def with_nested(self) -> Iterator[StoredCollection]:
        yield self
        for collections in self.inner.values():
            for stored in collections:
                yield from stored.with_nested()


class Revision:
    """The changes of one save. Call `apply` to update memory once the store has all of them."""

    __slots__ = (
        "codec",
        "path",
        "number",
        "changes",
        "garbage",
        "updates",
        "collections_made",
        "meter",
    )

    def __init__(self, codec: Codec, path: str, number: int) -> None:
        self.codec, self.path, self.number = codec, path, number
        self.changes: list[Change] = []
        self.garbage: list[Delete] = []
        self.updates: list[Callable[[], object]] = []
        self.collections_made = 0
        self.meter = SliceMeter()

    def apply(self) -> None:
        for update in self.updates:
            update()

    def drop(self, collections: Sequence[StoredCollection]) -> Sliced[None]:
        for stored in collections:
            for each in stored.with_nested():
                self.garbage.append(_delete_collection(self.path, each.id))
                if self.meter.is_full_after():
                    yield


class RecordEncoder:
    """Encodes a scratchpad or an entry at once, and the entries of its collections later.

    The collections are frozen when the encoder is made, so later changes to the value are ignored.

    Attributes:
        text: The JSON of the value, with a marker for each collection.
        collections: The stored collection for each of those markers.
    """

    __slots__ = (
        "text",
        "collections",
        "_revision",
        "_value",
        "_type",
        "_unclaimed",
        "_originals",
        "_changed",
    )

    def __init__(
        self,
        revision: Revision,
        value: object,
        value_type: TypeHint,
        before: Sequence[StoredCollection],
    ) -> None:
        self._revision, self._value, self._type = revision, value, value_type
        self.collections: list[StoredCollection] = []
        self._unclaimed = list(before)
        self._originals: dict[str, _Collection] = {}
        self._changed: list[tuple[StoredCollection, Version, TypeHint]] = []
        _, self.text = revision.codec.write(value, value_type, self)

    def store_entries(self, collection: _Collection, entry_type: TypeHint) -> Json:
        version: Version = collection._freeze()
        stored = self._stored_collection_for(version)
        if stored.version is not version:
            self._changed.append((stored, version, entry_type))
        self.collections.append(stored)
        self._originals[stored.id] = collection
        name = "Table" if isinstance(collection, Table) else "Log"
        return {ENTRIES_KEY: stored.id, "of": name, "size": len(collection)}

    def original(self, marker: Json) -> _Collection:
        return self._originals[marker[ENTRIES_KEY]]

    def has_entries_to_write(self) -> bool:
        return bool(self._changed or self._unclaimed)

    def write_entries(self) -> Sliced[None]:
        """Add the changed entries, and the deletion of the lost collections, to the revision."""
        revision = self._revision
        for stored, version, entry_type in self._changed:
            is_table = isinstance(collection := self._originals[stored.id], Table)
            for position, old, new in version.changes_since(stored.version):
                # A mutable entry counts as touched even if it was only read, so compare the values.
                size = 0
                if new is ABSENT:
                    yield from self._remove_entry(stored, position)
                elif old is ABSENT or difference(old, new, exactly=True) is not None:
                    try:
                        item, inner = Pair(new) if is_table else new, stored.inner.get(position, ())
                        entry = RecordEncoder(revision, item, entry_type, inner)
                        if entry.has_entries_to_write():
                            yield from entry.write_entries()
                    except TypeMismatch as mismatch:
                        self._raise_with_place(mismatch, collection, position, new)
                    self._add_record(stored, position, entry.text, replaces=old is not ABSENT)
                    if entry.collections or inner:
                        update = partial(stored.inner.__setitem__, position, entry.collections)
                        revision.updates.append(update)
                    size = len(entry.text)
                if revision.meter.is_full_after(size):
                    yield
            revision.updates.append(partial(setattr, stored, "version", version))
        if self._unclaimed:
            yield from revision.drop(self._unclaimed)

    def _stored_collection_for(self, version: Version) -> StoredCollection:
        for index, stored in enumerate(self._unclaimed):
            if stored.version is not None and stored.version.family is version.family:
                return self._unclaimed.pop(index)
        self._revision.collections_made += 1
        return StoredCollection(f"{self._revision.number}.{self._revision.collections_made}")

    def _remove_entry(self, stored: StoredCollection, position: int) -> Sliced[None]:
        self._add_record(stored, position, _TOMBSTONE, replaces=True)
        if position in stored.inner:
            self._revision.updates.append(partial(stored.inner.pop, position, None))
            yield from self._revision.drop(stored.inner[position])

    def _add_record(
        self, stored: StoredCollection, position: int, text: str, *, replaces: bool
    ) -> None:
        revision, path = self._revision, self._revision.path
        key = _entry_key(stored.id, position, revision.number)
        revision.changes.append(Record(path, kinds.ENTRY, key, text))
        if replaces:
            revision.garbage.append(_superseded(path, stored.id, position, revision.number, text))

    def _raise_with_place(
        self, mismatch: TypeMismatch, collection: _Collection, position: int, item: Json
    ) -> NoReturn:
        """Only the codec knows where the collection is, so encode the value again to find out."""
        if isinstance(collection, Log):
            mismatch.place = f"[{position - collection._start}]{mismatch.place}"
        else:
            mismatch.place = f"[{item[0]!r:.60}]{mismatch.place.removeprefix('[1]')}"
        self._revision.codec.write(self._value, self._type, _FailingAt(collection, mismatch))
        raise mismatch


class _FailingAt:
    """An `EntryStore` that raises a mismatch when the codec reaches one collection."""

    def __init__(self, collection: _Collection, mismatch: TypeMismatch) -> None:
        self._collection, self._mismatch = collection, mismatch

    def store_entries(self, collection: _Collection, entry_type: TypeHint) -> Json:
        if collection is self._collection:
            raise self._mismatch
        return {ENTRIES_KEY: ""}

    def original(self, marker: Json) -> _Collection:
        raise self._mismatch


class StoredEntries:
    """The entry records of one actor, as they were read from the store."""

    def __init__(self, path: str) -> None:
        self.path, self.meter = path, SliceMeter()
        self._by_collection: dict[str, list[tuple[int, int, str]]] = {}
        """The position, the revision and the text of each record, in that order."""

    def add(self, records: Iterable[Record]) -> Sliced[None]:
        """The records must come in the order of their keys."""
        for record in records:
            id, position, revision = record.key.split("/")
            self._by_collection.setdefault(id, []).append(
                (int(position), int(revision), record.data)
            )
            if self.meter.is_full_after():
                yield

    def at(self, id: str, revision: int) -> Iterator[tuple[int, str | None]]:
        """Yield each position of a collection with its text in a revision, or with None."""
        for position, records in groupby(self._by_collection.get(id, ()), itemgetter(0)):
            texts = [text for _, written_in, text in records if written_in <= revision]
            yield position, texts[-1] if texts and texts[-1] != _TOMBSTONE else None

    def check_all_are_json(self) -> Sliced[None]:
        """Raise a `StoreError` that names the first entry whose text is corrupt."""
        for id, records in self._by_collection.items():
            for position, _, text in records:
                if text != _TOMBSTONE:
                    kinds.parse(Record(self.path, kinds.ENTRY, f"{id}/{position}", text))
                if self.meter.is_full_after(len(text)):
                    yield

    def take_garbage(
        self, collections: Sequence[StoredCollection], revision: int
    ) -> Sliced[Garbage]:
        """Empty this object, and return what the collections of the latest revision do not need."""
        garbage: Garbage = {}
        for stored in collections:
            for each in stored.with_nested():
                records = self._by_collection.pop(each.id, [])
                while records:
                    position, written_in, text = records.pop()
                    if records and records[-1][0] == position:
                        delete = _superseded(self.path, each.id, position, written_in, text)
                        garbage.setdefault(written_in, []).append(delete)
                    if self.meter.is_full_after():
                        yield
        while self._by_collection:
            id, _ = self._by_collection.popitem()
            garbage.setdefault(revision, []).append(_delete_collection(self.path, id))
            if self.meter.is_full_after():
                yield
        return garbage


class EntryInliner:
    """Replaces the marker of each collection with the entries that it had in one revision.

    Args:
        entries: The records of the entries.
        revision: The revision of the checkpoint.
        plain: True for `upgrade`, which gets plain lists and dicts, and may rearrange them.
        lazy: If true, entries are left `Unparsed` for the codec.
    """

    def __init__(self, entries: StoredEntries, revision: int, *, plain: bool, lazy: bool) -> None:
        self._entries, self._revision, self._plain, self._lazy = entries, revision, plain, lazy
        self.inlined: list[tuple[StoredCollection, Entries]] = []

    def inline(self, data: Json, collections: list[StoredCollection]) -> Sliced[Json]:
        """Return a copy of the data, and append its outermost collections to `collections`."""
        if isinstance(data, dict) and ENTRIES_KEY in data:
            collections.append(stored := StoredCollection(data[ENTRIES_KEY]))
            return (yield from self._entries_of(stored, data))
        if not isinstance(data, list | dict):
            return data
        copy: Json = data.copy()
        for place, part in paced(data.items() if isinstance(data, dict) else enumerate(data)):
            if isinstance(part, list | dict):
                copy[place] = yield from self.inline(part, collections)
        return copy

    def _entries_of(self, stored: StoredCollection, marker: Json) -> Sliced[Json]:
        entries, path = Entries(), self._entries.path
        entries.positions, entries.of_table = [], marker["of"] == "Table"
        for position, text in self._entries.at(stored.id, self._revision):
            if text is not None:
                entries.append((yield from self._entry(stored, position, text)))
                entries.positions.append(position)
            if self._entries.meter.is_full_after(0 if self._lazy else len(text or "")):
                yield
        if len(entries) != marker["size"]:
            raise StoreError(f"the store is corrupt: a {marker['of']} of {path} lacks entries")
        if self._plain:
            return pack_pairs(list(entries)) if entries.of_table else list(entries)
        self.inlined.append((stored, entries))
        return entries

    def _entry(self, stored: StoredCollection, position: int, text: str) -> Sliced[Json]:
        has_collections = ENTRIES_KEY in text
        if self._lazy and not has_collections:
            return Unparsed(text)
        entry = kinds.parse(
            Record(self._entries.path, kinds.ENTRY, f"{stored.id}/{position}", text)
        )
        if has_collections:
            return (yield from self.inline(entry, stored.inner.setdefault(position, [])))
        return entry


def _entry_key(id: str, position: int, revision: int) -> str:
    return f"{id}/{position:010}/{revision:012}"


def _delete_collection(path: str, id: str) -> Delete:
    return kinds.delete_below(path, kinds.ENTRY, id)


def _superseded(path: str, id: str, position: int, revision: int, text: str) -> Delete:
    """Return the change that deletes the records which a newer record at their position hides."""
    # A tombstone is deleted together with the records that it hides.
    last = _entry_key(id, position, revision if text == _TOMBSTONE else revision - 1)
    return Delete(path, kinds.ENTRY, f"{id}/{position:010}/", last)
