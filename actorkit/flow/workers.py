"""What the workers of each kind of stage do with a packet."""

from __future__ import annotations

import inspect
import math
from collections.abc import AsyncGenerator, AsyncIterable, Iterable, Sized
from contextlib import aclosing
from types import CoroutineType
from typing import Any, Protocol, TypeVar

import anyio
from anyio.lowlevel import checkpoint_if_cancelled

from ..base import StoreError
from ..waitgraph import current_wait_node
from .buffer import BufferSide
from .links import Outlet, StageLink
from .results import Done, Failed, Result
from .stage import Lineage, Packet, Stage
from .stored_stages import FanOut, StoredStage

T = TypeVar("T")

# How many values a resumed run holds while it waits for the rest of their recorded batches.
_MAX_REGROUPING = 100_000


class RunState(Protocol):
    def finish(self, link: StageLink, key: object = None) -> None:
        """Count one packet of the link as processed."""

    def release(self, packet: Packet, has_failed: bool = False) -> None:
        """Count the packet as gone, for each of its inputs."""

    def is_drained_before(self, link: StageLink) -> bool:
        """Whether no packet can reach the link, unless the reader adds an item."""


class StageWorker:
    """The state that the workers of one stage share. Each worker runs `serve`."""

    def __init__(
        self, run: RunState, stage: Stage, source: StageLink, stored: StoredStage | None
    ) -> None:
        self._run, self._stage, self._source, self._stored = run, stage, source, stored

    async def serve(self) -> None:
        raise NotImplementedError

    async def _failure(self, item: object, error: BaseException) -> Failed[object]:
        failure = self._stage.failure(item, error)
        await checkpoint_if_cancelled()  # A stage that was cut off has not failed.
        return failure


class OneToOne(StageWorker):
    """The stages `then` and `filter`."""

    target: StageLink

    async def serve(self) -> None:
        source, target, stored = self._source, self.target, self._stored
        wait_node = current_wait_node()
        while (packet := source.poll()) or not source.is_closed:
            if packet is None:
                await source.producers.wait(wait_node)
                continue
            key = packet.key
            if stored is not None:
                await self._apply_once(packet, stored)
            elif packet.has_value:
                await self._apply(packet)
            if target.add(packet):
                await target.consumers.wait(wait_node)
            self._run.finish(source, key)

    async def _apply(self, packet: Packet) -> None:
        try:
            value = self._stage.function(packet.value)
            if type(value) is CoroutineType or inspect.isawaitable(value):
                value = await value
            if self._stage.kind == "then":
                packet.value = value
            elif not value:
                packet.set_result(None)
        except BaseException as error:
            packet.set_result(await self._failure(packet.item, error))

    async def _apply_once(self, packet: Packet, stored: StoredStage) -> None:
        """Use the stage's stored result if there is one. A filter stores its verdict."""
        is_filter = self._stage.kind == "filter"
        if packet.has_value and packet.lineage is None:
            await self._apply(packet)
        elif packet.has_value and packet.lineage is not None:
            packet.lineage = lineage = packet.lineage.below(stored.id)
            try:
                if (result := await stored.result_at(lineage, packet.item)) is None:
                    await self._apply(packet)
                    value = packet.has_value if is_filter else packet.value
                    await stored.save_result(lineage, packet.failure or Done(packet.item, value))
                elif not (is_filter and isinstance(result, Done)):
                    packet.set_result(result)
                elif not result.value:
                    packet.set_result(None)
            except StoreError as error:
                packet.set_result(Failed(packet.item, self._stage.name, error))
        await stored.save_if_final(packet)


class FlatMap(StageWorker):
    outlet: Outlet

    def __init__(
        self, run: RunState, stage: Stage, source: StageLink, stored: StoredStage | None
    ) -> None:
        super().__init__(run, stage, source, stored)
        self.workers = BufferSide("waits for an earlier item")
        self._finished_count = 0

    async def serve(self) -> None:
        source = self._source
        while (packet := source.poll()) or not source.is_closed:
            if packet is None:
                await source.producers.wait(current_wait_node())
            else:
                await self._process(packet)
                self._run.finish(source, packet.key)

    async def _process(self, packet: Packet) -> None:
        if isinstance(earlier := packet.result(), Done):
            async with aclosing(self._results_of(earlier, packet.lineage)) as results:
                async for result, lineage in results:
                    await self._emit(packet, result, lineage)
        elif earlier is not None:
            await self._emit(packet, earlier, None)
        await self._wait_for_earlier_packets(packet)
        self._run.release(packet)
        self._finished_count += 1
        self.workers.wake_all()

    async def _emit(self, parent: Packet, result: Result, lineage: Lineage | None) -> None:
        await self._wait_for_earlier_packets(parent)
        for each in parent.shared_inputs():
            each.packets += 1
        packet = Packet(parent.item, None, lineage, parent.inputs, parent.is_batched)
        packet.set_result(result)
        await self.outlet.emit(packet)

    async def _wait_for_earlier_packets(self, packet: Packet) -> None:
        while self._source.window is not None and self._finished_count < packet.number:
            await self.workers.wait(current_wait_node())

    async def _results_of(
        self, done: Done[Any, Any], lineage: Lineage | None
    ) -> AsyncGenerator[tuple[Result, Lineage | None], None]:
        fan_out = None if self._stored is None or lineage is None else FanOut(self._stored, lineage)
        try:
            if fan_out is not None:
                while recorded := await fan_out.next_recorded(done.item):
                    yield recorded
                if fan_out.is_complete:
                    return
            try:
                values: Any = self._stage.function(done.value)
                if inspect.isawaitable(values):
                    values = await values
                if (
                    fan_out is not None
                    and isinstance(values, Sized)
                    and isinstance(values, Iterable)
                ):
                    values = await fan_out.save_all(list(values))
                async with aclosing(iterate(values)) as each_value:
                    async for value in each_value:
                        if fan_out is None:
                            yield Done(done.item, value), None
                        elif (place := await fan_out.save_next(value)) is not None:
                            yield Done(done.item, value), place
                failure = None
            except (GeneratorExit, StoreError):
                raise
            except BaseException as error:
                failure = await self._failure(done.item, error)
            if fan_out is not None:
                await fan_out.save_end(failure)
        except StoreError as error:
            failure = Failed(done.item, self._stage.name, error)
        if failure is not None:
            yield failure, None


