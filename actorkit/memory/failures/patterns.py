"""Counts failures by their signature, and stores the counts with the remedies that were tried."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

import attrs

from ...codec import dumps
from ...store import Reader, Record, kinds
from ...trace import NotFound, RunQuery, Source, TraceRecords, open_trace
from .chains import CauseFinder
from .signatures import signature_in

_MAX_STORED_PATTERNS = 1000
_MAX_RUNS = 100
_MAX_SPANS = 30_000


class RemedyCounts(NamedTuple):
    """The record of one remedy of `Adaptive`.

    Attributes:
        tried: How often the remedy was tried.
        worked: How often it helped.
    """

    tried: int
    worked: int


@attrs.define
class Pattern:
    """A failure that recurs.

    Attributes:
        signature: The tool or handler and its error, without ids, numbers and quoted values.
        kind: The kind of failure, such as "timeout".
        count: How many times the failure has occurred.
        last: When the failure last occurred, in seconds since 1970.
        causes: For the signature of each root cause, how many of the failures it caused.
        remedies: For each remedy, how often `Adaptive` has `tried` it and how often it `worked`.
    """

    signature: str
    kind: str
    count: int = 0
    last: float = 0
    causes: dict[str, int] = attrs.Factory(dict)
    remedies: dict[str, RemedyCounts] = attrs.Factory(dict)


def record_of(pattern: Pattern) -> Record:
    return Record(
        kinds.FAILURES,
        kinds.PATTERN,
        key=dumps(pattern.signature),
        data=dumps(attrs.asdict(pattern, recurse=False)),
        expires=pattern.last + kinds.PATTERN.seconds_kept(),
    )


def _pattern_in(record: Record) -> Pattern:
    with kinds.reading("the failure patterns"):
        pattern = Pattern(**kinds.parse(record))
        pattern.remedies = {name: RemedyCounts(*pair) for name, pair in pattern.remedies.items()}
    return pattern


async def stored_pattern(reader: Reader, signature: str) -> Pattern | None:
    found = await reader.read(kinds.FAILURES, [kinds.PATTERN], dumps(signature), dumps(signature))
    return next(map(_pattern_in, found), None)


async def failure_patterns(source: Source) -> list[Pattern]:
    """Return the failure patterns of `Adaptive` tools and of the last 100 failed runs.

    Failures are grouped by signature. A signature is the tool or handler, the error's type and its
    text, without ids, numbers, addresses and quoted values. An HTTP status is kept. The pattern of
    an `Adaptive` tool is stored until 90 days after it last occurred.

    Args:
        source: A system, a store, or the path or URL of a store.

    Returns:
        The patterns, the most frequent first.

    Raises:
        StoreError: The store cannot be read.

    Cancelling the call changes nothing.
    """
    async with open_trace(source) as trace:
        return await read_patterns(trace._records)


async def read_patterns(records: TraceRecords) -> list[Pattern]:
    found: dict[str, Pattern] = {}
    finder = CauseFinder(records)
    causes, spans_left = defaultdict[str, Counter[str]](Counter), _MAX_SPANS
    for run in await records.runs(RunQuery(failed=True), _MAX_RUNS):
        if run.spans > spans_left:
            continue
        spans_left -= run.spans
        with suppress(NotFound):
            if chain := await finder.chain_of(run.id):
                signature, cause = signature_in(chain[0].span), chain[-1].span
                new = Pattern(signature, cause.get("failure", "timeout"), last=run.start)
                found.setdefault(signature, new).count += 1
                causes[signature][signature_in(cause)] += 1
    for signature, pattern in found.items():
        pattern.causes = dict(causes[signature].most_common())
    stored = map(
        _pattern_in,
        await records.reader.read(kinds.FAILURES, [kinds.PATTERN], limit=_MAX_STORED_PATTERNS),
    )
    found |= {pattern.signature: pattern for pattern in stored}
    return sorted(found.values(), key=lambda pattern: -pattern.count)
