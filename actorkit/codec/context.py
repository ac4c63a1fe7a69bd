"""What the codec of one type needs to know about the whole value that is being converted."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

from ..values import Address, Version

ENTRIES_KEY = "$entries"


class Host(Protocol):
    """The system whose values are converted."""

    def has_secret(self, json_text: str) -> bool: ...

    def owns(self, address: Address) -> bool: ...

    def address_of(self, path: str) -> Address: ...


class EntryStore(Protocol):
    """Stores the entries of a scratchpad's `Log`s and `Table`s as records of their own."""

    def store_entries(self, collection: Any, entry_type: Any) -> Any:
        """Return a marker that stands for the collection. It has the key `ENTRIES_KEY`."""

    def original(self, marker: Any) -> Any:
        """Return the collection for which `store_entries` made this marker."""


class Entries(list[Any]):
    """The stored entries of a `Log` or `Table`, with the position of each."""

    places: list[int]
    of_table: bool
    version: Version | None = None
    """The version that was built from the entries, unless they were read as a list or a dict."""


class CodecContext:
    __slots__ = (
        "host",
        "entry_store",
        "by_hand",
        "needs_round_trip_check",
        "used_a_default_factory",
    )

    def __init__(
        self, host: Host, entry_store: EntryStore | None = None, by_hand: bool = False
    ) -> None:
        self.host, self.entry_store = host, entry_store
        self.by_hand = by_hand
        """The JSON comes from an `upgrade` or another process, and may have no type tags."""
        self.needs_round_trip_check = False
        self.used_a_default_factory = False
        """A field was missing, and its default's factory may give another value the next time."""


codec_context: ContextVar[CodecContext] = ContextVar("actorkit.codec_context")


def require_round_trip_check() -> None:
    """Have the whole value read back and compared, because this part might come back changed."""
    codec_context.get().needs_round_trip_check = True
