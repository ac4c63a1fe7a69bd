from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from typing import Any, TypeVar

import anyio
from anyio.abc import TaskStatus

from supervisors import Backoff
from supervisors.lowlevel import child_path, name_of
from supervisors.utils import check_count, check_name, check_seconds

from ..actors import Child, Parent
from ..base import ActorStopped
from ..core import Ref, runtime_of
from ..durable import records_of
from ..tools import Retry
from .attempts import SlotRunner
from .plan import Missed, Overlap, Plan, as_check
from .receipt import Firing, Receipt, as_json_line, key_of
from .receipt_log import ReceiptLog
from .singleton import start_alone
from .ticking import tick
from .times import Cron, Every

A = TypeVar("A")

_RETRY = Retry(on=Exception, attempts=5, backoff=Backoff(60, 3600), deadline=86_400)


async def start_job(
    parent: Parent,
    schedule: Cron | Every | Sequence[Cron | Every],
    ref: Ref[A],
    method: Callable[[A, Firing], Awaitable[object]],
    *,
    name: str,
    verify: Callable[[Firing], object] | None,
    preflight: Sequence[Callable[[Firing], object]] = (),
    retry: Retry | None = _RETRY,
    missed: Missed = "latest",
    overlap: Overlap = "skip",
    grace: float = 60,
    stagger: float = 0,
    jitter: float = 0,
    timeout: float = 60,
) -> Job:
    """Ask an actor's handler at each time of a schedule, and keep a receipt of what came of it.

    A slot is done only when `verify` finds its artefact; say `verify=None` to trust the handler.
    Each of the checks has `timeout` seconds. With a store, a job of the same name carries on.
    """
    path, branch = path_under(parent, name)
    check_seconds(f"{path}: timeout", timeout)
    if callable(preflight):
        raise TypeError(f"{path}: preflight takes a list, as in preflight=[{name_of(preflight)}]")
    plan = Plan(
        path,
        tuple(schedule) if isinstance(schedule, list | tuple) else (schedule,),  # type: ignore[arg-type]
        ref,
        method,
        None if verify is None else as_check(path, verify, 1, timeout),
        tuple(as_check(path, check, 1, timeout) for check in preflight),
        retry,
        missed,
        overlap,
        grace,
        stagger,
        jitter,
    )
    receipt_log = ReceiptLog(records_of(runtime_of(branch)), plan)
    child = await start_alone(parent, name, partial(_run, plan, receipt_log))
    return Job(child, receipt_log)


def path_under(parent: Parent, name: str) -> tuple[str, Any]:
    if not isinstance(parent, Parent):
        raise TypeError(f"the first argument is a system, a supervisor or an actor, not {parent!r}")
    check_name(name)
    branch = parent._supervisor_node()
    return child_path(branch, name, ""), branch


async def _run(plan: Plan, receipt_log: ReceiptLog, *, task_status: TaskStatus[None]) -> None:
    with receipt_log.records.running(plan.path):
        await receipt_log.load()
        task_status.started()
        worker, receipt_log.is_followed = SlotRunner(plan, receipt_log), True
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(worker.run)
                await tick(plan, receipt_log, worker)
        finally:
            receipt_log.is_followed = False


class Job:
    """A supervised task that follows a schedule. `start_job` makes one."""

    def __init__(self, child: Child, receipt_log: ReceiptLog) -> None:
        self._child, self._receipt_log = child, receipt_log

    def __repr__(self) -> str:
        return f"<Job {self.path}>"

    @property
    def path(self) -> str:
        return self._child.path

    async def receipts(self, limit: int = 100, *, before: datetime | None = None) -> list[Receipt]:
        """The receipts of the last slots, or of those `before` a slot, oldest first."""
        check_count(f"{self.path}: limit", limit)
        slots = await self._receipt_log.newest(
            limit, None if before is None else before.timestamp()
        )
        return [slot.receipt(self.path) for slot in slots]

    async def retry(self, slot: datetime) -> None:
        """Give a failed or skipped slot another attempt, as soon as the server allows."""
        found = await self._receipt_log.find(key_of(slot.timestamp()))
        if found is None or found.status not in ("failed", "skipped"):
            raise LookupError(f"{self.path} has no failed or skipped slot at {slot.isoformat()}")
        if not self._receipt_log.is_followed:
            raise ActorStopped(f"{self.path} has stopped, or runs on another node", self.path)
        await self._receipt_log.retry(found)

    async def export_failures(self, file: str | os.PathLike[str]) -> int:
        """Write the receipts of failed slots as JSON Lines, oldest first, and say how many."""
        count = 0
        async with await anyio.open_file(file, "w", encoding="utf-8") as lines:
            async for page in self._receipt_log.pages():
                failures = [slot.receipt(self.path) for slot in page if slot.status == "failed"]
                await lines.write("".join(map(as_json_line, failures)))
                count += len(failures)
        return count

    async def stop(self) -> None:
        """Stop it for good. A run that is cut off is taken up by the next job of this name."""
        await self._child.stop()
