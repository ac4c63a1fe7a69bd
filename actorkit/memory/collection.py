"""Reads and writes the notes of one scope, and merges new notes with their duplicates."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

import attrs

from ..core import Runtime
from ..store import Pages, Record, kinds
from .effects import Commit
from .embedders import Embedder, try_embed
from .notes import MAX_TAGS, Note, is_live, note_from, record_of, scope_of, searchable_text
from .search.catalogue import Edit, catalogue_for, vector_in
from .search.index import Index
from .search.ranking import Candidates, IndexedNote, SearchQuery
from .service import MemoryService
from .similarity import compare

ChooseSuperseded = Callable[[Note, list[Note]], list[Note]]
"""Takes a new note and the stored notes that resemble it. Returns the notes that it replaces."""

_MAX_CONFLICTS = 1000
_MAX_SUPERSEDED_TEXTS = 5


class NoteCollection:
    """The notes of one owner, with the embedder and the capacity of one `Memory`."""

    def __init__(self, runtime: Runtime, owner: str, embedder: Embedder | None, capacity: int):
        self._runtime, self._owner = runtime, owner
        self._embedder, self._capacity = embedder, capacity
        self._service = runtime.service(MemoryService)
        self._catalogue = runtime.service(catalogue_for)
        self._records, self._lock = self._service.records, self._service.lock_of(owner)
        self._model = "" if embedder is None else embedder.name

    async def get(self, id: str) -> Note | None:
        record = await self._records.get(self._owner, kinds.NOTE, id) if id.isalnum() else None
        note = None if record is None else note_from(record)
        return note if note is not None and is_live(note, self._runtime.now()) else None

    def pages(self, after: str = "") -> Pages[list[Note]]:
        def live_notes(page: list[Record]) -> list[Note]:
            return [note for note in map(note_from, page) if is_live(note, self._runtime.now())]

        return Pages(self._records.session, self._owner, kinds.NOTE, live_notes, after)

    async def oldest(self, query: SearchQuery, after: str) -> list[Note]:
        """Read whole pages until enough notes have passed the query's filters."""
        found: list[Note] = []
        async for page in self.pages(after):
            if len(found := found + list(filter(query.admits, page))) >= query.limit:
                break
        return found

    def refuse_secrets(self, note: Note) -> None:
        """Raise if the note contains a secret. Call this before the note is sent to a model."""
        if self._runtime.loop.scrubbers:
            self._service.codec.encode(record_of(self._owner, note).data, str, "a note")

    async def candidates(self, query: SearchQuery) -> tuple[Candidates, int]:
        async with self._lock:
            return await self._catalogue.candidates(self._owner, self._model, query)

    async def write(
        self,
        commit: Commit[list[Note]],
        *,
        new: Sequence[Note] = (),
        changed: Sequence[Note] = (),
        removed: Sequence[str] = (),
        supersedes: ChooseSuperseded | None = None,
        unless_changed: Note | None = None,
    ) -> list[Note]:
        """Make all the changes in one transaction.

        Returns:
            The changed notes and then the new notes, as they are stored. If the store no longer
            holds exactly the note `unless_changed`, nothing is written and the list is empty.
        """
        now, scope, catalogue = self._runtime.now(), scope_of(self._owner), self._catalogue
        notes = (*changed, *new)
        for note in notes:
            self.refuse_secrets(note)
        completed = (
            attrs.evolve(note, scope=scope, time=now if note.time is None else note.time)
            for note in notes
        )
        cost = sum(20 + len(note.text) // 20 for note in notes)
        entries = await catalogue.compute(cost, lambda: list(map(IndexedNote.of, completed)))
        vectors = await try_embed(self._embedder, [searchable_text(it.note) for it in entries])
        edit, first_new = Edit(removed=set(removed)), len(changed)
        for entry, vector in zip(entries[:first_new], vectors, strict=False):
            edit.put[entry.note.id] = entry
            edit.vectors |= {} if vector is None else {entry.note.id: vector}
        updated, entries = [entry.note for entry in entries[:first_new]], entries[first_new:]
        async with self._lock:
            if unless_changed is not None and await self.get(unless_changed.id) != unless_changed:
                return []
            similar, count = await catalogue.similar_notes(self._owner, self._model, entries)
            for at, entry in enumerate(entries):
                if supersedes and (old := supersedes(entry.note, [it.note for it in similar[at]])):
                    entries[at] = entry._replace(note=_superseding(entry.note, old))
                    edit.removed.update(note.id for note in old)
            add = partial(_add, edit, entries, similar, vectors[first_new:], self._service.new_id)
            added = await catalogue.compute(cost, add)
            # A note that was merged into a stored duplicate takes no extra room.
            count += len({it.id for it in added} - {it.note.id for each in similar for it in each})
            if added and count - len(edit.removed) > self._capacity:
                raise ValueError(
                    f"the {scope} scope holds at most {self._capacity:,} notes: forget some, give"
                    " them an expiry, or raise Memory(capacity=...)"
                )
            stored = updated + added
            await catalogue.write(
                self._owner, self._model, edit, lambda changes: commit(changes, stored)
            )
        return stored

    async def conflicts(self) -> list[tuple[Note, Note]]:
        found: dict[tuple[str, str], tuple[Note, Note]] = {}
        async for page in self.pages():
            lessons = (IndexedNote.of(note) for note in page if note.kind == "lesson")
            entries: list[IndexedNote] = await self._catalogue.compute(
                20 * len(page), partial(list, lessons)
            )
            async with self._lock:
                similar, _ = await self._catalogue.similar_notes(self._owner, self._model, entries)
            found |= await self._catalogue.compute(
                20 * len(page), partial(_conflicting_pairs, entries, similar)
            )
            if len(found) >= _MAX_CONFLICTS:
                break
        return list(found.values())[:_MAX_CONFLICTS]

    async def reembed(self, embedder: Embedder, vector_size: int) -> int:
        """Embed and count the notes that have no vector of this model and this size in bytes."""
        count, read = 0, partial(self._records.session.read, self._owner)
        async for page in self.pages():
            key_range = (page[0].id, page[-1].id) if page else ("", "")
            usable = {
                record.key
                for record in await read([kinds.VECTOR], *key_range)
                if len(vector_in(record, self._model) or b"") == vector_size
            }
            if not (stale := [note for note in page if note.id not in usable]):
                continue
            vectors = await embedder._vectors(list(map(searchable_text, stale)))
            async with self._lock:
                # A note may have been changed or deleted while the model worked.
                current = set(map(note_from, await read([kinds.NOTE], *key_range)))
                unchanged = [
                    pair for pair in zip(stale, vectors, strict=True) if pair[0] in current
                ]
                edit = Edit(
                    put={note.id: IndexedNote.of(note) for note, _ in unchanged},
                    vectors={note.id: vector for note, vector in unchanged},
                )
                await self._catalogue.write(self._owner, self._model, edit, self._records.commit)
            count += len(unchanged)
        return count


def _add(
    edit: Edit,
    entries: Sequence[IndexedNote],
    similar: Sequence[list[IndexedNote]],
    vectors: Sequence[bytes | None],
    new_id: Callable[[], str],
) -> list[Note]:
    """Put new notes into `edit`, and return them as they will be stored.

    A note is merged into its duplicate, if it has one among the `similar` stored notes or among
    the earlier notes of this batch. Any other note gets a new id.
    """
    batch, ids = Index(), []
    for entry, stored, vector in zip(entries, similar, vectors, strict=True):
        note, terms = entry.note, set(entry.terms)
        # `compare` is slow, so first leave out the notes that lack many of the terms.
        alike = (
            edit.put.get(other.note.id, other).note
            for other in (*stored, *batch.similar_to(entry))
            if other.note.id not in edit.removed
            and len(terms.difference(other.terms)) <= len(terms) / 2 + 2
        )
        if duplicate := next((other for other in alike if compare(note, other)[0] == "same"), None):
            entry = IndexedNote.of(_merged(duplicate, note))
        else:
            entry = entry._replace(note=attrs.evolve(note, id=new_id()))
        ids.append(id := entry.note.id)
        edit.put[id] = entry
        batch.put(entry)
        if vector is not None:
            edit.vectors[id] = vector
    return [edit.put[id].note for id in ids]


def _merged(old: Note, new: Note) -> Note:
    return attrs.evolve(
        old,
        title=old.title or new.title,
        summary=old.summary or new.summary,
        source=old.source or new.source,
        tags=tuple(dict.fromkeys((*old.tags, *new.tags)))[:MAX_TAGS],
        time=max(old.time or 0, new.time or 0),
        expires=old.expires and new.expires and max(old.expires, new.expires),
        count=old.count + new.count,
        supersedes=(*old.supersedes, *new.supersedes)[-_MAX_SUPERSEDED_TEXTS:],
    )


def _superseding(note: Note, replaced: Sequence[Note]) -> Note:
    texts = [text for old in replaced for text in (*old.supersedes, old.text)]
    return attrs.evolve(note, supersedes=tuple(texts[-_MAX_SUPERSEDED_TEXTS:]))


def _conflicting_pairs(
    entries: list[IndexedNote], similar: list[list[IndexedNote]]
) -> dict[tuple[str, str], tuple[Note, Note]]:
    ordered = (
        sorted((entry.note, other.note), key=lambda note: note.id)
        for entry, others in zip(entries, similar, strict=True)
        for other in others
        if compare(entry.note, other.note)[0] in ("opposed", "differs")
    )
    return {(older.id, newer.id): (older, newer) for older, newer in ordered}
