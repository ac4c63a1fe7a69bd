"""Streams that a turn reads: a wrapper that records the chunks, and a stream that replays them."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from typing import Generic, Self, TypeVar

from anyio.lowlevel import checkpoint

from ..base import StreamRestarted
from ..codec import is_larger
from ..core import Chunks, TransientChunk
from ..values import isolate

T = TypeVar("T")


class RecordingStream(Generic[T]):
    def __init__(self, live: Chunks[T], largest: int) -> None:
        self._live, self._largest, self._is_full = live, largest, False
        self.chunks: list[T] = []
        self.error: Exception | None = None
        self.has_ended = False

    @property
    def restarted(self) -> bool:
        return self._live.restarted

    def __aiter__(self) -> AsyncIterator[T]:
        return _ChunkIterator(self, aiter(self._live))

    def __anext__(self) -> Awaitable[T]:
        return self.record(anext(self._live))

    async def record(self, next_chunk: Awaitable[T]) -> T:
        try:
            chunk = await next_chunk
        except StopAsyncIteration:
            self.has_ended = True
            raise
        except StreamRestarted:
            self.chunks, self._is_full = [], False
            raise
        except Exception as error:
            self.error = error
            raise
        if not (isinstance(chunk, TransientChunk) or self._is_full):
            self.chunks.append(isolate(chunk))
            # Measuring is expensive, so do it less often as the list grows. Once the chunks are too
            # large, only a summary will be stored.
            if len(self.chunks) % (1 << max(len(self.chunks).bit_length() - 3, 0)) == 0:
                self._is_full = is_larger(self.chunks, self._largest)
        return chunk


class _ChunkIterator(Generic[T]):
    """Holds the live iterator. The wait graph tracks a reader only while its iterator exists."""

    def __init__(self, stream: RecordingStream[T], iterator: AsyncIterator[T]) -> None:
        self._stream, self._iterator = stream, iterator

    def __aiter__(self) -> Self:
        return self

    def __anext__(self) -> Awaitable[T]:
        return self._stream.record(anext(self._iterator))


class ReplayedStream(Generic[T]):
    restarted = False

    def __init__(self, chunks: Iterable[T], on_end: Callable[[], Awaitable[None]]) -> None:
        self._chunks, self._on_end = deque(chunks), on_end

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> T:
        await checkpoint()
        if self._chunks:
            return self._chunks.popleft()
        await self._on_end()
        raise StopAsyncIteration