class Batcher(StageWorker):
    """In a resumed run, a value that was in a batch before joins the same batch again."""

    outlet: Outlet

    def __init__(
        self, run: RunState, stage: Stage, source: StageLink, stored: StoredStage | None
    ) -> None:
        super().__init__(run, stage, source, stored)
        self._open: list[Packet] = []
        self._deadline = math.inf
        self._later_failures: list[Packet] = []
        """In an ordered run, the failures that come after the first value of the next batch."""
        self._regrouping: dict[str, dict[int, Packet]] = {}

    async def serve(self) -> None:
        source, wait_node = self._source, current_wait_node()
        while not source.is_closed:
            if self._open and anyio.current_time() >= self._deadline:
                await self._emit_open()
            elif source.items:
                await self._process(source.take())
            elif self._regrouping and self._run.is_drained_before(source):
                await self._give_up_regrouping()
            elif self._open and self._run.is_drained_before(source):
                await self._emit_open()
            else:
                with anyio.CancelScope(deadline=self._deadline):
                    await source.producers.wait(wait_node, has_deadline=self._deadline < math.inf)

    async def _process(self, packet: Packet) -> None:
        if packet.failure is not None:
            await self._pass_failure(packet)
        elif not packet.has_value:
            self._run.release(packet)
            self._run.finish(self._source)
        elif self._stored is None or packet.lineage is None:
            await self._add(packet)
        else:
            await self._regroup(packet, self._stored, packet.lineage)

    async def _pass_failure(self, packet: Packet) -> None:
        self._later_failures.append(packet)
        is_full = len(self._later_failures) >= _MAX_REGROUPING
        if is_full and self._open:
            await self._emit_open()
        elif is_full or self._source.window is None or not (self._open or self._regrouping):
            await self._emit_failures()

    async def _emit_failures(self) -> None:
        failures, self._later_failures = self._later_failures, []
        for packet in failures:
            await self.outlet.emit(packet)
            self._run.finish(self._source)

    async def _add(self, packet: Packet) -> None:
        if not self._open and self._stage.within is not None:
            self._deadline = anyio.current_time() + self._stage.within
        self._open.append(packet)
        if len(self._open) >= self._stage.size:
            await self._emit_open()

    async def _regroup(self, packet: Packet, stored: StoredStage, lineage: Lineage) -> None:
        try:
            membership = await stored.membership_of(lineage)
        except StoreError as error:
            packet.set_result(Failed(packet.item, self._stage.name, error))
            return await self._pass_failure(packet)
        if membership is None:
            return await self._add(packet)
        batch, position, size = membership
        members = self._regrouping.setdefault(batch.key, {})
        members[position] = packet
        if len(members) == size:
            del self._regrouping[batch.key]
            if self._open and self._source.window is not None:
                await self._emit_open()
            await self._emit([members[each] for each in range(size)], batch)
        elif len(self._regrouping) * self._stage.size > max(_MAX_REGROUPING, 100 * size):
            await self._give_up_regrouping()

    async def _give_up_regrouping(self) -> None:
        """The input has changed, so the oldest incomplete batch's values go into new batches."""
        for packet in self._regrouping.pop(next(iter(self._regrouping))).values():
            await self._add(packet)

    async def _emit_open(self) -> None:
        members, self._open, self._deadline = self._open, [], math.inf
        lineage = None
        try:
            if self._stored is not None:
                lineage = await self._stored.save_batch([each.lineage for each in members])
        except StoreError as error:
            await self._emit(members, None, error)
        else:
            await self._emit(members, lineage)

    async def _emit(
        self, members: list[Packet], lineage: Lineage | None, error: StoreError | None = None
    ) -> None:
        items: list[object] = []
        for packet in members:
            items += packet.item if packet.is_batched else [packet.item]
        inputs = tuple(each for packet in members for each in packet.shared_inputs())
        batch = Packet(items, [each.value for each in members], lineage, inputs, is_batched=True)
        if error is not None:
            batch.set_result(Failed(items, self._stage.name, error))
        await self.outlet.emit(batch)
        for _ in members:
            self._run.finish(self._source)
        await self._emit_failures()


async def iterate(items: Iterable[T] | AsyncIterable[T]) -> AsyncGenerator[T, None]:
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
