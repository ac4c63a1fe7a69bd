"""What a heartbeat is asked to do, and what it remembers."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

import attrs

from supervisors.lowlevel import name_of

from ..base import stored_as
from ..core import Ref
from ..store import Record, kinds
from ..tools import Tool
from .receipt_log import ReceiptLog
from .times import QuietHours


@stored_as("Finding")
@attrs.frozen
class Finding:
    """What a check returns when something is wrong. The heartbeat fills in `check`."""

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    urgent: bool = False
    check: str = ""


@attrs.frozen
class Check:
    """A function without arguments that returns a `Finding`, or None if all is well."""

    function: Callable[[], object]
    critical: bool = attrs.field(default=False, kw_only=True)
    name: str = attrs.field(kw_only=True)

    @name.default
    def _of_its_function(self) -> str:
        return name_of(self.function)


@attrs.frozen
class Routine:
    path: str
    checks: dict[str, Tool[..., Any]]
    critical: frozenset[str]
    every: float
    per_beat: int
    alert: tuple[Ref[Any], Callable[..., Any]] | None
    quiet: QuietHours | None
    books: tuple[ReceiptLog, ...]
    ping: Tool[..., Any] | None
    stagger: float
    timeout: float


@attrs.define
class Memory:
    """What a heartbeat stores. Each dict is by the name of a check."""

    last_beat: float | None = None
    stale_at: float = 0
    healthy: bool = False
    last_ran: dict[str, float] = attrs.Factory(dict)
    findings: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """The finding of each check's last run."""
    alerted: list[str] = attrs.Factory(list)
    """The checks that have raised an alert, and have not passed since."""
    held: dict[str, dict[str, Any]] = attrs.Factory(dict)
    """Each alert whose handler has not returned yet: its `finding`, and its message's `id`."""
    next_job: int = 0

    def record(self, path: str) -> Record:
        return Record(path, kinds.HEARTBEAT, "", json.dumps(attrs.asdict(self)))
