"""What new notes do to those that are there."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import attrs

from .notes import MOST_TAGS, Note, tags_from
from .search.catalogue import Edit
from .search.index import Index
from .search.ranking import Entry
from .search.words import telling
from .similarity import compare

_SUPERSEDED_KEPT = 5


def merge_in(
    edit: Edit,
    entries: Sequence[Entry],
    twins: Sequence[list[Entry]],
    vectors: Sequence[bytes | None],
    new_id: Callable[[], str],
) -> list[Note]:
    """Returns what each has become."""
    own, ids = Index(), []
    for entry, earlier, vector in zip(entries, twins, vectors, strict=True):
        note, terms = entry.note, set(entry.terms)
        others = [*earlier, *own.twins_of(telling(entry.terms) or entry.terms)]
        alike = (
            edit.put.get(it.note.id, it).note
            for it in others
            if it.note.id not in edit.removed
            and len(terms.difference(it.terms)) <= len(terms) / 2 + 2
        )
        if twin := next((it for it in alike if compare(note, it)[0] == "same"), None):
            entry = Entry.of(_merged(twin, note))
        else:
            entry = entry._replace(note=attrs.evolve(note, id=new_id()))
        ids.append(id := entry.note.id)
        edit.put[id] = entry
        own.put(entry)
        if vector is not None:
            edit.vectors[id] = vector
    return [edit.put[id].note for id in ids]


def superseding(note: Note, others: Sequence[Note]) -> Note:
    texts = [text for other in others for text in (*other.supersedes, other.text)]
    return attrs.evolve(note, supersedes=tuple(texts[-_SUPERSEDED_KEPT:]))


def _merged(old: Note, new: Note) -> Note:
    return attrs.evolve(
        old,
        title=old.title or new.title,
        summary=old.summary or new.summary,
        source=old.source or new.source,
        tags=tags_from((*old.tags, *new.tags))[:MOST_TAGS],
        time=max(old.time or 0, new.time or 0),
        expires=old.expires and new.expires and max(old.expires, new.expires),
        count=old.count + new.count,
        supersedes=(*old.supersedes, *new.supersedes)[-_SUPERSEDED_KEPT:],
    )
