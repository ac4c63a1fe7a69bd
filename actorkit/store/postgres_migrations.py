"""Creates a PostgreSQL store's schema, or migrates it to the current format."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ..base import StoreError
from . import postgres_schema as schema
from .postgres_names import PREFIX_LENGTH, name_columns

if TYPE_CHECKING:
    from .postgres import PostgresStore
    from .postgres_connections import Connection

_COMMENT_PREFIX = "actorkit format "
# A migration or a copy covers the whole table, which may take longer than an ordinary query.
NO_TIMEOUT = 1e6


async def prepare_schema(store: PostgresStore, may_migrate: bool, connection: Connection) -> int:
    """Returns the schema's format, which is the newest unless migrating is forbidden."""
    name, newest = store._schema, len(schema.MIGRATIONS)
    title = f"{store._title}, schema {name},"
    async with connection.transaction():
        await connection.execute(
            "SELECT pg_advisory_xact_lock(hashtext('actorkit schema'))", timeout=NO_TIMEOUT
        )
        found = await connection.fetchrow(
            "SELECT obj_description(oid, 'pg_namespace'),"
            " EXISTS (SELECT FROM pg_class WHERE relnamespace = pg_namespace.oid)"
            " FROM pg_namespace WHERE nspname = $1",
            name,
        )
        mark, has_tables = found or ("", False)
        is_ours = (mark or "").startswith(_COMMENT_PREFIX)
        if has_tables and not is_ours:
            raise StoreError(f"{title} is not an actorkit store: choose another schema")
        if (version := int(mark.removeprefix(_COMMENT_PREFIX)) if is_ours else 0) > newest:
            raise StoreError(f"{title} has format {version}, from a newer actorkit: upgrade")
        if not may_migrate:
            if not version:
                raise StoreError(f"{title} is empty: open it with open_system first")
            return version
        if 0 < version < newest and not await connection.fetchval(
            "SELECT pg_try_advisory_xact_lock(hashtext($1))", schema.lock_name(name)
        ):
            raise StoreError(
                f"{title} has format {version}, and an older actorkit still has it open:"
                f" stop all the older nodes, so that this one can migrate it to format {newest}"
            )
        if found is None:
            await connection.execute(f'CREATE SCHEMA "{name}"')
        for number, script in enumerate(schema.MIGRATIONS[version:], version + 1):
            comment = f"COMMENT ON SCHEMA \"{name}\" IS '{_COMMENT_PREFIX}{number}'"
            await connection.execute(f"{script}; {comment}", timeout=NO_TIMEOUT)
            if number == 2:
                await _shorten_long_names(connection)
        await connection.execute("DELETE FROM commits WHERE time < now() - interval '30 days'")
    return newest


async def _shorten_long_names(connection: Connection) -> None:
    """Format 1 kept a long name in the indexed column, where format 2 would not look for it."""
    rows = connection.cursor(
        "SELECT owner, kind, key FROM records"
        " WHERE greatest(length(owner), length(kind), length(key)) > $1",
        PREFIX_LENGTH,
        timeout=NO_TIMEOUT,
    )
    async for row in rows:
        await connection.execute(
            "UPDATE records SET (owner, kind, key, long_owner, long_kind, long_key)"
            " = ($4, $5, $6, $7, $8, $9) WHERE owner = $1 AND kind = $2 AND key = $3",
            *row,
            *name_columns(*row),
        )
