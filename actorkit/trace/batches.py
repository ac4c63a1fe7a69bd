"""Collects finished spans and writes them to the store in batches.

No actor waits for these writes. If the store fails or is too slow, spans are dropped and counted.
"""

from __future__ import annotations

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterable
from functools import partial

from ..base import StoreError
from ..codec import Json, fast_dumps
from ..core import logger
from ..durable import Storage
from ..store import Change, Delete, Record, delete_one, kinds
from . import keys
from .search_index import IndexWriter
from .search_text import Words
from .spans import SpanFields, fails_its_run

SPANS_IN_A_RECORD = 250

_SPANS_BETWEEN_YIELDS = 8
_MAX_SPANS = 500
_MAX_BYTES = 500_000
"""This and `_MAX_SPANS` limit how long one write keeps the event loop busy."""
_MAX_UNWRITTEN_BYTES = 64_000_000
_MAX_DELETIONS_REPEATED = 10_000
_RUNS_REMEMBERED = 2000
_PURGED_RUNS_REMEMBERED = 10_000
# Spans of a purged run are dropped only for a limited time. A run can continue forever, for example
# when an actor keeps sending messages to itself, and it must then be traced again.
_SECONDS_TO_DROP_PURGED_RUNS = 3600


class SpanBatcher:
    def __init__(self, storage: Storage, on_batch: Callable[[list[SpanFields]], None]) -> None:
        self._storage, self._on_batch = storage, on_batch
        self._spans: list[SpanFields] = []
        self._changes: list[Change] = []
        self._index = IndexWriter(storage)
        self._bytes = self._unwritten = 0
        self._totals: OrderedDict[str, tuple[str, list[int]]] = OrderedDict()
        self._purged: dict[str | None, float] = {}
        """For each purged run, a time. Spans of the run that begin before then are dropped."""
        self.lost = 0
        """The number of spans that could not be stored."""

    def drop_runs(self, runs: Iterable[str]) -> None:
        until = self._storage.runtime.now() + _SECONDS_TO_DROP_PURGED_RUNS
        self._purged |= dict.fromkeys(sorted(runs, key=keys.key_of_run), until)
        self._purged = dict(list(self._purged.items())[-_PURGED_RUNS_REMEMBERED:])

    def begin_new_index_parts(self) -> None:
        """Call this after a write, when the words of purged runs must not be written again."""
        self._index.forget_terms()

    def is_dropped(self, span: SpanFields) -> bool:
        until = self._purged.get(span.get("run"))
        return until is not None and span["start"] < until

    def add(self, span: SpanFields) -> None:
        if self._purged and self.is_dropped(span):
            return
        self._spans.append(span)
        count = len(self._spans)
        if count % _SPANS_BETWEEN_YIELDS == 0:
            self._storage.writer.release_gil_if_slow()
        if count >= _MAX_SPANS or self._bytes > _MAX_BYTES:
            self.write()

    def write_if_full(self) -> None:
        if self._bytes > _MAX_BYTES:
            self.write()

    def put_unfinished(self, kind: kinds.Kind, key: str, span: SpanFields) -> None:
        self.put(kind, key, [span])
        self._index.add_spans(keys.group_of_key(keys.key_of_run(span["run"])), [span])

    def put(self, kind: kinds.Kind, key: str, data: Json, keep_for: float | None = None) -> None:
        self._put_text(kind, key, fast_dumps(data), keep_for)

    def _put_text(
        self, kind: kinds.Kind, key: str, text: str, keep_for: float | None = None
    ) -> None:
        until = self._storage.runtime.now() + (
            keep_for or kind.seconds_kept(self._storage.retention)
        )
        self._changes.append(Record(kinds.TRACE, kind, key, text, None, until))
        self._bytes += len(text)

    def delete(self, kind: str, key: str) -> None:
        self._changes.append(delete_one(kinds.TRACE, kind, key))

    def put_value(self, span: SpanFields, field: str, text: str, words: Words) -> str:
        """Give a masked value of the span a record of its own, and return the record's key."""
        key = keys.key_of_value(span["run"], span["id"], field)
        if not self.is_dropped(span):
            if words:
                self._index.add_words(keys.group_of_key(keys.key_of_run(span["run"])), words)
            self._put_text(kinds.TRACE_VALUE, key, text)
        return key

    def write(self) -> None:
        spans, self._spans = self._spans, []
        if spans:
            self._group_into_records(spans)
            self._on_batch(spans)
        for key, part in self._index.take_parts():
            self.put(kinds.TRACE_INDEX, key, part)
        changes, size, self._changes, self._bytes = self._changes, self._bytes, [], 0
        if self._unwritten > _MAX_UNWRITTEN_BYTES:
            self._count_lost(len(spans), "the store lags behind")
            changes, size = [each for each in changes if not isinstance(each, Record)], 0
        if changes:
            self._unwritten += size
            on_written = partial(self._on_written, changes, size, len(spans))
            self._storage.writer.write(changes).then(on_written)

    def _group_into_records(self, spans: list[SpanFields]) -> None:
        events: list[SpanFields] = []
        roots: list[SpanFields] = []
        others: defaultdict[str, list[SpanFields]] = defaultdict(list)
        for span in spans:
            if "run" not in span:
                events.append(span)
                continue
            if "parent" in span:
                others[span["run"]].append(span)
            else:
                roots.append(span)
            if "error" in span and fails_its_run(span):
                self.put(kinds.TRACE_FAILED, keys.key_of_run(span["run"]), span["run"])
        places = self._put_spans(kinds.TRACE_EVENTS, "", events)
        root_of = {root["run"]: root for root in roots} if others else {}
        for run, own in others.items():
            key = keys.key_of_run(run)
            places += self._put_spans(kinds.TRACE_SPANS, key, own)
            self._index.add_spans(keys.group_of_key(key), own)
            if run in root_of:  # Most runs end within one batch, and need no record of totals.
                root_of[run]["totals"] = _totals_of(own)
            else:
                self._update_totals(key, _totals_of(own))
        buckets: defaultdict[str, list[SpanFields]] = defaultdict(list)
        for root in roots:
            buckets[keys.bucket_of(root["run"])].append(root)
        for bucket, own in buckets.items():
            places += self._put_spans(kinds.TRACE_ROOTS, bucket, own)
            self._index.add_spans(keys.group_of_bucket(bucket), own)
        time = keys.key_of_time(self._storage.runtime.now())
        self.put(kinds.TRACE_BATCH, f"{time}/{self._storage.new_key()}", places)

    def _put_spans(self, kind: kinds.Kind, prefix: str, spans: list[SpanFields]) -> list[list[str]]:
        """Return the kind and the key of each record."""
        places = []
        for start in range(0, len(spans), SPANS_IN_A_RECORD):
            key = f"{prefix}/{self._storage.new_key()}"
            self.put(kind, key, spans[start : start + SPANS_IN_A_RECORD])
            places.append([str(kind), key])
        return places

    def _update_totals(self, run: str, added: list[int]) -> None:
        key, sums = self._totals.pop(run, (f"{run}/{self._storage.new_key()}", [0, 0, 0]))
        sums = [old + new for old, new in zip(sums, added, strict=True)]
        self.put(kinds.TRACE_TOTALS, key, sums)
        self._totals[run] = key, sums
        if len(self._totals) > _RUNS_REMEMBERED:
            self._totals.popitem(last=False)

    def _on_written(
        self, changes: list[Change], size: int, count: int, error: StoreError | None
    ) -> None:
        self._unwritten -= size
        if error is not None:
            self._count_lost(count, error)
            # A span that has ended would otherwise be shown as running forever.
            unfinished = (kinds.TRACE_OPEN, kinds.TRACE_ROOTS)
            deletions = [it for it in changes if type(it) is Delete and it.kind in unfinished]
            self._changes += deletions[:_MAX_DELETIONS_REPEATED]

    def _count_lost(self, count: int, reason: StoreError | str) -> None:
        if count and not self.lost and self._storage.runtime.loop.simulator is None:
            logger.warning("the trace has lost spans: %s", reason)
        self.lost += count
        self._index.forget_terms()


def _totals_of(spans: list[SpanFields]) -> list[int]:
    """Return the numbers of spans, of errors and of tokens."""
    errors = tokens = 0
    for span in spans:
        errors += "failure" in span
        if "tokens" in span:
            tokens += sum(span["tokens"][:2])
    return [len(spans), errors, tokens]
