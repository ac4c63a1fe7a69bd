"""The order of the candidates, whichever index they came from."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import attrs

from ..notes import Kind, Note, wording_of
from .periods import period_in
from .words import asked_for, telling, terms_of

REACH = 2
"""How many notes on each side are neighbours."""

_LEAST_CANDIDATES = 50
_MOST_TERMS = 256
_SATURATION, _LENGTH_MATTERS = 1.2, 0.5
_OWN_WORDS, _NEARBY_WORDS, _OWN_MEANING, _NEARBY_MEANING = 2, 3, 3, 0.7
_TIME, _SUBSTANCE = 3.5, 1.5
_ENOUGH_WORDS = 25


class Entry(NamedTuple):
    note: Note
    terms: tuple[str, ...]
    length: int

    @classmethod
    def of(cls, note: Note) -> Entry:
        return cls(note, terms := terms_of(wording_of(note)), len(telling(terms)))


def _ends_of(terms: list[str]) -> list[str]:
    """A long prompt has its question at its start, or at its end."""
    half = _MOST_TERMS // 2
    return terms if len(terms) <= _MOST_TERMS else terms[:half] + terms[-half:]


@attrs.frozen
class Probe:
    query: str
    limit: int
    kinds: tuple[Kind, ...] = ()
    tags: tuple[str, ...] = ()
    vector: bytes | None = None
    floor: float = 0
    """A lower similarity is no sign of a match."""
    terms: list[str] = attrs.Factory(lambda it: _ends_of(asked_for(it.query)), takes_self=True)

    @property
    def candidates(self) -> int:
        """How many an index gives by words, and by meaning. Of a fifth, it adds the neighbours."""
        return max(_LEAST_CANDIDATES, 2 * self.limit)

    def admits(self, note: Note) -> bool:
        is_of_a_kind = not self.kinds or note.kind in self.kinds
        return is_of_a_kind and all(tag in note.tags for tag in self.tags)


@attrs.define
class Pool:
    """What one or more scopes hold for a probe."""

    neighbours: dict[str, list[str]] = attrs.Factory(dict)
    """By the id of each candidate."""
    entries: dict[str, Entry] = attrs.Factory(dict)
    similarities: dict[str, float] = attrs.Factory(dict)
    frequencies: Counter[str] = attrs.Factory(Counter)
    size: int = 0
    length: float = 0
    """Of all the notes together."""

    def add(self, other: Pool) -> None:
        self.neighbours |= other.neighbours
        self.entries |= other.entries
        self.similarities |= other.similarities
        self.frequencies += other.frequencies
        self.size, self.length = self.size + other.size, self.length + other.length


def rarity(frequency: int, size: int) -> float:
    return math.log(1 + (max(size - frequency, 0) + 0.5) / (frequency + 0.5))


def best_of(pool: Pool, probe: Probe) -> list[Note]:
    """A term counts for a note when it is in a neighbour, too: an answer seldom repeats its
    question. For the same reason, a very short note between others is seldom the one wanted.
    """
    if not pool.neighbours:
        return []
    words, meaning, period = (
        _by_words(pool, probe),
        _by_meaning(pool, probe),
        period_in(probe.query),
    )
    scores = {}
    for id, neighbours in pool.neighbours.items():
        note, _, length = pool.entries[id]
        nearby = dict(words[id])
        for other in neighbours:
            nearby |= {it: share for it, share in words[other].items() if share > nearby.get(it, 0)}
        if not (nearby or pool.similarities.get(id, -1) >= probe.floor):
            continue
        score = _OWN_WORDS * sum(words[id].values()) + _NEARBY_WORDS * sum(nearby.values())
        score += _OWN_MEANING * meaning.get(id, 0)
        score += _NEARBY_MEANING * sum(meaning.get(other, 0) for other in neighbours)
        if period is not None and note.time is not None:
            score += _TIME * period.fit(note.time)
        if neighbours and length < _ENOUGH_WORDS:
            score += _SUBSTANCE * math.log((1 + length) / (1 + _ENOUGH_WORDS))
        scores[id] = score, note.time, id
    ranked = sorted(scores, key=scores.__getitem__, reverse=True)
    return [pool.entries[id].note for id in ranked[: probe.limit]]


def _by_words(pool: Pool, probe: Probe) -> dict[str, dict[str, float]]:
    """What each term adds to each note's BM25, as a share of the best note's."""
    rarities = {term: rarity(pool.frequencies[term], pool.size) for term in probe.terms}
    usual, wanted = max(pool.length / pool.size, 1), frozenset(rarities)
    scores: dict[str, dict[str, float]] = {}
    for id, (_, terms, length) in pool.entries.items():
        damping = _SATURATION * (1 + _LENGTH_MATTERS * (length / usual - 1))
        counts = ((term, terms.count(term)) for term in sorted(wanted.intersection(terms)))
        scores[id] = {term: rarities[term] * count / (count + damping) for term, count in counts}
    best = max(sum(each.values()) for each in scores.values())
    return {id: {term: it / best for term, it in own.items()} for id, own in scores.items()}


def _by_meaning(pool: Pool, probe: Probe) -> dict[str, float]:
    """From 0 to 1, since each model has a range of its own."""
    ordered: Sequence[float] = sorted(pool.similarities.values(), reverse=True)
    if not ordered:
        return {}
    low = ordered[2 * _LEAST_CANDIDATES] if len(ordered) > 2 * _LEAST_CANDIDATES else 0
    width = max(ordered[0] - low, 1e-6)
    return {id: max(it - low, 0) / width for id, it in pool.similarities.items()}
