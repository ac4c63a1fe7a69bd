"""`PostgresStore`. This module imports asyncpg only when a store is opened."""

from __future__ import annotations

import re
from contextlib import AbstractAsyncContextManager, suppress
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..base import needs_extra
from .interface import Store, StoreClient, StoreSession
from .postgres_url import is_postgres_url

if TYPE_CHECKING:
    from .postgres_session import PostgresSession, Purpose


class PostgresStore(Store):
    """A store in one schema of a PostgreSQL database.

    Passing a PostgreSQL URL as `open_system(store=...)` creates one with the defaults.
    Opening the store needs the `postgres` extra.

    The store serves one system at a time, or all the nodes of one cluster. Each system uses up to
    seven connections. If the server becomes unavailable, reads and writes wait until it is back.

    Args:
        url: Begins with `postgresql://` or `postgres://`. A driver's name, as in
            `postgresql+asyncpg://`, is ignored. With `channel_binding=require`, which asyncpg does
            not support, the server's certificate and host name are verified instead. A
            connection pooler at this address must be in session mode.
        schema: The schema that holds the tables. It is created if it does not exist.
        **options: Arguments of `asyncpg.connect`, such as `password` and `ssl`.

    Raises:
        ValueError: The URL is not a PostgreSQL URL, or the schema's name is invalid.
    """

    def __init__(self, url: str, *, schema: str = "actorkit", **options: Any) -> None:
        if not is_postgres_url(url):
            raise ValueError("a PostgreSQL store's URL begins with postgresql://")
        if not (isinstance(schema, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema)):
            raise ValueError(
                f"a schema's name has lower-case letters, digits and _, not {schema!r}"
            )
        self._url, self._schema, self._options = url, schema, options
        self._title = f"PostgreSQL at {address_of(url)}"

    def __repr__(self) -> str:
        return f"<PostgresStore {address_of(self._url)}, schema {self._schema}>"

    def _own(self) -> AbstractAsyncContextManager[StoreSession]:
        return self._open("own")

    def _share(self) -> AbstractAsyncContextManager[StoreSession]:
        return self._open("share")

    def _visit(self) -> AbstractAsyncContextManager[StoreClient]:
        return self._open("visit")

    def _open(self, purpose: Purpose) -> AbstractAsyncContextManager[PostgresSession]:
        with needs_extra("postgres", "A PostgreSQL store"):
            from .postgres_session import open_session

        return open_session(self, purpose)


def address_of(url: str) -> str:
    """The part of a URL that is safe to show: no credentials, and no query, which may hold some."""
    with suppress(ValueError):
        parts = urlsplit(url)
        # An @ after the host means that a password was not quoted, and so was parsed as a path.
        if "@" not in parts.path + parts.query + parts.fragment:
            return parts.netloc.rpartition("@")[2] + parts.path
    return "an address that is not shown"
