"""An agent of the OpenAI Agents SDK that survives a kill without paying a refund twice.

    python examples/openai_agents_sdk.py --die     # The process is killed after the refund.
    python examples/openai_agents_sdk.py           # The run continues from its records.

The model is scripted, so the example needs no API key. To use a real model, replace the `model`
argument with a name such as "gpt-5-mini". docs/guides/openai-agents.md explains the rest.
"""

import argparse
import os
import signal

import anyio
from agents.items import TResponseOutputItem
from agents.testing import ModelCall, ModelStep, ScriptedModel, assistant_message, function_call

from actorkit import Actor, OutcomeUnknown, handler, open_system
from actorkit.integrations.openai_agents import durable_agent
from agents import Agent, Runner, function_tool, set_tracing_disabled

set_tracing_disabled(True)  # Otherwise the SDK uploads its own traces to OpenAI.


@function_tool
async def refund(order: str) -> str:
    """Pay back the price of an order."""
    print(f"The bank refunds {order}.", flush=True)
    return "refunded"


def scripted_model(dies: bool) -> ScriptedModel:
    def respond(call: ModelCall) -> list[TResponseOutputItem]:
        if len(call.input) == 1:
            print("The model asks for a refund.", flush=True)
            return [function_call("refund", {"order": "order-17"}, call_id="call-1")]
        if dies:
            os.kill(os.getpid(), signal.SIGKILL)
        print("The model writes its answer.", flush=True)
        return [assistant_message("Your money is on its way.")]

    return ScriptedModel([ModelStep.respond(respond)] * 2)


class Support(Actor):
    def __init__(self, dies: bool) -> None:
        agent = Agent[None](name="support", model=scripted_model(dies), tools=[refund])
        # A refund that a kill cuts off may have been paid, so it must not be tried again.
        self.agent = durable_agent(agent, tool_options={"refund": {"on_unknown": "fail"}})

    @handler
    async def answer(self, question: str) -> str:
        try:
            result = await Runner.run(self.agent, question)
        except OutcomeUnknown:
            return "A colleague will check whether your refund was paid."
        return str(result.final_output)


async def main(store: str, dies: bool) -> None:
    async with open_system(store=store) as system:
        support = await system.spawn(lambda: Support(dies), name="support", durable=True)
        # The id makes the second process wait for the first one's message, not send a new one.
        ticket = support.options(message_id="ticket-1")
        print(await ticket.ask(Support.answer, "Please refund order-17."))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run an agent that survives a kill.")
    parser.add_argument("--store", default="openai_agents.db", help="the SQLite file")
    parser.add_argument("--die", action="store_true", help="kill the process after the refund")
    arguments = parser.parse_args()
    anyio.run(main, arguments.store, arguments.die)
