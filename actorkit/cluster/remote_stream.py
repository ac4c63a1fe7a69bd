"""A stream from whichever node has the actor."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import ExitStack, asynccontextmanager
from typing import Any, Self

from ..base import ActorStopped, StreamRestarted
from ..codec import Json
from .calls import Call, RemoteCalls

Outcome = Callable[[Json], Any]
"""Gives an answer's chunk, or raises its error."""


@asynccontextmanager
async def open_stream(
    calls: RemoteCalls, unit: str | None, envelope: Json, text: str, outcome: Outcome
) -> AsyncIterator[RemoteStream]:
    with ExitStack() as stack:
        yield RemoteStream(
            stack, calls, lambda: calls.opened(unit, envelope | {"n": 0}, text), outcome
        )


class RemoteStream:
    def __init__(
        self, stack: ExitStack, calls: RemoteCalls, opening: Callable[[], Any], outcome: Outcome
    ):
        self._stack, self._calls, self._opening, self._outcome = stack, calls, opening, outcome
        self._call: Call = stack.enter_context(opening())
        self.restarted = self._has_read = False

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        while not self._call.is_over:
            answer = await self._calls.answer_to(call := self._call)
            call.envelope["n"] += 1
            if "lost" in answer:
                if call.unit is None:
                    raise ActorStopped(
                        f"the node of {call.envelope['path']} has dropped the stream"
                    )
                self._stack.close()
                self._call = self._stack.enter_context(self._opening())
            if "lost" in answer or "again" in answer:
                had_read, self._has_read, self.restarted = self._has_read, False, True
                if had_read:
                    raise StreamRestarted(f"the stream of {call.envelope['path']} starts again")
                continue
            self.restarted |= answer.get("restarted", False)
            chunk = self._outcome(answer)
            if not call.is_over:
                self._has_read = True
                return chunk
        raise StopAsyncIteration
