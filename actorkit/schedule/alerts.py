"""Delivers a heartbeat's urgent findings to its actor, in a separate task so that beats go on."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from contextlib import suppress

import attrs

from supervisors.utils import Watchable

from ..base import ActorStopped, StoreError
from ..core import LOCAL_ROUTE, Inbox, Method, Ref, logger, summary
from ..durable import SystemRecords
from .heartbeat_state import Finding, HeartbeatConfig, HeartbeatState
from .times import utc_datetime

_PRIORITY = 1000
_QUIET_HOURS_POLL_INTERVAL = 60


class AlertSender(Watchable):
    """An alert is stored before it is sent, and kept until its handler has returned."""

    def __init__(
        self, records: SystemRecords, config: HeartbeatConfig, state: HeartbeatState
    ) -> None:
        super().__init__()
        self._records, self._config, self._state = records, config, state

    def hold(self, name: str, finding: Finding) -> None:
        if self._config.alert is not None:
            self._state.held[name] = {"finding": attrs.asdict(finding), "id": self._new_id()}

    async def run(self) -> None:
        """Deliver the held alerts. Each beat wakes this task, which then retries failed alerts."""
        config, records, held = self._config, self._records, self._state.held
        failed: set[str] = set()
        while config.alert is not None:
            is_quiet = config.quiet is not None and utc_datetime(records.now()) in config.quiet
            due = (name for name in held if name in config.critical or not is_quiet)
            if (name := next((name for name in due if name not in failed), None)) is None:
                wait = _QUIET_HOURS_POLL_INTERVAL if held and is_quiet else math.inf
                await records.sleep_until(records.now() + wait, self)
                failed.clear()
            elif not await self._deliver(name, *config.alert):
                failed.add(name)

    async def _deliver(
        self, name: str, ref: Ref[object], method: Callable[..., Awaitable[object]]
    ) -> bool:
        held, path = self._state.held, self._config.path
        alert = held[name]
        await self._save()
        try:
            ref = ref.options(priority=_PRIORITY, message_id=alert["id"])
            await _interrupt_with(ref, method, Finding(**alert["finding"]))
        except Exception as error:
            self._records.runtime.loop.scrub(error)
            logger.error("%s could not deliver an alert, and keeps it: %s", path, summary(error))
            if not isinstance(error, ActorStopped):  # A stopped actor may still have the message.
                alert["id"] = self._new_id()
            return False
        if held.get(name) is alert:
            del held[name]
        await self._save()
        return True

    async def _save(self) -> None:
        # The alert may be about the store's own disk, so send it anyway.
        with suppress(StoreError):
            await self._records.commit([self._state.record(self._config.path)])

    def _new_id(self) -> str:
        return f"alert-{self._records.runtime.random.getrandbits(96):024x}"


async def _interrupt_with(
    ref: Ref[object], method: Callable[..., Awaitable[object]], finding: Finding
) -> None:
    """Queue the alert before interrupting, so that the actor takes no other message first."""
    if ref._route is not LOCAL_ROUTE:
        # A remote mailbox cannot be rearranged, so the interrupt has to come first.
        if ref._is_placed():
            await ref.interrupt()
        return await ref.tell(method, finding)
    inbox = await ref._reach(patience=0)
    if len(inbox.mailbox) >= inbox.mailbox.capacity:
        _interrupt_if_busy(inbox, method)
    await ref.tell(method, finding)
    if any(
        message.options.message_id == ref._options.message_id for message in inbox.mailbox.queued()
    ):
        _interrupt_if_busy(inbox, method)
    await ref.ask(method, finding)  # It has the same id, so this only waits for the reply.


def _interrupt_if_busy(inbox: Inbox, method: Method) -> None:
    """Interrupt a turn, unless a worker of the pool is idle or the turn handles another alert."""
    messages = [turn_loop.message for turn_loop in inbox.turn_loops]
    if all(messages) and (first := messages[0]) and first.handler is not inbox.handlers.get(method):
        inbox.turn_loops[0].interrupt()
