"""Removes a purged person, the `Subject`, from the stored trace.

A run that involves the subject is removed completely, because the spans of other actors in the run
also contain the person's text.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

import attrs

from ..codec import Json, dumps
from ..durable import PAGE_SIZE, Purger, Storage, Subject, update_records
from ..store import Change, Conflict, Delete, Expect, Record, delete_one, kinds, reading
from . import keys
from .search_index import (
    INCOMPLETE,
    NAMES,
    TIMES,
    WORDS,
    IndexWriter,
    group_of_part,
    longest_overstay,
)
from .search_text import VALUE_FIELDS, words_of_json
from .snapshots import snapshot_without
from .spans import SpanFields
from .statistics import Statistics

_RUNS_AT_ONCE = 2000
_KEYED_BY_RUN = (
    kinds.TRACE_SPANS,
    kinds.TRACE_OPEN,
    kinds.TRACE_VALUE,
    kinds.TRACE_TOTALS,
    kinds.TRACE_FEEDBACK,
)
# `actor` is the actor for which code outside the actors has used memory. `agent` is in feedback.
_PATH_FIELDS = ("path", "to", "actor", "agent")
_TEXT_FIELDS = ("name", "error", "text", "traceback")


async def purge_trace(storage: Storage, subject: Subject) -> None:
    with reading("the trace"):
        await _TracePurge(storage, subject).run()


class _TracePurge:
    def __init__(self, storage: Storage, subject: Subject) -> None:
        self._storage, self._subject = storage, subject
        self._search_texts = [dumps(subject.path)[:-1], *map(dumps, subject.sessions)]
        """A record with none of these texts cannot be the subject's, so it is not parsed."""

    async def run(self) -> None:
        runs: set[str] = set()
        for kind in (kinds.TRACE_ROOTS, kinds.TRACE_SPANS, kinds.TRACE_OPEN):
            first = ""
            while page := await self._storage.session.read(
                kinds.TRACE, [kind], first, limit=PAGE_SIZE
            ):
                first = f"{page[-1].key}\x01"
                runs.update(run for record in page for run in self._runs_in(record))
                if len(runs) >= _RUNS_AT_ONCE:
                    await self._delete_runs(runs)
                    runs = set()
        await self._delete_runs(runs)
        for group in sorted(await self._groups_with_leftover_words()):
            await self._purge_group(group, ())
        # Records of these kinds can outlive the spans of their run.
        for kind in (kinds.TRACE_WAITING, kinds.TRACE_LETTER, kinds.TRACE_FEEDBACK):
            await self._edit(
                kind, lambda fields: None if self._belongs_to_subject(fields) else fields
            )
        await self._edit(kinds.TRACE_EVENTS, self._events_without_subject)
        await self._edit(
            kinds.TRACE_SNAPSHOT, lambda snapshot: snapshot_without(snapshot, self._subject)
        )
        await self._edit(kinds.TRACE_STATISTICS, self._statistics_without_subject)

    def _runs_in(self, record: Record) -> list[str]:
        if not any(text in record.data for text in self._search_texts):
            return []
        return [span["run"] for span in kinds.parse(record) if self._belongs_to_subject(span)]

    def _belongs_to_subject(self, fields: SpanFields) -> bool:
        is_own = any(self._subject.owns(fields.get(name)) for name in _PATH_FIELDS)
        return is_own or fields.get("session") in self._subject.sessions

    async def _delete_runs(self, runs: set[str]) -> None:
        if not runs:
            return
        # Some of the runs may still be going on in other actors.
        await self._storage.runtime.service(Purger).forget_everywhere(
            attrs.evolve(self._subject, runs=frozenset(runs))
        )
        for kind in (kinds.TRACE_WAITING, kinds.TRACE_LETTER):
            await self._edit(kind, lambda fields: None if fields.get("run") in runs else fields)
        groups: defaultdict[str, set[str]] = defaultdict(set)
        for run in runs:
            groups[keys.group_of_key(keys.key_of_run(run))].add(run)
        for group, own in groups.items():
            await self._purge_group(group, own)

    async def _groups_with_leftover_words(self) -> set[str]:
        """Return the groups whose index may describe spans of the subject that are not stored.

        Such spans have expired, or their write was lost. A part that may have outlived some of its
        spans always counts, because the part that named the subject may have expired before it.
        """
        storage, subject, groups = self._storage, self._subject, set[str]()
        soon = storage.runtime.now() + longest_overstay(storage)
        for section in (NAMES, WORDS):
            first, last = keys.range_below(section)
            while page := await storage.session.read(
                kinds.TRACE, [kinds.TRACE_INDEX], first, last, limit=PAGE_SIZE
            ):
                first = f"{page[-1].key}\x01"
                for part in (it for it in page if not it.key.endswith(INCOMPLETE)):
                    actors, sessions, _ = kinds.parse(part) if section == NAMES else ((), (), "")
                    is_named = any(map(subject.owns, actors)) or subject.sessions & {*sessions}
                    if is_named or (part.expires or 0) <= soon:
                        groups.add(group_of_part(part))
        return groups

    async def _purge_group(self, group: str, runs: Collection[str]) -> None:
        marks = await self._marks_of_an_incomplete_index(group)
        await self._delete_from_group(group, runs, marks)
        if marks:
            await self._index_again(group, marks)

    async def _delete_from_group(
        self, group: str, runs: Collection[str], marks: list[Record]
    ) -> None:
        """Delete the runs, and the names and words of their group's index, in one transaction.

        A run is found only through the subject's spans. If those spans were deleted first and the
        process died, no later purge could find the rest of the run.
        """
        changes: list[Change] = [
            Delete(kinds.TRACE, kinds.TRACE_INDEX, *keys.range_below(f"{section}/{group}"))
            for section in (NAMES, WORDS)
        ]
        changes += marks
        for key in map(keys.key_of_run, runs):
            changes += [Delete(kinds.TRACE, kind, *keys.range_below(key)) for kind in _KEYED_BY_RUN]
            changes.append(delete_one(kinds.TRACE, kinds.TRACE_FAILED, key))
        session = self._storage.session
        while True:
            roots: list[Change] = []
            for record in await session.read(
                kinds.TRACE, [kinds.TRACE_ROOTS], *keys.range_of_group(group)
            ):
                edited = _edited(
                    record, lambda spans: [it for it in spans if it["run"] not in runs]
                )
                roots += [Expect(*record[:4]), *edited] if edited else []
            with suppress(Conflict):
                return await self._storage.writer.write([*roots, *changes]).wait()

    async def _marks_of_an_incomplete_index(self, group: str) -> list[Record]:
        """Return records that make searches read the group. A group without an index needs none."""
        storage = self._storage
        times = await storage.session.read(
            kinds.TRACE, [kinds.TRACE_INDEX], *keys.range_below(f"{TIMES}/{group}")
        )
        expires = max((it.expires or 0 for it in times), default=0)
        data = dumps(storage.new_key())
        return [
            Record(
                kinds.TRACE, kinds.TRACE_INDEX, f"{it}/{group}/{INCOMPLETE}", data, None, expires
            )
            for it in ((NAMES, WORDS) if times else ())
        ]

    async def _index_again(self, group: str, marks: list[Record]) -> None:
        """Index the runs that are left in the group, and remove the marks."""
        # Records that expire at about the same time share a part, which expires with the last one.
        writers: defaultdict[float, IndexWriter] = defaultdict(lambda: IndexWriter(self._storage))
        expiries: defaultdict[float, float] = defaultdict(float)
        length, parts = longest_overstay(self._storage), dict[str, Record]()
        for kind in (kinds.TRACE_OPEN, kinds.TRACE_ROOTS, kinds.TRACE_SPANS, kinds.TRACE_VALUE):
            first, last = keys.range_of_group(group)
            while page := await self._storage.session.read(
                kinds.TRACE, [kind], first, last, limit=PAGE_SIZE
            ):
                first = f"{page[-1].key}\x01"
                for record in page:
                    expires = record.expires or 0
                    period = expires // length if 0 < length < math.inf else 0
                    expiries[period] = max(expiries[period], expires)
                    if kind != kinds.TRACE_VALUE:
                        writers[period].add_spans(group, kinds.parse(record))
                    elif record.key.endswith(VALUE_FIELDS):
                        writers[period].add_words(group, words_of_json(record.data))
                for period, writer in writers.items():
                    for key, part in writer.take_parts():
                        if not key.startswith(TIMES):
                            parts[key] = marks[0]._replace(
                                key=key, data=dumps(part), expires=expiries[period]
                            )
        # If another purge has replaced the marks, these parts may have the words of its subject.
        unchanged = (Expect(*mark[:4]) for mark in marks)
        changes: list[Change] = [*unchanged, *parts.values()]
        changes += [delete_one(*mark[:3]) for mark in marks]
        with suppress(Conflict):
            await self._storage.writer.write(changes).wait()

    def _events_without_subject(self, events: list[SpanFields]) -> list[SpanFields]:
        return [
            event
            for event in events
            if not self._belongs_to_subject(event)
            and not self._subject.is_named_in(*map(event.get, _TEXT_FIELDS))
        ]

    def _statistics_without_subject(self, sums: Json) -> Json:
        (statistics := Statistics()).merge(sums)
        return statistics.as_json() if statistics.forget(self._subject) else sums

    async def _edit(self, kind: str, edit: Callable[[Json], Json]) -> None:
        await update_records(self._storage, kinds.TRACE, kind, lambda record: _edited(record, edit))


def _edited(record: Record, edit: Callable[[Json], Json]) -> list[Change]:
    """`edit` returns the record's new content. If that is empty, the record is deleted."""
    old = kinds.parse(record)
    if (new := edit(old)) == old:
        return []
    return [record._replace(data=dumps(new)) if new else delete_one(*record[:3])]
