"""An inverted index of one scope's notes, held in the memory of this process.

It does not use the database's full-text search, which would visit every note that contains a
common word. The ranking needs only a few good candidates.
"""

from __future__ import annotations

import heapq
from array import array
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

from .ranking import NEIGHBOURS_PER_SIDE, Candidates, IndexedNote, SearchQuery, inverse_frequency
from .words import without_stop_words

if TYPE_CHECKING:
    from .vectors import VectorMatrix

_MAX_ROWS_PER_SEARCH = 3000
_MAX_ROWS_PER_SIMILARITY_CHECK = 200
_MAX_SIMILAR = 8


class Index:
    """Each note has a row number. Rows are never reused, and a removed note leaves None."""

    def __init__(self) -> None:
        self.entries: list[IndexedNote | None] = []
        self.rows: dict[str, int] = {}
        self.embedded: set[str] = set()
        self._postings: defaultdict[str, array[int]] = defaultdict(partial(array, "I"))
        """The rows for each term, `#tag` and `@kind`. The rows of removed notes stay in them."""
        self._ids_by_source: defaultdict[str, list[str]] = defaultdict(list)
        self._expiring: list[tuple[float, int]] = []
        self._matrix: VectorMatrix | None = None
        self._total_length = 0

    def put(self, entry: IndexedNote) -> None:
        note, row = entry.note, len(self.entries)
        self.remove(note.id)
        self.entries.append(entry)
        self.rows[note.id] = row
        self._total_length += entry.length
        for term in {*entry.terms, f"@{note.kind}", *(f"#{tag}" for tag in note.tags)}:
            self._postings[term].append(row)
        if note.kind == "note" and note.source:
            insort(self._ids_by_source[note.source], note.id)
        if note.expires is not None:
            heapq.heappush(self._expiring, (note.expires, row))

    def put_vector(self, id: str, vector: bytes) -> None:
        from .vectors import VectorMatrix

        self._matrix = self._matrix or VectorMatrix(vector)
        if id in self.rows and len(vector) == self._matrix.size:
            self._matrix.put(self.rows[id], vector)
            self.embedded.add(id)

    def accepts_size_of(self, vector: bytes) -> bool:
        return self._matrix is None or len(vector) == self._matrix.size

    def remove(self, id: str) -> None:
        if id not in self.rows:
            return
        entry, row = self._entry(id), self.rows.pop(id)
        self.entries[row] = None
        self._total_length -= entry.length
        self.embedded.discard(id)
        if self._matrix is not None:
            self._matrix.put(row, None)
        if entry.note.kind == "note" and entry.note.source:
            self._ids_by_source[entry.note.source].remove(id)

    def drop_expired(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            if (entry := self.entries[heapq.heappop(self._expiring)[1]]) is not None:
                self.remove(entry.note.id)

    def similar_to(self, entry: IndexedNote) -> list[IndexedNote]:
        """Return the notes that share the most terms with `entry`, counting rare terms first."""
        terms = without_stop_words(entry.terms) or entry.terms
        counts, room = Counter[int](), _MAX_ROWS_PER_SIMILARITY_CHECK
        for rows in sorted(filter(None, map(self._postings.get, dict.fromkeys(terms))), key=len):
            counts.update(reversed(rows[-room:]))
            if (room := room - len(rows)) <= 0:
                break
        return list(
            islice(filter(None, (self.entries[it] for it, _ in counts.most_common())), _MAX_SIMILAR)
        )

    def candidates(self, query: SearchQuery) -> Candidates:
        candidates = Candidates(
            frequencies=Counter({term: len(self._postings.get(term, ())) for term in query.terms}),
            size=len(self.rows),
            length=self._total_length,
        )
        rankings, scores = [self._top_rows_by_words(query)], None
        if (
            self._matrix is not None
            and query.vector is not None
            and self.accepts_size_of(query.vector)
        ):
            from .vectors import top_rows

            filters = [[f"#{tag}"] for tag in query.tags]
            filters += [[f"@{kind}" for kind in query.kinds]] if query.kinds else []
            lists = ([self._postings.get(name, ()) for name in names] for names in filters)
            scores = self._matrix.scores(query.vector, len(self.entries))
            rankings.append(top_rows(scores, query.candidate_count, lists))
        for rows in rankings:
            for position, entry in enumerate(filter(None, map(self.entries.__getitem__, rows))):
                self._add_candidate(candidates, entry)
                if position < query.candidate_count // 5:
                    for other in map(self._entry, candidates.neighbours[entry.note.id]):
                        if query.admits(other.note):
                            self._add_candidate(candidates, other)
        if scores is not None:
            ids = [id for id in candidates.entries if id in self.embedded]
            found = scores[[self.rows[id] for id in ids]].tolist()
            candidates.similarities = dict(zip(ids, found, strict=True))
        return candidates

    def _add_candidate(self, candidates: Candidates, entry: IndexedNote) -> None:
        note = entry.note
        if note.id not in candidates.neighbours:
            ids = self._ids_by_source.get(note.source, []) if note.kind == "note" else []
            position = bisect_left(ids, note.id)
            near = (
                ids[max(position - NEIGHBOURS_PER_SIDE, 0) : position]
                + ids[position + 1 : position + 1 + NEIGHBOURS_PER_SIDE]
            )
            candidates.neighbours[note.id] = near
            candidates.entries |= {id: self._entry(id) for id in (note.id, *near)}

    def _top_rows_by_words(self, query: SearchQuery) -> list[int]:
        """Return the rows that match the query's terms best.

        The rarest terms select rows, the newest first, up to a limit. The more common terms
        only add to the scores of those rows.
        """
        scores: dict[int, float] = {}
        for rows in sorted(filter(None, map(self._postings.get, query.terms)), key=len):
            weight, room = (
                inverse_frequency(len(rows), len(self.entries)),
                _MAX_ROWS_PER_SEARCH - len(scores),
            )
            for row in scores.keys() & rows:
                scores[row] += weight
            if room > 0:
                for row in islice(self._admitted_rows(rows, query), room):
                    scores.setdefault(row, weight)
        return heapq.nlargest(query.candidate_count, scores, key=scores.__getitem__)

    def _admitted_rows(self, rows: Sequence[int], query: SearchQuery) -> Iterator[int]:
        entries, has_no_filter = self.entries, not (query.kinds or query.tags)
        for row in reversed(rows):
            if (entry := entries[row]) and (has_no_filter or query.admits(entry.note)):
                yield row

    def _entry(self, id: str) -> IndexedNote:
        entry = self.entries[self.rows[id]]
        assert entry is not None
        return entry
