from __future__ import annotations

import re
from contextlib import AbstractAsyncContextManager
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from ..core.extras import needs_extra
from ..core.store import Session, Store, Visit

if TYPE_CHECKING:
    from .postgres_session import PostgresSession

SCHEMES = ("postgresql://", "postgres://")


class PostgresStore(Store):
    """A store in a schema of a PostgreSQL database. Its URL alone is short for this.

    The `options`, such as `password` and `ssl`, are those of `asyncpg.connect`.
    """

    def __init__(self, url: str, *, schema: str = "actorkit", **options: Any) -> None:
        if not (isinstance(url, str) and url.startswith(SCHEMES)):
            raise ValueError("a PostgreSQL store's URL begins with postgresql://")
        if not (isinstance(schema, str) and re.fullmatch(r"[a-z_][a-z0-9_]{0,62}", schema)):
            raise ValueError(
                f"a schema's name has lower-case letters, digits and _, not {schema!r}"
            )
        self._url, self._schema, self._options = url, schema, options
        self._title = f"PostgreSQL at {address_of(url)}"

    def __repr__(self) -> str:
        return f"<PostgresStore {address_of(self._url)}, schema {self._schema}>"

    def _own(self) -> AbstractAsyncContextManager[Session]:
        return self._open("own")

    def _share(self) -> AbstractAsyncContextManager[Session]:
        return self._open("share")

    def _visit(self) -> AbstractAsyncContextManager[Visit]:
        return self._open("visit")

    def _open(self, purpose: str) -> AbstractAsyncContextManager[PostgresSession]:
        with needs_extra("postgres", "A PostgreSQL store"):
            from .postgres_session import open_session

        return open_session(self, purpose)


def address_of(url: str) -> str:
    """Without its credentials and its query, which may hold more."""
    try:
        parts = urlsplit(url)
        if "@" not in parts.path + parts.query + parts.fragment:  # A password that is not quoted.
            return parts.netloc.rpartition("@")[2] + parts.path
    except ValueError:
        pass
    return "an address that is not shown"
