from __future__ import annotations

from typing import TypeVar

from ..agent import Agent, Tools, checked_setup
from ..budget import Budget, BudgetMeter
from ..loop.conversation import Conversation
from ..loop.run import AgentRun
from ..messages import Message
from ..models.model import Model
from ..result import Result

T = TypeVar("T")


async def ask_once(
    model: Model,
    instructions: str,
    prompt: str,
    output_type: type[T],
    budget: Budget,
    meter: BudgetMeter,
    tools: Tools = (),
    transcript: list[Message] | None = None,
) -> T:
    """A typed answer from an agent that lives only for it, in the caller's task.

    The `meter` is charged, also if it fails. `transcript` is given those of its tools.
    """
    agent: Agent[T] = Agent(model, instructions=instructions, tools=tools)
    agent._actorkit_output, agent.scratchpad = output_type, Conversation()
    run = AgentRun(
        agent, *checked_setup(agent), budget, None if transcript is None else transcript.append
    )
    try:
        result: Result[T] = await run.execute(prompt)
        return result.output
    finally:
        meter.add_run(run.meter)
