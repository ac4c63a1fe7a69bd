"""Decides when the trace is written.

Spans are written four times a second. The snapshot and the statistics are written once a second.
"""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

import anyio

from ..base import StoreError
from ..codec import fast_dumps
from ..core import SinkFeed
from ..durable import Purger, Storage, Subject, cluster_of
from ..store import DAY, Pages, kinds
from .batches import SpanBatcher
from .history import history_of
from .masks import Masks
from .open_span import OpenSpan
from .snapshots import Row, SnapshotBuilder, empty_snapshot
from .spans import Span, SpanFields, span_from
from .states import StateWriter
from .statistics import Statistics
from .value_writer import ValueWriter
from .watchdog import Watchdog
from .work_queue import WorkQueue

HEARTBEAT_SECONDS = 5
"""The snapshot is written at least this often, so that readers know the program is alive."""

_BATCH_EVERY = 0.25
_MIN_OPEN_SPAN_AGE = 0.05
"""A younger unfinished span is not written, because it will probably end before anyone reads it."""
_OPEN_SPANS_AT_ONCE = 200
_SNAPSHOT_EVERY = 1.0
_TIME_SHARE_FOR_SNAPSHOTS = 0.02
_BATCHES_FOR_A_SINK = 100
_SNAPSHOT_RETENTION = 400 * DAY


