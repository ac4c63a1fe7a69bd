"""Records the chunks of a stream that a durable turn reads, and replays them in a later run."""

from __future__ import annotations

from collections.abc import AsyncIterator
from types import GenericAlias
from typing import TypeVar

from anyio.lowlevel import checkpoint

from ..base import ReplayDiverged, StreamRestarted
from ..codec import Json, chunk_type
from ..core import Chunks, Handler, TransientChunk
from ..store import ABSENT
from .step import Step

T = TypeVar("T")


class JournalReplayStream(AsyncIterator[object]):
    restarted = False

    def __init__(self, step: Step, handler: Handler) -> None:
        self._step, self._handler = step, handler
        list_type = GenericAlias(list, (chunk_type(handler.function),))
        self._chunks = iter(step.journal.value_of(step, list_type))

    async def __anext__(self) -> object:
        await checkpoint()
        step = self._step
        for chunk in self._chunks:
            return chunk
        if step.left_early:
            title = step.journal.title_of(step)
            raise ReplayDiverged(f"{title} is read further than when this turn first ran")
        if step.error is not ABSENT:
            raise step.journal.error_of(step, self._handler.raises)
        raise StopAsyncIteration


class JournalingStream(AsyncIterator[T]):
    def __init__(self, step: Step, handler: Handler, live: Chunks[T]) -> None:
        self._step, self._live = step, live
        self._chunk_type = chunk_type(handler.function)
        self._chunks: list[Json] = []

    @property
    def restarted(self) -> bool:
        return self._live.restarted

    async def __anext__(self) -> T:
        step, journal = self._step, self._step.journal
        if step.finished:
            raise StopAsyncIteration
        try:
            chunk = await anext(self._live)
            if not isinstance(chunk, TransientChunk):
                self._chunks.append(journal.encode_result(step, chunk, self._chunk_type))
        except StreamRestarted:
            self._chunks.clear()
            raise
        except StopAsyncIteration:
            await self.finish()
            raise
        except Exception as error:
            await journal.failed(step, error, self._chunks)
            raise
        return chunk

    async def finish(self, *, left_early: bool = False) -> None:
        self._step.value, self._step.left_early = self._chunks, left_early
        self._step.journal.record(self._step)
        await self._step.journal.flush()
