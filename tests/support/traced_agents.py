"""Agents whose store has something on every page of the dashboard."""

from functools import partial

import anyio

from actorkit import Semaphore, open_system, tool
from actorkit.agents import Agent, Budget, Offer, Reply, ScriptedModel, Usage, Worker
from agent_kit import by_step, call

searches = Semaphore(2, name="search")


@tool(guards=[searches])
async def search(query: str) -> str:
    await anyio.sleep(0.05 + len(query) / 500)
    if query == "tides":
        raise ConnectionError("the index is away")
    return f"three pages on {query}"


@tool
async def publish(title: str) -> str:
    return "published"


def model(*replies, seconds=0.08):
    lines = [
        Reply("", each, Usage(900 * step, 60, 700 * step - 700)) if isinstance(each, list) else each
        for step, each in enumerate(replies, 1)
    ]
    return ScriptedModel(by_step(*lines), seconds=seconds)


def lead():
    reading = model([call("search", query="tides"), call("search", query="the moon")], "The moon.")
    reader = Worker(partial(Agent, reading, tools=[search]), name="reader")
    tasks = [call("reader", task=it) for it in ("What causes tides?", "Who found out?")]
    leading = model(tasks, [call("publish", title="On tides")], "It is published.", seconds=0.12)
    tools = [reader, Offer(publish, approval=True)]
    return Agent(leading, instructions="Lead.", tools=tools, budget=Budget(tokens=20_000))


async def fill(store):
    """It ends while the lead waits for approval."""
    async with open_system(store=store) as system:
        ref = await system.spawn(lead, name="lead", durable=True)
        await ref.tell(Agent.run, "Write about tides.")
