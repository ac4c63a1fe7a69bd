"""`SharedSession`, which lets the agents of one session see each other's prompts and answers."""

from __future__ import annotations

from collections.abc import Iterable

from supervisors.utils import check_count

from ...agents import (
    Action,
    AgentRun,
    BaseAgent,
    PendingCall,
    Result,
    RunHook,
    builtin_action,
    rendered,
    shortened,
)
from ..scopes import calling_actor
from ..sessions import Session
from .prompt_data import data_block, json_line

_SHORT_LENGTH = 300
_MAX_TURN_LENGTH = 50_000


class SharedSession(RunHook):
    """Shares an agent's conversation through the `Session` of its message.

    Before each run, the model is shown the session's turns that it has not seen. The run's prompt
    and answer are added to the session. For a message without a session, nothing happens.

    List it in an agent's `memory`. The turns are added as a message at the end of the conversation,
    so the provider's cache stays valid. If they cannot be read, the run continues with a warning.

    Args:
        tokens: The largest size of the message that holds the earlier turns.
        values: Whether the model gets the tools `read_shared` and `write_shared`, for the
            session's values.

    Raises:
        ValueError: `tokens` is not a whole number of at least 50.
    """

    def __init__(self, *, tokens: int = 1500, values: bool = False) -> None:
        check_count("SharedSession: tokens", tokens, least=50)
        self._tokens, self._values = tokens, values

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        return [
            builtin_action(each, "tool") for each in (_read_shared, _write_shared) if self._values
        ]

    async def _before_run(self, run: AgentRun, prompt: str) -> str | None:
        if (session := _current_session()) is None:
            return None
        turns = await session.turns()
        turn = (
            "user" if run.agent._actorkit_parent_agent is None else "task",
            shortened(prompt, _MAX_TURN_LENGTH),
        )
        # A run that is retried finds its prompt already in the session.
        if not (turns and (turns[-1].role, turns[-1].text) == turn):
            await session.add_turn(*turn)
            await session.advance()
        seen = {shortened(each.text, _MAX_TURN_LENGTH) for each in run.context.shown} | {prompt}
        items = (
            [
                json_line(role=it.role, agent=it.agent, text=text)
                for text in (it.text, shortened(it.text, _SHORT_LENGTH))
            ]
            for it in reversed(turns)
            if it.text not in seen
        )
        return data_block(
            run.context, "Earlier in this session.", items, self._tokens, reverse=True
        )

    async def _after_run(self, result: Result[object]) -> None:
        if (session := _current_session()) is not None and result.text:
            await session.add_turn("assistant", shortened(result.text, _MAX_TURN_LENGTH))


def _current_session() -> Session | None:
    caller = calling_actor()
    return None if caller is None or caller.session is None else Session.current()


async def _read_shared(call: PendingCall) -> str:
    """Read the values that your team shares for this task."""
    return rendered(await Session.current().values())


async def _write_shared(call: PendingCall, name: str, value: str) -> str:
    """Share a value with your team for this task."""
    await Session.current().set(name, value)
    return "Shared."
