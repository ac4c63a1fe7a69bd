"""The updates of a run, on their way to whoever reads its stream."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

from ..core.turns import Turns
from .messages import Delta, Message
from .whereabouts import own_turns

if TYPE_CHECKING:
    from .approvals import Approval
    from .participant import Participant


class Audience:
    """Without a turn to pass them to, the updates are only collected."""

    def __init__(self, turns: Turns | None) -> None:
        self._turns = turns
        self.collected: list[Any] = []

    async def show(self, delta: Delta) -> None:
        """In step with the reader, so that the text which is kept is the text that was seen."""
        if self._turns is None:
            self.collected.append(delta)
        else:
            await self._turns.hand_over(delta)

    def tell(self, update: Message | Approval) -> None:
        (self.collected.append if self._turns is None else self._turns.push)(update)


async def updates_of(
    participant: Participant[Any], run: Callable[[], Awaitable[object]]
) -> list[Any]:
    """Those that are left to yield. The run's cancel scopes must not stay open over a `yield`."""
    turns = own_turns(participant)
    message = turns and turns.message
    # A stream of the user's own may want to change the updates, so it must get them first.
    is_ours = message and message.handler.function.__module__.startswith(__package__)
    participant._actorkit_audience = audience = Audience(turns if is_ours else None)
    try:
        result = await run()
    finally:
        participant._actorkit_audience = None
    return [*audience.collected, result]
