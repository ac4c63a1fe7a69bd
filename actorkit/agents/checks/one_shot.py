"""Asks a model one question that has a typed answer."""

from __future__ import annotations

from typing import TypeVar

from ..agent import Agent, Tools, checked_setup
from ..budget import Budget, BudgetMeter
from ..conversation import Conversation
from ..loop.run import AgentRunner
from ..messages import Message
from ..models.model import Model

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
    """Return the answer of a temporary agent, which runs in the caller's task.

    The `meter` is charged even if the run fails. The run's messages are appended to `transcript`.
    """
    agent: Agent[T] = Agent(model, instructions=instructions, tools=tools)
    agent._actorkit_output, agent.scratchpad = output_type, Conversation()
    record = None if transcript is None else transcript.append
    run = AgentRunner(agent, *checked_setup(agent), budget, await agent._actorkit_context(), record)
    try:
        output: T = (await run.execute(prompt)).output
        return output
    finally:
        meter.add_run(run.meter)
