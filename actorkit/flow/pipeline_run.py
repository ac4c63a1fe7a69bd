"""One run of a pipeline: the task that reads the input, the workers, and the result iterator."""

from __future__ import annotations

import math
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Sequence,
    Sized,
)
from contextlib import aclosing, asynccontextmanager, suppress
from typing import Any, Generic, NamedTuple, Self

import anyio
from typing_extensions import TypeVar

from mailboxes import MailboxFull
from supervisors import until_stopped
from supervisors.lowlevel import SupervisorNode, child_path

from ..actors import Parent
from ..base import ActorStopped
from ..core import SupervisedTask, current_turn, runtime_of, start_child, stop_node
from ..durable import storage_for
from ..waitgraph import WaitNode, current_wait_node
from .buffer import Buffer, BufferClosed, BufferSide
from .links import Outlet, StageLink
from .results import Done, Failed, Progress
from .stage import Packet, Stage, as_failure
from .stored_results import StoredResults
from .stored_stages import StoredStage
from .workers import Batcher, FlatMap, OneToOne, StageWorker, iterate

Item = TypeVar("Item")
Value = TypeVar("Value")
Source = TypeVar("Source", default=Item)

_MAX_ADDED = 1_000_000
# A reader that has not had to wait for this many results lets other tasks run. A yield for each
# result would put the stages in lockstep.
_READS_PER_YIELD = 16


class PipelineOptions(NamedTuple):
    ordered: bool
    name: str | None
    durable: bool
    retry_failed: bool


