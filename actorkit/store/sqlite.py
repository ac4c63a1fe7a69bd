"""`SQLiteStore`. This module imports aiosqlite only when a store is opened."""

from __future__ import annotations

import os
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from supervisors.utils import check_choice, check_seconds

from .interface import Reader, Store, StoreClient, StoreSession

if TYPE_CHECKING:
    from .sqlite_file import Purpose
    from .sqlite_session import SQLiteSession


class SQLiteStore(Store):
    """A store in one SQLite file.

    Passing a path as `open_system(store="agents.db")` creates one with the defaults.

    Only one system can have the file open at a time, but other processes may read it and leave
    requests. Keep the file on a local disk. While the store is open, files whose names end in
    `-wal`, `-shm` and `-lock` lie beside it. Do not delete them.

    Args:
        path: The file. A system creates it if it does not exist, but its folder must exist.
        synchronous: With `"NORMAL"`, every commit survives a killed process, but the last few
            commits may not survive a power cut. With `"FULL"`, they survive both.
        timeout: How many seconds a write waits while another process is writing.

    Raises:
        ValueError: The path is empty, a URL or `":memory:"`, or an option is out of range.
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
        # The path is resolved, so that every name of the file leads to the same lock.
        self._path = Path(path).expanduser().resolve()
        self._synchronous = synchronous
        self._timeout = min(timeout, 1e6)  # SQLite counts milliseconds in 32 bits.

    def __repr__(self) -> str:
        return f"SQLiteStore({str(self._path)!r})"

    def _own(self) -> AbstractAsyncContextManager[StoreSession]:
        return self._open("own")

    def _visit(self) -> AbstractAsyncContextManager[StoreClient]:
        return self._open("visit")

    def _read(self) -> AbstractAsyncContextManager[Reader]:
        return self._open("read")

    def _open(self, purpose: Purpose) -> AbstractAsyncContextManager[SQLiteSession]:
        from .sqlite_file import open_file

        return open_file(self._path, self._synchronous, self._timeout, purpose)
