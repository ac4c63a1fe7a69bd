"""The conditions of a search that some span of a run must meet."""

from __future__ import annotations

import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import NamedTuple

from ..codec import Json, dumps
from ..store import Record, kinds
from .query import RunQuery
from .search_index import NAMES, WORDS
from .search_text import PATH_FIELDS, VALUE_FIELDS, Phrase
from .spans import SpanFields
from .statistics import without_generated_part

_PATHS_REMEMBERED = 10_000


class SpanCondition(NamedTuple):
    """A condition that at least one span of a run must meet."""

    section: str
    may_be_in_part: Callable[[Json], bool]
    may_be_in_record: Callable[[str], bool]
    is_met_by: Callable[[SpanFields], bool]
    phrase: Phrase | None = None
    """The text that a long value, which has a record of its own, may contain instead."""

    def is_met_in(self, record: Record) -> bool:
        """Whether a record of spans, or the record of a long value, meets the condition."""
        if record.kind != kinds.TRACE_VALUE:
            return self.may_be_in_record(record.data) and any(
                map(self.is_met_by, kinds.parse(record))
            )
        return (
            self.phrase is not None
            and record.key.endswith(VALUE_FIELDS)
            and self.may_be_in_record(record.data)
            and self.phrase.is_in(kinds.parse(record))
        )


def conditions_of(query: RunQuery) -> list[SpanCondition]:
    """Return the query's conditions on spans, with the cheapest first."""
    given = (
        (_session_condition, query.session),
        (_actor_condition, query.actor),
        (_error_condition, query.error),
        (_text_condition, query.text),
    )
    return [make(text) for make, text in given if text]


def _session_condition(session: str) -> SpanCondition:
    stored = f'"session":{dumps(session)}'
    return SpanCondition(
        NAMES,
        lambda part: session in part[1],
        lambda data: stored in data,
        lambda span: span.get("session") == session,
    )


def _actor_condition(actor: str) -> SpanCondition:
    # The statistics print "~*" for the generated part of a name.
    patterns = [it.removesuffix("~*") for it in actor.split("/")]
    literals = [dumps(piece)[1:-1] for it in patterns for piece in it.split("*")]
    # Only "*" is special, so the other wildcards of `fnmatch` are escaped.
    patterns = [re.sub(r"[\[?]", r"[\g<0>]", it) for it in patterns]

    @lru_cache(maxsize=_PATHS_REMEMBERED)
    def fits(path: str) -> bool:
        names = path.split("/")
        stems = list(map(without_generated_part, names))
        if len(names) >= len(patterns) and all(
            fnmatchcase(name, pattern) or fnmatchcase(stem, pattern)
            for name, stem, pattern in zip(names, stems, patterns, strict=False)
        ):
            return True
        workers = (stem for name, stem in zip(names, stems, strict=True) if stem != name)
        return len(patterns) == 1 and any(fnmatchcase(it, patterns[0]) for it in workers)

    return SpanCondition(
        NAMES,
        lambda part: any(map(fits, part[0])),
        lambda data: all(literal in data for literal in literals),
        lambda span: any(fits(span[name]) for name in PATH_FIELDS if name in span),
    )


def _error_condition(text: str) -> SpanCondition:
    phrase = Phrase(text)
    return SpanCondition(
        NAMES,
        lambda part: phrase.may_be_among(part[2]),
        lambda data: '"error":' in data and phrase.may_be_in_record(data),
        lambda span: phrase.is_in(span.get("error", "")),
    )


def _text_condition(text: str) -> SpanCondition:
    phrase = Phrase(text)
    return SpanCondition(
        WORDS,
        phrase.may_be_among,
        phrase.may_be_in_record,
        phrase.is_in_span,
        phrase,
    )
