"""Failures that recur, and what has helped."""

from __future__ import annotations

from collections import Counter, defaultdict
from contextlib import suppress
from typing import NamedTuple

import attrs

from ...codec import dumps
from ...store import Reader, Record, kinds
from ...trace import NotFound, Source, TraceRecords, open_trace
from .chains import Chains
from .signatures import signature_in

_MOST_LISTED = 1000
_RUNS_READ = 100
_SPANS_READ = 30_000


class Tally(NamedTuple):
    tried: int
    worked: int


@attrs.define
class Pattern:
    """`causes` counts the signatures of its first causes. `remedies` says how often `Adaptive` has
    `tried` each, and how often it `worked`.
    """

    signature: str
    kind: str
    count: int = 0
    last: float = 0
    causes: dict[str, int] = attrs.Factory(dict)
    remedies: dict[str, Tally] = attrs.Factory(dict)


def record_of(pattern: Pattern) -> Record:
    key, data = dumps(pattern.signature), dumps(attrs.asdict(pattern, recurse=False))
    return Record(
        kinds.FAILURES, kinds.PATTERN, key, data, None, pattern.last + kinds.PATTERN.seconds_kept()
    )


def _pattern_in(record: Record) -> Pattern:
    with kinds.reading("the failure patterns"):
        pattern = Pattern(**kinds.parse(record))
        pattern.remedies = {name: Tally(*pair) for name, pair in pattern.remedies.items()}
    return pattern


async def stored_pattern(reader: Reader, signature: str) -> Pattern | None:
    found = await reader.read(kinds.FAILURES, [kinds.PATTERN], dumps(signature), dumps(signature))
    return next(map(_pattern_in, found), None)


async def failure_patterns(source: Source) -> list[Pattern]:
    """Those of `Adaptive` tools, and of the last 100 runs that failed. The commonest come first."""
    async with open_trace(source) as trace:
        return await patterns_on(trace._shelf)


async def patterns_on(shelf: TraceRecords) -> list[Pattern]:
    found: dict[str, Pattern] = {}
    chains = Chains(shelf)
    causes, room = defaultdict[str, Counter[str]](Counter), _SPANS_READ
    for run in (await shelf.runs(_RUNS_READ, None, True, None))[0]:
        if run.spans > room:
            continue
        room -= run.spans
        with suppress(NotFound):
            if chain := await chains.of_run(run.id):
                signature, cause = signature_in(chain[0].span), chain[-1].span
                new = Pattern(signature, cause.get("failure", "timeout"), last=run.start)
                found.setdefault(signature, new).count += 1
                causes[signature][signature_in(cause)] += 1
    for signature, pattern in found.items():
        pattern.causes = dict(causes[signature].most_common())
    stored = map(
        _pattern_in, await shelf.reader.read(kinds.FAILURES, [kinds.PATTERN], limit=_MOST_LISTED)
    )
    found |= {pattern.signature: pattern for pattern in stored}
    return sorted(found.values(), key=lambda pattern: -pattern.count)
