"""The calls that are waiting for approval, and how the first decision on each is accepted.

A decision is a signal, so it is stored and delivered like any other. Its value is a bool, or a
`ApprovalDecision` if it comes from `decide`.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, TypedDict

import attrs

from supervisors.lowlevel import Node

from ...base import stored_as
from ...core import DEFAULT_OPTIONS, ActorCell, Runtime, Signal, TurnLoop, cell_of, children_of
from ...durable import StoredSignal
from ...journal import journal_of, will_run_again
from ..errors import BadRequest, ToolError
from .feed import feed_of
from .updates import Approval

_LEDGER_KEY = "approvals"
_MAX_WINNERS = 10_000


@stored_as("ApprovalDecision")
@attrs.frozen
class ApprovalDecision:
    granted: bool
    reason: str = ""
    arguments: str | None = None
    token: str = ""
    """Identifies one call of `decide`, because its request may be delivered twice."""


def decision_signal(approval: Signal[bool]) -> Signal[bool | ApprovalDecision]:
    """Return the signal that takes both kinds of decision. It has the same name as `approval`."""
    kind: Any = bool | ApprovalDecision
    return Signal(approval.name, kind)


class _LedgerEntry(TypedDict):
    approval: dict[str, str]
    message: str | None


def pending_approvals(node: Node) -> Iterator[Approval]:
    for turn_loop in _turn_loops_from(node):
        yield from (Approval(**each["approval"]) for each in _entries(turn_loop))


def _turn_loops_from(node: Node) -> Iterator[TurnLoop]:
    if isinstance(node, ActorCell):
        yield node.turn_loop
    for child in children_of(node):
        yield from _turn_loops_from(child)


@contextmanager
def listed_as_pending(turn_loop: TurnLoop, approval: Approval) -> Iterator[None]:
    # The list is in the ledger, so a passivated family member can show it as soon as it wakes.

    def other_entries() -> list[_LedgerEntry]:
        return [each for each in _entries(turn_loop) if each["approval"]["id"] != approval.id]

    message = None if (journal := journal_of(turn_loop)) is None else journal.owner.key
    turn_loop.committer.write_ledger(
        _LEDGER_KEY, [*other_entries(), {"approval": attrs.asdict(approval), "message": message}]
    )
    try:
        yield
    finally:
        if not will_run_again(turn_loop):
            turn_loop.committer.write_ledger(_LEDGER_KEY, other_entries())


def _entries(turn_loop: TurnLoop) -> list[_LedgerEntry]:
    entries: list[_LedgerEntry] = (turn_loop.ledger or {}).get(_LEDGER_KEY, [])
    missing = {each["message"] for each in entries} - {None}
    # The backlog may be long, but a message that waits for approval is nearly always the first.
    for stored in getattr(turn_loop.inbox, "stored_messages", ()):
        if not missing:
            break
        missing.discard(stored.key)
    return [each for each in entries if each["message"] not in missing]


def _winners(runtime: Runtime) -> OrderedDict[str, None]:
    """The tokens of the latest decisions that a turn has taken."""
    return OrderedDict()


def note_winner(runtime: Runtime, token: str) -> None:
    winners = runtime.service(_winners)
    winners[token] = None
    if len(winners) > _MAX_WINNERS:
        winners.popitem(last=False)


async def accept_decision(cell: ActorCell, id: str, decision: ApprovalDecision) -> bool:
    """Give the decision to the actor at or below `cell` that waits for it, if it is the first."""
    runtime = cell.turn_loop.runtime
    winners = runtime.service(_winners)
    # A pool has several cells, and any of them may have got the query.
    cells = (cell_of(each.actor) for each in cell.turn_loop.inbox.turn_loops if each.actor)
    waiting = (it for each in cells for it in _turn_loops_from(each) if _is_waiting(it, id))
    if (turn_loop := next(waiting, None)) is None:
        return decision.token in winners
    agent: Any = turn_loop.actor
    feed, signal = feed_of(agent), decision_signal(agent.approval)
    key = (signal.name, id)

    def first_token() -> str | None:
        taken = [value for each, value in turn_loop.taken_signals if each == key]
        kept = turn_loop.inbox.signals.kept(key) if _is_waiting(turn_loop, id) else ()
        return next(map(_token_of, (*taken, *kept)), None)

    async with feed.deciding:
        if first_token() is None and _is_waiting(turn_loop, id):
            if decision.arguments is not None and id in feed.validators:
                try:
                    feed.validators[id](decision.arguments)
                except ToolError as error:
                    raise BadRequest(f"the edited arguments do not fit: {error}") from None
            await turn_loop.inbox.signal(key, signal, decision, DEFAULT_OPTIONS)
        # While the decision was being stored, a bool may have come first, or the wait may have
        # ended. If the turn has already acted on the decision, the turn has noted its token.
        return decision.token in winners or first_token() == decision.token


def _is_waiting(turn_loop: TurnLoop, id: str) -> bool:
    return any(each["approval"]["id"] == id for each in _entries(turn_loop))


def _token_of(value: object) -> str:
    if isinstance(value, StoredSignal):
        return str(value.data.get("token", "")) if isinstance(value.data, dict) else ""
    return value.token if isinstance(value, ApprovalDecision) else ""
