"""Tools, scripts and short cuts that the tests of agents share."""

import itertools
from contextlib import asynccontextmanager
from functools import partial

import anyio

from actorkit import open_system, tool
from actorkit.agents import Agent, ScriptedModel, ToolCall


@tool
async def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


@tool
async def nap(seconds: float) -> str:
    await anyio.sleep(seconds)
    return f"slept {seconds:g}"


@tool
async def page(number: int, size: int = 2000) -> str:
    return f"page {number}: ".ljust(size, "x")


@tool
async def fail(text: str = "no such thing") -> str:
    raise LookupError(text)


TOOLS = (add, nap, page, fail)


def call(name, /, **arguments):
    return ToolCall(name, arguments)


def results(messages):
    return [message.text for message in messages if message.role == "tool"]


def endless(make, summary="a summary"):
    """Calls `make(step)` for as long as it may, and writes a summary when it has no tools."""
    steps = itertools.count()

    def script(request):
        if not request.tools:
            return summary() if callable(summary) else summary
        return "the end" if request.tool_choice == "none" else make(next(steps))

    return script


def by_step(*replies):
    """Chooses by the replies since the last prompt, so it serves re-runs and many agents alike."""

    def script(request):
        since = itertools.takewhile(lambda it: it.role != "user", reversed(request.messages))
        reply = replies[min(sum(each.role == "assistant" for each in since), len(replies) - 1)]
        return reply(request) if callable(reply) else reply

    return script


@asynccontextmanager
async def running(script, cls=Agent, *, store=None, sinks=(), **options):
    """An agent named ann, durable if there is a store, and its model."""
    model = script if hasattr(script, "complete") else ScriptedModel(script)
    if cls is Agent:
        options.setdefault("tools", TOOLS)
    async with open_system(store=store, sinks=sinks, drain=0) as system:
        factory = partial(cls, model=model, **options)
        yield await system.spawn(factory, name="ann", durable=store is not None), model


async def streamed(ref, prompt="go", method=Agent.run_stream):
    async with ref.stream(method, prompt) as updates:
        return [update async for update in updates]


def is_paired(messages):
    """Each call is followed at once by its own result, and no id is used twice."""
    waiting, seen = [], set()
    for message in messages:
        if message.role == "tool":
            if not waiting or waiting.pop(0) != message.call_id or message.call_id in seen:
                return False
            seen.add(message.call_id)
        elif waiting:
            return False
        else:
            waiting = [each.id for each in message.calls]
    return not waiting


def collector():
    events = []

    async def sink(event):
        events.append(event)

    return events, sink
