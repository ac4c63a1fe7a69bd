"""The data of a heartbeat: its checks and their findings, its options, and its stored state."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from typing import Any, TypedDict

import attrs

from supervisors.lowlevel import name_of

from ..base import stored_as
from ..core import Ref
from ..store import Record, kinds
from ..tools import Tool
from .receipts import ReceiptLog
from .times import QuietHours


@stored_as("Finding")
@attrs.frozen
class Finding:
    """What a check returns when something is wrong.

    Attributes:
        text: A description of the problem.
        urgent: Whether the heartbeat's `alert` actor is interrupted and told.
        check: The name of the check. The heartbeat sets it.
    """

    text: str = attrs.field(validator=attrs.validators.instance_of(str))
    urgent: bool = False
    check: str = ""


@attrs.frozen
class Check:
    """A check for a heartbeat to run.

    Attributes:
        function: A plain or async function without arguments. It returns a `Finding`, or None if
            all is well.
        critical: Whether the check runs on every beat, and must pass for the heartbeat to be
            healthy.
        name: Identifies the check. The default is the function's name.
    """

    function: Callable[[], object]
    critical: bool = attrs.field(default=False, kw_only=True)
    name: str = attrs.field(kw_only=True)

    @name.default
    def _default_name(self) -> str:
        return name_of(self.function)


@attrs.frozen
class HeartbeatConfig:
    path: str
    checks: dict[str, Tool[..., object]]
    critical: frozenset[str]
    every: float
    per_beat: int
    alert: tuple[Ref[object], Callable[..., Awaitable[object]]] | None
    quiet: QuietHours | None
    receipt_logs: tuple[ReceiptLog, ...]
    ping: Tool[..., object] | None
    stagger: float
    timeout: float


class HeldAlert(TypedDict):
    finding: dict[str, Any]
    id: str


@attrs.define
class HeartbeatState:
    """What a heartbeat stores. The keys of each dict are the names of checks.

    Attributes:
        stale_at: When the last beat becomes too old to prove liveness.
        findings: The fields of the `Finding` from each check's last run.
        alerted: The checks that have raised an alert and have not passed since.
        held: The alerts whose handler has not returned yet, each with the id of its message.
        next_job: The position of the job whose failures were examined last.
    """

    last_beat: float | None = None
    stale_at: float = 0
    healthy: bool = False
    last_ran: dict[str, float] = attrs.Factory(dict)
    findings: dict[str, dict[str, Any]] = attrs.Factory(dict)
    alerted: list[str] = attrs.Factory(list)
    held: dict[str, HeldAlert] = attrs.Factory(dict)
    next_job: int = 0

    def record(self, path: str) -> Record:
        return Record(path, kinds.HEARTBEAT, "", json.dumps(attrs.asdict(self)))
