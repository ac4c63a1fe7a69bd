"""Failures whose first cause is planted, among errors that have no part in them."""

import logging
from contextlib import suppress
from functools import partial
from random import Random

import anyio

from actorkit import (
    Actor,
    Breaker,
    MemoryStore,
    Retry,
    Semaphore,
    gather,
    handler,
    open_system,
    race,
    tool,
)
from actorkit.agents import Agent, ScriptedModel, ToolCall
from actorkit.memory import why
from actorkit.trace import open_trace

ERRORS = (ConnectionError, ValueError, PermissionError, LookupError, TimeoutError)
KINDS = ("service", "invalid_input", "permission", "logic", "timeout")


class Wrapped(Exception):
    pass


@tool
async def culprit(kind: int, seconds: float = 0.2) -> str:
    await anyio.sleep(seconds)
    raise ERRORS[kind](f"record {kind} failed")


@tool
async def bystander(kind: int, seconds: float) -> str:
    await anyio.sleep(seconds)
    raise ERRORS[kind](f"cache {kind} failed")


@tool
async def fine(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "fine"


class Link(Actor):
    def __init__(self, world):
        self.world = world

    @handler(timeout=60)
    async def go(self, depth: int):
        world = self.world
        await world.noise(self)
        try:
            if not depth:
                return await world.shape(world, self)
            try:
                return await world.ref(f"link{depth - 1}").ask(Link.go, depth - 1)
            except Exception as error:
                if world.random.random() < 0.5:
                    raise Wrapped("the step below failed") from error
                raise
        finally:
            await world.noise(self)

    @handler
    async def use(self, seconds: float = 0.2):
        return await culprit(self.world.kind, seconds)

    @handler
    async def rest(self, seconds: float):
        return await fine(seconds)

    @handler
    async def try_to_use(self) -> str | None:
        with suppress(Exception):
            return await culprit(self.world.kind)

    @handler
    async def guarded(self):
        with suppress(Exception):
            await self.world.guarded(self.world.kind)

    @handler
    async def hog(self):
        with suppress(Exception):
            await culprit.options(guards=[self.world.slot])(0, 30)

    @handler
    async def stray(self):
        await bystander(0, 0.1)

    @handler
    async def call_back(self):
        return await self.world.ref("link0").ask(Link.rest, 0)


class World:
    def __init__(self, shape, seed):
        self.shape, self.random = shape, Random(f"{shape.__name__} {seed}")
        self.kind, self.depth = self.random.randrange(len(ERRORS)), seed % 3
        self.guarded = culprit.options(guards=[Breaker(failures=1, cooldown=500, on=KINDS)])
        self.slot, self.strays = Semaphore(1), 0

    def ref(self, path):
        return self.system.lookup(Link, path)

    async def noise(self, actor):
        """Handled errors, a race's loser, another actor's crash; or nothing."""
        choice, kind = self.random.randrange(8), self.random.randrange(len(ERRORS))
        if choice == 0:
            await race(partial(bystander, kind, 0.01), partial(fine, 0.05))
        elif choice == 1:
            self.strays += 1
            stray = await self.system.spawn(partial(Link, self), name=f"stray{self.strays}")
            await stray.tell(Link.stray)
        elif choice < 4:
            with suppress(Exception):
                await bystander(kind, 0.05)


async def passed_on(world, actor):
    await culprit(world.kind)


async def wrapped_without_its_cause(world, actor):
    try:
        await culprit(world.kind)
    except Exception:
        raise Wrapped("no luck") from None


async def clean_up_fails_too(world, actor):
    try:
        await culprit(world.kind)
    finally:
        await bystander(1, 0.1)


async def one_branch_of_many(world, actor):
    await gather(partial(fine, 0.1), partial(culprit, world.kind), partial(fine, 5))


async def retries_are_spent(world, actor):
    await culprit.options(retry=Retry(on=ERRORS))(world.kind)


async def inside_another_tool(world, actor):
    @tool
    async def outer():
        await fine(0.1)
        await culprit(world.kind)

    await outer()


async def hangs_until_the_turn_ends(world, actor):
    await gather(partial(fine, 20), partial(culprit, 0, 1000))


async def hangs_past_a_deadline(world, actor):
    with anyio.fail_after(2):
        await world.ref("other").ask(Link.use, 1000)


async def retries_outlast_a_deadline(world, actor):
    with anyio.fail_after(1):
        await culprit.options(retry=Retry(on=ERRORS, attempts=100))(world.kind)


async def another_run_blocks_the_queue(world, actor):
    with anyio.fail_after(2):
        await world.ref("other").ask(Link.rest, 0)


async def another_run_opened_the_breaker(world, actor):
    await world.guarded(world.kind)


async def another_run_killed_the_callee(world, actor):
    await world.ref("mortal").ask(Link.rest, 0)


async def a_sibling_crashes(world, actor):
    await world.ref("pair/a").options(delay=1).tell(Link.use)
    await world.ref("pair/b").ask(Link.rest, 10)


async def swallowed_and_none_is_used(world, actor):
    return (await world.ref("other").ask(Link.try_to_use)).upper()


async def an_agent_gets_stuck(world, actor):
    calls = [ToolCall("bystander", {"kind": 1, "seconds": 0})]
    calls += [ToolCall("culprit", {"kind": world.kind})] * 100
    model = ScriptedModel(lambda it: "I give up" if it.tool_choice == "none" else calls.pop(0))
    agent = await actor.spawn(partial(Agent[int], model, tools=[culprit, bystander]))
    await agent.ask(Agent.run, "count")


async def a_bug_after_handled_errors(world, actor):
    with suppress(Exception):
        await bystander(world.kind, 0.1)
    return 1 / 0


async def a_deadlock(world, actor):
    await world.ref("other").ask(Link.call_back)


async def swallowed_and_a_default_is_used(world, actor):
    """Nothing in the trace leads from the division to the call."""
    count = 0
    with suppress(Exception):
        count = len(await culprit(world.kind))
    await fine(0.1)
    return 1 / count


async def another_run_holds_the_semaphore(world, actor):
    with anyio.fail_after(2):
        await fine.options(guards=[world.slot])(0)


EARLIER = {
    another_run_blocks_the_queue: ("other", Link.use, 30),
    another_run_opened_the_breaker: ("other", Link.guarded),
    another_run_killed_the_callee: ("mortal", Link.use),
    another_run_holds_the_semaphore: ("other", Link.hog),
}
SHAPES = [
    *(passed_on, wrapped_without_its_cause, clean_up_fails_too, one_branch_of_many),
    *(retries_are_spent, inside_another_tool, hangs_until_the_turn_ends, hangs_past_a_deadline),
    *(retries_outlast_a_deadline, a_sibling_crashes, swallowed_and_none_is_used),
    *(an_agent_gets_stuck, a_bug_after_handled_errors, a_deadlock),
    *(swallowed_and_a_default_is_used, *EARLIER),
]


def is_the_cause(shape, span):
    if shape is a_bug_after_handled_errors:
        return span.path == "link0" and span.error.startswith("ZeroDivisionError")
    if shape is a_deadlock:
        return (span.error or "").startswith("Deadlock")
    return span.name == "culprit" and not (span.error or "").startswith("BreakerOpen")


async def blame(shape, seed):
    """Whether `why` is right, and whether the last error of a call or a turn is."""
    world, store = World(shape, seed), MemoryStore()
    logging.disable()
    try:
        async with open_system(store=store) as world.system:
            system, make = world.system, partial(Link, world)
            pair = await system.supervisor("pair", strategy="one_for_all")
            for parent, names in ((system, ("link0", "link1", "link2", "other")), (pair, "ab")):
                for name in names:
                    await parent.spawn(make, name=name, durable=seed % 2 == 1)
            await system.spawn(make, name="mortal", restart="temporary")
            if shape in EARLIER:
                path, *call = EARLIER[shape]
                await world.ref(path).tell(*call)
                await anyio.sleep(1)
            with suppress(Exception):
                await world.ref(f"link{world.depth}").ask(Link.go, world.depth)
    finally:
        logging.disable(logging.NOTSET)
    async with open_trace(store) as trace:
        run = next(each for each in await trace.runs() if each.name == "go")
        errors = [
            each for each in await trace.spans(run.id) if each.error and each.duration is not None
        ]
    # The run's own error always comes last, so the baseline prefers the last of a tool.
    errors = [each for each in errors if each.kind in ("tool", "attempt")] or errors
    last = max(errors, key=lambda each: each.start + each.duration)
    return is_the_cause(shape, (await why(store, run.id)).cause), is_the_cause(shape, last)
