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
from ..core.checkpoints import KEPT, Checkpoint
from ..values import Changes, Entry, Table, Version
from . import kinds
from .store import Change, Delete, Record

_GONE = '{"$gone":true}'

# From which revision on nothing needs the records, and their removal.
Garbage = tuple[int, Delete]
# The records of each collection, by place, each with its revision, oldest first.
Rows = dict[str, dict[int, list[tuple[int, Record]]]]
Upgrade = Callable[[Any, int], Any]


class Shelf:
    """A stored `Log` or `Table`, and those inside its entries."""

    __slots__ = ("id", "version", "inner")

    def __init__(self, id: str) -> None:
        self.id = id
        self.version: Version | None = None
        self.inner: dict[int, list[Shelf]] = {}

    def with_all_inside(self) -> Iterator[Shelf]:
        yield self
        for shelves in self.inner.values():
            for shelf in shelves:
                yield from shelf.with_all_inside()


class Loaded(NamedTuple):
    scratchpad: Any
    is_new: bool
    """It differs from what is stored, by an upgrade or a default."""


class Save:
    """What one revision writes. Memory is changed only by `done`, once the store has it all."""

    __slots__ = ("codec", "path", "revision", "changes", "garbage", "updates", "shelves_made")

    def __init__(self, codec: Codec, path: str, revision: int) -> None:
        self.codec, self.path, self.revision = codec, path, revision
        self.changes: list[Change] = []
        self.garbage: list[Garbage] = []
        self.updates: list[Callable[[], object]] = []
        self.shelves_made = 0

    def done(self) -> None:
        for update in self.updates:
            update()

    def drop(self, shelves: Sequence[Shelf]) -> None:
        for shelf in shelves:
            self.garbage += [
                (self.revision, kinds.delete_below(self.path, kinds.ENTRY, each.id))
                for each in shelf.with_all_inside()
            ]


class _EntryWriter:
    """Finds the collections in one record, and writes what has changed in them."""

    def __init__(self, save: Save, before: Sequence[Shelf]) -> None:
        self.shelves: list[Shelf] = []
        self.unclaimed = list(before)
        self._save = save
        self._originals: dict[str, Any] = {}

    def store_entries(self, collection: Any, entry_type: Any) -> Json:
        version: Version = collection._draft.checkpoint().base
        shelf, is_table = self._shelf_for(version), isinstance(collection, Table)
        if shelf.version is not version:
            before: Changes = (
                version.undo_to(shelf.version)
                if shelf.version
                else dict.fromkeys(version.entries())
            )
            for key, old in before.items():
                try:
                    self._replace(shelf, key, old, version.get(key), entry_type, is_table)
                except TypeMismatch as mismatch:
                    index = f"{key!r:.60}" if is_table else key - collection._start
                    inner = mismatch.place.removeprefix("[1]") if is_table else mismatch.place
                    mismatch.place = f"[{index}]{inner}"
                    raise
            self._save.updates.append(partial(setattr, shelf, "version", version))
        self.shelves.append(shelf)
        self._originals[shelf.id] = collection
        return {
            ENTRIES_KEY: shelf.id,
            "of": "Table" if is_table else "Log",
            "size": len(collection),
        }

    def original(self, marker: Json) -> Any:
        return self._originals[marker[ENTRIES_KEY]]

    def _shelf_for(self, version: Version) -> Shelf:
        for index, shelf in enumerate(self.unclaimed):
            if shelf.version is not None and shelf.version.family is version.family:
                return self.unclaimed.pop(index)
        self._save.shelves_made += 1
        return Shelf(f"{self._save.revision}.{self._save.shelves_made}")

    def _replace(
        self,
        shelf: Shelf,
        key: Any,
        old: Entry | None,
        new: Entry | None,
        kind: Any,
        is_table: bool,
    ) -> None:
        save = self._save
        if old is not None and (new is None or new[0] != old[0]):
            self._put(shelf, old[0], _GONE, replaces=True)
            save.drop(shelf.inner.get(old[0], ()))
            save.updates.append(partial(shelf.inner.pop, old[0], None))
            old = None
        # A mutable entry counts as touched when it was only read.
        if new is None or (old is not None and difference(old[1], new[1], exactly=True) is None):
            return
        place, value = new
        inside = _EntryWriter(save, shelf.inner.get(place, ()))
        _, text = save.codec.write(Pair((key, value)) if is_table else value, kind, inside)
        self._put(shelf, place, text, replaces=old is not None)
        save.drop(inside.unclaimed)
        if inside.shelves or place in shelf.inner:
            save.updates.append(partial(shelf.inner.__setitem__, place, inside.shelves))

    def _put(self, shelf: Shelf, place: int, text: str, replaces: bool) -> None:
        save = self._save
        record = Record(save.path, kinds.ENTRY, f"{shelf.id}/{place:010}/{save.revision:012}", text)
        save.changes.append(record)
        if replaces:
            save.garbage.append(_superseded_by(record))


def _superseded_by(record: Record) -> Garbage:
    prefix, _, revision = record.key.rpartition("/")
    # A tombstone goes with the records that it hid.
    last = int(revision) if record.data == _GONE else int(revision) - 1
    return int(revision), Delete(record.owner, kinds.ENTRY, f"{prefix}/", f"{prefix}/{last:012}")


