"""Creates a receipt for each slot of a job when the slot is due.

The `missed` and `overlap` policies decide here which slots are skipped. `SlotRunner` runs the rest.
"""

from __future__ import annotations

import math
from collections import deque

import anyio

from ..core import logger
from .job_config import JobConfig
from .receipts import MAX_OPEN_SLOTS, ReceiptLog, SlotState
from .slot_runner import SlotRunner
from .times import utc_datetime


async def schedule_slots(config: JobConfig, receipt_log: ReceiptLog, runner: SlotRunner) -> None:
    while True:
        slot = config.slot_after(receipt_log.cursor)
        await receipt_log.records.sleep_until(
            math.inf if slot is None else slot + config.delay_of(slot)
        )
        slots = await _due_slots(config, receipt_log)
        await _apply_policies(config, receipt_log, runner, slots)
        await receipt_log.add(slots)
        await _skip_older_waiting_slots(config, receipt_log, slots[-1])


async def _due_slots(config: JobConfig, receipt_log: ReceiptLog) -> list[SlotState]:
    """After a long downtime, all the slots before the last thousand share one receipt."""
    now, first, count = receipt_log.records.now(), None, 0
    times: deque[float] = deque(maxlen=MAX_OPEN_SLOTS + 1)
    time = config.slot_after(receipt_log.cursor)
    while time is not None and (not times or time + config.delay_of(time) <= now):
        times.append(time)
        first, count, time = first or time, count + 1, config.slot_after(time)
        if count % 1000 == 0:
            await anyio.lowlevel.checkpoint()
    slots = [SlotState(time, now, due=now) for time in times]
    if first is not None and count > MAX_OPEN_SLOTS:
        since = utc_datetime(first).isoformat()
        _skip(slots[0], f"missed, as were the {count - MAX_OPEN_SLOTS - 1:,} slots since {since}")
    return slots


async def _apply_policies(
    config: JobConfig, receipt_log: ReceiptLog, runner: SlotRunner, slots: list[SlotState]
) -> None:
    latest, now = slots[-1], receipt_log.records.now()
    is_late = now - latest.slot - config.delay_of(latest.slot) > config.grace
    missed = [slot for slot in (slots if is_late else slots[:-1]) if slot.due is not None]
    for slot in missed:
        if config.missed == "skip" or (config.missed == "latest" and slot is not latest):
            _skip(slot, f"missed by {now - slot.slot:.0f} s")
        elif is_late:  # Stagger again, or all the jobs would run together after a restart.
            slot.due = now + config.delay_of(latest.slot)
    if missed:
        logger.warning("%s missed %d slots (missed=%r)", config.path, len(missed), config.missed)
    if not is_late and (running := runner.first_attempt()) is not None:
        if config.overlap == "skip":
            _skip(latest, f"the run of {utc_datetime(running.slot).isoformat()} was still going")
        elif config.overlap == "replace":
            runner.cancel_current()
    waiting = [slot for slot in slots if slot.due is not None]
    for slot in waiting[: max(len(receipt_log.open) + len(waiting) - MAX_OPEN_SLOTS, 0)]:
        _skip(slot, f"{MAX_OPEN_SLOTS:,} runs were already waiting")


async def _skip_older_waiting_slots(
    config: JobConfig, receipt_log: ReceiptLog, latest: SlotState
) -> None:
    """Slots pile up behind a slow retry or a suspended turn, and must not all run afterwards."""
    if config.missed == "all" or config.overlap == "queue" or latest.status == "skipped":
        return
    for slot in receipt_log.waiting():
        if slot.awaits_first_attempt and slot is not latest:
            await receipt_log.close(slot, "skipped", "missed while it waited for its turn")


def _skip(slot: SlotState, reason: str) -> None:
    slot.status, slot.reason, slot.due = "skipped", reason, None
