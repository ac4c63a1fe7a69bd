from __future__ import annotations

from typing import Any

from ..agent import Agent, Tools, checked_setup
from ..budget import Budget, Meter
from ..loop.conversation import Conversation
from ..loop.run import AgentRun
from ..messages import Message
from ..models.model import Model


async def ask_once(
    model: Model,
    instructions: str,
    prompt: str,
    kind: Any,
    budget: Budget,
    meter: Meter,
    tools: Tools = (),
    results: list[Message] | None = None,
) -> Any:
    """A typed answer from an agent that lives only for it, in the caller's task.

    The `meter` is charged, also if it fails. `results` is given those of its tools.
    """
    agent: Agent[Any] = Agent(model, instructions=instructions, tools=tools)
    agent._actorkit_output, agent.scratchpad = kind, Conversation()
    run = AgentRun(
        agent, *checked_setup(agent), budget, None if results is None else results.append
    )
    try:
        return (await run.to_its_end(prompt)).output
    finally:
        meter.add(run.meter.usage, run.meter.steps)
        meter.add_time(run.meter.seconds)
