import os

from ..core.store import Store
from .postgres import SCHEMES, PostgresStore
from .sqlite import SQLiteStore

Place = str | os.PathLike[str] | Store


def store_at(place: Place) -> Store:
    if isinstance(place, Store):
        return place
    if not isinstance(place, str | os.PathLike):
        raise TypeError(
            f"store takes a path, a URL or a Store such as MemoryStore(), not {place!r}"
        )
    is_url = isinstance(place, str) and place.startswith(SCHEMES)
    return PostgresStore(str(place)) if is_url else SQLiteStore(place)
