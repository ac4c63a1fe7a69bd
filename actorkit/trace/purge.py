"""Removes a purged person, the `Subject`, from the stored trace.

A run that involves the subject is removed completely, because the spans of other actors in the run
also contain the person's text.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection
from contextlib import suppress

import attrs

from ..codec import Json, dumps
from ..durable import PAGE_SIZE, Purger, Storage, Subject, update_records
from ..store import Change, Conflict, Delete, Expect, Record, delete_one, kinds, reading
from . import keys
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
        buckets: defaultdict[str, set[str]] = defaultdict(set)
        for run in runs:
            buckets[keys.bucket_of(run)].add(run)
        for bucket, own in buckets.items():
            await self._delete_from_bucket(bucket, own)

    async def _delete_from_bucket(self, bucket: str, runs: Collection[str]) -> None:
        """Delete the runs in one transaction.

        A run is found only through the subject's spans. If those spans were deleted first and the
        process died, no later purge could find the rest of the run.
        """
        changes: list[Change] = []
        for key in map(keys.key_of_run, runs):
            changes += [Delete(kinds.TRACE, kind, *keys.range_below(key)) for kind in _KEYED_BY_RUN]
            changes.append(delete_one(kinds.TRACE, kinds.TRACE_FAILED, key))
        session = self._storage.session
        while True:
            roots: list[Change] = []
            for record in await session.read(
                kinds.TRACE, [kinds.TRACE_ROOTS], *keys.range_below(bucket)
            ):
                edited = _edited(
                    record, lambda spans: [it for it in spans if it["run"] not in runs]
                )
                roots += [Expect(*record[:4]), *edited] if edited else []
            with suppress(Conflict):
                return await self._storage.writer.write([*roots, *changes]).wait()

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
