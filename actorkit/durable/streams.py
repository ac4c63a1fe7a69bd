"""A stream that a durable turn reads: what it got is recorded, and read again from there."""

from __future__ import annotations

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from types import GenericAlias
from typing import TYPE_CHECKING, Any, Self

from anyio.lowlevel import checkpoint

from ..base import ReplayDiverged, StreamRestarted
from ..codec import Json, chunk_type
from ..core.handlers import Handler
from ..core.stream import Chunks, Fleeting

if TYPE_CHECKING:
    from .step import Step


class Replayed:
    restarted = False

    def __init__(self, step: Step, handler: Handler) -> None:
        self._step, self._handler = step, handler
        kind = GenericAlias(list, (chunk_type(handler.function),))
        self._chunks = iter(step.journal.value_of(step, kind))

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        await checkpoint()
        step = self._step
        for chunk in self._chunks:
            return chunk
        if "left" in step.fields:
            title = step.journal.title_of(step)
            raise ReplayDiverged(f"{title} is read further than when this turn first ran")
        if "error" in step.fields:
            raise step.journal.error_of(step, self._handler.raises)
        raise StopAsyncIteration


@asynccontextmanager
async def recording(step: Step, handler: Handler, live: Chunks[Any]) -> AsyncIterator[Chunks[Any]]:
    chunks = _JournalingStream(step, handler, live)
    yield chunks
    if not step.finished:
        await chunks.finish(left=True)


class _JournalingStream:
    def __init__(self, step: Step, handler: Handler, live: Chunks[Any]) -> None:
        self._step, self._live = step, live
        self._kind = chunk_type(handler.function)
        self._chunks: list[Json] = []

    @property
    def restarted(self) -> bool:
        return self._live.restarted

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        step, journal = self._step, self._step.journal
        if step.finished:
            raise StopAsyncIteration
        try:
            chunk = await anext(self._live)
            if not isinstance(chunk, Fleeting):
                self._chunks.append(journal.encode_result(step, chunk, self._kind))
        except StreamRestarted:
            self._chunks.clear()
            raise
        except StopAsyncIteration:
            await self.finish()
            raise
        except Exception as error:
            await journal.failed(step, error, value=self._chunks)
            raise
        return chunk

    async def finish(self, **fields: Json) -> None:
        self._step.journal.record(self._step, value=self._chunks, **fields)
        await self._step.journal.flush()
