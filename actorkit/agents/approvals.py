"""Tool calls that wait until a person or a program approves them."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypedDict

import attrs

from supervisors.lowlevel import Node, SupervisorNode

from ..base import stored_as
from ..core import ActorCell, TurnLoop, wait_reason
from ..journal import current_journal, journal_of, will_run_again
from ..tools import Tool
from .current import emit_event, own_turn_loop

if TYPE_CHECKING:
    from .participant import Participant

_LEDGER_KEY = "approvals"
_REQUEST_TOOL = "request_approval"


@stored_as("Approval")
@attrs.frozen
class Approval:
    """A tool call that is waiting for approval.

    To approve the call, send `ref.signal(Agent.approval, True, id=approval.id)`. To deny the call,
    send False instead.

    Attributes:
        id: Identifies this call of this tool with these arguments.
        agent: The path of the agent that must receive the signal.
        tool: The name of the tool.
        arguments: The values with which the tool will run, as JSON text.
    """

    id: str
    agent: str
    tool: str
    arguments: str


class _LedgerEntry(TypedDict):
    approval: dict[str, str]
    message: str | None


async def is_approved(agent: Participant[Any], name: str, arguments: str, timeout: float) -> bool:
    """Request approval and wait for the decision. Raise `TimeoutError` if nobody decides."""
    if (turn_loop := own_turn_loop(agent)) is None:
        raise RuntimeError("a call can wait for approval only in a spawned agent")
    # The id covers the tool and its arguments. If the turn runs again and reaches a different call,
    # the approval of this call must not apply there.
    id = blake2b(ascii((agent.system.new_id(), name, arguments)).encode(), digest_size=16)
    approval = Approval(id.hexdigest(), turn_loop.path, name, arguments)

    @stored_as(_REQUEST_TOOL)
    async def request_approval(id: str) -> None:
        emit_event(agent, "approval", "requested", name)
        await agent.request_approval(approval)

    request: Tool[[str], None] = Tool(request_approval, None)
    request.__name__ = _REQUEST_TOOL
    with _listed_as_pending(turn_loop, approval):
        _publish(agent, approval)
        await request(approval.id)
        reason = wait_reason.set((name, arguments))
        try:
            return await agent.wait_for(agent.approval, id=approval.id, timeout=timeout)
        finally:
            wait_reason.reset(reason)


def has_recorded_request() -> bool:
    """Whether the journal holds a request for approval that this run has not reached yet."""
    journal = current_journal()
    return journal is not None and any(
        it.name == _REQUEST_TOOL for it in journal.matcher.reachable_steps()
    )


def pending_approvals(node: Node | None) -> Iterator[Approval]:
    if isinstance(node, ActorCell):
        yield from (Approval(**each["approval"]) for each in _entries(node.turn_loop))
        node = node.children
    for child in node.children.values() if isinstance(node, SupervisorNode) else ():
        yield from pending_approvals(child)


def _publish(agent: Participant[Any], approval: Approval) -> None:
    # A worker has no stream of its own, so its request goes to its parent agent's stream.
    if agent._actorkit_subscribers is not None:
        agent._actorkit_subscribers.push(approval)
    elif agent._actorkit_parent_agent is not None:
        _publish(agent._actorkit_parent_agent, approval)


@contextmanager
def _listed_as_pending(turn_loop: TurnLoop, approval: Approval) -> Iterator[None]:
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
    unfinished = {None, *(each.key for each in getattr(turn_loop.inbox, "stored_messages", ()))}
    return [each for each in entries if each["message"] in unfinished]
