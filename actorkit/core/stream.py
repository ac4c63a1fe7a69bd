"""`ref.stream`: an async generator that runs in the actor, and is read in the caller."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Iterable
from contextlib import aclosing
from types import TracebackType
from typing import Generic, Protocol, Self, TypeVar

from anyio.lowlevel import checkpoint

from ..base import StreamRestarted
from ..values import isolate
from ..waitgraph import Parked, WaitList, WaitNode, current_wait_node
from .message import ActorMessage
from .pending_ask import AwaitingActor, Recipient

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)


class TransientChunk:
    """The base of chunks that only a reader who is present gets. They are never recorded."""

    __slots__ = ()


class Chunks(Protocol[T_co]):
    """What `async with ref.stream(...)` gives."""

    @property
    def restarted(self) -> bool:
        """Whether the durable turn that produces the chunks was cut off and has begun again."""

    def __aiter__(self) -> AsyncIterator[T_co]: ...
    def __anext__(self) -> Awaitable[T_co]: ...


async def forward_chunks(
    generator: AsyncGenerator[T, None], take: Callable[[T], Awaitable[None]]
) -> T | None:
    """Run a stream's handler, and pass each chunk to `take`. Returns the last chunk."""
    chunk = None
    async with aclosing(generator):
        step = generator.asend(None)
        while True:
            try:
                chunk = await step
            except StopAsyncIteration:
                return None if isinstance(chunk, TransientChunk) else chunk
            try:
                await take(chunk)
            except BaseException as error:
                # It is raised at the `yield`, inside any cancel scope that is open there.
                step = generator.athrow(error)
            else:
                step = generator.asend(None)


class Stream(Generic[T]):
    """As with a local generator, the handler resumes only when the reader wants the next chunk."""

    told = False

    def __init__(self, inbox: Recipient, message: ActorMessage) -> None:
        self._inbox, self.message = inbox, message
        self.restarted = False
        self._chunks: deque[T] = deque()
        self._has_read = self._must_report_restart = False
        self._error: BaseException | None = None
        self._entered = self._finished = self._left = False
        self._reader: WaitNode | None = None
        self._reading: AwaitingActor | None = None
        self._yielding: _AwaitingReader | None = None
        self._waits: WaitList = {}

    async def __aenter__(self) -> Self:
        if self._entered:
            raise RuntimeError(f"{self._title()} was already read: call ref.stream again")
        self._entered = True
        self.message.reply = self
        await self._inbox.send(self.message)
        return self

    async def __aexit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._left = True
        self._set_reader(None)
        if self._reading is not None:
            self._reading.wake()
        if self._inbox.durable:  # Its turn goes on without a reader.
            if self._yielding is not None:
                self._yielding.wake()
        elif not self._finished:
            consumer = self.message.consumer
            self._inbox.withdraw(self.message)
            if consumer is not None and (kind is None or issubclass(kind, Exception)):
                await consumer.wait_for_end_of(self.message)

    def __aiter__(self) -> AsyncIterator[T]:
        return _StreamIterator(self)

    async def __anext__(self) -> T:
        if not self._entered or self._left:
            raise RuntimeError(
                f"read {self._title()} inside `async with ref.stream(...) as chunks`"
            )
        if self._reading is not None:
            raise RuntimeError(f"another task is already reading {self._title()}")
        wait_node = current_wait_node()
        if self._chunks or self._finished:
            await checkpoint()
        else:
            if self._yielding is not None:
                self._yielding.wake()
            self._reading = AwaitingActor(wait_node, self._inbox, self.message)
            try:
                await self._reading.park()
            finally:
                self._reading = None
        if self._must_report_restart:
            self._has_read = self._must_report_restart = False
            raise StreamRestarted(f"{self._title()} starts again from its first chunk")
        if self._chunks:
            self._has_read = True
            return self._chunks.popleft()
        error, self._error = self._error, None
        raise error or StopAsyncIteration

    def succeed(self, value: object) -> None:
        self._finished = True
        if self._reading is not None:
            self._reading.wake()

    def fail(self, error: BaseException) -> None:
        self._error = error
        self.succeed(None)

    def abandoned(self) -> bool:
        return self._left

    def catch_up(self, chunks: Iterable[T], *, restarted: bool) -> None:
        """Add the chunks that a durable turn had yielded before this reader joined it."""
        self.restarted = restarted
        self._chunks.extend(chunks)

    def restart(self) -> None:
        self.restarted, self._must_report_restart = True, self._has_read
        self._chunks.clear()

    def push(self, chunk: T) -> None:
        self._chunks.append(isolate(chunk))
        if self._reading is not None:
            self._reading.wake()

    async def send(self, wait_node: WaitNode, chunk: T) -> None:
        self.push(chunk)
        self._yielding = _AwaitingReader(wait_node, self._waits, self)
        try:
            await self._yielding.park()
        finally:
            self._yielding = None

    def _set_reader(self, wait_node: WaitNode | None) -> None:
        if wait_node is not self._reader:
            if self._reader is not None:
                self._reader.stop_serving(self._waits)
            if wait_node is not None:
                wait_node.blocked_wait_lists.append(self._waits)
            self._reader = wait_node

    def _title(self) -> str:
        return f"the stream {self._inbox.path}.{self.message.handler.name}"


class _StreamIterator(Generic[T]):
    """An `async for` over a stream. For as long as it lasts, its task is the reader."""

    def __init__(self, stream: Stream[T]) -> None:
        self._stream = stream

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        self._stream._set_reader(current_wait_node())
        return self._stream.__anext__()

    def __del__(self) -> None:
        self._stream._set_reader(None)


class _AwaitingReader(Parked):
    __slots__ = ("_stream",)

    # In a deadlock the reader gets the error, at the line that waits for this actor.
    breakable = False

    def __init__(self, wait_node: WaitNode, listed_in: WaitList, stream: Stream[T]) -> None:
        super().__init__(wait_node, listed_in)
        self._stream = stream

    def blockers(self) -> Collection[WaitNode]:
        # Outside an `async for`, any task may turn out to be the next to read.
        return () if self._stream._reader is None else (self._stream._reader,)

    def describe(self) -> str:
        return f"waits for the reader of {self._stream.message.handler.name}"
