from __future__ import annotations

from typing import TYPE_CHECKING

from ..codec import Json
from .place import Lane
from .traits import Traits

if TYPE_CHECKING:
    from .journal import Journal


class Step:
    """The record of one call. Its `fields` get a `value` or an `error` when it has finished.

    Its id is the digest of the call's name and arguments, a dot, and a serial number.
    """

    __slots__ = ("journal", "id", "fields")

    def __init__(self, journal: Journal, id: str, fields: dict[str, Json]) -> None:
        self.journal, self.id, self.fields = journal, id, fields

    @property
    def name(self) -> str:
        return str(self.fields["name"])

    @property
    def digest(self) -> str:
        return self.id.partition(".")[0]

    @property
    def lane(self) -> Lane:
        return tuple(self.fields.get("lane", ()))

    @property
    def tool_traits(self) -> Traits:
        traits: Traits = self.fields.get("tool", {})
        return traits

    @property
    def task_traits(self) -> Traits:
        traits: Traits = self.fields.get("task traits", {})
        return traits

    @property
    def task(self) -> str | None:
        """The same text in all the steps of one unnamed task, and None in all other steps."""
        label: str | None = self.fields.get("task")
        return label

    @property
    def is_format_1(self) -> bool:
        """Then it has no traits, whatever made it."""
        return "format" not in self.fields

    @property
    def is_note(self) -> bool:
        """A note is a value or a decision, such as the time, and had no effect outside."""
        return "note" in self.fields

    @property
    def recorded(self) -> bool:
        return self.id in self.journal.steps

    @property
    def finished(self) -> bool:
        return "value" in self.fields or "error" in self.fields
