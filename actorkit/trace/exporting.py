"""All of a trace, a batch at a time."""

from __future__ import annotations

import json
from collections.abc import AsyncIterator
from datetime import UTC, datetime
from typing import Any

import attrs

from ..store import LAST_KEY, Record, kinds
from . import layout
from .reader import TraceRecords
from .spans import Fields, Span

_RECORDS_AT_ONCE = 20


async def batches_of(
    shelf: TraceRecords, run: str | None, since: float
) -> AsyncIterator[list[Fields]]:
    """The spans of one run, or those that ended `since`, or with 0 all."""
    if run is not None:
        spans, after = await shelf.spans(run, None)
        yield spans
        while after is not None:
            spans, after = await shelf.spans(run, after)
            yield spans
        return
    if since:
        async for batches in _pages(shelf, kinds.TRACE_BATCH, layout.key_of_time(since)):
            for kind, key in (place for batch in batches for place in kinds.parse(batch)):
                spans = shelf.spans_in(await shelf.read(kind, key, key))
                yield [it for it in spans if it["start"] + it.get("duration", 0) >= since]
        return
    for kind in (kinds.TRACE_ROOTS, kinds.TRACE_SPANS, kinds.TRACE_OPEN, kinds.TRACE_EVENTS):
        async for records in _pages(shelf, kind, ""):
            yield shelf.spans_in(records)


async def _pages(shelf: TraceRecords, kind: str, first: str) -> AsyncIterator[list[Record]]:
    while records := await shelf.read(kind, first, LAST_KEY, limit=_RECORDS_AT_ONCE):
        yield records
        first = f"{records[-1].key}\x01"


def as_log_line(span: Span) -> dict[str, Any]:
    """Each field keeps one type, or Elasticsearch would refuse the second."""
    fields = {name: it for name, it in attrs.asdict(span).items() if it not in (None, {})}
    texts: dict[str, str] = {
        name: json.dumps(fields[name]) for name in ("input", "output", "detail") if name in fields
    }
    time = datetime.fromtimestamp(span.start, UTC).isoformat()
    return {"@timestamp": time, "level": "error" if span.error else "info", **fields, **texts}
