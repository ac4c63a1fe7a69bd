"""Reads a stored trace. This works from any process, and without the actors' code."""

from __future__ import annotations

import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Self

from supervisors.utils import check_count

from ..actors import System
from ..base import stored_as
from ..codec import Json
from ..core import system_time
from ..durable import storage_for
from ..store import LAST_KEY, OPENING, Reader, Record, Store, kinds, reading, store_at
from . import keys
from .flusher import HEARTBEAT_SECONDS
from .recorder import Recorder
from .recording import Recording
from .snapshots import merge_snapshots
from .spans import Run, Span, SpanFields, in_causal_order, span_from
from .values import SUMMARY, is_lost, untagged

Source = str | os.PathLike[str] | Store | System

MAX_SPANS = 200_000
_SPANS_IN_A_PAGE = 500
_RECORDS_AT_ONCE = 50
_BUCKETS_SEARCHED = 300
_VALUES = ("input", "output", "state", "notes", "raised")


@stored_as("actorkit.trace.reader.NotFound")
class NotFound(LookupError):
    """The requested item does not exist. Other `LookupError`s mean that the store is damaged."""


@asynccontextmanager
async def open_trace(source: Source) -> AsyncIterator[Trace]:
    """Open a trace for reading: `async with open_trace(source) as trace`.

    Args:
        source: A store, its file or URL, or an open system. Another program may be using the store.
            For a system, pending spans are written first.

    Raises:
        ValueError: The system has closed, or has no store.
        StoreError: The store cannot be read.
    """
    if isinstance(source, System):
        storage = storage_for(source._runtime, "a trace")
        if source._runtime.closed:
            raise ValueError("this system has closed: pass its store instead")
        if isinstance(interceptor := source._runtime.interceptor, Recorder):
            interceptor.flusher.write_all()
        await storage.writer.settled()
        yield Trace(await TraceRecords(storage.session).load())
    else:
        async with store_at(source)._read() as reader:
            yield Trace(await TraceRecords(reader).load())


class Trace:
    """A trace that is open for reading. Get one from `open_trace`."""

    def __init__(self, records: TraceRecords) -> None:
        self._records = records

    async def runs(
        self,
        limit: int = 50,
        *,
        before: str | None = None,
        failed: bool = False,
        actor: str | None = None,
    ) -> list[Run]:
        """Return runs, newest first.

        Args:
            limit: The maximum number of runs.
            before: The id of a run. Only older runs are returned.
            failed: Whether to return only the runs that failed.
            actor: Return only the runs that were sent to this path, or to a path below it.

        Raises:
            LookupError: `before` is not the id of a run.
        """
        check_count("runs: limit", limit)
        found: list[Run] = []
        while True:
            page, before = await self._records.runs(limit - len(found), before, failed, actor)
            if len(found := found + page) == limit or before is None:
                return found

    async def spans(self, run: str) -> list[Span]:
        """Return the spans of the run with this id. Each span comes after the span that caused it.

        Raises:
            LookupError: There is no such run.
            ValueError: The run has more than 200,000 spans. Export it instead.
        """
        return [
            self._records.to_span(span)
            for span, _ in in_causal_order(await self._records.all_spans(run))
        ]

    async def recording(self, run: str) -> Recording:
        """Return the run with this id, with its full values and everything that a replay needs.

        Raises:
            LookupError: There is no such run.
            ValueError: The run has more than 200,000 spans.
        """
        return await gather_recording(self._records, run)


