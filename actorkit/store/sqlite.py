from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Literal

from supervisors.policy import check_choice, check_seconds

from ..core.store import Session, Store, Visit


class SQLiteStore(Store):
    """A store in one file. `open_system(store="agents.db")` is short for this with its defaults.

    With `synchronous="NORMAL"` a commit survives a kill, but the last few may not survive a power
    cut. A write waits for up to `timeout` seconds while another process is writing.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        synchronous: Literal["FULL", "NORMAL"] = "FULL",
        timeout: float = 10,
    ) -> None:
        if os.fspath(path) in ("", ":memory:") or "://" in os.fspath(path):
            raise ValueError(
                "a SQLite store takes the path of a file, not a URL, ':memory:' or nothing;"
                " for one in memory, pass MemoryStore()"
            )
        check_choice("SQLiteStore: synchronous", synchronous, ("FULL", "NORMAL"))
        check_seconds("SQLiteStore: timeout", timeout, zero=True)
        # Resolved, so that every name of the file leads to the same lock.
        self._path = Path(path).expanduser().resolve()
        self._synchronous = synchronous
        self._timeout = min(timeout, 1e6)  # SQLite counts milliseconds in 32 bits.

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    @asynccontextmanager
    async def _own(self) -> AsyncIterator[Session]:
        from .sqlite_file import open_file

        async with open_file(self._path, self._synchronous, self._timeout, own=True) as session:
            yield session

    @asynccontextmanager
    async def _visit(self) -> AsyncIterator[Visit]:
        from .sqlite_file import open_file

        async with open_file(self._path, self._synchronous, self._timeout, own=False) as session:
            yield session
