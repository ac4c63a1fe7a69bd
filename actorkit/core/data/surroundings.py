"""What a few forms need beyond the value: the system of a ref, and the place for a `Log`."""

from __future__ import annotations

from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, Protocol

from .form import Json

if TYPE_CHECKING:
    from ..runtime import Runtime
    from ..versions import Version

SHELVED = "$entries"


class Shelver(Protocol):
    """Stores the entries of a scratchpad's `Log`s and `Table`s as records of their own."""

    def shelve(self, collection: Any, entry_type: Any) -> Json:
        """Returns what stands for it: an object with the key `SHELVED`."""

    def original(self, marker: Json) -> Any: ...


class Entries(list[Any]):
    """The stored entries of a `Log` or `Table`, with the place of each."""

    places: list[int]
    of_table: bool
    version: Version | None = None
    """What was made of them, unless they were read as a plain list or dict."""


class Surroundings:
    __slots__ = ("runtime", "shelver", "in_doubt")

    def __init__(self, runtime: Runtime | None, shelver: Shelver | None = None) -> None:
        self.runtime, self.shelver = runtime, shelver
        self.in_doubt = False


surroundings: ContextVar[Surroundings] = ContextVar("surroundings")


def doubt() -> None:
    """A form that cannot vouch for what it has written has the whole value read back."""
    surroundings.get().in_doubt = True
