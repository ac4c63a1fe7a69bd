"""Searches the trace for runs, newest first.

The index (see search_index.py) rules out most groups. The records of the other groups are read and
checked. Runs that were recorded before the index existed are all read, so they take longer.
"""

from __future__ import annotations

import math
import re
import time
from collections import defaultdict
from itertools import groupby
from typing import NamedTuple, Protocol

import attrs

from ..base import StoreError
from ..store import LAST_KEY, Record, kinds
from . import keys
from .query import RunQuery
from .search_conditions import SpanCondition, conditions_of
from .search_index import INCOMPLETE, TIMES, group_of_part
from .spans import SpanFields

_RECORDS_AT_ONCE = 100
_PARTS_AT_ONCE = 200
_MIN_BYTES = 1_000_000
"""A search reads this much before it stops inside a run, so that it always makes progress."""
_KINDS = (kinds.TRACE_SPANS, kinds.TRACE_OPEN, kinds.TRACE_VALUE)
_BOOKMARK = re.compile(r"([0-2])\.([0-9]{1,2})\.([!-~]{0,200})")


class SearchableRecords(Protocol):
    """The part of `TraceRecords` that a search uses."""

    async def read(
        self, kind: str, first: str, last: str, *, limit: int | None = None, backwards: bool = False
    ) -> list[Record]: ...

    def spans_in(self, records: list[Record]) -> list[SpanFields]: ...


class RunPosition(NamedTuple):
    """A place in the order of runs. Newer runs have higher positions.

    The keys of one system's runs are in order already, so `time` is 0. The nodes of a cluster
    number their runs separately, so there `time` is when the run began.
    """

    time: float
    key: str


NEWEST = RunPosition(math.inf, LAST_KEY)


class Bookmark(NamedTuple):
    """How far a search has read one run, so that a later search can continue inside that run."""

    kind: int
    """An index in `_KINDS`."""
    met: int
    """A bit for each condition that the run has met so far."""
    below: str
    """The records that are left have a smaller key. The key of the run is left out."""

    def to_text(self) -> str:
        return f"{self.kind}.{self.met}.{self.below}"

    @classmethod
    def from_text(cls, text: str) -> Bookmark:
        """Raise `ValueError` if `to_text` cannot have returned the text."""
        if not (match := _BOOKMARK.fullmatch(text)):
            raise ValueError("invalid bookmark")
        return cls(int(match[1]), int(match[2]), match[3])


class Found(NamedTuple):
    runs: list[list[SpanFields]]
    """The root spans of each run: one for each attempt."""
    stopped_at: RunPosition | None = None
    """If the time ran out, the position below which the search must continue."""
    searched_back_to: float | None = None
    bookmark: Bookmark | None = None
    """If this is set, the run at `stopped_at` has been read only in part."""


@attrs.define
class _Group:
    key: str
    is_indexed: bool = False
    first: float = math.inf
    last: float = -math.inf
    has_failed: bool = False


class _RecordsOfRuns:
    """Reads the records of one kind backwards. One page usually serves many runs."""

    def __init__(self, records: SearchableRecords, kind: str, first_run: str) -> None:
        self._records, self._kind, self._first_run = records, kind, first_run
        self._page: dict[str, list[Record]] = {}
        self._lowest = self._highest = ""

    def has_records_below(self, key: str) -> bool:
        return self._lowest < key <= self._highest

    async def read_below(self, key: str) -> int:
        """Replace the page, and return its size in bytes."""
        page = await self._records.read(
            self._kind, self._first_run, key, limit=_RECORDS_AT_ONCE, backwards=True
        )
        self._page = {run: list(own) for run, own in groupby(page, _run_of_record)}
        self._lowest = page[-1].key if len(page) == _RECORDS_AT_ONCE else self._first_run
        self._highest = key
        return sum(len(record.data) for record in page)

    def of_run(self, run: str, below: str) -> tuple[list[Record], str | None]:
        """Return the run's records in the page, and the key below which the run may have more."""
        records = [it for it in self._page.get(run, ()) if it.key < below]
        return records, self._lowest if self._lowest > run else None


class _Candidate(NamedTuple):
    """A run that fits the query, if its spans meet the conditions."""

    position: RunPosition
    roots: list[SpanFields]
    in_roots: list[SpanCondition]
    """The conditions that the roots may meet."""
    readers: list[_RecordsOfRuns]
    """A reader for each of `_KINDS`. The runs of a group share them."""


