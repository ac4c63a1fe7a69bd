"""What an agent and a team have in common. Private names are prefixed, as users subclass these."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar, TypeVar

from ..actors import Actor
from ..core import Signal, logger, query
from .approvals import Approval, waiting_below
from .budget import Budget
from .errors import BadRequest
from .ledger import usage_of
from .messages import Usage
from .models.model import Model
from .subscribers import Subscribers

S = TypeVar("S")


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
        return list(waiting_below(self._actorkit_cell))

    async def request_approval(self, approval: Approval) -> None:
        """Override this to tell whoever decides. It is a tool call, so a re-run does not repeat it.

        A member of a team that does not override it uses that of the one it works for.
        """
        if self._actorkit_boss is not None:
            await self._actorkit_boss.request_approval(approval)
        else:
            logger.warning("%s waits for approval %s", approval.agent, approval.id)


def take_options(participant: Participant[Any], **given: object) -> None:
    vars(participant).update({name: value for name, value in given.items() if value is not None})


def check_task(prompt: object, budget: object) -> None:
    if not (isinstance(prompt, str) and prompt.strip()):
        raise BadRequest(f"a prompt is text that is not blank, not {prompt!r:.100}")
    if not isinstance(budget, Budget):
        raise BadRequest(f"budget takes a Budget(...), not {budget!r:.100}")
