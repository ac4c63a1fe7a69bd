from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from supervisors.utils import check_count

from ...agents import Action, Aid, built_in, rendered, shortened
from ..scopes import calling_actor
from ..sessions import Session
from .data import block_of, line_of

if TYPE_CHECKING:
    from ...agents import Agent, AgentRun, Call, Result

_SHORT = 300
_LONGEST_TURN = 50_000


class SharedSession(Aid):
    """Adds each prompt and answer to the message's `Session`, and shows the model the turns that
    it has not seen, within `tokens`. With `values`, it gets tools to read and write those.
    """

    def __init__(self, *, tokens: int = 1500, values: bool = False) -> None:
        check_count("SharedSession: tokens", tokens, least=50)
        self._tokens, self._values = tokens, values

    def _actions(self, agent: Agent[Any]) -> Iterable[Action]:
        return [built_in(each, "tool") for each in (_read_shared, _write_shared) if self._values]

    async def _before(self, run: AgentRun, prompt: str) -> str | None:
        if (session := _session()) is None:
            return None
        turns = await session.turns()
        turn = (
            "user" if run.agent._actorkit_boss is None else "task",
            shortened(prompt, _LONGEST_TURN),
        )
        if not (turns and (turns[-1].role, turns[-1].text) == turn):  # Or it is being tried again.
            await session.add_turn(*turn)
            await session.advance()
        seen = {shortened(each.text, _LONGEST_TURN) for each in run.context.shown} | {prompt}
        choices = (
            [
                line_of(role=it.role, agent=it.agent, text=text)
                for text in (it.text, shortened(it.text, _SHORT))
            ]
            for it in reversed(turns)
            if it.text not in seen
        )
        return block_of(run.context, "Earlier in this session.", choices, self._tokens, turned=True)

    async def _after(self, result: Result[Any]) -> None:
        if (session := _session()) is not None and result.text:
            await session.add_turn("assistant", shortened(result.text, _LONGEST_TURN))


def _session() -> Session | None:
    caller = calling_actor()
    return None if caller is None or caller.session is None else Session.current()


async def _read_shared(call: Call) -> str:
    """Read the values that your team shares for this task."""
    return rendered(await Session.current().values())


async def _write_shared(call: Call, name: str, value: str) -> str:
    """Share a value with your team for this task."""
    await Session.current().set(name, value)
    return "Shared."