class RunSearch:
    """One search. Call `load` first."""

    def __init__(self, records: SearchableRecords, query: RunQuery, is_cluster: bool) -> None:
        self._records, self._query, self._is_cluster = records, query, is_cluster
        self._conditions = conditions_of(query)
        self._since = -math.inf if query.since is None else query.since
        self._until = math.inf if query.until is None else query.until
        self._began, self._bytes_read = time.monotonic(), 0
        self._groups: list[_Group] = []
        """The groups that are left to search and are not below `_oldest_indexed`, oldest first."""
        self._oldest_indexed = LAST_KEY
        self._unindexed_below = LAST_KEY
        self._verdicts: dict[tuple[str, str], bool] = {}
        """Whether a section of the index allows a group to fit, by the section and the group."""
        self._earliest_seen: float | None = None

    async def load(self) -> None:
        """Read the times of the groups, unless the order of the keys is all that is needed."""
        if not self._is_cluster and attrs.evolve(self._query, failed=False) == RunQuery():
            return
        groups: dict[str, _Group] = {}
        for record in await self._records.read(kinds.TRACE_INDEX, *keys.range_below(TIMES)):
            is_own, first, last, has_failed = kinds.parse(record)
            key = group_of_part(record)
            group = groups.get(key) or groups.setdefault(key, _Group(key))
            group.is_indexed |= is_own
            group.has_failed |= has_failed
            if first is not None:
                group.first, group.last = min(group.first, first), max(group.last, last)
        indexed = (group.key for group in groups.values() if group.is_indexed)
        self._oldest_indexed = self._unindexed_below = min(indexed, default=LAST_KEY)
        wanted = (
            group
            for group in groups.values()
            if group.key >= self._oldest_indexed
            and max(group.first, self._since) <= min(group.last, self._until)
            and (group.has_failed or not self._query.failed)
        )
        self._groups = sorted(wanted, key=self._top_of)

    def is_ordered_by_time(self, key: str) -> bool:
        """Whether the position of the run or group with this key has a time."""
        return self._is_cluster and key >= self._oldest_indexed

    async def find(
        self, count: int, before: RunPosition, bookmark: Bookmark | None, seconds: float
    ) -> Found:
        """Return the newest `count` runs below `before`, or fewer if that takes over `seconds`.

        With a `bookmark`, the search begins inside the run at `before`.
        """
        bookmarks = {before.key: bookmark}
        if bookmark is not None:
            before = RunPosition(before.time, f"{before.key}\x01")
        deadline, has_searched = self._began + seconds, False
        found: list[list[SpanFields]] = []
        candidates: list[_Candidate] = []
        group = await self._next_group(before)
        while len(found) < count and (candidates or group):
            # The times of a cluster's groups overlap, so a group may precede some candidates.
            if group and not (candidates and candidates[-1].position >= self._top_of(group)):
                top = self._top_of(group)
                if has_searched and top < before and time.monotonic() > deadline:
                    return Found(found, top, top.time or self._earliest_seen)
                if not group.is_indexed or await self._index_allows(group.key):
                    candidates += await self._candidates_in(group.key, before)
                    candidates.sort(key=lambda it: it.position)
                if group.first < math.inf:
                    self._earliest_seen = group.first
                group, has_searched = await self._next_group(before), True
                continue
            run = candidates.pop()
            fits = await self._check(run, bookmarks.get(run.position.key), deadline)
            if isinstance(fits, Bookmark):
                return Found(found, run.position, run.roots[0]["start"], fits)
            if fits:
                found.append(run.roots)
        return Found(found)

    def _position(self, key: str, start: float) -> RunPosition:
        return RunPosition(start if self.is_ordered_by_time(key) else 0, key)

    def _top_of(self, group: _Group) -> RunPosition:
        """Return a position that is above all the group's runs."""
        return self._position(keys.key_after_group(group.key), group.last)

    async def _next_group(self, before: RunPosition) -> _Group | None:
        while self._groups:
            group = self._groups.pop()
            if self._position(keys.first_key_of_group(group.key), group.first) < before:
                return group
        kind = kinds.TRACE_FAILED if self._query.failed else kinds.TRACE_ROOTS
        last = self._unindexed_below
        if not before.time:
            last = min(last, keys.key_before(before.key))
        if not (newest := await self._records.read(kind, "", last, limit=1, backwards=True)):
            return None
        key = newest[0].key.partition("/")[0]
        if not key.rpartition("-")[2].isdecimal():
            raise StoreError(f"the store is corrupt: {key!r:.100} is not the key of a run")
        self._unindexed_below = (
            keys.group_of_key(key) if self._query.failed else keys.group_of_bucket(key)
        )
        return _Group(self._unindexed_below)

    async def _index_allows(self, group: str) -> bool:
        for section in sorted({condition.section for condition in self._conditions}):
            if (section, group) not in self._verdicts:
                await self._read_verdicts(section, group)
            if not self._verdicts.get((section, group), True):
                return False
        return True

    async def _read_verdicts(self, section: str, newest: str) -> None:
        """Judge the group `newest` by a section of the index, and some groups before it too."""
        read, (first, last) = self._records.read, keys.range_below(f"{section}/{newest}")
        page = await read(
            kinds.TRACE_INDEX, f"{section}/", last, limit=_PARTS_AT_ONCE, backwards=True
        )
        groups = {key: list(parts) for key, parts in groupby(page, group_of_part)}
        if len(page) == _PARTS_AT_ONCE:
            groups.popitem()  # The limit may have cut off some parts of the last group.
            groups = groups or {newest: await read(kinds.TRACE_INDEX, first, last)}
        conditions = [it for it in self._conditions if it.section == section]
        for key, records in groups.items():
            is_incomplete = any(record.key.endswith(INCOMPLETE) for record in records)
            parts = list(map(kinds.parse, records))
            self._verdicts[section, key] = is_incomplete or all(
                any(map(condition.may_be_in_part, parts)) for condition in conditions
            )

    async def _candidates_in(self, group: str, before: RunPosition) -> list[_Candidate]:
        records, runs = await self._roots_in(group)
        if not runs:
            return []
        self._earliest_seen = min(roots[0]["start"] for roots in runs.values())
        in_roots = [
            condition
            for condition in self._conditions
            if any(condition.may_be_in_record(record.data) for record in records)
        ]
        readers = [_RecordsOfRuns(self._records, kind, min(runs)) for kind in _KINDS]
        return [
            _Candidate(position, roots, in_roots, readers)
            for key, roots in runs.items()
            if (position := self._position(key, roots[0]["start"])) < before
            and self._since <= roots[0]["start"] <= self._until
        ]

    async def _roots_in(self, group: str) -> tuple[list[Record], dict[str, list[SpanFields]]]:
        """Return the group's records of roots, and the roots of each wanted run by its key."""
        first, last = keys.range_of_group(group)
        failed = None
        if self._query.failed:
            marks = await self._records.read(kinds.TRACE_FAILED, first, last)
            if not (failed := [kinds.parse(mark) for mark in marks]):
                return [], {}
            first, last = keys.bucket_of(failed[0]), keys.range_below(keys.bucket_of(failed[-1]))[1]
        records = await self._records.read(kinds.TRACE_ROOTS, first, last)
        runs: defaultdict[str, list[SpanFields]] = defaultdict(list)
        for span in sorted(self._records.spans_in(records), key=lambda each: each["start"]):
            runs[span["run"]].append(span)
        return records, {keys.key_of_run(id): runs[id] for id in failed or runs if id in runs}

    async def _check(
        self, run: _Candidate, start: Bookmark | None, deadline: float
    ) -> bool | Bookmark:
        """Return whether the run meets all the conditions, or a bookmark if the time runs out."""
        key, start = run.position.key, start or Bookmark(0, 0, "")
        unmet = [
            it
            for bit, it in enumerate(self._conditions)
            if not (start.met >> bit & 1)
            and not (it in run.in_roots and any(map(it.is_met_by, run.roots)))
        ]
        first, last = keys.range_below(key)
        for kind in range(start.kind, len(_KINDS)):
            if _KINDS[kind] == kinds.TRACE_VALUE and any(it.phrase is None for it in unmet):
                break
            reader = run.readers[kind]
            below: str | None = first + start.below if start.below and kind == start.kind else last
            while unmet and below is not None:
                if not reader.has_records_below(below):
                    if self._bytes_read >= _MIN_BYTES and time.monotonic() > deadline:
                        met = (1 << at for at, it in enumerate(self._conditions) if it not in unmet)
                        return Bookmark(
                            kind, sum(met), "" if below == last else below[len(first) :]
                        )
                    self._bytes_read += await reader.read_below(below)
                records, below = reader.of_run(key, below)
                unmet = [it for it in unmet if not any(map(it.is_met_in, records))]
        return not unmet


def _run_of_record(record: Record) -> str:
    return record.key.partition("/")[0]