class StoredScratchpad:
    def __init__(self, codec: Codec, path: str, kind: Any, version: int) -> None:
        self._codec, self._path, self._kind, self._version = codec, path, kind, version
        self._title = f"{path}: scratchpad"
        self.id = 0
        """Of the latest checkpoint."""
        self._handler: str | None = None
        self._revisions: dict[int, int] = {}
        """That of each stored checkpoint, oldest first."""
        self._text_hash: int | None = None
        """Of the latest checkpoint's JSON."""
        self._shelves: Sequence[Shelf] = ()
        self._garbage: list[Garbage] = []

    def next_checkpoint(self, scratchpad: object, handler: str) -> Save:
        return self._save(scratchpad, self.id + 1, handler)

    def amendment(self, scratchpad: object) -> Save:
        """The latest checkpoint again. It has no changes if the store has it already."""
        return self._save(scratchpad, self.id, self._handler)

    def _save(self, scratchpad: object, id: int, handler: str | None) -> Save:
        revision = next(reversed(self._revisions.values()), 0) + 1
        save = Save(self._codec, self._path, revision)
        try:
            text, shelves = self._write(scratchpad, save)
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
        save.updates.append(
            partial(self._take_up, id, handler, revisions, shelves, garbage, hash(text))
        )
        return save

    def _write(self, scratchpad: object, save: Save) -> tuple[str, Sequence[Shelf]]:
        if not self._shelves and (text := self._codec.flat_text(scratchpad, self._kind)):
            return text, ()
        entry_store = _EntryWriter(save, self._shelves)
        _, text = self._codec.write(scratchpad, self._kind, entry_store)
        save.drop(entry_store.unclaimed)
        return text, entry_store.shelves

    def _take_up(self, *state: Any) -> None:
        self.id, self._handler, self._revisions, self._shelves, self._garbage, self._text_hash = (
            state
        )

    def resume(self, records: Sequence[Record], upgrade: Upgrade) -> Loaded | None:
        """Take up the latest checkpoint, if there is any."""
        heads, rows = _sort_out(records)
        if not heads:
            return None
        head = heads[-1]
        loaded, self._shelves = self._read(head, rows, upgrade)
        self.id, self._handler = head["id"], head["handler"] or None
        self._revisions = {each["id"]: each["revision"] for each in heads}
        if head["version"] < self._version:
            # A checkpoint of its own, so that the old data stays for two more turns.
            self.id, self._handler = self.id + 1, "upgrade"
        else:
            self._text_hash = hash(dumps(head["scratchpad"]))
        used = {each.id for shelf in self._shelves for each in shelf.with_all_inside()}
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
        """Each is read only if it is wanted: an old one may no longer fit."""
        heads, rows = _sort_out(records)

        def read(head: Json) -> Checkpoint:
            return Checkpoint(
                head["id"], head["handler"] or None, self._read(head, rows, upgrade)[0].scratchpad
            )

        return {head["id"]: partial(read, head) for head in heads}

    def _read(self, head: Json, rows: Rows, upgrade: Upgrade) -> tuple[Loaded, list[Shelf]]:
        version, is_old = head["version"], head["version"] < self._version
        stored_as = f"It was stored as {tag_of(head['scratchpad'])}, version {version}"
        if version > self._version:
            raise DataError(
                f"{self._title} is from newer code. {stored_as}, and this class has version"
                f" {self._version}. What is stored is kept"
            )
        inliner = _Inliner(self._path, rows, head["revision"], plain=is_old)
        shelves: list[Shelf] = []
        data = inliner.inline(head["scratchpad"], shelves)
        advice = "raise the actor's version, and convert it in `upgrade`"
        if is_old:
            data, advice = self._upgraded(data, version, upgrade), "`upgrade` must return what fits"
        advice = f". {stored_as}: {advice}"
        scratchpad, made_up = self._codec.read(data, self._kind, self._title, advice, is_old)
        if not made_up:  # Otherwise every entry is written anew, with what it was given.
            for shelf, entries in inliner.made:
                shelf.version = entries.version
        return Loaded(scratchpad, is_old or made_up), shelves

    def _upgraded(self, data: Json, version: int, upgrade: Upgrade) -> Json:
        try:
            return upgrade(data, version)
        except Exception as error:
            text = f"{self._path}: upgrade from version {version} raised {error!r}"
            raise DataError(f"{text}. What is stored is kept") from error


def plain_checkpoints(path: str, records: Sequence[Record]) -> list[Json]:
    """For a reader that has none of the user's classes."""
    heads, rows = _sort_out(records)
    for head in heads:
        inliner = _Inliner(path, rows, head.pop("revision"), plain=True)
        head["scratchpad"] = inliner.inline(head["scratchpad"], [])
    return heads


def _sort_out(records: Sequence[Record]) -> tuple[list[Json], Rows]:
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
        """For `upgrade`, after which nobody knows which entry was which."""
        self.made: list[tuple[Shelf, Entries]] = []

    def inline(self, data: Json, shelves: list[Shelf]) -> Json:
        if isinstance(data, list):
            return [self.inline(item, shelves) for item in data]
        if not isinstance(data, dict):
            return data
        if ENTRIES_KEY not in data:
            return {key: self.inline(item, shelves) for key, item in data.items()}
        shelves.append(shelf := Shelf(data[ENTRIES_KEY]))
        entries = Entries()
        entries.places, entries.of_table = [], data["of"] == "Table"
        for place, record in self._records_of(shelf):
            entry = kinds.parse(record)
            if ENTRIES_KEY in record.data:
                entry = self.inline(entry, shelf.inner.setdefault(place, []))
            entries.append(entry)
            entries.places.append(place)
        if len(entries) != data["size"]:
            raise StoreError(f"the store is corrupt: a {data['of']} of {self._path} lacks entries")
        if self._plain:
            return pack(list(entries)) if entries.of_table else list(entries)
        self.made.append((shelf, entries))
        return entries

    def _records_of(self, shelf: Shelf) -> Iterator[tuple[int, Record]]:
        for place, revisions in self._rows.get(shelf.id, {}).items():
            earlier = [record for revision, record in revisions if revision <= self._revision]
            if earlier and earlier[-1].data != _GONE:
                yield place, earlier[-1]