class TraceFlusher:
    def __init__(
        self,
        storage: Storage,
        masks: Masks,
        sinks: Sequence[Callable[[list[Span]], Awaitable[object]]],
        largest: int,
    ) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self.queue = WorkQueue(storage.runtime)
        self.batches = SpanBatcher(storage, self._on_batch)
        self.values = ValueWriter(self.batches, masks)
        self.states = StateWriter(self.queue, self.values, masks, largest)
        self.open: dict[OpenSpan, None] = {}
        self.snapshots = SnapshotBuilder(storage.runtime, masks)
        self._feeds = [SinkFeed(sink, _BATCHES_FOR_A_SINK) for sink in sinks]
        self._statistics, self._day, self._statistics_changed = Statistics(), self._today(), False
        self._snapshot = empty_snapshot()
        self._snapshot_hash, self._snapshot_time = 0, -math.inf
        self._is_snapshot_queued = False
        self._scope = anyio.CancelScope()
        self._node_suffix = "" if cluster_of(self._runtime) is None else f"/{self._runtime.id}"
        """Added to keys, because each node of a cluster has its own snapshot and statistics."""
        storage.runtime.service(Purger).listeners.append(self._forget)

    async def load(self) -> None:
        """Restore today's statistics and the last snapshot, and delete waits that cannot resume.

        Errors are ignored, because a damaged trace must not stop the actors from running.
        """
        with suppress(StoreError, LookupError, TypeError, ValueError):
            if self._node_suffix:
                return
            if record := await self._storage.get(kinds.TRACE, kinds.TRACE_STATISTICS, self._day):
                self._statistics.merge(kinds.parse(record))
            if record := await self._storage.get(kinds.TRACE, kinds.TRACE_SNAPSHOT, ""):
                self.snapshots.restore(kinds.parse(record))
            async for page in Pages(self._storage.session, kinds.TRACE, kinds.TRACE_WAITING, list):
                for stale in (it for it in page if not kinds.parse(it)["durable"]):
                    self.batches.delete(kinds.TRACE_WAITING, stale.key)

    def start(self) -> None:
        for feed in self._feeds:
            self._runtime.start_soon(feed.run)
        # In virtual time, a periodic timer would keep the loop from ever being idle, and no other
        # process is reading the trace.
        if self._runtime.loop.is_real:
            self._runtime.start_soon(self._run)

    def close(self, grace: float) -> None:
        self._scope.cancel()
        self.queue.close()
        self._write_all()
        for feed in self._feeds:
            feed.close(grace)

    async def flush(self) -> None:
        """Write everything that has been recorded so far, without blocking the event loop."""
        await self.queue.settled()
        await self._write_open_spans(0)
        self._write_all()
        await self.queue.settled()

    def store_input(self, opened: OpenSpan) -> None:
        self.queue.do(self.values.store, opened.span, "input", opened.input, opened.summary)
        opened.input = opened.summary = None

    async def _write_open_spans(self, min_age: float) -> None:
        """Write the unfinished spans, which may be very many, and let other tasks run meanwhile."""
        for count, each in enumerate(self._unwritten(min_age), 1):
            if each in self.open and not each.is_written:
                self._write_open_span(each)
            if count % _OPEN_SPANS_AT_ONCE == 0:
                self.queue.do(self.batches.write)
                await self._runtime.loop.checkpoint()

    def _write_open_span(self, opened: OpenSpan) -> None:
        if opened.input:
            self.store_input(opened)
        opened.is_written = True
        self.queue.do(opened.write, self.batches)

    def _write_all(self) -> None:
        for each in self._unwritten(0):
            self._write_open_span(each)
        self._take_snapshot()

    def _take_snapshot(self) -> None:
        self._is_snapshot_queued = True
        self.queue.do(self._write_summaries, self.snapshots.unmasked_snapshot(self.open))

    def _write_summaries(self, unmasked_snapshot: Row) -> None:
        """Write the finished spans, the statistics and the snapshot."""
        self._is_snapshot_queued = False
        self.batches.write()
        self._write_statistics()
        self._snapshot = self.snapshots.masked(unmasked_snapshot)
        self._write_snapshot()

    def _write_snapshot(self) -> None:
        snapshot = self._snapshot | {"lost": self.batches.lost}
        now, digest = self._runtime.now(), hash(fast_dumps(snapshot))
        if digest != self._snapshot_hash or now >= self._snapshot_time + HEARTBEAT_SECONDS:
            self._snapshot_hash, self._snapshot_time = digest, now
            keep_for = None if self._node_suffix else _SNAPSHOT_RETENTION
            self.batches.put(
                kinds.TRACE_SNAPSHOT, self._node_suffix, snapshot | {"time": now}, keep_for
            )
        self.batches.write()

    def _forget(self, subject: Subject) -> None:
        """Forget the subject, and write everything pending so that the purge finds it stored."""
        self.batches.drop_runs(subject.runs)
        self._write_all_now()
        self.snapshots.forget(subject)
        self._statistics_changed |= self._statistics.forget(subject)
        self._write_all_now()
        self.batches.begin_new_index_parts()
        for inbox in self._runtime.inboxes.values() if subject.runs else ():
            for turn_loop in inbox.turn_loops:
                if history := history_of(turn_loop):
                    history.restart()

    async def _run(self) -> None:
        next_snapshot_at = 0.0
        with self._scope, Watchdog() as watchdog:
            while True:
                await anyio.sleep(_BATCH_EVERY)
                if (stack := watchdog.beat()) is not None:
                    self._runtime.events.emit("blocked", "", detail=stack)
                await self._write_open_spans(_MIN_OPEN_SPAN_AGE)
                if (began := anyio.current_time()) < next_snapshot_at:
                    self.batches.write()
                    continue
                if self._is_snapshot_queued:
                    self._write_snapshot()  # Readers must still see that the program is alive.
                else:
                    self._take_snapshot()
                took = anyio.current_time() - began
                pause = max(_SNAPSHOT_EVERY - _BATCH_EVERY / 2, took / _TIME_SHARE_FOR_SNAPSHOTS)
                next_snapshot_at = began + min(pause, HEARTBEAT_SECONDS)

    def _unwritten(self, min_age: float) -> list[OpenSpan]:
        latest = self._runtime.loop.time() - min_age
        return [each for each in self.open if not each.is_written and each.began <= latest]

    def _write_all_now(self) -> None:
        self.queue.finish_now()  # The snapshot must include the queued changes of nodes.
        self._write_all()
        self.queue.finish_now()

    def _on_batch(self, spans: list[SpanFields]) -> None:
        if (today := self._today()) != self._day:
            self._write_statistics()
            self._statistics, self._day = Statistics(), today
        self._statistics.count(spans, self.snapshots.families)
        self._statistics_changed = True
        if self._feeds:
            public = [span_from(each, self._storage.id) for each in spans]
            for feed in self._feeds:
                feed.take(public)

    def _write_statistics(self) -> None:
        if self._statistics_changed:
            self.batches.put(
                kinds.TRACE_STATISTICS, self._day + self._node_suffix, self._statistics.as_json()
            )
        self._statistics_changed = False

    def _today(self) -> str:
        return day_of(self._runtime.now())


def day_of(time: float) -> str:
    return f"{int(time // DAY):08}"
