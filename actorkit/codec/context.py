"""What the codec of one type needs to know about the whole value that is being converted."""

from __future__ import annotations

from contextvars import ContextVar
from typing import Any, Protocol

from ..values import Address, Version

SHELVED = "$entries"


class Host(Protocol):
    """The system whose values are converted."""

    def has_secret(self, json_text: str) -> bool: ...

    def owns(self, address: Address) -> bool: ...

    def address_of(self, path: str) -> Address: ...


class Shelver(Protocol):
    """Stores the entries of a scratchpad's `Log`s and `Table`s as records of their own."""

    def shelve(self, collection: Any, entry_type: Any) -> Any:
        """Return the marker that stands for the collection: an object with the key `SHELVED`."""

    def original(self, marker: Any) -> Any:
        """Return the collection for which `shelve` made this marker."""


class Entries(list[Any]):
    """The stored entries of a `Log` or `Table`, with the position of each."""

    places: list[int]
    of_table: bool
    version: Version | None = None
    """The version that was built from the entries, unless they were read as a list or a dict."""


class Surroundings:
    __slots__ = ("host", "shelver", "by_hand", "in_doubt", "made_up")

    def __init__(self, host: Host, shelver: Shelver | None = None, by_hand: bool = False) -> None:
        self.host, self.shelver = host, shelver
        self.by_hand = by_hand
        """The JSON comes from an `upgrade` or another process, and may have no type tags."""
        self.in_doubt = False
        self.made_up = False
        """A field was missing, and its default's factory may give another value the next time."""


surroundings: ContextVar[Surroundings] = ContextVar("actorkit.codec_context")


def doubt() -> None:
    """Have the whole value read back and compared, because this part might come back changed."""
    surroundings.get().in_doubt = True
