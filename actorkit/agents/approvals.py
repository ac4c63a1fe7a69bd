"""Calls that wait for someone's word."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, Any, TypedDict

import attrs

from supervisors.lowlevel import SupervisorNode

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
    """A call that waits for `ref.signal(Agent.approval, True, id=id)` to the `agent` at that path.

    `arguments` is JSON, of the values with which the tool will run.
    """

    id: str
    agent: str
    tool: str
    arguments: str


class _LedgerEntry(TypedDict):
    approval: dict[str, str]
    message: str | None


async def is_approved(agent: Participant[Any], name: str, arguments: str, timeout: float) -> bool:
    """Raises `TimeoutError` if nobody has answered."""
    if (turn_loop := own_turn_loop(agent)) is None:
        raise RuntimeError("a call can wait for approval only in a spawned agent")
    # Should a re-run come to another call, the answer to this one must not fit it.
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
    """Whether an earlier run of this turn requested an approval that this run has not come to."""
    journal = current_journal()
    return journal is not None and any(
        it.name == _REQUEST_TOOL for it in journal.matcher.steps_ahead()
    )


def pending_approvals(node: object) -> Iterator[Approval]:
    if isinstance(node, ActorCell):
        yield from (Approval(**each["approval"]) for each in _entries(node.turn_loop))
        node = node.children
    for child in node.children.values() if isinstance(node, SupervisorNode) else ():
        yield from pending_approvals(child)


def _publish(agent: Participant[Any], approval: Approval) -> None:
    """A worker has no stream of its own, so its request goes to that of the one it works for."""
    if agent._actorkit_subscribers is not None:
        agent._actorkit_subscribers.push(approval)
    elif agent._actorkit_boss is not None:
        _publish(agent._actorkit_boss, approval)


@contextmanager
def _listed_as_pending(turn_loop: TurnLoop, approval: Approval) -> Iterator[None]:
    """In the ledger, so that a member which slept meanwhile can list it as soon as it wakes."""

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