class TraceRecords:
    """Queries on the trace's records, which each read about one page. Call `load` first."""

    opening: Json
    snapshot: Json
    state: str
    """The state of the program that opened the store: running, silent, killed or closed."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.now = reader, system_time()
        self.nodes: dict[str, Json] = {}
        """The nodes of the cluster by name. It is empty if the store is not a cluster's."""

    async def load(self) -> Self:
        found = await self.reader.read(OPENING[0], [OPENING[1]], OPENING[2], OPENING[2])
        self.opening = kinds.parse(found[0]) if found else {"closed": True, "generation": 0}
        self.snapshot = await self.get(kinds.TRACE_SNAPSHOT, "")
        with reading("the system"):
            self.state = self._state()
            if self.opening.get("cluster"):
                await self._load_cluster()
        return self

    def to_span(self, span: SpanFields) -> Span:
        return span_from(span, self.opening.get("id", ""))

    async def read(
        self, kind: str, first: str, last: str, *, limit: int | None = None, backwards: bool = False
    ) -> list[Record]:
        return await self.reader.read(
            kinds.TRACE, [kind], first, last, limit=limit, backwards=backwards
        )

    async def get(self, kind: str, key: str) -> Json:
        return next(map(kinds.parse, await self.read(kind, key, key)), None)

    async def runs(
        self, limit: int, before: str | None, failed: bool, actor: str | None
    ) -> tuple[list[Run], str | None]:
        """Return a page of runs, and the `before` for the next page or None at the end.

        A search for an `actor` may return fewer than `limit` runs, although more runs exist.
        """
        if before is not None and not keys.generation_of(before):
            raise NotFound(f"{before!r:.100} is not the id of a run")
        found: list[Run] = []
        for searched in range(_BUCKETS_SEARCHED):
            if not (runs := await self._roots_before(before, failed, ends_a_bucket=searched > 0)):
                return found, None
            for before, roots in runs.items():
                path = roots[-1].get("to", roots[-1]["path"]) if roots else None
                if path is not None and (actor is None or f"{path}/".startswith(f"{actor}/")):
                    found.append(await self._run_of(roots))
                if len(found) == limit:
                    return found, before if await self._roots_before(before, failed) else None
        return found, before

    async def feedback(self, run: str) -> list[Json]:
        found = await self.read(
            kinds.TRACE_FEEDBACK, *keys.range_below(keys.key_of_run(run)), limit=100
        )
        return list(map(kinds.parse, found))

    async def run(self, id: str) -> Run:
        return await self._run_of(await self._roots_of(id))

    async def spans(self, run: str, after: str | None) -> tuple[list[SpanFields], str | None]:
        """Return a page of spans in the order in which they ended, and the next page's `after`.

        The first page also has the run's root spans and its unfinished spans.
        """
        first, last = keys.range_below(keys.key_of_run(run))
        spans: list[SpanFields] = []
        if after is None:
            spans += await self._roots_of(run)
            spans += self.spans_in(
                await self.read(kinds.TRACE_OPEN, first, last, limit=_SPANS_IN_A_PAGE)
            )
        start, count = first if after is None else f"{first}{after}\x01", 0
        while records := await self.read(kinds.TRACE_SPANS, start, last, limit=_RECORDS_AT_ONCE):
            for record in records:
                if count >= _SPANS_IN_A_PAGE:
                    return spans, start[len(first) : -1]
                spans += (more := self.spans_in([record]))
                start, count = f"{record.key}\x01", count + len(more)
        return spans, None

    async def all_spans(self, run: str) -> list[SpanFields]:
        spans, after = await self.spans(run, None)
        while after is not None:
            if len(spans) > MAX_SPANS:
                raise ValueError(f"the run {run} has over {MAX_SPANS:,} spans: export it instead")
            more, after = await self.spans(run, after)
            spans += more
        return spans

    def spans_in(self, records: list[Record]) -> list[SpanFields]:
        spans = [span for record in records for span in kinds.parse(record)]
        for span in spans:
            if span.get("outcome") == "running":
                if self.is_alive(span["id"]):
                    span["duration"] = max(self.now - span["start"], 0)
                else:
                    span["outcome"] = "killed"
        return spans

    def is_alive(self, id: str) -> bool:
        """Whether the system that created this span id may still be running."""
        if self.opening.get("cluster"):
            return id.partition("-")[0] in self.nodes
        is_latest: bool = keys.generation_of(id) == self.opening["generation"]
        return is_latest and self.state in ("running", "silent")

    async def _roots_before(
        self, before: str | None, failed: bool, ends_a_bucket: bool = False
    ) -> dict[str, list[SpanFields]]:
        """Return the next few runs, newest first, each with one root span for each attempt."""
        bound = LAST_KEY if before is None else keys.key_of_run(before)
        if failed:
            records = await self.read(kinds.TRACE_FAILED, "", bound, limit=11, backwards=True)
            ids = [kinds.parse(each) for each in records if each.key != bound]
            buckets = {key: await self._bucket(key) for key in {*map(keys.bucket_of, ids)}}
            return {id: buckets[keys.bucket_of(id)].get(id, []) for id in ids}
        last = bound if before is None else keys.bucket_of(before)
        if before is not None and not ends_a_bucket:
            last = keys.range_below(last)[1]
        while newest := await self.read(kinds.TRACE_ROOTS, "", last, limit=1, backwards=True):
            runs = await self._bucket(last := newest[0].key.partition("/")[0])
            if ids := [id for id in runs if keys.key_of_run(id) < bound]:
                return {id: runs[id] for id in sorted(ids, key=keys.key_of_run, reverse=True)}
        return {}

    async def _bucket(self, key: str) -> dict[str, list[SpanFields]]:
        runs: dict[str, list[SpanFields]] = {}
        spans = self.spans_in(await self.read(kinds.TRACE_ROOTS, *keys.range_below(key)))
        for span in sorted(spans, key=lambda each: each["start"]):
            runs.setdefault(span["run"], []).append(span)
        return runs

    async def _roots_of(self, run: str) -> list[SpanFields]:
        is_an_id = isinstance(run, str) and run.isascii() and run.isprintable()
        if not (roots := is_an_id and (await self._bucket(keys.bucket_of(run))).get(run)):
            raise NotFound(f"the trace has no run {run!r:.100}: has it passed its retention?")
        return roots

    async def _run_of(self, roots: list[SpanFields]) -> Run:
        last, key = roots[-1], keys.key_of_run(roots[0]["run"])
        totals = map(kinds.parse, await self.read(kinds.TRACE_TOTALS, *keys.range_below(key)))
        own = [
            len(roots),
            sum("failure" in each for each in roots),
            sum(last.get("tokens", [0])[:2]),
        ]
        spans, errors, tokens = map(sum, zip(own, *totals, strict=True))
        unfinished = await self.read(
            kinds.TRACE_OPEN, *keys.range_below(key), limit=1, backwards=True
        )
        is_running = any(each["outcome"] == "running" for each in self.spans_in(unfinished))
        return Run(
            id=last["run"],
            start=roots[0]["start"],
            duration=last.get("duration"),
            path=last.get("to") or last["path"],
            name=last["name"],
            input=untagged(last.get("input")),
            outcome="running" if is_running else last["outcome"],
            error=last.get("error"),
            failed=await self.get(kinds.TRACE_FAILED, key) is not None,
            spans=spans,
            errors=errors,
            tokens=tokens,
            session=last.get("session"),
        )

    async def _load_cluster(self) -> None:
        """Merge the snapshots of the current nodes. If there are none, use the latest snapshot."""
        for record in await self.reader.read(kinds.CLUSTER, [kinds.BEAT]):
            beat = kinds.parse(record)
            state = "unknown" if self.now - beat["time"] > beat["lease"] / 2 + 1 else "alive"
            self.nodes[record.key] = {"host": beat["host"], "pid": beat["pid"], "state": state}
        states = {node["state"] for node in self.nodes.values()}
        self.state = "running" if "alive" in states else "silent" if states else "closed"
        snapshots = {
            name: it
            for name in self.nodes
            if (it := await self.get(kinds.TRACE_SNAPSHOT, f"/{name}"))
        }
        if not snapshots and (
            old := await self.read(kinds.TRACE_SNAPSHOT, "/", "0", limit=100, backwards=True)
        ):
            last = max(old, key=lambda record: record.expires or 0)
            snapshots = {last.key[1:]: kinds.parse(last)}
        self.snapshot = merge_snapshots(snapshots)

    def _state(self) -> str:
        opening = self.opening
        if opening["closed"]:
            return "closed"
        if opening["host"] == socket.gethostname() and _process_is_gone(opening["pid"]):
            return "killed"
        is_silent = self.snapshot and self.now - self.snapshot["time"] > 3 * HEARTBEAT_SECONDS
        return "silent" if is_silent else "running"


