"""Runs the waiting slots of a job, one at a time, and retries the slots that fail.

An attempt has three stages: the preflight checks, the message to the actor, and `verify`.
"""

from __future__ import annotations

import math
from contextlib import suppress

import anyio

from supervisors.lowlevel import name_of

from ..base import (
    ActorCrashed,
    ActorStopped,
    Interrupted,
    OutcomeUnknown,
    ReplayDiverged,
    StoreError,
    stored_as,
)
from ..core import summary
from ..journal import DURABLE_ASK_PREFIX
from ..store import kinds
from ..tools import BreakerOpen, Diagnosed, classify, next_pause, should_retry
from .job_config import JobConfig
from .receipts import Firing, ReceiptLog, SlotState, Status
from .times import utc_datetime

_MAX_REASON_LENGTH = 1000

Outcome = tuple[Status, str]


@stored_as("actorkit.schedule.attempts.NotVerified")
class NotVerified(Diagnosed):
    """The handler returned, but `verify` did not find its output."""


class SlotRunner:
    def __init__(self, config: JobConfig, receipt_log: ReceiptLog) -> None:
        self._config, self._receipt_log, self._records = config, receipt_log, receipt_log.records
        self._current: SlotState | None = None
        self._scope = anyio.CancelScope()
        self._stage = ""

    def first_attempt(self) -> SlotState | None:
        """Return the slot that is running, unless this attempt is a retry."""
        slot = self._current
        return slot if slot is not None and slot.attempts == 1 else None

    def cancel_current(self) -> None:
        # During `verify` the work is already done, so cancelling would only falsify the receipt.
        if self._stage != "verify":
            self._scope.cancel()

    async def run(self) -> None:
        receipt_log = self._receipt_log
        while True:
            slot = min(receipt_log.waiting(), key=_queue_order, default=None)
            due = math.inf if slot is None else max(_queue_order(slot)[0], receipt_log.not_before)
            if slot is None or due > self._records.now():
                await self._records.sleep_until(due, receipt_log)
                continue
            if self._config.missed == "skip" and self._has_waited_too_long(slot):
                await receipt_log.close(slot, "skipped", "missed while it waited for its turn")
                continue
            self._current, self._stage = slot, ""
            try:
                await self._attempt(slot)
            finally:
                self._current = None
            await anyio.lowlevel.checkpoint()

    def _has_waited_too_long(self, slot: SlotState) -> bool:
        is_late = self._records.now() - _queue_order(slot)[0] > self._config.grace
        return is_late and slot.awaits_first_attempt and self._config.overlap != "queue"

    async def _attempt(self, slot: SlotState) -> None:
        is_resumed = slot.status == "pending" and slot.sent_to is not None
        slot.attempts += not is_resumed
        slot.began = slot.began or self._records.now()
        outcome: Outcome | None = ("skipped", "replaced by the next run before it had finished")
        with anyio.CancelScope() as self._scope:
            try:
                outcome = await self._run_stages(slot)
            except Exception as error:
                outcome = await self._handle_failure(slot, error)
        if self._scope.cancelled_caught:
            if slot.sent_to == "durable":  # A plain actor's turn was cancelled with the `ask`.
                with suppress(ActorStopped, StoreError):
                    await self._config.ref.interrupt(self._message_id(slot))
            slot.sent_to = None
        changes = self._receipt_log.not_before_changes()
        if slot.sends and slot.sent_to is None:
            reply = kinds.reply_key(self._message_id(slot))
            changes.append(kinds.delete_one(self._config.ref.path, kinds.REPLY, reply))
        if outcome is None:
            await self._receipt_log.save(slot, *changes)
        else:
            await self._receipt_log.close(slot, *outcome, *changes)

    async def _run_stages(self, slot: SlotState) -> Outcome:
        config = self._config
        # An earlier attempt that seemed to fail may have had its effect, perhaps late.
        if slot.sends and await self._is_verified(slot):
            return "done", "verified"
        if slot.sent_to == "plain":
            slot.sent_to, self._stage = None, "the handler"
            raise OutcomeUnknown("it was cut off by a restart")
        if slot.sent_to is None:
            for check in config.preflight:
                self._stage = f"the preflight check {name_of(check)}"
                if (verdict := await check(self._firing(slot))) is not None and not verdict:
                    if slot.failure is not None:
                        return "failed", f"{slot.failure}; then {self._stage} said no"
                    return "skipped", f"{self._stage} said no"
        await self._send(slot)
        if config.verify is None:
            return "done", "the handler returned; there is no verify"
        if not await self._is_verified(slot):
            raise NotVerified("the handler returned, but verify found nothing")
        return "done", "verified"

    async def _send(self, slot: SlotState) -> None:
        ref = self._config.ref
        self._stage = f"{ref.path}.{name_of(self._config.method)}"
        if slot.sent_to is None:
            slot.sent_to = "durable" if await ref._is_durable() else "plain"
            slot.sends += 1
        slot.status, slot.reason = "pending", "running"
        # Save before sending, so that after a restart we know that the message may have been sent.
        await self._receipt_log.save(slot)
        if slot.sent_to == "durable":
            ref = ref.options(message_id=self._message_id(slot))
        try:
            await ref.ask(self._config.method, self._firing(slot))
        except Exception as error:
            # A durable actor may still have the message. If so, keep `sent_to`, so that the next
            # attempt asks with the same message id.
            is_kept = isinstance(error, ActorStopped) and error.path == ref.path
            if slot.sent_to == "plain" or not (is_kept or isinstance(_cause(error), StoreError)):
                slot.sent_to = None
            raise
        slot.sent_to = None

    async def _is_verified(self, slot: SlotState) -> bool:
        self._stage = "verify"
        return self._config.verify is not None and bool(
            await self._config.verify(self._firing(slot))
        )

    async def _handle_failure(self, slot: SlotState, error: Exception) -> Outcome | None:
        """Return the final outcome of the slot, or None if the slot will be tried again."""
        runtime, retry, cause = self._records.runtime, self._config.retry, _cause(error)
        runtime.loop.scrub(error)
        now, diagnosis = runtime.now(), classify(error)
        is_unverified = isinstance(error, NotVerified)
        reason = (
            str(error) if is_unverified else f"{self._stage}: {summary(cause)}"[:_MAX_REASON_LENGTH]
        )
        slot.kind, slot.failure = diagnosis.kind, reason
        if diagnosis.retry_after:
            self._receipt_log.not_before = max(
                self._receipt_log.not_before, now + diagnosis.retry_after
            )
        was_cut_off = isinstance(cause, OutcomeUnknown | ReplayDiverged | Interrupted)
        if was_cut_off and self._config.verify is None:
            slot.is_unknown = True
            return "failed", f"with no verify, its outcome is unknown: {reason}"
        is_always_retried = is_unverified or was_cut_off or isinstance(cause, BreakerOpen)
        if retry is not None and (is_always_retried or should_retry(retry, cause, diagnosis)):
            spent = now - (slot.began or now)
            pause = next_pause(retry, diagnosis, slot.attempts, runtime.random, spent=spent)
            if pause is not None:
                slot.status, slot.reason, slot.due = "failed", reason, now + pause
                return None
        if slot.sends and self._stage != "verify" and not diagnosis.retry_after:
            with suppress(Exception):  # A request that timed out may still have had its effect.
                if await self._is_verified(slot):
                    return "done", "verified"
        return "failed", reason

    def _firing(self, slot: SlotState) -> Firing:
        return Firing(self._config.path, utc_datetime(slot.slot), slot.attempts)

    def _message_id(self, slot: SlotState) -> str:
        """With this prefix, the reply is kept until we delete it, and there is no dead letter."""
        return f"{DURABLE_ASK_PREFIX}{self._config.path}@{slot.key}#{slot.sends}"


def _queue_order(slot: SlotState) -> tuple[float, float]:
    return slot.due or 0, slot.slot


def _cause(error: Exception) -> BaseException:
    return (error.__cause__ or error) if isinstance(error, ActorCrashed) else error
