"""One run of a pipeline: a feeder, the workers of each stage, and the reader of the results."""

from __future__ import annotations

import inspect
from collections.abc import (
    AsyncGenerator,
    AsyncIterable,
    AsyncIterator,
    Callable,
    Iterable,
    Sequence,
    Sized,
)
from contextlib import aclosing, asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, Generic, Self, TypeVar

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
from .buffer import Buffer, Drained
from .results import Done, Failed, Progress, Result

if TYPE_CHECKING:
    from .resuming import Ledger

Item = TypeVar("Item")
Value = TypeVar("Value")

# An item's place in the input, and what has become of it so far.
Parcel = tuple[int, Result]


@attrs.frozen
class Stage:
    function: Callable[[Any], Any]
    name: str
    workers: int
    capacity: int


@asynccontextmanager
async def running(
    parent: Parent,
    stages: Sequence[Stage],
    items: Iterable[Any] | AsyncIterable[Any],
    ordered: bool,
    name: str | None,
    durable: bool,
) -> AsyncIterator[Results[Any, Any]]:
    above = parent._supervisor_node()
    run = _PipelineRun(above, child_path(above, name, "pipeline"), stages, items)
    storage = storage_for(runtime_of(above), "a durable run") if durable else None
    await start_child(above, run)
    try:
        if storage is not None:
            from .resuming import Ledger  # cattrs is slow to import.

            storage.running.add(run.path)
            run.ledger = Ledger(storage, run.path, stages[-1].function)
            await run.ledger.open()
        await run.start_workers()
        yield Results(run, ordered)
    finally:
        run.read_by(None)
        with anyio.CancelScope(shield=True):
            await stop_node(run)
        if storage is not None:
            storage.running.discard(run.path)


class _PipelineRun(SupervisorNode):
    """The supervisor of the workers. It is temporary, as half-read input cannot be read again."""

    def __init__(
        self,
        above: SupervisorNode,
        path: str,
        stages: Sequence[Stage],
        items: Iterable[Any] | AsyncIterable[Any],
    ) -> None:
        policy = above.policy.for_subtree(together=True)
        super().__init__(above.tree, path, policy, "temporary")
        self._stages, self._items = stages, items
        self._turn = current_turn.get()
        self.total = (
            len(items)
            if isinstance(items, Sized) and not isinstance(items, AsyncIterable)
            else None
        )
        self.ledger: Ledger | None = None
        self.fed_all = False
        self.input_error: Exception | None = None
        self.ended_badly = False
        self._buffers = [
            Buffer[Parcel](
                stage.capacity, "waits for an item", f"waits for room before {stage.name}"
            )
            for stage in stages
        ]
        self.output = Buffer[Parcel](
            stages[-1].capacity, f"reads the results of {path}", "waits for the results to be read"
        )
        self._buffers.append(self.output)
        # Each item holds a place here until it is read, which bounds those that wait for order.
        places = sum(stage.workers + stage.capacity for stage in stages) + stages[-1].capacity
        self.in_flight = Buffer[None](places, "", "waits for the results to be read")
        self._reader: WaitNode | None = None

    async def start_workers(self) -> None:
        await self._start("input", self._feed, None, self._buffers[0])
        for number, stage in enumerate(self._stages):
            source, target = self._buffers[number : number + 2]
            stem = stage.name.replace("/", "-")
            if [other.name for other in self._stages].count(stage.name) > 1:
                stem += f"-{number + 1}"
            for worker in range(1, stage.workers + 1):
                await self._start(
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

    def read_by(self, wait_node: WaitNode | None) -> None:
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

    async def _start(
        self,
        name: str,
        work: Callable[[], Any],
        source: Buffer[Parcel] | None,
        target: Buffer[Parcel],
    ) -> None:
        async def worker() -> None:
            current_turn.set(self._turn)  # Its tools have the priority and trace of that turn.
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
            async with aclosing(_one_by_one(self._items)) as items:
                with until_stopped():  # So that the input's own clean-up can await.
                    await self.in_flight.put(None)
                    async for item in items:
                        if self.ledger and (result := await self.ledger.recall(count, item)):
                            await self.output.put((count, result))
                        else:
                            await self._buffers[0].put((count, Done(item, item)))
                        count += 1
                        await self.in_flight.put(None)
                    self.total, self.fed_all = count, True
        except BaseException as error:
            self.input_error, self.ended_badly = _as_failure(error, "the input"), True
            self.total, self.fed_all = count, True

    async def _serve_stage(
        self, stage: Stage, source: Buffer[Parcel], target: Buffer[Parcel]
    ) -> None:
        while True:
            try:
                number, result = await source.get()
            except Drained:
                return
            if isinstance(result, Done):
                result = await _apply(stage, result)
            if self.ledger and target is self.output:
                result = await self.ledger.keep(number, result, stage.name)
            await target.put((number, result))


async def _apply(stage: Stage, so_far: Done[Any, Any]) -> Result:
    try:
        value = stage.function(so_far.value)
        return Done(so_far.item, await value if inspect.isawaitable(value) else value)
    except BaseException as error:
        return Failed(so_far.item, stage.name, _as_failure(error, f"the stage {stage.name}"))


def _as_failure(error: BaseException, who: str) -> Exception:
    """Raises what is no failure of the user's code: a cancellation, an exit, Ctrl-C."""
    failure = error if is_cancellation_by_scope(error) else as_crash(error, who)
    if not isinstance(failure, Exception):
        raise failure
    return failure


async def _one_by_one(items: Iterable[Any] | AsyncIterable[Any]) -> AsyncGenerator[Any, None]:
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

    An error of the input itself is raised after the results of the items before it.
    """

    def __init__(self, run: _PipelineRun, ordered: bool) -> None:
        self._run = run
        self._ordered = ordered
        self._early: dict[int, Result] = {}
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
        run.read_by(wait_node := current_wait_node())
        if position % 16 == 0:  # Yielding for each result would make the stages move in step.
            await wait_node.loop.checkpoint()
        try:
            number, result = position, self._early.pop(position, None)
            while result is None or (self._ordered and number != position):
                if result is not None:
                    self._early[number] = result
                number, result = await run.output.get()
        except Drained:
            if run.terminating and not (run.fed_all and position == run.total):
                raise ActorStopped(f"{run.path} was stopped before its end", run.path) from None
            error, run.input_error = run.input_error, None
            if error is None:
                if run.ledger and not run.ended_badly:
                    run.ledger.finish()
                raise StopAsyncIteration from None
            raise error from error.__cause__
        await run.in_flight.get()  # It holds this item's place, so this does not wait.
        if isinstance(result, Done):
            self._done += 1
        else:
            self._failed += 1
        return result
