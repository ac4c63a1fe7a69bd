"""A program with a pydantic-ai agent, which kills itself: `python FILE scenario folder phase`."""

import asyncio
import os
import signal
import sys
from pathlib import Path

import anyio
import pydantic_ai as ai
from pydantic_ai.models.function import FunctionModel

from actorkit import Actor, OutcomeUnknown, handler, open_system
from actorkit.integrations.pydantic_ai import ActorkitDurability

scenario, folder, phase = sys.argv[1], Path(sys.argv[2]), sys.argv[3]
is_first = phase == "first"


def effect(text):
    with (folder / "effects").open("a") as file:
        print(text, file=file)


async def die():
    await anyio.sleep(0.3)  # The other calls end meanwhile.
    os.kill(os.getpid(), signal.SIGKILL)


async def respond(messages, info):
    """Like some real models, this one numbers its calls, so two runs have the same ids."""
    prompt = messages[0].parts[-1].content
    effect(f"model {len(messages)} {prompt}")
    if len(messages) == 1:
        calls = [ai.ToolCallPart("pay", {"to": to}, f"c{n}") for n, to in enumerate(prompt.split())]
        return ai.ModelResponse(calls)
    return ai.ModelResponse([ai.TextPart(", ".join(it.content for it in messages[-1].parts))])


options = {"pay": {"on_unknown": "fail" if scenario == "unknown" else "retry"}}
agent = ai.Agent(
    FunctionModel(respond),
    name="payer",
    deps_type=str,
    instructions=f"This is process {os.getpid()}.",
    capabilities=[ActorkitDurability(tool_options=options)],
)


@agent.tool
async def pay(ctx: ai.RunContext[str], to: str) -> str:
    effect(f"pay {ctx.deps} {to}")
    if to == "slow" and is_first:
        await die()
    return f"{ctx.deps} paid {to} in the {phase} run"


async def run(prompt, user="ann", delay=0.0):
    await anyio.sleep(delay)
    return (await agent.run(prompt, deps=user)).output


class Host(Actor):
    @handler
    async def work(self) -> object:
        if scenario == "parallel":
            return await run("gas slow rent")
        if scenario == "unknown":
            try:
                return await run("gas slow")
            except OutcomeUnknown:
                return "unknown"
        if scenario == "changed":
            result = await run("gas" if is_first else "rent")
        else:
            # Cy has not begun when the process dies. After the restart, the order is reversed.
            delays = (0, 0.05, 60) if is_first else (0.1, 0.05, 0)
            runs = [*map(asyncio.create_task, map(run, ["gas"] * 3, ["ann", "bob", "cy"], delays))]
            result = asyncio.gather(*runs)
            if is_first:
                await asyncio.wait(runs[:2])
        if is_first:
            await die()
        return result if scenario == "changed" else await result


async def main():
    async with open_system(store=folder / "agents.db") as system:
        host = await system.spawn(Host, name="host", durable=True)
        print(await host.options(message_id="1").ask(Host.work))


anyio.run(main)
