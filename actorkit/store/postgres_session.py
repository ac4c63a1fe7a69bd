"""Opening a PostgreSQL store, and its queries."""

from __future__ import annotations

import itertools
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Literal
from uuid import uuid4

import anyio
from anyio.lowlevel import cancel_shielded_checkpoint

from . import postgres_schema as schema
from .bridge import open_bridge
from .interface import (
    LAST_KEY,
    MOST_REQUESTS,
    Change,
    InboxRequest,
    Record,
    Rejected,
    already_open_error,
    inbox_full_error,
)
from .postgres_connections import PostgresConnections
from .postgres_migrations import prepare_schema
from .postgres_names import index_form, index_range, is_long

if TYPE_CHECKING:
    from .postgres import PostgresStore
    from .postgres_connections import Connection

Purpose = Literal["own", "share", "visit"]  # See the methods of `Store` with these names.

_POLL_SECONDS = 0.2
# The server drops the connection of a client that sends a gigabyte, which looks like an outage.
_MAX_COMMIT_BYTES = 1_000_000_000
# Converting more changes at once would stall the event loop.
_CHANGES_IN_A_CALL = 1000

_RECORD = "coalesce(long_kind, kind), coalesce(long_key, key), data, due, expires"
# The LIMIT makes the server look up each place in the index, whatever its statistics say.
_READ_EACH = f"""
SELECT found.* FROM unnest($2::text[], $3::text[]) AS place (wanted_owner, wanted_key), LATERAL (
    SELECT coalesce(long_owner, owner), {_RECORD} FROM records
    WHERE owner = wanted_owner AND kind = $1 AND key = wanted_key LIMIT 1
) AS found
"""
# Each step jumps to the next owner in the index, without reading the records in between.
_OWNERS = """
WITH RECURSIVE found AS (
    (SELECT owner, long_owner FROM records WHERE owner BETWEEN $1 AND $2 ORDER BY owner LIMIT 1)
    UNION ALL
    SELECT next.* FROM found, LATERAL (
        SELECT owner, long_owner FROM records WHERE owner > found.owner AND owner <= $2
        ORDER BY owner LIMIT 1
    ) AS next
) SELECT coalesce(long_owner, owner) FROM found WHERE coalesce(long_owner, owner) BETWEEN $3 AND $4
"""


@asynccontextmanager
async def open_session(store: PostgresStore, purpose: Purpose) -> AsyncIterator[PostgresSession]:
    async with open_bridge() as bridge:
        session = PostgresSession(link := PostgresConnections(store, bridge))
        try:
            with anyio.CancelScope(shield=True):
                await link.open()
            session.format = await link.run(partial(prepare_schema, store, purpose != "visit"))
            if purpose != "visit" and not await link.lock(shared=purpose == "share"):
                raise await already_open_error(store._title, session)
            link.limit_outage_wait(0 if purpose == "visit" else math.inf)
            yield session
        finally:
            with anyio.CancelScope(shield=True):
                await link.close()


