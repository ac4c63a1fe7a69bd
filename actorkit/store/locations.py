"""Chooses the store for a path or a URL."""

import os

from .interface import Store
from .postgres import PostgresStore
from .postgres_url import is_postgres_url
from .sqlite import SQLiteStore


def store_at(location: str | os.PathLike[str] | Store) -> Store:
    if isinstance(location, Store):
        return location
    if not isinstance(location, str | os.PathLike):
        raise TypeError(
            f"store takes a path, a URL or a Store such as MemoryStore(), not {location!r}"
        )
    return PostgresStore(str(location)) if is_postgres_url(location) else SQLiteStore(location)
