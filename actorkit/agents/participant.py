"""What an agent and a team have in common. Private names are prefixed, as users subclass these."""

from __future__ import annotations

import math
from collections.abc import Awaitable, Callable
from typing import Any, ClassVar, TypeVar

import anyio

from ..actors import Actor
from ..core import Signal, TurnLoop, logger, query
from .approvals import Approval, pending_approvals
from .budget import Budget
from .current import own_turn_loop
from .errors import BadRequest
from .ledger import usage_of
from .messages import Delta, Message, Usage
from .models.model import Model

S = TypeVar("S")
T = TypeVar("T")

_MAX_READER_WAIT = 10


class Participant(Actor[S]):
    approval: ClassVar[Signal[bool]] = Signal("tool-approval", bool)
    model: Model | None = None
    budget: Budget = Budget()

    _actorkit_boss: Participant[Any] | None = None
    _actorkit_subscribers: Subscribers | None = None
    _actorkit_works_for_parent = False
    """Its tasks end with the parent's turn that gave them."""

    def _actorkit_members(self) -> dict[str, Callable[[], Participant[Any]]]:
        """Those of its children that last as long as it does."""
        return {}

    @query
    def usage(self) -> Usage:
        """All that it and its team have ever spent. No rollback takes that back."""
        return usage_of(self._actorkit_cell.turn_loop)

    @query
    def approvals(self) -> list[Approval]:
        """The calls that are waiting, its own and its team's."""
        return list(pending_approvals(self._actorkit_cell))

    async def request_approval(self, approval: Approval) -> None:
        """Override this to tell whoever decides. It is a tool call, so a re-run does not repeat it.

        A member of a team that does not override it uses that of the one it works for.
        """
        if self._actorkit_boss is not None:
            await self._actorkit_boss.request_approval(approval)
        else:
            logger.warning("%s waits for approval %s", approval.agent, approval.id)


def set_options(participant: Participant[Any], **options: object) -> None:
    vars(participant).update({name: value for name, value in options.items() if value is not None})


def check_task(prompt: object, budget: object) -> None:
    if not (isinstance(prompt, str) and prompt.strip()):
        raise BadRequest(f"a prompt is text that is not blank, not {prompt!r:.100}")
    if not isinstance(budget, Budget):
        raise BadRequest(f"budget takes a Budget(...), not {budget!r:.100}")


class Subscribers:
    def __init__(self, turn_loop: TurnLoop) -> None:
        self._turn_loop = turn_loop
        self._seconds_left = _MAX_READER_WAIT if turn_loop.inbox.durable else math.inf

    async def send_delta(self, delta: Delta) -> None:
        """In step with the reader, so that the text which is kept is the text that was seen."""
        if self._seconds_left <= 0:
            return self._turn_loop.committer.push_chunk(delta)
        began = anyio.current_time()
        with anyio.move_on_after(self._seconds_left):
            await self._turn_loop.committer.send_chunk(delta)
        self._seconds_left -= anyio.current_time() - began

    def push(self, update: Message | Approval) -> None:
        self._turn_loop.committer.push_chunk(update)


async def run_with_subscribers(participant: Participant[Any], run: Callable[[], Awaitable[T]]) -> T:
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
