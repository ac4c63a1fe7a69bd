"""What an agent's requests cost in tokens, and its steps in CPU time."""

import json
import statistics
import sysconfig
import tempfile
from functools import partial
from itertools import pairwise
from pathlib import Path
from time import perf_counter, process_time

import anyio

from actorkit import open_system, tool
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Notebook,
    Request,
    ScriptedModel,
    ToolCall,
    Workspace,
)
from workloads import Figures

LIBRARY = Path(sysconfig.get_path("stdlib"))
MODULES = sorted(
    str(each.relative_to(LIBRARY))
    for pattern in ("*.py", "asyncio/*.py", "email/*.py")
    for each in LIBRARY.glob(pattern)
)
INSTRUCTIONS = "Review these modules."
MODEL_SECONDS = 0.05


@tool
def read_module(name: str) -> str:
    """Read the first 150 lines of a module."""
    return "".join((LIBRARY / name).read_text("utf-8").splitlines(keepends=True)[:150])


async def long_run(steps: int, managed: bool) -> Figures:
    """Unmanaged, it needs a window that no model has. Sizes are the model's own estimates."""
    names = iter(MODULES)

    def script(request: Request) -> object:
        if not request.tools:
            return request.messages[0].text[:4000]  # A summary of a realistic size.
        if request.tool_choice == "none":
            return "Reviewed."
        return ["I will read the next one.", ToolCall("read_module", {"name": next(names)})]

    model = ScriptedModel(script, window=128_000 if managed else 10**9)
    off = ContextPolicy(mask_after=None, summarise_at=None, result_tokens=None)
    agent = Agent(
        model, instructions=INSTRUCTIONS, tools=[read_module], context=None if managed else off
    )
    result = await agent.run("Begin.", budget=Budget(steps=steps))
    assert result.steps == steps
    assert all(each.status != "error" for each in model.requests[-1].messages)
    unchanged = sum(_common_start(old, new) for old, new in pairwise(model.requests))
    return {"tokens": result.usage.input_tokens, "unchanged": unchanged / result.usage.input_tokens}


def _common_start(old: Request, new: Request) -> int:
    if (old.instructions, old.tools) != (new.instructions, new.tools):
        return 0
    pairs = enumerate(zip(old.messages, new.messages, strict=False))
    end = next((place for place, (was, now) in pairs if was != now), len(old.messages))
    return Request(new.messages[:end], new.instructions, new.tools).tokens


async def added_tokens() -> Figures:
    """Against the user's own instructions, prompt and tool, as bare as a request can hold them."""

    async def first_request(*more: object) -> Request:
        model = ScriptedModel(["Done."])
        await Agent(model, instructions=INSTRUCTIONS, tools=[read_module, *more]).run("Begin.")
        return model.requests[0]

    schema = {"type": "object", "properties": {"name": {"type": "string"}}, "required": ["name"]}
    own = len(f"{INSTRUCTIONS}Begin.read_module{read_module.__doc__}{json.dumps(schema)}") / 4
    with tempfile.TemporaryDirectory() as folder:
        options = {"plain": (), "Workspace": (Workspace(folder),), "Notebook": (Notebook(),)}
        return {name: (await first_request(*more)).tokens - own for name, more in options.items()}


async def lookup(key: str) -> str:
    """Look up a key."""
    return f"the value of {key}"


async def crowd(start, agents: int, steps: int) -> Figures:
    """`start` gives an async function that takes one agent through its steps, and counts them."""
    seconds: list[float] = []

    async def one(run) -> None:
        assert await run() == steps
        seconds.append(perf_counter() - began)

    async with open_system() as system:
        run = start(system, steps)
        began, cpu = perf_counter(), process_time()
        async with anyio.create_task_group() as tasks:
            for _ in range(agents):
                tasks.start_soon(one, run)
    cpu = process_time() - cpu
    cuts = statistics.quantiles(seconds, n=100)
    return {"cpu": cpu / agents / steps, "p50": cuts[49], "p99": cuts[98]}


def actorkit(system, steps: int):
    def script(request: Request) -> object:
        step = len(request.messages) // 2 + 1
        return "Done." if step == steps else ToolCall("lookup", {"key": f"key-{step}"})

    model = ScriptedModel(script, seconds=MODEL_SECONDS)
    factory = partial(Agent, model, instructions=INSTRUCTIONS, tools=[lookup])

    async def run() -> int:
        agent = await system.spawn(factory)
        return (await agent.ask(Agent.run, "Begin.")).steps

    return run
