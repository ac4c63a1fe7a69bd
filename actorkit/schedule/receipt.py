"""What is known of one slot of a job."""

from __future__ import annotations

import json
from datetime import datetime
from typing import Any, Literal

import attrs

from ..base import stored_as
from ..tools import FailureKind
from .times import moment_of

Status = Literal["pending", "done", "failed", "skipped"]


@stored_as("Firing")
@attrs.frozen
class Firing:
    """What a job's handler, its checks and its `verify` are given. `attempt` counts from 1."""

    job: str
    slot: datetime
    attempt: int

    @property
    def id(self) -> str:
        """The same in every attempt: put it into the artefact, for `verify` to find."""
        return f"{self.job}@{self.slot.isoformat()}"


@stored_as("Receipt")
@attrs.frozen
class Receipt:
    """A failure has a `next_retry_at` until it is given up. Times are in UTC."""

    job: str
    slot: datetime
    status: Status
    reason: str
    attempts: int
    time: datetime
    next_retry_at: datetime | None = None
    kind: FailureKind | None = None

    @property
    def is_final(self) -> bool:
        return self.status != "pending" and self.next_retry_at is None


def as_json_line(receipt: Receipt) -> str:
    return json.dumps(attrs.asdict(receipt), default=datetime.isoformat) + "\n"


@attrs.define(eq=False)
class Slot:
    """The stored form of a receipt. Its times are seconds since the epoch."""

    slot: float
    time: float
    due: float | None = None
    """When its next attempt may begin. None once it is final."""
    status: Status = "pending"
    reason: str = "waiting for its turn"
    kind: FailureKind | None = None
    attempts: int = 0
    began: float | None = None
    sends: int = 0
    sent_to: Literal["durable", "plain"] | None = None
    """The kind of actor that has its message, for as long as the outcome is not known."""
    is_unknown: bool = False
    """It was cut off, and there is no `verify`: only a person may have it sent again."""
    failure: str | None = None
    """The reason of its last failed attempt."""
    is_retried: bool = False

    @property
    def key(self) -> str:
        return key_of(self.slot)

    @property
    def is_fresh(self) -> bool:
        """It only waits for its first attempt."""
        return self.due is not None and not (self.attempts or self.is_retried)

    def dumps(self) -> str:
        return json.dumps(attrs.asdict(self))

    def receipt(self, job: str) -> Receipt:
        retry = moment_of(self.due) if self.due is not None and self.status == "failed" else None
        slot, time = moment_of(self.slot), moment_of(self.time)
        return Receipt(job, slot, self.status, self.reason, self.attempts, time, retry, self.kind)


def key_of(slot: float) -> str:
    return f"{slot:016.3f}"


def slot_from(data: str) -> Slot:
    fields: dict[str, Any] = json.loads(data)
    return Slot(**fields)
