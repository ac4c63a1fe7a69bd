"""When the trace is written: four times a second, and the picture and the sums once."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from typing import Any

import anyio

from ..base import StoreError
from ..codec import dumps
from ..core import SinkFeed
from ..durable import Purger, Storage, Subject, cluster_of
from ..store import DAY, Pages, kinds
from .batches import Batches
from .lineage import lineage_of
from .live import LiveState
from .masks import Masks
from .opened import Open
from .spans import Fields, span_from
from .statistics import Statistics
from .watchdog import Watchdog

SIGN_OF_LIFE = 5
"""The picture is written at least this often, changed or not."""

_BATCH_EVERY = 0.25
_SHORT = 0.05
"""An unfinished span that is younger is likely to end before anyone could look."""
_PICTURE_EVERY = 1.0
_SHARE_FOR_PICTURES = 0.02
_BATCHES_FOR_A_SINK = 100
_PICTURE_LASTS = 400 * DAY


class TraceFlusher:
    def __init__(
        self, storage: Storage, masks: Masks, sinks: Sequence[Callable[[Any], Awaitable[object]]]
    ) -> None:
        self._storage, self._runtime = storage, storage.runtime
        self.batches = Batches(storage, masks, self._took)
        self.open: dict[Open, None] = {}
        self.live = LiveState(storage.runtime, masks)
        self._feeds = [SinkFeed(sink, _BATCHES_FOR_A_SINK) for sink in sinks]
        self._statistics, self._day, self._has_counted = Statistics(), self._today(), False
        self._picture_hash, self._pictured_at = 0, -math.inf
        self._scope = anyio.CancelScope()
        self._node = "" if cluster_of(self._runtime) is None else f"/{self._runtime.id}"
        """Each node of a cluster has a picture and sums of its own."""
        storage.runtime.service(Purger).listeners.append(self._forget)

    async def load(self) -> None:
        """A trace that is damaged must not keep the actors from running."""
        with suppress(StoreError, LookupError, TypeError, ValueError):
            if self._node:
                return
            if record := await self._storage.get(kinds.TRACE, kinds.TRACE_STATISTICS, self._day):
                self._statistics.merge(kinds.parse(record))
            if record := await self._storage.get(kinds.TRACE, kinds.TRACE_SNAPSHOT, ""):
                self.live.remember(kinds.parse(record))
            async for page in Pages(self._storage.session, kinds.TRACE, kinds.TRACE_WAITING, list):
                for dead in (it for it in page if not kinds.parse(it)["durable"]):
                    self.batches.delete(kinds.TRACE_WAITING, dead.key)

    def start(self) -> None:
        for feed in self._feeds:
            self._runtime.start_soon(feed.run)
        # In virtual time a timer would never rest, and nobody outside is watching.
        if self._runtime.loop.is_real:
            self._runtime.start_soon(self._run)

    def close(self, grace: float) -> None:
        self._scope.cancel()
        self.write_all()
        for feed in self._feeds:
            feed.close(grace)

    def write_all(self, least_age: float = 0) -> None:
        self._write_spans(least_age)
        self._write_sums()
        picture = self.live.picture(self.open) | {"lost": self.batches.lost}
        now, digest = self._runtime.now(), hash(dumps(picture))
        if digest != self._picture_hash or now >= self._pictured_at + SIGN_OF_LIFE:
            self._picture_hash, self._pictured_at = digest, now
            lasts = None if self._node else _PICTURE_LASTS
            self.batches.put(kinds.TRACE_SNAPSHOT, self._node, picture | {"time": now}, lasts)
        self.batches.write()

    def _forget(self, subject: Subject) -> None:
        """Write all that is pending, so that the purge finds it in the store."""
        self.batches.drop_runs(subject.runs)
        self._write_spans(0)
        self.live.forget(subject)
        self._has_counted |= self._statistics.forget(subject)
        self.write_all()
        for inbox in self._runtime.inboxes.values() if subject.runs else ():
            for turn_loop in inbox.turn_loops:
                if lineage := lineage_of(turn_loop):
                    lineage.restart()

    async def _run(self) -> None:
        picture_at = 0.0
        with self._scope, Watchdog() as watchdog:
            while True:
                await anyio.sleep(_BATCH_EVERY)
                if (stack := watchdog.beat()) is not None:
                    self._runtime.events.emit("blocked", "", detail=stack)
                if (began := anyio.current_time()) < picture_at:
                    self._write_spans(_SHORT)
                    continue
                self.write_all(_SHORT)
                took = anyio.current_time() - began
                pause = max(_PICTURE_EVERY - _BATCH_EVERY / 2, took / _SHARE_FOR_PICTURES)
                picture_at = began + min(pause, SIGN_OF_LIFE)

    def _write_spans(self, least_age: float) -> None:
        latest = self._runtime.loop.time() - least_age
        for each in self.open:
            if not each.is_written and each.began <= latest:
                each.write(self.batches)
        self.batches.write()

    def _took(self, spans: list[Fields]) -> None:
        if (today := self._today()) != self._day:
            self._write_sums()
            self._statistics, self._day = Statistics(), today
        self._statistics.count(spans, self.live.families)
        self._has_counted = True
        if self._feeds:
            public = [span_from(each, self._storage.id) for each in spans]
            for feed in self._feeds:
                feed.take(public)

    def _write_sums(self) -> None:
        if self._has_counted:
            self.batches.put(
                kinds.TRACE_STATISTICS, self._day + self._node, self._statistics.as_json()
            )
        self._has_counted = False

    def _today(self) -> str:
        return day_of(self._runtime.now())


def day_of(time: float) -> str:
    return f"{int(time // DAY):08}"