@asynccontextmanager
async def run_pipeline(
    parent: Parent,
    stages: Sequence[Stage],
    items: Iterable[Item] | AsyncIterable[Item],
    options: PipelineOptions,
) -> AsyncIterator[Results[Item, Any, Any]]:
    supervisor = parent._actorkit_supervisor()
    path = child_path(supervisor, options.name, "pipeline")
    run = _PipelineRun(supervisor, path, stages, items, options.ordered)
    storage = storage_for(runtime_of(supervisor), "a durable run") if options.durable else None
    await start_child(supervisor, run)
    try:
        added = []
        if storage is not None:
            storage.running.add(run.path)
            run.stored = StoredResults(storage, run.path, stages, options.retry_failed)
            added = await run.stored.open()
        await run.start_workers()
        for item in added:
            await run.add_item(item)
        yield Results(run, options.ordered)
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
        ordered: bool,
    ) -> None:
        policy = supervisor.policy.for_subtree(together=True)
        super().__init__(supervisor.tree, path, policy, "temporary")
        self._stages, self._items = stages, items
        self._turn = current_turn.get()
        self._input_size: int | None = None
        if isinstance(items, Sized) and not isinstance(items, AsyncIterable):
            self._input_size = len(items)
        self._done = self._failed = self._added_count = 0
        self.stored: StoredResults | None = None
        self.input_error: Exception | None = None
        self.input_failed = False
        self.feeding = 1
        """How many added items are not in the first link yet, plus 1 until the input has ended."""
        self._added = Buffer[object](math.inf, "waits for the reader to add an item", "")
        self._has_input_ended = self._is_feeding_added = False
        reading, waiting = f"reads the results of {path}", "waits for the results to be read"
        self.output = StageLink(None, stages[-1].capacity, reading, waiting)
        self._links = [
            *(
                StageLink(it, it.capacity, "waits for an item", f"waits for room before {it.name}")
                for it in stages
            ),
            self.output,
        ]
        self._outlets = self._make_outlets(ordered)
        self._reader: WaitNode | None = None
        self._readers = BufferSide(waiting)
        self._places = math.inf
        """How many inputs fit in the run. This is unknown if a stage renumbers."""
        if not any(stage.renumbers for stage in stages):
            self._places = sum(it.workers + it.capacity for it in stages) + stages[-1].capacity

    def _make_outlets(self, ordered: bool) -> dict[int, Outlet]:
        """Return the outlet that leads into each segment, by the position of its first link."""
        stages, outlets, start = self._stages, {}, 0
        for end in (*(number for number, it in enumerate(stages) if it.renumbers), len(stages)):
            if ordered:
                places = sum(stage.workers + stage.capacity for stage in stages[start:end])
                places += stages[min(end, len(stages) - 1)].capacity
                self._links[end].window = Buffer(places, "", "waits for the results to be read")
            outlets[start] = Outlet(self._links[start], self._links[end].window)
            start = end + 1
        return outlets

    async def start_workers(self) -> None:
        sides = [self._added.producers]
        await self._start_worker("input", self._feed, [self._links[0].producers])
        for number, stage in enumerate(self._stages):
            worker = self._worker_for(number)
            own = [*_consumer_sides(self._links[number]), self._links[number + 1].producers]
            own += [worker.workers] if isinstance(worker, FlatMap) else []
            stem = stage.name.replace("/", "-")
            if [other.name for other in self._stages].count(stage.name) > 1:
                stem += f"-{number + 1}"
            for count in range(1, stage.workers + 1):
                await self._start_worker(f"{stem}-{count}", worker.serve, own)
            sides += own
        for side in (
            *sides,
            self._links[0].producers,
            self._readers,
            *_consumer_sides(self.output),
        ):
            side.complete = True

    def _worker_for(self, number: int) -> StageWorker:
        stage, stored = self._stages[number], None
        if self.stored is not None:
            stored = StoredStage(self.stored, self._stages, number)
        if not stage.renumbers:
            simple = OneToOne(self, stage, self._links[number], stored)
            simple.target = self._links[number + 1]
            return simple
        cls = FlatMap if stage.kind == "flat_map" else Batcher
        worker: FlatMap | Batcher = cls(self, stage, self._links[number], stored)
        worker.outlet = self._outlets[number + 1]
        return worker

    async def _start_worker(
        self, name: str, work: Callable[[], Awaitable[None]], sides: Iterable[BufferSide]
    ) -> None:
        async def worker() -> None:
            current_turn.set(self._turn)  # Tools get the starting turn's priority and trace.
            await work()

        task = SupervisedTask(self, worker, name, "transient", None, None)
        for side in sides:
            side.add(task.wait_node)
        await start_child(self, task)

    def set_reader(self, wait_node: WaitNode | None) -> None:
        if wait_node is not self._reader:
            fed = self._added.producers, self._links[0].producers  # The reader may add items.
            for side in (self._readers, *_consumer_sides(self.output), *fed):
                if wait_node is not None:
                    side.add(wait_node)
                if self._reader is not None:
                    side.remove(self._reader)
            self._reader = wait_node

    def on_terminating(self) -> None:
        super().on_terminating()
        self.output.close()

    def end(self) -> None:
        self._added.close()
        for link in self._links:
            link.close()

    # The input.

    async def _feed(self) -> None:
        count, wait_node = 0, current_wait_node()
        try:
            async with aclosing(iterate(self._items)) as items:
                with until_stopped():  # This lets the input's own clean-up code await.
                    async for item in items:
                        if self.stored is None:
                            await self._outlets[0].emit(Packet(item, item))
                        else:
                            await self._feed_one(item)
                        count += 1
                        while count - self._done - self._failed >= self._places:
                            await self._readers.wait(wait_node)
        except BaseException as error:
            self._fail_input(error)
        self._links[0].producers.remove(wait_node)
        if not self.terminating:
            self._input_size, self._has_input_ended = count, True
            self.finish_feeding()
            if self._added.items:
                await self._start_feeding_added()

    async def _start_feeding_added(self) -> None:
        if not self._is_feeding_added:
            self._is_feeding_added = True
            with anyio.CancelScope(shield=True):
                await self._start_worker("added", self._feed_added, [self._links[0].producers])

    async def _feed_added(self) -> None:
        with suppress(BufferClosed):
            while True:
                item = await self._added.get()
                try:
                    await self._feed_one(item)
                except Exception as error:
                    self._fail_input(error)
                self.finish_feeding()

    async def _feed_one(self, item: object) -> None:
        lineage, final = (None, None) if self.stored is None else await self.stored.find(item)
        packet = Packet(item, item, lineage)
        if final is not None:
            packet.set_result(final)
        await self._outlets[0].emit(packet, None if final is None else self.output)

    def _fail_input(self, error: BaseException) -> None:
        self.input_error, self.input_failed = as_failure(error, "the input"), True

    async def add_item(self, item: object) -> None:
        self.feeding += 1
        self._added_count += 1
        await self._added.put(item)
        # An input of unknown length may never end, so added items do not wait for it.
        if self._has_input_ended or self._input_size is None:
            await self._start_feeding_added()

    def check_not_stopped(self) -> None:
        if self.output.is_closed:
            raise ActorStopped(f"{self.path} was stopped before its end", self.path)

    def check_room_to_add(self) -> None:
        if self._added.is_closed:
            raise RuntimeError(f"{self.path} has ended: add items while you read its results")
        self.check_not_stopped()
        if len(self._added.items) >= _MAX_ADDED:
            raise MailboxFull(f"{self.path} already has {_MAX_ADDED:,} added items waiting")

    # What is in flight. These are also the methods of `RunState`.

    def finish_feeding(self) -> None:
        self.feeding -= 1
        self._wake_those_who_wait_for_the_end()

    def finish(self, link: StageLink, key: Any = None) -> None:
        link.finish(key)
        if not (link.unfinished or self.feeding):
            self._wake_those_who_wait_for_the_end()

    def _wake_those_who_wait_for_the_end(self) -> None:
        if not self.feeding:
            first = next((it for it, link in enumerate(self._links) if link.unfinished), -1)
            if first < 0 or (first < len(self._stages) and self._stages[first].kind == "batch"):
                self._links[first].producers.wake_all()

    def is_drained_before(self, link: StageLink) -> bool:
        if self.feeding:
            return False
        return not any(each.unfinished for each in self._links[: self._links.index(link)])

    def release(self, packet: Packet, has_failed: bool = False) -> None:
        if not packet.inputs:
            self._failed += has_failed
            self._done += not has_failed
        for each in packet.inputs:
            each.packets -= 1
            each.has_failed |= has_failed
            if not each.packets:
                self._failed += each.has_failed
                self._done += not each.has_failed
        if self._readers.sleepers:
            self._readers.wake_one()

    def progress(self) -> Progress:
        total = None if self._input_size is None else self._input_size + self._added_count
        return Progress(self._done, self._failed, total)


