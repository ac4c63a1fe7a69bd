"""Opening a PostgreSQL store, and its queries."""

from __future__ import annotations

import itertools
import math
from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any
from uuid import uuid4

import anyio

from ..core.errors import StoreError
from ..core.store import (
    LAST_KEY,
    MOST_REQUESTS,
    Change,
    Record,
    Request,
    already_open,
    inbox_is_full,
)
from . import postgres_schema as schema
from .bridge import open_bridge
from .postgres_link import Link

if TYPE_CHECKING:
    from .postgres import PostgresStore

_POLL = 0.2
_MARK = "actorkit format "


@asynccontextmanager
async def open_session(store: PostgresStore, purpose: str) -> AsyncIterator[PostgresSession]:
    async with open_bridge() as bridge:
        session = PostgresSession(link := Link(store, bridge))
        try:
            with anyio.CancelScope(shield=True):
                await link.open()
            await link.run(partial(_prepare, store, purpose != "visit"))
            if purpose != "visit" and not await link.lock(shared=purpose == "share"):
                raise await already_open(store._title, session)
            link.wait_for(0 if purpose == "visit" else math.inf)
            yield session
        finally:
            with anyio.CancelScope(shield=True):
                await link.close()


async def _prepare(store: PostgresStore, may_migrate: bool, connection: Any) -> None:
    name, title, newest = (
        store._schema,
        f"{store._title}, schema {store._schema},",
        len(schema.MIGRATIONS),
    )
    async with connection.transaction():
        await connection.execute("SELECT pg_advisory_xact_lock(hashtext('actorkit schema'))")
        found = await connection.fetchrow(
            "SELECT obj_description(oid, 'pg_namespace'),"
            " EXISTS (SELECT FROM pg_class WHERE relnamespace = pg_namespace.oid)"
            " FROM pg_namespace WHERE nspname = $1",
            name,
        )
        mark, has_tables = found or ("", False)
        is_ours = (mark or "").startswith(_MARK)
        if has_tables and not is_ours:
            raise StoreError(f"{title} is not an actorkit store: choose another schema")
        if (version := int(mark.removeprefix(_MARK)) if is_ours else 0) > newest:
            raise StoreError(f"{title} has format {version}, from a newer actorkit: upgrade")
        if version < newest and not may_migrate:
            raise StoreError(f"{title} is empty or old: open it with open_system first")
        if found is None:
            await connection.execute(f'CREATE SCHEMA "{name}"')
        for number, script in enumerate(schema.MIGRATIONS[version:], version + 1):
            await connection.execute(f"{script}; COMMENT ON SCHEMA \"{name}\" IS '{_MARK}{number}'")
        if may_migrate:
            await connection.execute("DELETE FROM commits WHERE time < now() - interval '30 days'")


class PostgresSession:
    """Any number of tasks may commit at once."""

    def __init__(self, link: Link) -> None:
        self.link = link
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
        order = "kind DESC, key DESC" if backwards else "kind, key"
        # With an array of one kind, the planner would sort the whole range to find its end.
        test, given = ("= $2", kinds[0]) if len(kinds) == 1 else ("= ANY($2)", kinds)
        rows = await self.link.fetch(
            f"SELECT * FROM records WHERE owner = $1 AND kind {test} AND key BETWEEN $3 AND $4"
            f" ORDER BY {order} LIMIT $5",
            *(owner, given, first, last, limit),
        )
        return [Record(*row) for row in rows]

    async def commit(self, changes: Sequence[Change]) -> None:
        if not changes:
            return
        name, serials = lane = (
            self._lanes.pop() if self._lanes else (uuid4().hex, itertools.count(1))
        )
        try:
            values = name, next(serials), *schema.columns_of(changes)
            await self.link.fetch("SELECT apply($1, $2, $3, $4, $5, $6, $7, $8, $9)", *values)
        finally:
            self._lanes.append(lane)

    async def purge(self, now: float, limit: int) -> int:
        sql = """DELETE FROM records WHERE ctid = ANY(ARRAY(
            SELECT ctid FROM records WHERE expires <= $1 LIMIT $2 FOR UPDATE SKIP LOCKED
        )) RETURNING 1"""
        return len(await self.link.fetch(sql, now, limit))

    async def soonest(self, owner: str, limit: int) -> list[Record]:
        sql = "SELECT * FROM records WHERE owner = $1 AND due IS NOT NULL ORDER BY due LIMIT $2"
        return [Record(*row) for row in await self.link.fetch(sql, owner, limit)]

    async def requests(self, after: int) -> list[Request]:
        sql = "SELECT id, data, time FROM inbox WHERE id > $1 ORDER BY id"
        return [Request(*row) for row in await self.link.fetch(sql, after)]

    async def wait_for_requests(self, after: int) -> None:
        await anyio.sleep(_POLL)

    async def leave(self, data: str, time: float) -> None:
        async def insert(connection: Any) -> Any:
            async with connection.transaction():
                # One at a time, or a lower id could appear after a higher one has been read.
                await connection.execute("LOCK inbox IN SHARE ROW EXCLUSIVE MODE")
                return await connection.fetchval(
                    "INSERT INTO inbox (data, time) SELECT $1, $2"
                    " WHERE (SELECT count(*) FROM inbox) < $3 RETURNING id",
                    *(data, time, MOST_REQUESTS),
                )

        if await self.link.run(insert) is None:
            raise inbox_is_full(self.link.title)

    def hurry(self, seconds: float) -> None:
        self.link.wait_for(seconds)
