"""One run of a pipeline: the task that reads the input, the workers, and the result iterator."""

from __future__ import annotations

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Sequence,
    Sized,
)
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import Any, Generic, Self, TypeVar

import anyio
import attrs

from supervisors import until_stopped
from supervisors.lowlevel import SupervisorNode, child_path
from supervisors.utils import as_crash, is_cancellation_by_scope

from ..actors import Parent
from ..base import ActorStopped
from ..core import SupervisedTask, current_turn, runtime_of, start_child, stop_node
from ..durable import storage_for
from ..waitgraph import WaitNode, current_wait_node
from .buffer import Buffer, BufferClosed
from .results import Done, Failed, Progress, Result
from .stored_results import StoredResults

Item = TypeVar("Item")
Value = TypeVar("Value")

# An item's position in the input, and its result from the stages so far.
NumberedResult = tuple[int, Result]


@attrs.frozen
class Stage:
    function: Callable[[Any], object]
    name: str
    workers: int
    capacity: int


@asynccontextmanager
async def run_pipeline(
    parent: Parent,
    stages: Sequence[Stage],
    items: Iterable[Item] | AsyncIterable[Item],
    ordered: bool,
    name: str | None,
    durable: bool,
) -> AsyncIterator[Results[Item, Any]]:
    supervisor = parent._supervisor_node()
    run = _PipelineRun(supervisor, child_path(supervisor, name, "pipeline"), stages, items)
    storage = storage_for(runtime_of(supervisor), "a durable run") if durable else None
    await start_child(supervisor, run)
    try:
        if storage is not None:
            storage.running.add(run.path)
            run.stored_results = StoredResults(storage, run.path, stages[-1].function)
            await run.stored_results.open()
        await run.start_workers()
        yield Results(run, ordered)
    finally:
        run.set_reader(None)
        with anyio.CancelScope(shield=True):
            await stop_node(run)
        if storage is not None:
            storage.running.discard(run.path)


class _PipelineRun(SupervisorNode):
    """Supervises the workers. It never restarts, since the input cannot be read a second time."""

    def __init__(
        self,
        supervisor: SupervisorNode,
        path: str,
        stages: Sequence[Stage],
        items: Iterable[object] | AsyncIterable[object],
    ) -> None:
        policy = supervisor.policy.for_subtree(together=True)
        super().__init__(supervisor.tree, path, policy, "temporary")
        self._stages, self._items = stages, items
        self._turn = current_turn.get()
        self.total = (
            len(items)
            if isinstance(items, Sized) and not isinstance(items, AsyncIterable)
            else None
        )
        self.stored_results: StoredResults | None = None
        self.input_ended = False
        self.input_error: Exception | None = None
        self.input_failed = False
        self._buffers = [
            Buffer[NumberedResult](
                stage.capacity, "waits for an item", f"waits for room before {stage.name}"
            )
            for stage in stages
        ]
        self.output = Buffer[NumberedResult](
            stages[-1].capacity, f"reads the results of {path}", "waits for the results to be read"
        )
        self._buffers.append(self.output)
        # Each item holds a place here until its result is read. In an ordered run, this limits the
        # number of results that wait for an earlier result.
        places = sum(stage.workers + stage.capacity for stage in stages) + stages[-1].capacity
        self.in_flight = Buffer[None](places, "", "waits for the results to be read")
        self._reader: WaitNode | None = None

    async def start_workers(self) -> None:
        await self._start_worker("input", self._feed, None, self._buffers[0])
        for number, stage in enumerate(self._stages):
            source, target = self._buffers[number : number + 2]
            stem = stage.name.replace("/", "-")
            if [other.name for other in self._stages].count(stage.name) > 1:
                stem += f"-{number + 1}"
            for worker in range(1, stage.workers + 1):
                await self._start_worker(
                    f"{stem}-{worker}",
                    partial(self._serve_stage, stage, source, target),
                    source,
                    target,
                )
        self.in_flight.consumers.complete = True
        for buffer in self._buffers:
            buffer.producers.complete = buffer.consumers.complete = True
            if not buffer.producers.wait_nodes:
                buffer.close()

    def set_reader(self, wait_node: WaitNode | None) -> None:
        if wait_node is not self._reader:
            for side in (self.output.consumers, self.in_flight.consumers):
                if wait_node is not None:
                    side.add(wait_node)
                if self._reader is not None:
                    side.remove(self._reader)
            self._reader = wait_node

    def on_terminating(self) -> None:
        super().on_terminating()
        self.output.close()

    async def _start_worker(
        self,
        name: str,
        work: Callable[[], Awaitable[None]],
        source: Buffer[NumberedResult] | None,
        target: Buffer[NumberedResult],
    ) -> None:
        async def worker() -> None:
            current_turn.set(self._turn)  # Tools get the starting turn's priority and trace.
            await work()
            if len(target.producers.wait_nodes) == 1 and target.producers.complete:
                target.close()
            target.producers.remove(task.wait_node)

        task = SupervisedTask(self, worker, name, "transient", None, None)
        target.producers.add(task.wait_node)
        if source is not None:
            source.consumers.add(task.wait_node)
        await start_child(self, task)

    async def _feed(self) -> None:
        count = 0
        try:
            async with aclosing(_iterate(self._items)) as items:
                with until_stopped():  # This lets the input's own clean-up code await.
                    await self.in_flight.put(None)
                    async for item in items:
                        if self.stored_results and (
                            result := await self.stored_results.find(count, item)
                        ):
                            await self.output.put((count, result))
                        else:
                            await self._buffers[0].put((count, Done(item, item)))
                        count += 1
                        await self.in_flight.put(None)
                    self.total, self.input_ended = count, True
        except BaseException as error:
            self.input_error, self.input_failed = _as_failure(error, "the input"), True
            self.total, self.input_ended = count, True

    async def _serve_stage(
        self, stage: Stage, source: Buffer[NumberedResult], target: Buffer[NumberedResult]
    ) -> None:
        while True:
            try:
                number, result = await source.get()
            except BufferClosed:
                return
            if isinstance(result, Done):
                result = await _apply(stage, result)
            if self.stored_results and target is self.output:
                result = await self.stored_results.save(number, result, stage.name)
            await target.put((number, result))


