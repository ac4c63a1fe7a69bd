import os

from .interface import Store
from .postgres import PostgresStore
from .postgres_url import is_postgres_url
from .sqlite import SQLiteStore

Place = str | os.PathLike[str] | Store


def store_at(place: Place) -> Store:
    if isinstance(place, Store):
        return place
    if not isinstance(place, str | os.PathLike):
        raise TypeError(
            f"store takes a path, a URL or a Store such as MemoryStore(), not {place!r}"
        )
    return PostgresStore(str(place)) if is_postgres_url(place) else SQLiteStore(place)