async def gather_recording(records: TraceRecords, run: str) -> Recording:
    runs = {run: await records.all_spans(run)}
    wanted = {span["id"]: span for span in runs[run]}
    turns = [span for span in runs[run] if "after" in span]
    while turns:
        other, id = turns.pop()["after"]
        if id in wanted:
            continue
        try:
            runs[other] = runs.get(other) or await records.all_spans(other)
        except LookupError:
            continue  # The run has expired. A replay will report that the turn is missing.
        found = [span for span in runs[other] if id in (span["id"], span.get("turn"))]
        wanted |= {span["id"]: span for span in found}
        turns += [span for span in found if "after" in span]
    for span in wanted.values():
        await load_full_values(records, span)
    return Recording(run, records.opening["id"], list(wanted.values()))


async def load_full_values(
    records: TraceRecords, span: SpanFields, fields: tuple[str, ...] = _VALUES
) -> None:
    """Replace the summaries in these fields of the span with the full stored values."""
    for field in fields:
        value: Json = span.get(field)
        if is_lost(value) and "key" in value:
            found = await records.read(kinds.TRACE_VALUE, value["key"], value["key"])
            gone = {SUMMARY: value[SUMMARY], "lost": "it has passed its retention"}
            span[field] = kinds.parse(found[0]) if found else gone


def _process_is_gone(pid: int) -> bool:
    try:
        if os.name == "posix":  # On Windows, `os.kill` would end the process.
            os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
