"""Detects a connection pooler that shares server connections between its clients.

The store's advisory lock, search path and prepared statements belong to one server connection.
Behind such a pooler they would be lost, or would leak to the pooler's other clients.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import AsyncExitStack, suppress
from typing import Any

import asyncpg

from .postgres_url import InvalidSetting

_ROUNDS = 4


async def check_pool_mode(arguments: Mapping[str, Any]) -> None:
    """Raise `InvalidSetting` unless each client keeps a server process of its own.

    An idle pooler either gives two clients the same process, or rotates its processes so that
    one client gets two in a row. Asking twice on each of two connections reveals both cases.
    """
    # The check must leave nothing on a shared connection, not even a prepared statement.
    timeout = arguments["timeout"]
    arguments = {**arguments, "statement_cache_size": 0, "command_timeout": timeout}
    async with AsyncExitStack() as stack:

        async def connect() -> asyncpg.Connection[asyncpg.Record]:
            connection: asyncpg.Connection[asyncpg.Record] = await asyncpg.connect(**arguments)
            stack.push_async_callback(_close, connection)
            return connection

        first = await connect()
        # A pooler makes up the process id that it announces, so this is a direct connection.
        if await _process_of(first) == first.get_server_pid():
            return
        try:
            clients = first, await connect()
            processes: tuple[set[int], set[int]] = set(), set()
            for index in (0, 0, 1, 1) * _ROUNDS:
                processes[index].add(await _process_of(clients[index]))
        except TimeoutError:
            raise InvalidSetting(
                "its connection pooler has no free server connection: raise the pool's size"
            ) from None
    if any(len(own) > 1 for own in processes) or processes[0] == processes[1]:
        raise InvalidSetting(
            "its connection pooler is in transaction or statement mode, in which actorkit cannot"
            " hold its lock on the store: use session mode (pool_mode = session), or connect to"
            " the database directly"
        )


async def _process_of(connection: asyncpg.Connection[asyncpg.Record]) -> int:
    return int(await connection.fetchval("SELECT pg_backend_pid()"))


async def _close(connection: asyncpg.Connection[asyncpg.Record]) -> None:
    with suppress(OSError):  # After a timeout, asyncpg aborts the connection and raises.
        await connection.close(timeout=1)
