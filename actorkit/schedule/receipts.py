"""The receipts of a job: their public form, their stored form, and the log that stores them.

A *slot* is one time of a job's schedule. Each slot gets exactly one receipt.
"""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import datetime
from typing import Literal

import anyio
import attrs

from supervisors.utils import Watchable

from ..base import stored_as
from ..core import logger
from ..durable import SystemRecords
from ..store import LAST_KEY, Change, Pages, Record, kinds
from ..tools import FailureKind
from .job_config import JobConfig
from .times import utc_datetime

MAX_OPEN_SLOTS = 1000
_PERIODS_KEPT_IN_MEMORY = 1000

Status = Literal["pending", "done", "failed", "skipped"]


@stored_as("Firing")
@attrs.frozen
class Firing:
    """One attempt at one slot. A job passes it to the handler, the preflight checks and `verify`.

    Attributes:
        job: The path of the job.
        slot: The scheduled time, in UTC.
        attempt: The number of this attempt, starting at 1.
    """

    job: str
    slot: datetime
    attempt: int

    @property
    def id(self) -> str:
        """An id that is the same in every attempt. Put it in the output for `verify` to find."""
        return f"{self.job}@{self.slot.isoformat()}"


@stored_as("Receipt")
@attrs.frozen
class Receipt:
    """What has happened to one slot of a job. All times are in UTC.

    Attributes:
        job: The path of the job.
        slot: The scheduled time.
        status: "pending", "done", "failed" or "skipped".
        reason: A short explanation of the status.
        attempts: How many attempts have begun.
        time: When the receipt last changed.
        next_retry_at: When a failed slot will be tried again, or None if the job has given up.
        kind: The kind of the failure, such as "timeout".
    """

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
        """Whether the job has finished with this slot."""
        return self.status != "pending" and self.next_retry_at is None


def as_json_line(receipt: Receipt) -> str:
    return json.dumps(attrs.asdict(receipt), default=datetime.isoformat) + "\n"


@attrs.define(eq=False)
class SlotState:
    """The stored form of a receipt. Its times are in seconds since 1970.

    Attributes:
        due: When the next attempt may begin, or None if the slot is final.
        began: When the first attempt began.
        sends: How many different messages have been sent to the actor for this slot.
        sent_to: The kind of actor that has the message, for as long as the outcome is unknown.
        is_unknown: An attempt was cut off and the job has no `verify`. Only `Job.retry` may send
            the message again.
        failure: The reason why the last failed attempt failed.
        is_retried: `Job.retry` or a heartbeat has asked for another attempt.
    """

    slot: float
    time: float
    due: float | None = None
    status: Status = "pending"
    reason: str = "waiting for its turn"
    kind: FailureKind | None = None
    attempts: int = 0
    began: float | None = None
    sends: int = 0
    sent_to: Literal["durable", "plain"] | None = None
    is_unknown: bool = False
    failure: str | None = None
    is_retried: bool = False

    @property
    def key(self) -> str:
        return key_of(self.slot)

    @property
    def awaits_first_attempt(self) -> bool:
        return self.due is not None and not (self.attempts or self.is_retried)

    def receipt(self, job: str) -> Receipt:
        retry = utc_datetime(self.due) if self.due is not None and self.status == "failed" else None
        slot, time = utc_datetime(self.slot), utc_datetime(self.time)
        return Receipt(job, slot, self.status, self.reason, self.attempts, time, retry, self.kind)


def key_of(slot: float) -> str:
    return f"{slot:016.3f}"


def slot_from(data: str) -> SlotState:
    return SlotState(**json.loads(data))


