"""Reads a stored trace. This works from any process, and without the actors' code."""

from __future__ import annotations

import math
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from typing import NamedTuple, Self

from supervisors.utils import check_count

from ..actors import System
from ..base import stored_as
from ..codec import Json
from ..core import system_time
from ..durable import storage_for
from ..store import OPENING, Reader, Record, Store, kinds, reading, store_at
from . import keys
from .flusher import HEARTBEAT_SECONDS
from .query import Moment, RunQuery
from .recorder import Recorder
from .recording import Recording
from .search import NEWEST, Bookmark, Found, RunPosition, RunSearch
from .snapshots import merge_snapshots
from .spans import Run, Span, SpanFields, in_causal_order, span_from
from .values import SUMMARY, is_lost, untagged

Source = str | os.PathLike[str] | Store | System

MAX_SPANS = 200_000
_SPANS_IN_A_PAGE = 500
_RECORDS_AT_ONCE = 50
_MAX_STORED_MESSAGES = 100
_MAX_UNFINISHED_COUNTED = 10_000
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

    Yields:
        The `Trace`, which can be used until the block ends.

    Raises:
        ValueError: The system has closed, or has no store.
        StoreError: The store cannot be read.

    The trace is only read, so a cancellation changes nothing.
    """
    if isinstance(source, System):
        storage = storage_for(source._runtime, "a trace")
        if source._runtime.closed:
            raise ValueError("this system has closed: pass its store instead")
        if isinstance(interceptor := source._runtime.interceptor, Recorder):
            await interceptor.flusher.flush()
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
        since: Moment | None = None,
        until: Moment | None = None,
        text: str | None = None,
        error: str | None = None,
        session: str | None = None,
    ) -> list[Run]:
        """Return the runs that meet all the given conditions, newest first.

        The search has no time limit, so fewer than `limit` runs mean that no other run fits.

        Args:
            limit: The maximum number of runs.
            before: The id of a run. Only older runs are returned.
            failed: Whether to return only the runs that failed.
            actor: The actor with this path, or an actor below it, took part in the run. A `*`
                matches any part of one name, and the generated part of a name may be left out.
            since: The run began at this time or later. It is a `datetime`, seconds since the
                epoch, or a text such as "2h", "yesterday" or "2026-01-31 12:00".
            until: The run began at this time or earlier.
            text: An input, output, name or error in the run contains this text, in any letter case.
            error: An error in the run contains this text, in any letter case. An error that was
                handled counts too.
            session: A span of the run belongs to the session with this id.

        Returns:
            The runs. For the next page, pass the id of the last run as `before`.

        Raises:
            LookupError: `before` is not the id of a run.
            TypeError: A condition has the wrong type.
            ValueError: A time is invalid, `since` is after `until`, or a text is too long.

        Cancelling the call changes nothing.
        """
        check_count("runs: limit", limit)
        query = RunQuery.from_arguments(
            since=since,
            until=until,
            text=text,
            error=error,
            session=session,
            actor=actor,
            failed=failed,
        )
        return await self._records.runs(query, limit, before)

    async def spans(self, run: str) -> list[Span]:
        """Return the spans of a run.

        Args:
            run: The id of the run.

        Returns:
            The spans, each after the span that caused it. Long inputs and outputs are summarised:
            `recording` has them in full.

        Raises:
            LookupError: There is no such run.
            ValueError: The run has more than 200,000 spans. Export it instead.

        Cancelling the call changes nothing.
        """
        return [
            self._records.to_span(span)
            for span, _ in in_causal_order(await self._records.all_spans(run))
        ]

    async def recording(self, run: str) -> Recording:
        """Return a run with its full values, and everything that a replay needs.

        Args:
            run: The id of the run.

        Returns:
            A `Recording`, to save or to pass to `replay`.

        Raises:
            LookupError: There is no such run.
            ValueError: The run has more than 200,000 spans.

        Cancelling the call changes nothing.
        """
        return await gather_recording(self._records, run)


class RunPage(NamedTuple):
    """See `reports.runs` for the meaning of the fields."""

    runs: list[Run]
    next: str | None
    stopped_early: bool = False
    searched_back_to: float | None = None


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

    async def runs(self, query: RunQuery, limit: int, before: str | None = None) -> list[Run]:
        """Return the newest runs that fit the query, however long the search takes."""
        found = await self._find(query, limit, before, math.inf)
        return [await self._run_of(roots) for roots in found.runs]

    async def page_of_runs(
        self, query: RunQuery, limit: int, before: str | None, seconds: float
    ) -> RunPage:
        """Return the newest runs that fit the query and are found within about `seconds`."""
        found = await self._find(query, limit + 1, before, seconds)
        runs = [await self._run_of(roots) for roots in found.runs[:limit]]
        if len(runs) == limit and (len(found.runs) > limit or found.stopped_at):
            return RunPage(runs, runs[-1].id)
        if found.stopped_at is None:
            return RunPage(runs, None)
        time, key = found.stopped_at
        position = keys.run_of_key(key) + (f"@{time!r}" if time else "")
        if found.bookmark is not None:
            position += f":{found.bookmark.to_text()}"
        return RunPage(runs, position, True, found.searched_back_to)

    async def feedback(self, run: str) -> list[Json]:
        found = await self.read(
            kinds.TRACE_FEEDBACK, *keys.range_below(keys.key_of_run(run)), limit=100
        )
        return list(map(kinds.parse, found))

    async def run(self, id: str) -> Run:
        return await self._run_of(await self.roots_of(id))

    async def roots_of(self, run: str) -> list[SpanFields]:
        """Return the run's first span from each attempt, oldest first."""
        is_an_id = isinstance(run, str) and run.isascii() and run.isprintable()
        if not (roots := is_an_id and (await self._bucket(keys.bucket_of(run))).get(run)):
            raise NotFound(f"the trace has no run {run!r:.100}: has it passed its retention?")
        return roots

    async def spans(self, run: str, after: str | None) -> tuple[list[SpanFields], str | None]:
        """Return a page of spans in the order in which they ended, and the next page's `after`.

        The first page also has the run's root spans and its unfinished spans.
        """
        first, last = keys.range_below(keys.key_of_run(run))
        spans: list[SpanFields] = []
        if after is None:
            spans += await self.roots_of(run)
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
            node = self.nodes.get(id.partition("-")[0])
            return node is not None and (node["state"] == "alive" or not _has_died(node))
        return self.is_latest(id) and self.state in ("running", "silent")

    async def has_stored_message(self, path: str, run: str) -> bool:
        """Whether the durable actor may still have a message of this run, which it will handle."""
        stored = await self.reader.read(path, [kinds.MESSAGE], limit=_MAX_STORED_MESSAGES)
        runs = {it.get("run") or it.get("origin", [None] * 3)[2] for it in map(kinds.parse, stored)}
        return len(stored) == _MAX_STORED_MESSAGES or bool(runs & {run, None})

    def is_latest(self, id: str) -> bool:
        """Whether the system that opened the store last created this span id."""
        return bool(keys.generation_of(id) == self.opening["generation"])

    async def _find(self, query: RunQuery, count: int, before: str | None, seconds: float) -> Found:
        search = RunSearch(self, query, is_cluster=bool(self.opening.get("cluster")))
        await search.load()
        position, bookmark = (NEWEST, None) if before is None else await self._start(before, search)
        return await search.find(count, position, bookmark, seconds)

    async def _start(self, before: str, search: RunSearch) -> tuple[RunPosition, Bookmark | None]:
        """`before` is the id of a run. A search that stopped early may add a time or a bookmark."""
        place, _, inside = before.partition(":")
        run, _, time = place.partition("@")
        if keys.is_a_run_id(run):
            key = keys.key_of_run(run)
            if not time and search.is_ordered_by_time(key):
                time = repr((await self.roots_of(run))[0]["start"])
            with suppress(ValueError):
                if math.isfinite(seconds := float(time or 0)):
                    return RunPosition(seconds, key), Bookmark.from_text(inside) if inside else None
        raise NotFound(f"{before!r:.100} is not the id of a run")

    async def _bucket(self, key: str) -> dict[str, list[SpanFields]]:
        runs: dict[str, list[SpanFields]] = {}
        spans = self.spans_in(await self.read(kinds.TRACE_ROOTS, *keys.range_below(key)))
        for span in sorted(spans, key=lambda each: each["start"]):
            runs.setdefault(span["run"], []).append(span)
        return runs

    async def _run_of(self, roots: list[SpanFields]) -> Run:
        last, key = roots[-1], keys.key_of_run(roots[0]["run"])
        stored = await self.read(kinds.TRACE_TOTALS, *keys.range_below(key))
        # A root has the totals of the spans that were written in the same batch.
        totals = [*map(kinds.parse, stored), *(it["totals"] for it in roots if "totals" in it)]
        own = [
            len(roots),
            sum("failure" in each for each in roots),
            sum(last.get("tokens", [0])[:2]),
        ]
        spans, errors, tokens = map(sum, zip(own, *totals, strict=True))
        unfinished = await self.read(
            kinds.TRACE_OPEN, *keys.range_below(key), limit=_MAX_UNFINISHED_COUNTED
        )
        is_running = any(each["outcome"] == "running" for each in self.spans_in(unfinished))
        if (duration := last.get("duration")) is not None:
            duration += last["start"] - roots[0]["start"]
        return Run(
            id=last["run"],
            start=roots[0]["start"],
            duration=duration,
            path=last.get("to") or last["path"],
            name=last["name"],
            input=untagged(last.get("input")),
            outcome="running" if is_running else last["outcome"],
            error=last.get("error"),
            failed=await self.get(kinds.TRACE_FAILED, key) is not None,
            spans=spans + len(unfinished),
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
        if _has_died(opening):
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
            gone = {
                SUMMARY: value[SUMMARY],
                "lost": "it has passed its retention, or was not written",
            }
            span[field] = kinds.parse(found[0]) if found else gone


def _has_died(process: Json) -> bool:
    """Whether the process with this `host` and `pid` ran on this machine and no longer exists."""
    try:
        # On Windows, `os.kill` would end the process.
        if os.name == "posix" and process["host"] == socket.gethostname():
            os.kill(process["pid"], 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False
