"""One scope's notes, in the memory of this process.

The lists of rows by term are our own, because a database's ranking would visit every note that has
a common word, and the ranking needs only a few good candidates.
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

from .ranking import REACH, Entry, Pool, Probe, rarity

if TYPE_CHECKING:
    from .vectors import Matrix

_ROWS_VISITED = 3000
_ROWS_VISITED_FOR_A_TWIN = 200
_TWINS = 8


class Index:
    def __init__(self) -> None:
        self.entries: list[Entry | None] = []
        self.rows: dict[str, int] = {}
        self.embedded: set[str] = set()
        self._postings: defaultdict[str, array[int]] = defaultdict(partial(array, "I"))
        """By term, `#tag` and `@kind`. They keep the rows of removed notes."""
        self._sources: defaultdict[str, list[str]] = defaultdict(list)
        self._expiring: list[tuple[float, int]] = []
        self._matrix: Matrix | None = None
        self._length = 0

    def put(self, entry: Entry) -> None:
        note, row = entry.note, len(self.entries)
        self.remove(note.id)
        self.entries.append(entry)
        self.rows[note.id] = row
        self._length += entry.length
        for term in {*entry.terms, f"@{note.kind}", *(f"#{tag}" for tag in note.tags)}:
            self._postings[term].append(row)
        if note.kind == "note" and note.source:
            insort(self._sources[note.source], note.id)
        if note.expires is not None:
            heapq.heappush(self._expiring, (note.expires, row))

    def put_vector(self, id: str, vector: bytes) -> None:
        from .vectors import Matrix

        self._matrix = self._matrix or Matrix(vector)
        if id in self.rows and len(vector) == self._matrix.size:
            self._matrix.put(self.rows[id], vector)
            self.embedded.add(id)

    def fits(self, vector: bytes) -> bool:
        return self._matrix is None or len(vector) == self._matrix.size

    def remove(self, id: str) -> None:
        if id not in self.rows:
            return
        entry, row = self._entry(id), self.rows.pop(id)
        self.entries[row] = None
        self._length -= entry.length
        self.embedded.discard(id)
        if self._matrix is not None:
            self._matrix.put(row, None)
        if entry.note.kind == "note" and entry.note.source:
            self._sources[entry.note.source].remove(id)

    def drop_expired(self, now: float) -> None:
        while self._expiring and self._expiring[0][0] <= now:
            if (entry := self.entries[heapq.heappop(self._expiring)[1]]) is not None:
                self.remove(entry.note.id)

    def twins_of(self, terms: Sequence[str]) -> list[Entry]:
        """The notes that share most of the rarer terms."""
        counts, room = Counter[int](), _ROWS_VISITED_FOR_A_TWIN
        for rows in sorted(filter(None, map(self._postings.get, dict.fromkeys(terms))), key=len):
            counts.update(reversed(rows[-room:]))
            if (room := room - len(rows)) <= 0:
                break
        return list(
            islice(filter(None, (self.entries[it] for it, _ in counts.most_common())), _TWINS)
        )

    def gather(self, probe: Probe) -> Pool:
        pool = Pool(size=len(self.rows), length=self._length)
        pool.frequencies.update({term: len(self._postings.get(term, ())) for term in probe.terms})
        rankings, scores = [self._by_words(probe)], None
        if self._matrix is not None and probe.vector is not None and self.fits(probe.vector):
            from .vectors import highest

            filters = [[f"#{tag}"] for tag in probe.tags]
            filters += [[f"@{kind}" for kind in probe.kinds]] if probe.kinds else []
            lists = ([self._postings.get(name, ()) for name in names] for names in filters)
            scores = self._matrix.scores(probe.vector, len(self.entries))
            rankings.append(highest(scores, probe.candidates, lists))
        for rows in rankings:
            for place, entry in enumerate(filter(None, map(self.entries.__getitem__, rows))):
                self._offer(pool, entry)
                if place < probe.candidates // 5:
                    for other in map(self._entry, pool.neighbours[entry.note.id]):
                        if probe.admits(other.note):
                            self._offer(pool, other)
        if scores is not None:
            ids = [id for id in pool.entries if id in self.embedded]
            found = scores[[self.rows[id] for id in ids]].tolist()
            pool.similarities = dict(zip(ids, found, strict=True))
        return pool

    def _offer(self, pool: Pool, entry: Entry) -> None:
        note = entry.note
        if note.id not in pool.neighbours:
            ids = self._sources.get(note.source, []) if note.kind == "note" else []
            place = bisect_left(ids, note.id)
            near = ids[max(place - REACH, 0) : place] + ids[place + 1 : place + 1 + REACH]
            pool.neighbours[note.id] = near
            pool.entries |= {id: self._entry(id) for id in (note.id, *near)}

    def _by_words(self, probe: Probe) -> list[int]:
        """The rarest terms bring in candidates, the newest first. The others only add to those."""
        scores: dict[int, float] = {}
        for rows in sorted(filter(None, map(self._postings.get, probe.terms)), key=len):
            weight, room = rarity(len(rows), len(self.entries)), _ROWS_VISITED - len(scores)
            for row in scores.keys() & rows:
                scores[row] += weight
            if room > 0:
                for row in islice(self._admitted(rows, probe), room):
                    scores.setdefault(row, weight)
        return heapq.nlargest(probe.candidates, scores, key=scores.__getitem__)

    def _admitted(self, rows: Sequence[int], probe: Probe) -> Iterator[int]:
        entries, is_open = self.entries, not (probe.kinds or probe.tags)
        for row in reversed(rows):
            if (entry := entries[row]) and (is_open or probe.admits(entry.note)):
                yield row

    def _entry(self, id: str) -> Entry:
        entry = self.entries[self.rows[id]]
        assert entry is not None
        return entry
