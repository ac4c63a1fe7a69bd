"""Does the trace's work in the order in which it arose, and large work in slices.

Masking a value teaches the masks its secret fields, which any later text may repeat. So while a
large value is being masked in the background, all later masking and writing waits behind it.
The actors do not wait. Usually the queue is empty, and work is done at once.

Work that raises an error is given up. The error reaches no actor, and later work goes on.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context, copy_context
from typing import NamedTuple, TypeVarTuple

import anyio

from ..base import Sliced, run_at_once
from ..codec import fast_dumps
from ..core import Runtime, current_turn, current_turn_loop, logger
from .value_writer import LargeValue

Ts = TypeVarTuple("Ts")

# A job weighs 1, and 1 more for each few hundred bytes of JSON that it holds.
_BYTES_OF_A_UNIT = 400
_LARGE = 25
"""The weight of a slice, and of a job whose size is not known."""
_MAX_WEIGHT = 25_000
"""In a queue of this weight, whoever adds a job first finishes the oldest jobs."""
_SHARE_DONE_AT_ONCE = 0.02
"""This share of the queue is done between two pauses, so that it keeps up with busy actors."""


class _Job(NamedTuple):
    slices: Sliced[None]
    weight: int
    first_serial: int
    """The serial of the message that began the run to which the job belongs."""
    context: Context
    """The user's `redact` and OpenTelemetry may read the context variables of the job's origin."""
    scrubbers: tuple[object, ...]
    """These are kept alive, because the loop may forget a freed semaphore's secrets meanwhile."""


class WorkQueue:
    """It is a `Drainable`, so a closing system finishes the large jobs in slices too."""

    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self._jobs: deque[_Job] = deque()
        self._weight = 0
        self._is_running = self._is_closed = self._has_failed = False
        runtime.drainables.append(self)

    def do(self, work: Callable[[*Ts], Sliced[None] | None], *args: *Ts) -> None:
        """Call `work(*args)` after all earlier work. It may return the rest of its work as slices.

        The arguments must not change meanwhile, and `work` must not call this method.
        """
        if self._jobs:
            return self._add(_later(work, *args), _weight_of(args))
        try:
            slices = work(*args)
        except Exception:
            return self._log_failure()
        if slices is not None:
            self._add(slices, _weight_of(args))

    def do_in_slices(self, slices: Sliced[None]) -> None:
        """Add work that is known to be large. The queue holds fewer such jobs than small ones."""
        self._add(slices, _LARGE)

    async def settled(self) -> None:
        """Wait until the work that was added so far is done."""
        if self._jobs:
            self.do((done := anyio.Event()).set)
            await done.wait()

    async def changed(self) -> None:
        await self.settled()

    def has_pending_work(self, last_serial: int) -> bool:
        return any(job.first_serial <= last_serial for job in self._jobs)

    def finish_now(self) -> None:
        """Do all the work without a pause, for a caller that cannot await."""
        while self._jobs:
            self._do_a_slice()

    def close(self) -> None:
        """Finish the work. Later work is done at once, because no task is left to do it."""
        self.finish_now()
        self._is_closed = True

    def _add(self, slices: Sliced[None], weight: int) -> None:
        slices = self._without_errors(slices)
        if self._is_closed:
            return run_at_once(slices)
        while self._weight >= _MAX_WEIGHT:
            self._do_a_slice()
        turn_loop = current_turn_loop()
        message = None if turn_loop is None else turn_loop.message
        first_serial = self._runtime.sent if message is None else message.first_serial
        scrubbers = tuple(self._runtime.loop.scrubbers or ())
        context = copy_context()
        context.run(current_turn.set, None)  # The message's arguments may be of any size.
        self._jobs.append(_Job(slices, weight, first_serial, context, scrubbers))
        self._weight += weight
        if not self._is_running:
            self._is_running = True
            self._runtime.start_soon(self._run)

    async def _run(self) -> None:
        while self._jobs:
            allowance = max(_LARGE, self._weight * _SHARE_DONE_AT_ONCE)
            while self._jobs and allowance > 0:
                allowance -= self._do_a_slice()
            await self._runtime.loop.checkpoint()
        self._is_running = False

    def _do_a_slice(self) -> int:
        """Return the weight of what was done."""
        job = self._jobs[0]
        try:
            job.context.run(next, job.slices)
        except StopIteration:
            self._weight -= self._jobs.popleft().weight
            return job.weight
        return _LARGE

    def _without_errors(self, slices: Sliced[None]) -> Sliced[None]:
        try:
            yield from slices
        except Exception:
            self._log_failure()

    def _log_failure(self) -> None:
        if not self._has_failed:
            logger.exception("the trace could not record something; later failures are not logged")
        self._has_failed = True


def _weight_of(args: tuple[object, ...]) -> int:
    if any(type(it) is LargeValue for it in args):
        return _LARGE
    with suppress(ValueError, RecursionError):  # The job will report data that is not valid.
        data = [it for it in args if type(it) in (str, list, dict)]
        return 1 + len(fast_dumps(data)) // _BYTES_OF_A_UNIT
    return _LARGE


def _later(work: Callable[[*Ts], Sliced[None] | None], *args: *Ts) -> Sliced[None]:
    yield from work(*args) or ()