class ReceiptLog(Watchable):
    """Stores the receipts of one job, and notifies its watchers when a receipt changes.

    Attributes:
        cursor: Every slot up to this time has a receipt.
        not_before: A server or a breaker has asked that no slot is attempted before this time.
        is_running: Whether the job is running in this process.
        open: The slots that are not final, by key.
    """

    def __init__(self, records: SystemRecords, config: JobConfig) -> None:
        super().__init__()
        self.records, self._config, self.path = records, config, config.path
        self.cursor = 0.0
        self.not_before = 0.0
        self.is_running = False
        self.open: dict[str, SlotState] = {}

    async def load(self) -> None:
        records = self.records
        if (cursor := await records.get_json(self.path, kinds.JOB, "cursor")) is None:
            cursor = records.now()
            list_entry = Record(kinds.SYSTEM, kinds.LISTED_JOB, self.path, "null")
            await records.commit(
                [Record(self.path, kinds.JOB, "cursor", json.dumps(cursor)), list_entry]
            )
        not_before = await records.get_json(self.path, kinds.JOB, "not before")
        waiting = await records.session.soonest(self.path, 2 * MAX_OPEN_SLOTS + 1)
        self.cursor, self.not_before = cursor, not_before or 0
        if self.not_before > records.now():
            logger.warning("%s is held back until %s", self.path, utc_datetime(self.not_before))
        self.open = {record.key: slot_from(record.data) for record in waiting}

    async def add(self, slots: Sequence[SlotState]) -> None:
        """Store the slots and the cursor in one transaction, so each slot gets one receipt."""
        cursor = Record(self.path, kinds.JOB, "cursor", json.dumps(slots[-1].slot))
        await self.records.commit_with_retries([cursor, *map(self._record, slots)])
        self.cursor = slots[-1].slot
        for slot in slots:
            self._on_saved(slot)

    async def save(self, slot: SlotState, *more: Change) -> None:
        """A final failure also gets an entry in a separate list, where a heartbeat finds it."""
        slot.time, key = self.records.now(), slot.key
        record = self._record(slot)
        list_entry: Change = kinds.delete_one(self.path, kinds.FAILURE, key)
        if slot.status == "failed" and slot.due is None:
            list_entry = Record(self.path, kinds.FAILURE, key, "null", None, record.expires)
        await self.records.commit_with_retries([record, list_entry, *more])
        self._on_saved(slot)

    def not_before_changes(self) -> list[Change]:
        if self.not_before <= self.records.now():
            return []
        return [Record(self.path, kinds.JOB, "not before", json.dumps(self.not_before))]

    def waiting(self) -> list[SlotState]:
        return [slot for slot in self.open.values() if slot.due is not None]

    async def retry(self, slot: SlotState) -> None:
        """A failed slot keeps its status and its reason until the new attempt begins."""
        if slot.status == "skipped":
            slot.status, slot.reason = "pending", "waiting for another attempt"
        slot.is_retried, slot.is_unknown = True, False
        slot.due = max(self.records.now(), self.not_before)
        try:
            await self.save(slot)
        except anyio.get_cancelled_exc_class():
            # The write may still succeed, and the receipt would then promise an attempt.
            self._on_saved(slot)
            raise

    async def close(self, slot: SlotState, status: Status, reason: str, *more: Change) -> None:
        slot.status, slot.reason, slot.due = status, reason, None
        slot.kind = slot.kind if status == "failed" else None
        await self.save(slot, *more)

    async def find(self, key: str) -> SlotState | None:
        record = await self.records.get(self.path, kinds.RECEIPT, key)
        return self.open.get(key) or (None if record is None else slot_from(record.data))

    async def newest(self, limit: int, before: float | None) -> list[SlotState]:
        last = LAST_KEY if before is None else key_of(before - 0.001)
        found = await self.records.session.read(
            self.path, [kinds.RECEIPT], "", last, limit=limit, backwards=True
        )
        return [slot_from(record.data) for record in reversed(found)]

    def pages(self) -> Pages[list[SlotState]]:
        return Pages(
            self.records.session,
            self.path,
            kinds.RECEIPT,
            lambda page: [slot_from(record.data) for record in page],
        )

    async def oldest_failure(self) -> SlotState | None:
        for record in await self.records.session.read(self.path, [kinds.FAILURE], limit=1):
            slot = await self.find(record.key)
            if slot is not None and slot.status == "failed" and slot.due is None:
                return slot
        return None

    def may_retry_automatically(self, slot: SlotState) -> bool:
        is_held = self.not_before > self.records.now()
        return self.is_running and not (slot.is_retried or slot.is_unknown or is_held)

    async def unlist_failure(self, key: str, *more: Change) -> None:
        await self.records.commit([kinds.delete_one(self.path, kinds.FAILURE, key), *more])

    def _record(self, slot: SlotState) -> Record:
        seconds = kinds.RECEIPT.seconds_kept(self.records.retention)
        # Without a store the receipts are in memory, so keep only a limited number of periods.
        if (
            not self.records.is_persistent
            and (later := self._config.slot_after(slot.slot)) is not None
        ):
            seconds = min(seconds, _PERIODS_KEPT_IN_MEMORY * (later - slot.slot))
        expires = None if slot.due is not None else self.records.now() + seconds
        return Record(
            self.path, kinds.RECEIPT, slot.key, json.dumps(attrs.asdict(slot)), slot.due, expires
        )

    def _on_saved(self, slot: SlotState) -> None:
        if slot.due is None:
            self.open.pop(slot.key, None)
        else:
            self.open[slot.key] = slot
        self.notify()
        if slot.status == "pending":
            return
        receipt = slot.receipt(self.path)
        text = f"{receipt.slot.isoformat()}: {slot.reason}"
        self.records.runtime.events.emit("job", self.path, outcome=slot.status, detail=text)
        if slot.status == "failed" and receipt.next_retry_at is None:
            logger.error("%s gave up on %s", self.path, text)
        elif slot.status == "failed":
            logger.warning("%s failed, until %s: %s", self.path, receipt.next_retry_at, text)