async def _apply(stage: Stage, so_far: Done[Item, Value]) -> Result:
    try:
        value = stage.function(so_far.value)
        return Done(so_far.item, await value if inspect.isawaitable(value) else value)
    except BaseException as error:
        return Failed(so_far.item, stage.name, _as_failure(error, f"the stage {stage.name}"))


def _as_failure(error: BaseException, who: str) -> Exception:
    """Return the error of the user's code. Raise a cancellation, an exit or Ctrl-C instead."""
    failure = error if is_cancellation_by_scope(error) else as_crash(error, who)
    if not isinstance(failure, Exception):
        raise failure
    return failure


async def _iterate(items: Iterable[Item] | AsyncIterable[Item]) -> AsyncGenerator[Item, None]:
    if not isinstance(items, AsyncIterable):
        for item in items:
            yield item
        return
    try:
        async for item in items:
            yield item
    finally:
        if inspect.isasyncgen(items):
            await items.aclose()


class Results(Generic[Item, Value]):
    """An async iterator over the `Done` and `Failed` results of one run.

    If the input raises an error, that error is raised after the results of the earlier items.
    """

    def __init__(self, run: _PipelineRun, ordered: bool) -> None:
        self._run = run
        self._ordered = ordered
        self._out_of_order: dict[int, Result] = {}
        self._done = self._failed = 0
        self._reading = False

    @property
    def progress(self) -> Progress:
        return Progress(self._done, self._failed, self._run.total)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Done[Item, Value] | Failed[Item]:
        if self._reading and self._ordered:
            raise RuntimeError(f"{self._run.path} is ordered, so only one task can read at a time")
        self._reading = True
        try:
            return await self._next()
        finally:
            self._reading = False

    async def _next(self) -> Result:
        run, position = self._run, self._done + self._failed
        run.set_reader(wait_node := current_wait_node())
        if position % 16 == 0:  # A yield for every result would force the stages into lockstep.
            await wait_node.loop.checkpoint()
        try:
            number, result = position, self._out_of_order.pop(position, None)
            while result is None or (self._ordered and number != position):
                if result is not None:
                    self._out_of_order[number] = result
                number, result = await run.output.get()
        except BufferClosed:
            if run.terminating and not (run.input_ended and position == run.total):
                raise ActorStopped(f"{run.path} was stopped before its end", run.path) from None
            error, run.input_error = run.input_error, None
            if error is None:
                if run.stored_results and not run.input_failed:
                    run.stored_results.finish()
                raise StopAsyncIteration from None
            raise error from error.__cause__
        await run.in_flight.get()  # This never waits, because the item holds a place there.
        if isinstance(result, Done):
            self._done += 1
        else:
            self._failed += 1
        return result
