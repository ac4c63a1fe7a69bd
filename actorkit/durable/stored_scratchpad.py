"""Saves and loads a scratchpad: its last three checkpoints, and the entries that they share.

A checkpoint is one record of JSON. The entries of its `Log`s and `Table`s are separate records,
which `entries` describes. There may be very many of them, so they are handled in slices.
Under `with_pauses`, the work on a large checkpoint record is sliced too.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from json import JSONDecodeError
from json.encoder import encode_basestring_ascii
from typing import NamedTuple

from ..base import DataError, Sliced, run_at_once
from ..codec import (
    Codec,
    Json,
    TypeHint,
    TypeMismatch,
    cannot_store_error,
    check_size_of_scratchpad,
    dumps_in_pieces,
    tag_of,
)
from ..core import KEPT, Checkpoint, unknown_checkpoint
from ..store import Record, RecordsByKind, kinds
from .entries import EntryInliner, Garbage, RecordEncoder, Revision, StoredCollection, StoredEntries

Upgrade = Callable[[Json, int], Json]


class LoadedScratchpad(NamedTuple):
    scratchpad: object
    differs_from_store: bool
    """True if an upgrade or a default has changed the scratchpad."""


class StoredScratchpad:
    def __init__(self, codec: Codec, path: str, value_type: TypeHint, version: int) -> None:
        self._codec, self._path, self._type, self._version = codec, path, value_type, version
        self._title = f"{path}: scratchpad"
        self.id = 0
        """The id of the latest checkpoint."""
        self._handler: str | None = None
        self._revisions: dict[int, int] = {}
        """The revision of each stored checkpoint, by id, oldest first."""
        self._json_hash: int | None = None
        self._collections: Sequence[StoredCollection] = ()
        self._garbage: Garbage = {}
        self._readers = 0

    def check_size(self, scratchpad: object) -> None:
        """Refuse an oversized scratchpad, before time is spent on copying it."""
        try:
            check_size_of_scratchpad(scratchpad)
        except TypeMismatch as mismatch:
            raise cannot_store_error(self._title, mismatch) from None

    def next_checkpoint(self, scratchpad: object, handler: str) -> Sliced[Revision]:
        """Encode a copy of the scratchpad, which must not change until the work has ended."""
        return self._save(scratchpad, self.id + 1, handler)

    def amend_checkpoint(self, scratchpad: object) -> Sliced[Revision]:
        """Save the latest checkpoint again. The revision is empty if the store is up to date."""
        return self._save(scratchpad, self.id, self._handler)

    def _save(self, scratchpad: object, id: int, handler: str | None) -> Sliced[Revision]:
        number = next(reversed(self._revisions.values()), 0) + 1
        revision = Revision(self._codec, self._path, number)
        try:
            encoder = RecordEncoder(revision, scratchpad, self._type, self._collections)
            if encoder.has_entries_to_write():
                yield from encoder.write_entries()
        except TypeMismatch as mismatch:
            raise cannot_store_error(self._title, mismatch) from mismatch.__cause__
        text = encoder.text
        if id == self.id and hash(text) == self._json_hash and not revision.changes:
            return revision
        checkpoint = (
            f'{{"id":{id},"revision":{number},"handler":{encode_basestring_ascii(handler or "")},'
            f'"version":{self._version},"scratchpad":{text}}}'
        )
        revision.changes.append(Record(self._path, kinds.CHECKPOINT, str(id % KEPT), checkpoint))
        revisions = self._revisions | {id: number}
        revisions.pop(id - KEPT, None)
        garbage = self._garbage
        if revision.garbage:
            garbage = garbage | {number: revision.garbage}
        if garbage and not self._readers:
            oldest, garbage = min(revisions.values()), garbage.copy()
            for since in [since for since in garbage if since <= oldest]:
                revision.changes += garbage.pop(since)
        collections, json_hash = encoder.collections, hash(text)

        def update_state() -> None:
            self.id, self._handler, self._revisions = id, handler, revisions
            self._collections, self._garbage, self._json_hash = collections, garbage, json_hash

        revision.updates.append(update_state)
        return revision

    @contextmanager
    def keeping_garbage(self) -> Iterator[None]:
        """Inside this block, new saves delete no entry, so a reader may take several pages."""
        self._readers += 1
        try:
            yield
        finally:
            self._readers -= 1

    def load(self, records: RecordsByKind, upgrade: Upgrade) -> Sliced[LoadedScratchpad | None]:
        """Decode the latest checkpoint, if there is one. Later saves continue from it."""
        revisions: dict[int, int] = {}
        checkpoint: Json = None
        for record in records[kinds.CHECKPOINT]:  # Keep only one, because they may be large.
            parsed = kinds.parse(record)
            revisions[parsed["id"]] = parsed["revision"]
            if parsed["id"] == max(revisions):
                checkpoint = parsed
            del parsed
        if checkpoint is None:
            return None
        entries = StoredEntries(self._path)
        yield from entries.add(records[kinds.ENTRY])
        loaded, self._collections = yield from self._read(checkpoint, entries, upgrade)
        self.id, self._handler = checkpoint["id"], checkpoint["handler"] or None
        self._revisions = dict(sorted(revisions.items()))
        if checkpoint["version"] < self._version:
            # The upgrade gets its own checkpoint, so that the old data stays for two more turns.
            self.id, self._handler = self.id + 1, "upgrade"
        else:
            self._json_hash = hash(dumps_in_pieces(checkpoint["scratchpad"]))
        self._garbage = yield from entries.take_garbage(self._collections, checkpoint["revision"])
        return loaded

    def read_checkpoints(
        self, records: RecordsByKind, upgrade: Upgrade, only_id: int | None
    ) -> Sliced[list[Checkpoint]]:
        """Decode all the checkpoints, or only one, as an old one may no longer fit its class."""
        checkpoints, entries, found = (
            _parse_checkpoints(records[kinds.CHECKPOINT]),
            StoredEntries(self._path),
            [],
        )
        if only_id is not None and only_id not in (ids := [each["id"] for each in checkpoints]):
            raise unknown_checkpoint(self._path, only_id, ids)
        yield from entries.add(records[kinds.ENTRY])
        for each in checkpoints:
            if only_id in (None, each["id"]):
                loaded, _ = yield from self._read(each, entries, upgrade)
                found.append(Checkpoint(each["id"], each["handler"] or None, loaded.scratchpad))
        return found

    def _read(
        self, checkpoint: Json, entries: StoredEntries, upgrade: Upgrade
    ) -> Sliced[tuple[LoadedScratchpad, list[StoredCollection]]]:
        version, is_old = checkpoint["version"], checkpoint["version"] < self._version
        stored_as = f"It was stored as {tag_of(checkpoint['scratchpad'])}, version {version}"
        if version > self._version:
            raise DataError(
                f"{self._title} is from newer code. {stored_as}, and this class has version"
                f" {self._version}. What is stored is kept"
            )
        inliner = EntryInliner(entries, checkpoint["revision"], plain=is_old, lazy=not is_old)
        collections: list[StoredCollection] = []
        data = yield from inliner.inline(checkpoint["scratchpad"], collections)
        advice = "raise the actor's version, and convert it in `upgrade`"
        if is_old:
            data, advice = self._upgraded(data, version, upgrade), "`upgrade` must return what fits"
        try:
            scratchpad, has_defaults = self._codec.read(
                data, self._type, self._title, f". {stored_as}: {advice}", is_old
            )
        except (DataError, JSONDecodeError):
            yield from entries.check_all_are_json()  # The codec parses entries only as it goes.
            raise
        # With defaults, every entry is written again, so that its default values are stored.
        if not has_defaults:
            for stored, inlined in inliner.inlined:
                stored.version = inlined.version
        return LoadedScratchpad(scratchpad, is_old or has_defaults), collections

    def _upgraded(self, data: Json, version: int, upgrade: Upgrade) -> Json:
        try:
            return upgrade(data, version)
        except Exception as error:
            text = f"{self._path}: upgrade from version {version} raised {error!r}"
            raise DataError(f"{text}. What is stored is kept") from error


def checkpoints_as_json(path: str, records: Sequence[Record]) -> list[Json]:
    """Return the checkpoints as JSON, for a reader that has none of the user's classes.

    Each `Log` and `Table` is an `Entries`, so that the reader can tell a table from a list.
    """
    entries = StoredEntries(path)
    run_at_once(entries.add(each for each in records if each.kind == kinds.ENTRY))
    checkpoints = _parse_checkpoints(each for each in records if each.kind == kinds.CHECKPOINT)
    for checkpoint in checkpoints:
        inliner = EntryInliner(entries, checkpoint.pop("revision"), plain=False, lazy=False)
        checkpoint["scratchpad"] = run_at_once(inliner.inline(checkpoint["scratchpad"], []))
    return checkpoints


def _parse_checkpoints(records: Iterable[Record]) -> list[Json]:
    return sorted(map(kinds.parse, records), key=lambda checkpoint: checkpoint["id"])
