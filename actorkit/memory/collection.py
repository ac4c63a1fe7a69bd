"""One scope's notes, as one `Memory` reads and writes them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import attrs

from ..core import Runtime, current_origin, current_runtime, logger, summary
from ..store import Pages, Record, kinds
from ..waitgraph import current_wait_node
from .effects import Commit
from .embedders import Embedder
from .merging import merge_in, superseding
from .notes import Note, is_live, note_from, record_of, scope_of, wording_of
from .search.catalogue import Edit, catalogue_for, vector_in
from .search.ranking import Entry, Pool, Probe
from .service import keeping_of
from .similarity import compare

Choice = Callable[[Note, list[Note]], list[Note]]
"""Picks what a note supersedes from those that are like it."""

_MOST_CONFLICTS = 1000


class Collection:
    def __init__(self, runtime: Runtime, owner: str, embedder: Embedder | None, capacity: int):
        self._runtime, self.owner, self._embedder, self._capacity = (
            runtime,
            owner,
            embedder,
            capacity,
        )
        self._keeping, self._catalogue = keeping_of(runtime), runtime.service(catalogue_for)
        self._records, self._lock = self._keeping.records, self._keeping.lock_of(owner)
        self._model = "" if embedder is None else embedder.name

    async def get(self, id: str) -> Note | None:
        record = await self._records.get(self.owner, kinds.NOTE, id) if id.isalnum() else None
        note = None if record is None else note_from(record)
        return note if note is not None and is_live(note, self._runtime.now()) else None

    def pages(self, after: str = "") -> Pages[list[Note]]:
        def live(page: list[Record]) -> list[Note]:
            return [it for it in map(note_from, page) if is_live(it, self._runtime.now())]

        return Pages(self._records.session, self.owner, kinds.NOTE, live, after)

    def refuse_secrets(self, note: Note) -> None:
        """Before a summariser or an embedder is sent one."""
        if self._runtime.loop.scrubbers:
            self._keeping.codec.encode(record_of(self.owner, note).data, str, "a note")

    async def gather(self, probe: Probe) -> tuple[Pool, int]:
        async with self._lock:
            return await self._catalogue.gather(self.owner, self._model, probe)

    async def write(
        self,
        commit: Commit,
        *,
        new: Sequence[Note] = (),
        changed: Sequence[Note] = (),
        removed: Sequence[str] = (),
        supersedes: Choice | None = None,
        unless_changed: Note | None = None,
        result: Callable[[list[Note]], Any] = list,
    ) -> Any:
        """All in one transaction. `result` is given the changed notes, and then the new ones."""
        now, scope, catalogue = self._runtime.now(), scope_of(self.owner), self._catalogue
        dated = (
            it if it.time is not None else attrs.evolve(it, time=now) for it in (*changed, *new)
        )
        scoped = (attrs.evolve(note, scope=scope) for note in dated)
        size = sum(20 + len(it.text) // 20 for it in (*changed, *new))
        for note in (*changed, *new):
            self.refuse_secrets(note)
        entries = await catalogue.work(size, lambda: list(map(Entry.of, scoped)))
        vectors = await vectors_of(self._embedder, [wording_of(it.note) for it in entries])
        edit, edge = Edit(removed=set(removed)), len(changed)
        for entry, vector in zip(entries[:edge], vectors, strict=False):
            edit.put[entry.note.id] = entry
            edit.vectors |= {} if vector is None else {entry.note.id: vector}
        kept, entries = [it.note for it in entries[:edge]], entries[edge:]
        async with self._lock:
            if unless_changed is not None and await self.get(unless_changed.id) != unless_changed:
                return result([])
            twins, count = await catalogue.twins_of(self.owner, self._model, entries)
            for place, entry in enumerate(entries if supersedes else ()):
                if supersedes and (old := supersedes(entry.note, [it.note for it in twins[place]])):
                    entries[place] = entry._replace(note=superseding(entry.note, old))
                    edit.removed.update(each.id for each in old)
            merge = partial(merge_in, edit, entries, twins, vectors[edge:], self._keeping.new_id)
            added = await catalogue.work(size, merge)
            count += len({it.id for it in added} - {it.note.id for each in twins for it in each})
            if added and count - len(edit.removed) > self._capacity:
                raise ValueError(
                    f"the {scope} scope holds at most {self._capacity:,} notes: forget some, give"
                    " them an expiry, or raise Memory(capacity=...)"
                )
            value = result(kept + added)
            await catalogue.write(self.owner, self._model, edit, lambda it: commit(it, value))
        return value

    async def conflicts(self) -> list[tuple[Note, Note]]:
        found: dict[tuple[str, ...], tuple[Note, Note]] = {}
        async for page in self.pages():
            lessons = (Entry.of(note) for note in page if note.kind == "lesson")
            entries: list[Entry] = await self._catalogue.work(
                20 * len(page), partial(list, lessons)
            )
            async with self._lock:
                twins, _ = await self._catalogue.twins_of(self.owner, self._model, entries)
            found |= await self._catalogue.work(20 * len(page), partial(_clashes, entries, twins))
            if len(found) >= _MOST_CONFLICTS:
                break
        return list(found.values())[:_MOST_CONFLICTS]

    async def reembed(self, embedder: Embedder, size: int) -> int:
        """Those whose vector is missing, or is not of this model and `size`."""
        count, session = 0, self._records.session
        async for page in self.pages():
            ends = (page[0].id, page[-1].id) if page else ("", "")
            stored = await session.read(self.owner, [kinds.VECTOR], *ends)
            good = {it.key for it in stored if len(vector_in(it, self._model) or b"") == size}
            if not (stale := [note for note in page if note.id not in good]):
                continue
            vectors = await embedder._vectors(list(map(wording_of, stale)))
            async with self._lock:
                # A note may have been changed or forgotten while the model worked.
                now = set(map(note_from, await session.read(self.owner, [kinds.NOTE], *ends)))
                same = {it: vector for it, vector in zip(stale, vectors, strict=True) if it in now}
                edit = Edit({it.id: Entry.of(it) for it in same}, {it.id: same[it] for it in same})
                await self._catalogue.write(self.owner, self._model, edit, self._records.commit)
            count += len(same)
        return count


def _clashes(
    entries: list[Entry], twins: list[list[Entry]]
) -> dict[tuple[str, ...], tuple[Note, Note]]:
    pairs = ((it.note, twin.note) for it, own in zip(entries, twins, strict=True) for twin in own)
    clashes = (pair for pair in pairs if compare(*pair)[0] in ("opposed", "differs"))
    ordered = (sorted(pair, key=lambda note: note.id) for pair in clashes)
    return {(older.id, newer.id): (older, newer) for older, newer in ordered}


async def vectors_of(
    embedder: Embedder | None, texts: list[str], *, is_query: bool = False
) -> Sequence[bytes | None]:
    """While the model is away, notes are still kept, and found by their words."""
    try:
        if embedder is not None:
            return await embedder._vectors(texts, is_query=is_query)
    except Exception as error:
        current_wait_node().loop.scrub(error)
        warn("embedder", f"only words are used, because of {summary(error):.500}")
    return [None] * len(texts)


def warn(name: str, text: str) -> None:
    logger.warning("memory: %r", text)
    path, within = current_wait_node().name, current_origin()
    if (runtime := current_runtime.get()) is not None:
        runtime.events.emit("memory", path, name=name, outcome="failed", detail=text, within=within)
