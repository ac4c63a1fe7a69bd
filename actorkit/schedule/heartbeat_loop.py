"""The task of a heartbeat. On each beat it runs checks, reports findings and stores its state."""

from __future__ import annotations

import logging
import math
from functools import partial

import anyio
import attrs
from anyio.abc import TaskStatus

from ..base import StoreError
from ..core import logger, summary
from ..durable import SystemRecords
from ..flow import gather
from ..store import kinds
from ..tools import Tool
from .alerts import AlertSender
from .heartbeat_state import Finding, HeartbeatConfig, HeartbeatState
from .times import stable_fraction, utc_datetime

_MAX_FINDING_LENGTH = 2000


class HeartbeatLoop:
    _alerts: AlertSender

    def __init__(self, records: SystemRecords, config: HeartbeatConfig) -> None:
        self.records, self._config, self._path = records, config, config.path
        self.state = HeartbeatState()
        self.is_running = False

    async def run(self, *, task_status: TaskStatus[None]) -> None:
        with self.records.running(self._path):
            await self._load()
            self.is_running = True
            try:
                task_status.started()
                async with anyio.create_task_group() as tasks:
                    tasks.start_soon(self._alerts.run)
                    await self._beat_forever()
            finally:
                self.is_running = False

    async def _load(self) -> None:
        config = self._config
        state = self.state = HeartbeatState(
            **await self.records.get_json(self._path, kinds.HEARTBEAT) or {}
        )
        for by_name in (state.last_ran, state.findings):
            for gone in by_name.keys() - config.checks.keys():
                del by_name[gone]
        state.alerted = [name for name in state.alerted if name in config.checks]
        if not config.critical <= state.last_ran.keys():
            state.stale_at = 0  # A new critical check has never run, so liveness is unknown.
        self._alerts = AlertSender(self.records, config, state)

    async def _beat_forever(self) -> None:
        every, records, last = self._config.every, self.records, self.state.last_beat
        due = (now := records.now()) + self._config.stagger * stable_fraction(self._path)
        if last is not None and self.state.stale_at and last <= now <= last + every:
            due = last + every  # A restart must not make the next beat come early.
        while True:
            await records.sleep_until(due)
            await self._beat()
            due += every * max(math.ceil((records.now() - due) / every), 1)

    async def _beat(self) -> None:
        config, state, began = self._config, self.state, self.records.now()
        others = [name for name in config.checks if name not in config.critical]
        others.sort(key=lambda name: state.last_ran.get(name, -math.inf))
        names = [*sorted(config.critical), *others[: config.per_beat]]
        findings = await gather(*(partial(self._check, name) for name in names))
        for name, finding in zip(names, findings, strict=True):
            state.last_ran[name] = began
            self._record_result(name, finding)
        state.healthy = config.critical.isdisjoint(state.findings)
        state.last_beat, state.stale_at = began, self.records.now() + 2 * config.every
        try:
            with anyio.move_on_after(config.timeout):
                await self._handle_one_job_failure()
            await self.records.commit([state.record(self._path)])
        except StoreError:  # The checks matter most when the store fails, so keep beating.
            state.healthy = False
        self._alerts.notify()
        if state.healthy and config.ping is not None:
            await self._ping(config.ping)

    async def _check(self, name: str) -> Finding | None:
        try:
            if not isinstance(finding := await self._config.checks[name](), Finding | None):
                raise TypeError(f"it must return a Finding or None, not a {type(finding).__name__}")
        except Exception as error:
            self.records.runtime.loop.scrub(error)
            finding = Finding(f"the check failed: {summary(error)}", name in self._config.critical)
        if finding is None:
            return None
        text = "***" if self.records.runtime.loop.has_secret(finding.text) else finding.text
        return Finding(text[:_MAX_FINDING_LENGTH], bool(finding.urgent), name)

    def _record_result(self, name: str, finding: Finding | None) -> None:
        """Record the result of a check.

        A check raises only one alert until it passes again. A second alert would interrupt the
        actor that is fixing the problem.
        """
        state = self.state
        before = state.findings.pop(name, None)
        if finding is None:
            state.held.pop(name, None)
            state.alerted = [other for other in state.alerted if other != name]
            if before is not None:
                self._report("cleared", Finding("all is well again", check=name))
            return
        state.findings[name] = attrs.asdict(finding)
        if finding.urgent and name not in state.alerted:
            state.alerted.append(name)
            self._alerts.hold(name, finding)
        if state.findings[name] != before:
            self._report("urgent" if finding.urgent else "routine", finding)

    async def _handle_one_job_failure(self) -> None:
        """Retry one slot that a job has given up, or raise an alert if a retry is not allowed."""
        receipt_logs, state = self._config.receipt_logs, self.state
        for _ in receipt_logs:
            state.next_job = (state.next_job + 1) % len(receipt_logs)
            receipt_log = receipt_logs[state.next_job]
            name = f"/{receipt_log.path}"  # The slash keeps it distinct from the names of checks.
            if name in state.held or (slot := await receipt_log.oldest_failure()) is None:
                continue
            if receipt_log.may_retry_automatically(slot):
                return await receipt_log.retry(slot)
            text = f"gave up on {utc_datetime(slot.slot).isoformat()}: {slot.reason}"
            self._report("urgent", finding := Finding(text, True, receipt_log.path))
            self._alerts.hold(name, finding)
            return await receipt_log.unlist_failure(slot.key, state.record(self._path))

    async def _ping(self, ping: Tool[..., object]) -> None:
        try:
            await ping()
        except Exception as error:
            text = f"the uptime URL did not answer: {error}"
            self._report("routine", Finding(text, check="ping"))

    def _report(self, outcome: str, finding: Finding) -> None:
        level = {"urgent": logging.ERROR, "routine": logging.WARNING}.get(outcome, logging.INFO)
        logger.log(level, "%s: %s: %r", self._path, finding.check, finding.text)
        events = self.records.runtime.events
        events.emit("finding", self._path, name=finding.check, outcome=outcome, detail=finding.text)