def _consumer_sides(link: StageLink) -> list[BufferSide]:
    return [link.consumers] if link.window is None else [link.consumers, link.window.consumers]


class Results(Generic[Item, Value, Source]):
    """An async iterator over the `Done` and `Failed` results of one run.

    It ends when the input is exhausted and nothing is in flight. If the input raises an error, that
    error is raised after the results of the earlier items.

    If the run's parent stops first, reading raises `ActorStopped`.
    """

    def __init__(self, run: _PipelineRun, ordered: bool) -> None:
        self._run = run
        self._ordered = ordered
        self._reads_until_yield = 0
        self._reading = False

    @property
    def progress(self) -> Progress:
        """How many inputs have been finished. It counts inputs, not results.

        Its `done` does not include the `failed` inputs, so show their sum in a progress bar.
        """
        return self._run.progress()

    async def add(self, item: Item) -> None:
        """Feed another item to the run. This never waits for a result to be read.

        If the input has a length, added items come after it. A durable run stores the item. When it
        is resumed, it feeds the stored items again, and adding one of those again has no effect.

        The run ends as soon as it has no work, so add items before you read the next result. If
        several tasks read, one task can end the run before another has added its items. So add
        items only when a single task reads.

        Args:
            item: An item for the first stage.

        Raises:
            RuntimeError: The run has ended.
            ActorStopped: The run was stopped before its end.
            MailboxFull: A million added items are already waiting.
            DataError: The run is durable, and the item cannot be stored.

        If the call is cancelled, the item may or may not have been added.
        """
        run = self._run
        run.check_room_to_add()
        run.feeding += 1  # The run must not end while the item is being stored.
        try:
            if run.stored is None or await run.stored.remember(item):
                await run.add_item(item)
        finally:
            run.finish_feeding()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Done[Source, Value] | Failed[Item | Source]:
        if self._reading and self._ordered:
            raise RuntimeError(f"{self._run.path} is ordered, so only one task can read at a time")
        run, output = self._run, self._run.output
        run.set_reader(wait_node := current_wait_node())
        self._reading = True
        try:
            self._reads_until_yield -= 1
            if self._reads_until_yield < 0:
                self._reads_until_yield = _READS_PER_YIELD - 1
                await wait_node.loop.checkpoint()
            while output.items or not run.is_drained_before(output):
                if not output.items:
                    run.check_not_stopped()
                    await output.producers.wait(wait_node)
                    self._reads_until_yield = _READS_PER_YIELD - 1
                    continue
                packet = output.take()
                run.release(packet, packet.failure is not None)
                run.finish(output)
                if (result := packet.result()) is not None:
                    return result
        finally:
            self._reading = False
        run.end()
        error, run.input_error = run.input_error, None
        if error is not None:
            raise error from error.__cause__
        if run.stored and not run.input_failed:
            run.stored.finish()
        raise StopAsyncIteration
