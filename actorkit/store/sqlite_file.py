"""Opening a SQLite file: it is checked, locked and migrated, in that order."""

from __future__ import annotations

import os
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import aiosqlite
import anyio

from ..base import StoreError
from . import locks, schema
from .bridge import open_bridge
from .interface import already_open
from .sqlite_session import SQLiteSession

# Checking every page takes time in proportion to the file. In a larger one, damage is found by
# the read that meets it.
_LARGEST_CHECKED = 8 * 2**20
_SETTINGS = """
PRAGMA journal_mode = WAL;
PRAGMA temp_store = MEMORY;
PRAGMA wal_autocheckpoint = 500;
PRAGMA journal_size_limit = 2500000;
"""


@asynccontextmanager
async def open_file(
    path: Path, synchronous: str, timeout: float, purpose: str
) -> AsyncIterator[SQLiteSession]:
    async with open_bridge() as bridge:
        session = SQLiteSession(path, bridge, timeout)
        opener = _Opener(path, session, synchronous, timeout)
        try:
            with anyio.CancelScope(shield=True):
                await opener.open(purpose)
            yield session
        finally:
            with anyio.CancelScope(shield=True):
                await opener.connections.aclose()


def _check_place(path: Path, purpose: str) -> None:
    if not path.parent.is_dir():
        raise StoreError(f"{path}: there is no folder {path.parent}; create it first")
    if path.exists() and not path.is_file():
        raise StoreError(f"{path} is not a file: give the store's file a name of its own")
    if purpose != "own" and not path.exists():
        raise StoreError(f"there is no store at {path}")
    for place in () if purpose == "read" else filter(Path.exists, (path, path.parent)):
        # The mode counts too, because root may write anywhere.
        if not (os.access(place, os.W_OK) and place.stat().st_mode & 0o222):
            raise StoreError(f"{place} is read-only: a store must write to its file and beside it")


class _Opener:
    def __init__(self, path: Path, session: SQLiteSession, synchronous: str, timeout: float):
        self.connections = AsyncExitStack()
        self._path, self._session = path, session
        self._synchronous, self._timeout = synchronous, timeout
        self._lock_path = path.with_name(f"{path.name}-lock")

    async def open(self, purpose: str) -> None:
        try:
            _check_place(self._path, purpose)
            ways = {"own": self._own, "copy": self._copy, "visit": self._visit, "read": self._read}
            await ways[purpose]()
        except OSError as error:
            raise StoreError(f"{self._path} cannot be opened: {error}") from error

    async def _own(self) -> None:
        async with AsyncExitStack() as looking:
            found = await self._look(looking, thorough=True)
            await self._lock(found)
        await self._connect_writer()
        await self._session.run(_migrate(self._session.writer, self._path))
        # Closed before the writer, which then folds the log into the file.
        self._session.reader = await self._connect(self.connections, "ro")
        self.connections.enter_context(locks.keeping_the_log(self._path))

    async def _copy(self) -> None:
        """Lock the file but do not migrate it, so that an older version can still open it."""
        await self._look_as_a_guest(self.connections, thorough=True)
        await self._lock(len(schema.MIGRATIONS))

    async def _read(self) -> None:
        await self._look_as_a_guest(self.connections)

    async def _look_as_a_guest(self, stack: AsyncExitStack, thorough: bool = False) -> None:
        """All formats so far have the same tables, so an old file needs no migration for this."""
        if not await self._look(stack, thorough):
            raise StoreError(f"{self._path} is empty: open it with open_system first")

    async def _visit(self) -> None:
        async with AsyncExitStack() as looking:
            await self._look_as_a_guest(looking)
        await self._connect_writer()
        self._session.reader = self._session.writer

    async def _look(self, stack: AsyncExitStack, thorough: bool) -> int:
        """The file's format, 0 if it is new. A read-only connection leaves it untouched."""
        path, session = self._path, self._session
        size, mode = self._way_to_look()
        if not size:
            return 0
        session.reader = await self._connect(stack, mode)
        ((mark, version, tables),) = await session.select(
            "SELECT *, (SELECT count(*) FROM sqlite_master)"
            " FROM pragma_application_id, pragma_user_version"
        )
        # SQLite takes a file of one byte for an empty one.
        if size == 1 or (mark != schema.APPLICATION_ID and (mark or version or tables)):
            raise StoreError(f"{path} is not an actorkit store: choose another file")
        _check_version(path, version)
        if thorough and size <= _LARGEST_CHECKED:
            ((verdict,),) = await session.select("PRAGMA quick_check(1)")
            if verdict != "ok":
                raise StoreError(f"{path} is corrupt: {verdict.splitlines()[-1]}")
        return int(version)

    def _way_to_look(self) -> tuple[int, str]:
        """The file's size, and a mode that leaves nothing beside somebody else's file."""
        size = self._path.stat().st_size if self._path.exists() else 0
        if self._lock_path.exists() and os.access(self._path.parent, os.W_OK):
            # A kill in its first transaction leaves one to roll back.
            return size, "rw" if Path(f"{self._path}-journal").exists() else "ro"
        return size, "ro" if Path(f"{self._path}-wal").exists() else "ro&immutable=1"

    async def _lock(self, version: int) -> None:
        if self.connections.enter_context(locks.exclusively(self._lock_path)):
            return
        if not version:
            raise StoreError(f"{self._path} is already open in a system that is just starting")
        raise await already_open(str(self._path), self._session)

    async def _connect_writer(self) -> None:
        writer = self._session.writer = await self._connect(self.connections, "rwc")
        settings = f"{_SETTINGS} PRAGMA synchronous = {self._synchronous};"
        await self._session.run(_execute(writer, settings))

    async def _connect(self, stack: AsyncExitStack, mode: str) -> aiosqlite.Connection:
        async def connect() -> aiosqlite.Connection:
            return await aiosqlite.connect(
                f"{self._path.as_uri()}?mode={mode}",
                uri=True,
                isolation_level=None,
                timeout=self._timeout,
            )

        connection = await self._session.run(connect())
        stack.push_async_callback(lambda: self._session.run(connection.close()))
        return connection


def _check_version(path: Path, version: int) -> None:
    if version > len(schema.MIGRATIONS):
        raise StoreError(
            f"{path} has format {version}, from a newer actorkit; this one reads up to"
            f" {len(schema.MIGRATIONS)}: upgrade actorkit"
        )


async def _execute(connection: aiosqlite.Connection, script: str) -> None:
    await (await connection.executescript(script)).close()


async def _migrate(writer: aiosqlite.Connection, path: Path) -> None:
    """If this fails, closing the connection rolls it back."""
    ((version,),) = await writer.execute_fetchall("PRAGMA user_version")
    _check_version(path, version)
    if version < len(schema.MIGRATIONS):
        steps = [statement for step in schema.MIGRATIONS[version:] for statement in step]
        steps += [f"PRAGMA application_id = {schema.APPLICATION_ID}"]
        steps += [f"PRAGMA user_version = {len(schema.MIGRATIONS)}"]
        await _execute(writer, ";".join(["BEGIN IMMEDIATE", *steps, "COMMIT"]))
    await _execute(writer, schema.CHANGES)
