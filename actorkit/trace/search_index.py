"""Writes the index that lets a search skip most of the trace.

The index describes groups of up to 1,000 consecutive runs. It never says that a run fits a search,
only that no run of a group can fit. It has three sections, so that a search reads only what it
needs:

- `times`: when the group's runs began, and whether one of them failed.
- `names`: the group's actors and sessions, and the words of its errors.
- `words`: the distinct words of everything in which a text is searched.

A group has one or more parts in each section. Each write of spans includes the parts that describe
those spans, in the same transaction. So the index stays complete after a kill or a lost write, and
a part expires with the last spans that it describes.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Iterator

import attrs

from ..codec import Json, fast_dumps
from ..durable import Storage
from ..store import Record
from . import keys
from .search_text import (
    PATH_FIELDS,
    Words,
    distinct_texts,
    folded,
    folded_record,
    inputs_and_outputs,
    joined,
    words_in,
)
from .spans import SpanFields, fails_its_run

TIMES, NAMES, WORDS = "times", "names", "words"
INCOMPLETE = "incomplete"
"""The name of a part that says that the group's other parts do not describe all its spans."""

_GROUPS_REMEMBERED = 64
_FULL_PART_BYTES = 32_000
"""A part is written again whenever it grows, so a larger part would make writes expensive."""
_WORD_BYTES_REMEMBERED = 2 * _FULL_PART_BYTES
"""The limit on the total length of the words that a writer keeps in memory for all its groups.

It is low because a Python object for a word is many times larger than the word's text.
"""
_AGE_OF_A_PART = 0.01
"""As a share of the retention. It limits how long words outlive the spans that contained them."""


def longest_overstay(storage: Storage) -> float:
    """Return for how many seconds a part may outlive the earliest span that it describes."""
    return storage.retention.trace * _AGE_OF_A_PART


def group_of_part(record: Record) -> str:
    return record.key.split("/")[1]


@attrs.define
class _Terms:
    """One part of the `names` section, and the matching part of the `words` section."""

    key: str
    began: float
    actors: set[str] = attrs.Factory(set)
    sessions: set[str] = attrs.Factory(set)
    errors: set[bytes] = attrs.Factory(set)
    words: Words = attrs.Factory(dict)
    written_bytes: int = 0

    def add(self, spans: list[SpanFields], words_of_long_values: Words) -> None:
        texts = distinct_texts(spans)
        self.actors.update(*(texts[name] for name in PATH_FIELDS))
        self.sessions.update(texts["session"])
        self.errors.update(words_in(folded(list(texts["error"]))))
        values = fast_dumps([*map(sorted, texts.values()), inputs_and_outputs(spans)])
        self.words |= dict.fromkeys(words_in(folded_record(values)))
        self.words |= words_of_long_values


@attrs.define
class _Group:
    key: str
    first: float | None = None
    last: float | None = None
    has_failed: bool = False
    terms: _Terms | None = None

    def add(self, spans: list[SpanFields]) -> None:
        if starts := [span["start"] for span in spans if "parent" not in span]:
            starts += [it for it in (self.first, self.last) if it is not None]
            self.first, self.last = min(starts), max(starts)
        self.has_failed |= any(fails_its_run(span) for span in spans if "error" in span)


class IndexWriter:
    """Collects the spans and long values of one write, and returns the parts that describe them."""

    def __init__(self, storage: Storage) -> None:
        self._storage = storage
        self._spans: defaultdict[str, list[SpanFields]] = defaultdict(list)
        self._words: defaultdict[str, Words] = defaultdict(dict)
        self._groups: OrderedDict[str, _Group] = OrderedDict()

    def add_spans(self, group: str, spans: list[SpanFields]) -> None:
        self._spans[group] += spans

    def add_words(self, group: str, words: Words) -> None:
        """Add the words of a value that is too long to be part of its span."""
        self._words[group] |= words

    def forget_terms(self) -> None:
        """Begin new parts, so that no word of a purged or lost span is written again."""
        for group in self._groups.values():
            group.terms = None

    def take_parts(self) -> Iterator[tuple[str, Json]]:
        """Yield the key and the content of each part that must be written."""
        storage, now = self._storage, self._storage.runtime.now()
        oldest = now - longest_overstay(storage)
        for name in sorted(self._spans.keys() | self._words.keys()):
            group = self._groups.pop(name, None) or _Group(storage.new_key())
            self._groups[name] = group
            if len(self._groups) > _GROUPS_REMEMBERED:
                self._groups.popitem(last=False)
            if (terms := group.terms) is None or terms.began < oldest:
                terms = _Terms(storage.new_key(), now)
            group.add(spans := self._spans.pop(name, []))
            terms.add(spans, self._words.pop(name, {}))
            words = joined(terms.words)
            terms.written_bytes = len(words)
            group.terms = terms if len(words) < _FULL_PART_BYTES else None
            # A run that another system began may have spans from a version without this index.
            is_own = keys.system_of(name) == storage.runtime.id
            times = [is_own, group.first, group.last, group.has_failed]
            names = [sorted(terms.actors), sorted(terms.sessions), joined(sorted(terms.errors))]
            yield f"{TIMES}/{name}/{group.key}", times
            yield f"{NAMES}/{name}/{terms.key}", names
            yield f"{WORDS}/{name}/{terms.key}", words
        self._limit_remembered_words()

    def _limit_remembered_words(self) -> None:
        """Forget the words that do not fit the limit, preferring to keep recently written groups.

        The forgotten words are already in a part. The group's next span begins a new part.
        """
        room = _WORD_BYTES_REMEMBERED
        for group in reversed(self._groups.values()):
            if group.terms is not None and group.terms.written_bytes <= room:
                room -= group.terms.written_bytes
            else:
                group.terms = None
