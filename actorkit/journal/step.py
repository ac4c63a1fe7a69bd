"""`Step`, the journal's record of one call."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from ..codec import Json
from ..store import ABSENT, NOT_STORED, JsonRecord, stored_under
from .position import Lane
from .traits import Traits

if TYPE_CHECKING:
    from .journal import Journal


@attrs.define(eq=False)
class Step(JsonRecord):
    """One call or note of a turn. A change reaches the store only through `Journal.record`."""

    journal: Journal = attrs.field(metadata=NOT_STORED, repr=False)
    id: str = attrs.field(metadata=NOT_STORED)
    """The digest of the call's name and arguments, a dot, and a serial number."""
    name: str
    format: int = 1
    """The version of the record's format. A step of format 1 has no traits."""

    # These fields distinguish the step from other steps with the same digest.
    lane: Lane = attrs.field(default=(), converter=tuple[str, ...])
    defaults: dict[str, str] = attrs.Factory(dict)
    """The digests of the arguments that had their default values."""
    tool_traits: Traits = attrs.field(factory=dict, metadata=stored_under("tool"))
    task: str | None = None
    """The label of the unnamed task that made the call, or None if no such task made it."""
    task_traits: Traits = attrs.field(factory=dict, metadata=stored_under("task traits"))
    ids: list[str] | None = None
    """The results of `system.new_id()` that the arguments contain."""
    digest_without_ids: str | None = attrs.field(default=None, metadata=stored_under("without ids"))
    aliases: dict[str, Json] | None = None
    """Other descriptions under which the step is found, by their ids. See `aliases.py`."""
    original: Step | None = attrs.field(default=None, metadata=NOT_STORED, repr=False)
    """In the copy of a step that stands for an alias, this is the step itself."""

    # The outcome. A stream that failed has both a value (its chunks) and an error.
    value: Json = ABSENT
    error: Json = ABSENT
    is_note: bool = attrs.field(default=False, metadata=stored_under("note"))
    """A note is a value or a decision, such as the time. It has no effect outside the turn."""
    took_effect: bool = attrs.field(default=False, metadata=stored_under("took effect"))
    """The call succeeded, but its result could not be encoded."""

    # These fields are for particular kinds of calls.
    not_before: float | None = None
    """The tool's server asked for no retry before this time."""
    changed_scratchpad: str | None = attrs.field(
        default=None, metadata=stored_under("changed the scratchpad")
    )
    """The digest of the tool's code, if the tool changed the scratchpad."""
    sent: bool = False
    """The message of this ask is stored, so its reply will be stored too."""
    left_early: bool = attrs.field(default=False, metadata=stored_under("left"))
    """The turn stopped reading the stream before its end."""
    since: float | None = None
    """When a `wait_for` began."""
    signal: str | None = None
    """The key of the stored signal that a `wait_for` took."""
    erase: list[str] | None = None
    """The paths of the actors whose state is deleted when the turn ends."""

    @property
    def digest(self) -> str:
        return self.id.partition(".")[0]

    @property
    def occurrence(self) -> int:
        """The serial number in the id."""
        return int(self.id.partition(".")[2])

    @property
    def is_format_1(self) -> bool:
        return self.format == 1

    @property
    def recorded(self) -> bool:
        return self.id in self.journal.steps

    @property
    def finished(self) -> bool:
        return self.value is not ABSENT or self.error is not ABSENT
