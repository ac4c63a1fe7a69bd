"""What a few forms need beyond the value: the system of a ref, and the place for a `Log`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..versions import Version

SHELVED = "$entries"


class Shelver(Protocol):
    """Stores the entries of a scratchpad's `Log`s and `Table`s as records of their own."""

    def shelve(self, collection: Any, entry_type: Any) -> Any:
        """Returns what stands for it: an object with the key `SHELVED`."""

    def original(self, marker: Any) -> Any: ...


class Entries(list[Any]):
    """The stored entries of a `Log` or `Table`, with the place of each."""

    places: list[int]
    of_table: bool
    version: Version | None = None
    """What was made of them, unless they were read as a plain list or dict."""


class Surroundings:
    __slots__ = ("runtime", "shelver", "by_hand", "in_doubt", "made_up")

    def __init__(
        self, runtime: Runtime | None, shelver: Shelver | None = None, by_hand: bool = False
    ) -> None:
        self.runtime, self.shelver, self.by_hand = runtime, shelver, by_hand
        self.in_doubt = False
        self.made_up = False
        """A field was missing, and got a default that may be another the next time."""


surroundings: ContextVar[Surroundings] = ContextVar("actorkit.surroundings")


def doubt() -> None:
    """A form that cannot vouch for what it has written has the whole value read back."""
    surroundings.get().in_doubt = True
