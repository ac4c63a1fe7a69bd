"""The state that all the type codecs share while one whole value is encoded or decoded."""

from __future__ import annotations

import sys
from contextvars import ContextVar
from typing import Any, Protocol

from ..values import Address, Log, Table, Version, Versioned, count_atoms
from .json_text import loads
from .mismatch import TypeMismatch
from .sizes import check_size
from .traversal import MAX_DEPTH, too_large
from .type_hints import TypeHint

ENTRIES_KEY = "$entries"

CONTAINER_COST = 1000
"""What a container takes of `CodecContext.allowance`. An item or a character takes 1."""
ALLOWANCE = MAX_DEPTH * CONTAINER_COST


class Host(Protocol):
    """The system whose values are converted."""

    def has_secret(self, json_text: str) -> bool: ...

    def owns(self, address: Address) -> bool: ...

    def address_of(self, path: str) -> Address: ...


class EntryStore(Protocol):
    """Stores each entry of a scratchpad's `Log`s and `Table`s as a separate record."""

    def store_entries(
        self, collection: Log[object] | Table[object, object], entry_type: TypeHint
    ) -> dict[str, Any]:
        """Return a marker that replaces the collection in JSON: a dict with `ENTRIES_KEY`."""

    def original(self, marker: dict[str, Any]) -> Versioned:
        """Return the collection for which `store_entries` made this marker."""


class Entries(list[Any]):
    """The stored entries of a `Log` or `Table`, with the position of each entry in `positions`."""

    positions: list[int]
    of_table: bool
    version: Version | None = None
    """The version that was built from the entries. None if they were read as a list or a dict."""

    def parse_all(self) -> None:
        self[:] = map(parsed, self)


class Unparsed(str):
    """An item of `Entries` that is still JSON text. It is parsed when it is decoded."""

    __slots__ = ()


def parsed(item: Any) -> Any:
    if type(item) is not Unparsed:
        return item
    count_atoms(len(item))
    return loads(str(item))


class CodecContext:
    tags_optional: bool = False
    """The JSON comes from an `upgrade` or another process, and may have no type tags."""
    needs_round_trip_check: bool = False
    used_a_default_factory: bool = False
    """A field was missing, and its default factory may give another value the next time."""
    is_large: bool = False
    """The value that is being encoded has used up the allowance."""

    def __init__(
        self,
        host: Host,
        entry_store: EntryStore | None = None,
        omits_blob_data: bool = False,
        value: object = None,
        only_small: bool = False,
    ) -> None:
        self.host, self.entry_store, self.omits_blob_data = host, entry_store, omits_blob_data
        self.only_small = only_small
        self.value = value
        """The whole value that is being encoded."""
        self.allowance = ALLOWANCE
        """How much more may be encoded before the whole value must be measured.

        Most values are too small to use it up, so they are walked only once.
        """

    def spend(self, cost: int) -> None:
        self.allowance -= cost
        if self.allowance < 0:
            self.measure()

    def measure(self) -> None:
        """Refuse the whole value if it is too large or too deep. Only the first call measures."""
        if self.only_small:
            raise Oversized(too_large())
        self.allowance, self.is_large = sys.maxsize, True
        value, self.value = self.value, None
        try:
            check_size(value, skip_versioned=self.entry_store is not None)
        except TypeMismatch as mismatch:
            raise Oversized(mismatch) from None


class Oversized(Exception):
    """Carries a mismatch of the whole value past the codecs, which would add a place to it."""

    def __init__(self, mismatch: TypeMismatch) -> None:
        self.mismatch = mismatch


codec_context: ContextVar[CodecContext] = ContextVar("actorkit.codec_context")


def require_round_trip_check() -> None:
    """Have the whole value decoded and compared, because the current part might change."""
    codec_context.get().needs_round_trip_check = True