class PostgresSession:
    """Any number of tasks may commit at once."""

    def __init__(self, link: PostgresConnections) -> None:
        self.link = link
        self.format = 0  # It can be old only in a visit, which does not migrate the store.
        # Each concurrent commit takes a lane: a name, and serial numbers. The server keeps each
        # lane's last number, and so ignores a commit that is sent again after a lost answer.
        self._lanes: list[tuple[str, Iterator[int]]] = []

    async def read(
        self,
        owner: str,
        kinds: Sequence[str],
        first: str = "",
        last: str = LAST_KEY,
        *,
        limit: int | None = None,
        backwards: bool = False,
    ) -> list[Record]:
        direction = "DESC" if backwards else "ASC"
        columns, names, bounds = _RECORD, [*map(index_form, kinds)], index_range(first, last)
        indexed_owner, whole_bounds = index_form(owner), [first, last]
        if self.format == 1:
            columns, names, bounds = "kind, key, data, due, expires", [*kinds], (first, last)
            indexed_owner = owner
        # With an array of one kind, the planner would sort the whole range to find its end.
        test, given = ("kind = $2", names[0]) if len(names) == 1 else ("kind = ANY($2)", names)
        if bounds == (first, last):
            whole_bounds = []  # A needless test would mislead the planner.
        else:
            test += " AND coalesce(long_key, key) BETWEEN $6 AND $7"

        async def select(order: str) -> list[Record]:
            rows = await self.link.fetch(
                f"SELECT {columns} FROM records WHERE owner = $1 AND {test}"
                f" AND key BETWEEN $3 AND $4 ORDER BY {order} LIMIT $5",
                *(indexed_owner, given, *bounds, limit, *whole_bounds),
            )
            return [Record(owner, *row) for row in rows]

        records = await select(f"kind {direction}, key {direction}")
        if not any(is_long(record.key) or is_long(record.kind) for record in records):
            return records
        # The index orders long names by their digests, so the limit may have cut off wrong ones.
        if len(records) == limit:
            return await select(f"1 {direction}, 2 {direction}")
        return sorted(records, key=lambda record: record[1:3], reverse=backwards)

    async def read_each(self, kind: str, places: Sequence[tuple[str, str]]) -> list[Record]:
        owners, keys = ([*map(index_form, names)] for names in zip(*places, strict=True))
        rows = await self.link.fetch(_READ_EACH, index_form(kind), owners, keys)
        return [Record(*row) for row in rows]

    async def commit(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        parts, size = [], 0
        for start in range(0, len(changes), _CHANGES_IN_A_CALL):
            if start:
                await cancel_shielded_checkpoint()
            parts.append(schema.columns_of(changes[start : start + _CHANGES_IN_A_CALL]))
            size += _size_of(parts[-1])
        if size > _MAX_COMMIT_BYTES:
            raise Rejected(f"{self.link.title}: a write of {size:,} bytes is too big")
        name, serials = lane = (
            self._lanes.pop() if self._lanes else (uuid4().hex, itertools.count(1))
        )
        try:
            calls = [(name, next(serials), *columns) for columns in parts]
            await self.link.run(partial(_apply_changes, calls))
        finally:
            self._lanes.append(lane)

    async def purge(self, now: float, limit: int) -> int:
        sql = """DELETE FROM records WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM records WHERE expires <= $1 LIMIT $2 FOR UPDATE SKIP LOCKED
        )) RETURNING 1"""
        return len(await self.link.fetch(sql, now, limit))

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        sql = f"SELECT {_RECORD} FROM records WHERE owner = $1 AND due IS NOT NULL"
        rows = await self.link.fetch(f"{sql} ORDER BY due LIMIT $2", index_form(owner), limit)
        return [Record(owner, *row) for row in rows]

    async def owners(self, first: str, last: str, limit: int) -> list[str]:
        low, high = index_range(first, last)
        rows = await self.link.fetch(f"{_OWNERS} LIMIT $5", low, high, first, last, limit)
        if len(rows) == limit and is_long(final := rows[-1][0]):
            # The limit may have cut through owners that the index orders by their digests.
            high, sql = min(high, index_range("", final)[1]), f"{_OWNERS} ORDER BY 1 LIMIT $5"
            rows = await self.link.fetch(sql, low, high, first, last, limit)
        return sorted(owner for (owner,) in rows)

    async def kinds(self, owner: str) -> list[str]:
        sql = "SELECT DISTINCT coalesce(long_kind, kind) FROM records WHERE owner = $1 ORDER BY 1"
        return [kind for (kind,) in await self.link.fetch(sql, index_form(owner))]

    async def compact(self) -> None:
        """The server's autovacuum does this. Forcing a vacuum would lock out the other nodes."""

    async def requests(self, after: int) -> list[InboxRequest]:
        sql = "SELECT id, data, time FROM inbox WHERE id > $1 ORDER BY id"
        return [InboxRequest(*row) for row in await self.link.fetch(sql, after)]

    async def wait_for_requests(self, after: int) -> None:
        await anyio.sleep(_POLL_SECONDS)

    async def put_request(self, data: str, time: float) -> None:
        async def insert(connection: Connection) -> bool:
            async with connection.transaction():
                # Without the lock, a lower id could appear after a higher id has been read.
                await connection.execute("LOCK inbox IN SHARE ROW EXCLUSIVE MODE")
                id = await connection.fetchval(
                    "INSERT INTO inbox (data, time) SELECT $1, $2"
                    " WHERE (SELECT count(*) FROM inbox) < $3 RETURNING id",
                    *(data, time, MOST_REQUESTS),
                )
                return id is not None

        if not await self.link.run(insert):
            raise inbox_full_error(self.link.title)

    def limit_outage_wait(self, seconds: float) -> None:
        self.link.limit_outage_wait(seconds)


async def _apply_changes(calls: Sequence[Sequence[object]], connection: Connection) -> None:
    """Each call has its own serial number, so the server ignores all of a repeated commit."""
    if len(calls) == 1:
        await connection.fetch(schema.APPLY_CHANGES, *calls[0])
        return
    async with connection.transaction():
        for arguments in calls:
            await connection.fetch(schema.APPLY_CHANGES, *arguments)


def _size_of(columns: Sequence[Sequence[schema.Field]]) -> int:
    texts = [it for column in columns for it in filter(None, column) if isinstance(it, str)]
    if all(map(str.isascii, texts)):
        return sum(map(len, texts))
    return sum(len(text.encode(errors="replace")) for text in texts)
