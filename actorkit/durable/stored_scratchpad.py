"""A scratchpad in the store: its last three checkpoints, and the entries that they share.

Each save is a revision. A changed entry of a `Log` or `Table` gets a new record, and its old one
stays until no checkpoint needs it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from json.encoder import encode_basestring_ascii
from typing import Any, NamedTuple

from ..base import DataError, StoreError
from ..codec import (
    ENTRIES_KEY,
    Codec,
    Entries,
    Json,
    Pair,
    TypeMismatch,
    difference,
    dumps,
    pack,
    refusal,
    tag_of,
)
from ..core import KEPT, Checkpoint
from ..store import Change, Delete, Record, kinds
from ..values import Changes, Entry, Table, Version

_GONE = '{"$gone":true}'

# The first revision that no longer needs some records, and the change that deletes them.
Garbage = tuple[int, Delete]
# The records of each collection, by place, each with its revision, oldest first.
Rows = dict[str, dict[int, list[tuple[int, Record]]]]
Upgrade = Callable[[Json, int], Json]


class StoredCollection:
    """A stored `Log` or `Table`, and those inside its entries."""

    __slots__ = ("id", "version", "inner")

    def __init__(self, id: str) -> None:
        self.id = id
        self.version: Version | None = None
        self.inner: dict[int, list[StoredCollection]] = {}

    def with_all_inside(self) -> Iterator[StoredCollection]:
        yield self
        for collections in self.inner.values():
            for stored in collections:
                yield from stored.with_all_inside()


class Loaded(NamedTuple):
    scratchpad: object
    is_new: bool
    """It differs from what is stored, by an upgrade or a default."""


class Revision:
    """What one revision writes. Memory is changed only by `done`, once the store has it all."""

    __slots__ = ("codec", "path", "revision", "changes", "garbage", "updates", "collections_made")

    def __init__(self, codec: Codec, path: str, revision: int) -> None:
        self.codec, self.path, self.revision = codec, path, revision
        self.changes: list[Change] = []
        self.garbage: list[Garbage] = []
        self.updates: list[Callable[[], object]] = []
        self.collections_made = 0

    def done(self) -> None:
        for update in self.updates:
            update()

    def drop(self, collections: Sequence[StoredCollection]) -> None:
        for stored in collections:
            self.garbage += [
                (self.revision, kinds.delete_below(self.path, kinds.ENTRY, each.id))
                for each in stored.with_all_inside()
            ]


class _EntryWriter:
    """Finds the collections in one record, and writes what has changed in them."""

    def __init__(self, save: Revision, before: Sequence[StoredCollection]) -> None:
        self.collections: list[StoredCollection] = []
        self.unclaimed = list(before)
        self._save = save
        self._originals: dict[str, Any] = {}

    def store_entries(self, collection: Any, entry_type: object) -> Json:
        version: Version = collection._draft.checkpoint().base
        stored, is_table = self._stored_collection_for(version), isinstance(collection, Table)
        if stored.version is not version:
            before: Changes = (
                version.undo_to(stored.version)
                if stored.version
                else dict.fromkeys(version.entries())
            )
            for key, old in before.items():
                try:
                    self._replace(stored, key, old, version.get(key), entry_type, is_table)
                except TypeMismatch as mismatch:
                    index = f"{key!r:.60}" if is_table else key - collection._start
                    inner = mismatch.place.removeprefix("[1]") if is_table else mismatch.place
                    mismatch.place = f"[{index}]{inner}"
                    raise
            self._save.updates.append(partial(setattr, stored, "version", version))
        self.collections.append(stored)
        self._originals[stored.id] = collection
        return {
            ENTRIES_KEY: stored.id,
            "of": "Table" if is_table else "Log",
            "size": len(collection),
        }

    def original(self, marker: Json) -> Any:
        return self._originals[marker[ENTRIES_KEY]]

    def _stored_collection_for(self, version: Version) -> StoredCollection:
        for index, stored in enumerate(self.unclaimed):
            if stored.version is not None and stored.version.family is version.family:
                return self.unclaimed.pop(index)
        self._save.collections_made += 1
        return StoredCollection(f"{self._save.revision}.{self._save.collections_made}")

    def _replace(
        self,
        stored: StoredCollection,
        key: object,
        old: Entry | None,
        new: Entry | None,
        kind: object,
        is_table: bool,
    ) -> None:
        save = self._save
        if old is not None and (new is None or new[0] != old[0]):
            self._put(stored, old[0], _GONE, replaces=True)
            save.drop(stored.inner.get(old[0], ()))
            save.updates.append(partial(stored.inner.pop, old[0], None))
            old = None
        # A mutable entry counts as touched when it was only read.
        if new is None or (old is not None and difference(old[1], new[1], exactly=True) is None):
            return
        place, value = new
        inside = _EntryWriter(save, stored.inner.get(place, ()))
        _, text = save.codec.write(Pair((key, value)) if is_table else value, kind, inside)
        self._put(stored, place, text, replaces=old is not None)
        save.drop(inside.unclaimed)
        if inside.collections or place in stored.inner:
            save.updates.append(partial(stored.inner.__setitem__, place, inside.collections))

    def _put(self, stored: StoredCollection, place: int, text: str, replaces: bool) -> None:
        save = self._save
        record = Record(
            save.path, kinds.ENTRY, f"{stored.id}/{place:010}/{save.revision:012}", text
        )
        save.changes.append(record)
        if replaces:
            save.garbage.append(_superseded_by(record))


def _superseded_by(record: Record) -> Garbage:
    prefix, _, revision = record.key.rpartition("/")
    # A tombstone goes with the records that it hid.
    last = int(revision) if record.data == _GONE else int(revision) - 1
    return int(revision), Delete(record.owner, kinds.ENTRY, f"{prefix}/", f"{prefix}/{last:012}")


class StoredScratchpad:
    def __init__(self, codec: Codec, path: str, kind: object, version: int) -> None:
        self._codec, self._path, self._kind, self._version = codec, path, kind, version
        self._title = f"{path}: scratchpad"
        self.id = 0
        """The id of the latest checkpoint."""
        self._handler: str | None = None
        self._revisions: dict[int, int] = {}
        """The revision of each stored checkpoint, by id, oldest first."""
        self._text_hash: int | None = None
        """The hash of the latest checkpoint's JSON."""
        self._collections: Sequence[StoredCollection] = ()
        self._garbage: list[Garbage] = []

    def next_checkpoint(self, scratchpad: object, handler: str) -> Revision:
        return self._save(scratchpad, self.id + 1, handler)

    def amendment(self, scratchpad: object) -> Revision:
        """The latest checkpoint again. It has no changes if the store has it already."""
        return self._save(scratchpad, self.id, self._handler)

    def _save(self, scratchpad: object, id: int, handler: str | None) -> Revision:
        revision = next(reversed(self._revisions.values()), 0) + 1
        save = Revision(self._codec, self._path, revision)
        try:
            text, collections = self._write(scratchpad, save)
        except TypeMismatch as mismatch:
            raise refusal(self._title, mismatch) from mismatch.__cause__
        if id == self.id and hash(text) == self._text_hash and not save.changes:
            return save
        head = (
            f'{{"id":{id},"revision":{revision},"handler":{encode_basestring_ascii(handler or "")},'
            f'"version":{self._version},"scratchpad":{text}}}'
        )
        save.changes.append(Record(self._path, kinds.CHECKPOINT, str(id % KEPT), head))
        revisions = self._revisions | {id: revision}
        revisions.pop(id - KEPT, None)
        if garbage := self._garbage + save.garbage:
            oldest = min(revisions.values())
            save.changes += [delete for since, delete in garbage if since <= oldest]
            garbage = [each for each in garbage if each[0] > oldest]

        def adopt() -> None:
            self.id, self._handler, self._revisions = id, handler, revisions
            self._collections, self._garbage, self._text_hash = collections, garbage, hash(text)

        save.updates.append(adopt)
        return save

    def _write(self, scratchpad: object, save: Revision) -> tuple[str, Sequence[StoredCollection]]:
        if not self._collections and (text := self._codec.flat_text(scratchpad, self._kind)):
            return text, ()
        entry_store = _EntryWriter(save, self._collections)
        _, text = self._codec.write(scratchpad, self._kind, entry_store)
        save.drop(entry_store.unclaimed)
        return text, entry_store.collections

    def load(self, records: Sequence[Record], upgrade: Upgrade) -> Loaded | None:
        """Decode the latest checkpoint, if there is one, and continue from it."""
        heads, rows = _checkpoints_and_entries(records)
        if not heads:
            return None
        head = heads[-1]
        loaded, self._collections = self._read(head, rows, upgrade)
        self.id, self._handler = head["id"], head["handler"] or None
        self._revisions = {each["id"]: each["revision"] for each in heads}
        if head["version"] < self._version:
            # A checkpoint of its own, so that the old data stays for two more turns.
            self.id, self._handler = self.id + 1, "upgrade"
        else:
            self._text_hash = hash(dumps(head["scratchpad"]))
        used = {each.id for stored in self._collections for each in stored.with_all_inside()}
        for id, places in rows.items():
            if id not in used:
                delete = kinds.delete_below(self._path, kinds.ENTRY, id)
                self._garbage.append((head["revision"], delete))
                continue
            for revisions in places.values():
                self._garbage += [_superseded_by(record) for _, record in revisions[1:]]
        return loaded

    def read_all(
        self, records: Sequence[Record], upgrade: Upgrade
    ) -> dict[int, Callable[[], Checkpoint]]:
        """Return a reader for each checkpoint, because an old one may no longer fit its class."""
        heads, rows = _checkpoints_and_entries(records)

        def read(head: Json) -> Checkpoint:
            return Checkpoint(
                head["id"], head["handler"] or None, self._read(head, rows, upgrade)[0].scratchpad
            )

        return {head["id"]: partial(read, head) for head in heads}

    def _read(
        self, head: Json, rows: Rows, upgrade: Upgrade
    ) -> tuple[Loaded, list[StoredCollection]]:
        version, is_old = head["version"], head["version"] < self._version
        stored_as = f"It was stored as {tag_of(head['scratchpad'])}, version {version}"
        if version > self._version:
            raise DataError(
                f"{self._title} is from newer code. {stored_as}, and this class has version"
                f" {self._version}. What is stored is kept"
            )
        inliner = _Inliner(self._path, rows, head["revision"], plain=is_old)
        collections: list[StoredCollection] = []
        data = inliner.inline(head["scratchpad"], collections)
        advice = "raise the actor's version, and convert it in `upgrade`"
        if is_old:
            data, advice = self._upgraded(data, version, upgrade), "`upgrade` must return what fits"
        advice = f". {stored_as}: {advice}"
        scratchpad, has_defaults = self._codec.read(data, self._kind, self._title, advice, is_old)
        if not has_defaults:  # Otherwise every entry is written anew, with what it was given.
            for stored, entries in inliner.made:
                stored.version = entries.version
        return Loaded(scratchpad, is_old or has_defaults), collections

    def _upgraded(self, data: Json, version: int, upgrade: Upgrade) -> Json:
        try:
            return upgrade(data, version)
        except Exception as error:
            text = f"{self._path}: upgrade from version {version} raised {error!r}"
            raise DataError(f"{text}. What is stored is kept") from error


