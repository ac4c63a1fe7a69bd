"""The updates of a run, on their way to whoever reads its stream."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any, TypeVar

import anyio

from ..core import TurnLoop
from .current import own_turn_loop
from .messages import Delta, Message

if TYPE_CHECKING:
    from .approvals import Approval
    from .participant import Participant

T = TypeVar("T")

_PATIENCE = 10
"""For how long in all a durable run waits for its reader, on whom it must not depend."""


class Subscribers:
    def __init__(self, turn_loop: TurnLoop) -> None:
        self._turn_loop = turn_loop
        self._patience = _PATIENCE if turn_loop.inbox.durable else math.inf

    async def show(self, delta: Delta) -> None:
        """In step with the reader, so that the text which is kept is the text that was seen."""
        if self._patience <= 0:
            return self._turn_loop.committer.push_chunk(delta)
        began = anyio.current_time()
        with anyio.move_on_after(self._patience):
            await self._turn_loop.committer.send_chunk(delta)
        self._patience -= anyio.current_time() - began

    def tell(self, update: Message | Approval) -> None:
        self._turn_loop.committer.push_chunk(update)


async def in_public(participant: Participant[Any], run: Callable[[], Awaitable[T]]) -> T:
    """Its updates go straight to the reader: the run's cancel scopes must not span a `yield`."""
    turn_loop = own_turn_loop(participant)
    handler = turn_loop and turn_loop.message and turn_loop.message.handler
    if not (turn_loop and handler and handler.function.__module__.startswith(__package__)):
        raise RuntimeError(
            "run_stream is read only through ref.stream. To do more around a run, override `run`,"
            " which run_stream calls"
        )
    participant._actorkit_subscribers = Subscribers(turn_loop)
    try:
        return await run()
    finally:
        participant._actorkit_subscribers = None
