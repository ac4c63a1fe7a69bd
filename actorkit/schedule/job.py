"""`start_job` and `Job`, the public interface to work that runs on a schedule."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from functools import partial
from typing import TypeVar

import anyio
from anyio.abc import TaskStatus

from supervisors import Backoff
from supervisors.lowlevel import name_of
from supervisors.utils import check_count, check_seconds

from ..actors import Child, Parent
from ..base import ActorStopped
from ..core import Ref
from ..durable import records_of
from ..tools import Retry
from .job_config import JobConfig, Missed, Overlap, check_as_tool
from .receipts import Firing, Receipt, ReceiptLog, as_json_line, key_of
from .singleton import locate_child, start_singleton
from .slot_runner import SlotRunner
from .slot_scheduler import schedule_slots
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
    """Ask an actor's handler at each time of a schedule, and keep a receipt of each outcome.

    Each time of the schedule is called a slot. With a store, a job continues where the last job of
    the same name stopped.

    A job makes one attempt at a time. An attempt runs the `preflight` checks, the handler and
    `verify`, and gives each the `Firing`. A check that is a plain function runs in a thread. Each
    retry begins with `verify`, so output that arrived late is not sent twice. A wait that a server
    or a breaker asks for delays every slot of the job. Each outcome is a `job` event, and failures
    are logged.

    If a kill cuts off an attempt, a durable actor finishes its turn, and the job collects the
    outcome. For a plain actor, `verify` decides. Without `verify`, a slot that was cut off or
    interrupted fails as unknown, and only `Job.retry` sends it again.

    A slot is missed if the next slot is already due, or if it is more than `grace` seconds late.
    Unless `overlap` is "queue", that includes a slot which waits behind a retry or a suspension. At
    most 1,000 slots wait. After a long absence, all but the last 1,000 slots share one receipt.

    Args:
        parent: The system, supervisor or actor that supervises the job.
        schedule: A `Cron`, an `Every`, or a list of them. Times that coincide are one slot.
        ref: The actor to ask.
        method: A handler of the actor that takes one argument, the `Firing`. Declare its expected
            errors in `raises`, or each of them restarts the actor.
        name: The name of the job under `parent`.
        verify: A function that returns whether the handler's output exists. A slot is done only
            when it returns true. Pass None to trust the handler.
        preflight: Functions that run before the handler. A function that raises fails the attempt.
            A function that returns False skips the slot, or gives the slot up if it has failed
            before.
        retry: Which failed attempts are repeated. The default is five attempts within a day, with
            pauses that grow from a minute. Missing output, an open breaker and an interruption are
            retried whatever `on` says.
        missed: Which missed slots still run: only the "latest", "all" in order, or none ("skip").
        overlap: What to do when a slot is due during the first attempt of an earlier slot: "skip"
            the new slot, "queue" it, or "replace" the running attempt, whose slot then counts as
            skipped.
        grace: How many seconds late a slot may start before it counts as missed.
        stagger: Delays all slots by the same amount, of up to this many seconds. The amount depends
            on the job's path, so it also spreads the work of many jobs after a restart.
        jitter: Delays each slot by a different amount, of up to this many seconds. Keep it below
            the period, or slots are missed.
        timeout: The time limit, in seconds, for `verify` and for each preflight function.

    Returns:
        The running job.

    Raises:
        TypeError: An argument has the wrong type, or the handler or a check does not take one
            `Firing`.
        ValueError: The name is invalid or in use, or a duration, `missed` or `overlap` is invalid.
        ActorStopped: The parent has stopped.

    A start that fails or is cancelled leaves no job running.
    """
    path, runtime = locate_child(parent, name)
    check_seconds(f"{path}: timeout", timeout)
    if callable(preflight):
        raise TypeError(f"{path}: preflight takes a list, as in preflight=[{name_of(preflight)}]")
    config = JobConfig(
        path,
        tuple(schedule) if isinstance(schedule, list | tuple) else (schedule,),  # type: ignore[arg-type]
        ref,
        method,
        None if verify is None else check_as_tool(path, verify, 1, timeout),
        tuple(check_as_tool(path, check, 1, timeout) for check in preflight),
        retry,
        missed,
        overlap,
        grace,
        stagger,
        jitter,
    )
    receipt_log = ReceiptLog(records_of(runtime), config)
    child = await start_singleton(parent, name, partial(_run, config, receipt_log))
    return Job(child, receipt_log)


async def _run(
    config: JobConfig, receipt_log: ReceiptLog, *, task_status: TaskStatus[None]
) -> None:
    with receipt_log.records.running(config.path):
        await receipt_log.load()
        task_status.started()
        runner, receipt_log.is_running = SlotRunner(config, receipt_log), True
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(runner.run)
                await schedule_slots(config, receipt_log, runner)
        finally:
            receipt_log.is_running = False


class Job:
    """A handle to a supervised task that follows a schedule. `start_job` returns it."""

    def __init__(self, child: Child, receipt_log: ReceiptLog) -> None:
        self._child, self._receipt_log = child, receipt_log

    def __repr__(self) -> str:
        return f"<Job {self.path}>"

    @property
    def path(self) -> str:
        """The job's path in the supervision tree."""
        return self._child.path

    async def receipts(self, limit: int = 100, *, before: datetime | None = None) -> list[Receipt]:
        """Return the receipts of the latest slots, the oldest first.

        Final receipts are kept for `Retention(receipts=...)`, which is 90 days by default. Without
        a store, they are kept for at most 1,000 periods.

        Args:
            limit: The largest number of receipts to return.
            before: If given, only slots before this time are considered.

        Returns:
            One receipt for each slot.

        Raises:
            ValueError: `limit` is not a whole number of at least 1.

        Cancelling the call changes nothing.
        """
        check_count(f"{self.path}: limit", limit)
        slots = await self._receipt_log.newest(
            limit, None if before is None else before.timestamp()
        )
        return [slot.receipt(self.path) for slot in slots]

    async def retry(self, slot: datetime) -> None:
        """Schedule another attempt for a failed or skipped slot.

        The attempt begins as soon as any pause that a server has asked for is over.

        Args:
            slot: The `slot` of a receipt.

        Raises:
            LookupError: The job has no failed or skipped slot at this time.
            ActorStopped: The job has stopped, or runs on another node.

        If the call is cancelled, the attempt may already be scheduled.
        """
        found = await self._receipt_log.find(key_of(slot.timestamp()))
        if found is None or found.status not in ("failed", "skipped"):
            raise LookupError(f"{self.path} has no failed or skipped slot at {slot.isoformat()}")
        if not self._receipt_log.is_running:
            raise ActorStopped(f"{self.path} has stopped, or runs on another node", self.path)
        await self._receipt_log.retry(found)

    async def export_failures(self, file: str | os.PathLike[str]) -> int:
        """Write the receipts of failed slots as JSON Lines, the oldest first.

        Args:
            file: The file to write. An existing file is replaced.

        Returns:
            The number of receipts that were written.

        Raises:
            OSError: The file cannot be written.

        If the call is cancelled, the file may be incomplete.
        """
        count = 0
        async with await anyio.open_file(file, "w", encoding="utf-8") as lines:
            async for page in self._receipt_log.pages():
                failures = [slot.receipt(self.path) for slot in page if slot.status == "failed"]
                await lines.write("".join(map(as_json_line, failures)))
                count += len(failures)
        return count

    async def stop(self) -> None:
        """Stop the job permanently. The next job of this name resumes an interrupted attempt.

        If the call is cancelled, the job still stops.
        """
        await self._child.stop()