def plain_checkpoints(path: str, records: Sequence[Record]) -> list[Json]:
    """For a reader that has none of the user's classes."""
    heads, rows = _checkpoints_and_entries(records)
    for head in heads:
        inliner = _Inliner(path, rows, head.pop("revision"), plain=True)
        head["scratchpad"] = inliner.inline(head["scratchpad"], [])
    return heads


def _checkpoints_and_entries(records: Sequence[Record]) -> tuple[list[Json], Rows]:
    heads = [kinds.parse(record) for record in records if record.kind == kinds.CHECKPOINT]
    rows: Rows = {}
    for record in records:
        if record.kind == kinds.ENTRY:
            id, place, revision = record.key.split("/")
            rows.setdefault(id, {}).setdefault(int(place), []).append((int(revision), record))
    return sorted(heads, key=lambda head: head["id"]), rows


class _Inliner:
    """Puts the entries of one revision where their collections stand in the JSON."""

    def __init__(self, path: str, rows: Rows, revision: int, plain: bool) -> None:
        self._path, self._rows, self._revision = path, rows, revision
        self._plain = plain
        """True for `upgrade`, which gets plain lists and dicts, and may rearrange them."""
        self.made: list[tuple[StoredCollection, Entries]] = []

    def inline(self, data: Json, collections: list[StoredCollection]) -> Json:
        if isinstance(data, list):
            return [self.inline(item, collections) for item in data]
        if not isinstance(data, dict):
            return data
        if ENTRIES_KEY not in data:
            return {key: self.inline(item, collections) for key, item in data.items()}
        collections.append(stored := StoredCollection(data[ENTRIES_KEY]))
        entries = Entries()
        entries.places, entries.of_table = [], data["of"] == "Table"
        for place, record in self._records_of(stored):
            entry = kinds.parse(record)
            if ENTRIES_KEY in record.data:
                entry = self.inline(entry, stored.inner.setdefault(place, []))
            entries.append(entry)
            entries.places.append(place)
        if len(entries) != data["size"]:
            raise StoreError(f"the store is corrupt: a {data['of']} of {self._path} lacks entries")
        if self._plain:
            return pack(list(entries)) if entries.of_table else list(entries)
        self.made.append((stored, entries))
        return entries

    def _records_of(self, stored: StoredCollection) -> Iterator[tuple[int, Record]]:
        for place, revisions in self._rows.get(stored.id, {}).items():
            earlier = [record for revision, record in revisions if revision <= self._revision]
            if earlier and earlier[-1].data != _GONE:
                yield place, earlier[-1]
