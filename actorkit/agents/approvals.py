"""Calls that wait for someone's word."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from hashlib import blake2b
from typing import TYPE_CHECKING, Any

import attrs

from supervisors.branch import Branch

from ..base import stored_as
from ..core.cell import Cell
from ..core.interceptor import wait_reason
from ..core.turns import Turns
from ..durable.current import current_journal, journal_of
from ..tools.tool import Tool
from .current import own_turns, report

if TYPE_CHECKING:
    from .participant import Participant

_KEY = "approvals"
_REQUEST = "request_approval"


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


async def is_approved(agent: Participant[Any], name: str, arguments: str, timeout: float) -> bool:
    """Raises `TimeoutError` if nobody has answered."""
    if (turns := own_turns(agent)) is None:
        raise RuntimeError("a call can wait for approval only in a spawned agent")
    # Should a re-run come to another call, the answer to this one must not fit it.
    id = blake2b(ascii((agent.system.new_id(), name, arguments)).encode(), digest_size=16)
    approval = Approval(id.hexdigest(), turns.path, name, arguments)

    @stored_as(_REQUEST)
    async def request_approval(id: str) -> None:
        report(agent, "approval", "requested", name)
        await agent.request_approval(approval)

    request: Tool[[str], None] = Tool(request_approval, None)
    request.__name__ = _REQUEST
    with _listed(turns, approval):
        _show(agent, approval)
        await request(approval.id)
        reason = wait_reason.set((name, arguments))
        try:
            return await agent.wait_for(agent.approval, id=approval.id, timeout=timeout)
        finally:
            wait_reason.reset(reason)


def has_recorded_request() -> bool:
    """Whether an earlier run of this turn requested an approval that this run has not come to."""
    journal = current_journal()
    return journal is not None and any(it.name == _REQUEST for it in journal.matcher.steps_ahead())


def waiting_below(node: object) -> Iterator[Approval]:
    if isinstance(node, Cell):
        yield from (Approval(**each["approval"]) for each in _entries(node.turns))
        node = node.children
    for child in node.children.values() if isinstance(node, Branch) else ():
        yield from waiting_below(child)


def _show(agent: Participant[Any], approval: Approval) -> None:
    """A worker has no stream of its own, so its request goes to that of the one it works for."""
    if agent._actorkit_subscribers is not None:
        agent._actorkit_subscribers.tell(approval)
    elif agent._actorkit_boss is not None:
        _show(agent._actorkit_boss, approval)


@contextmanager
def _listed(turns: Turns, approval: Approval) -> Iterator[None]:
    """In the ledger, so that a member which slept meanwhile can list it as soon as it wakes."""

    def others() -> list[Any]:
        return [each for each in _entries(turns) if each["approval"]["id"] != approval.id]

    message = None if (journal := journal_of(turns)) is None else journal.stored_message.key
    turns.write_ledger(_KEY, [*others(), {"approval": attrs.asdict(approval), "message": message}])
    try:
        yield
    finally:
        if not turns.will_run_again():
            turns.write_ledger(_KEY, others())


def _entries(turns: Turns) -> list[Any]:
    entries = (turns.ledger or {}).get(_KEY, [])
    unfinished = {
        None,
        *(stored_message.key for stored_message in getattr(turns.inbox, "stored_messages", ())),
    }
    return [each for each in entries if each["message"] in unfinished]
