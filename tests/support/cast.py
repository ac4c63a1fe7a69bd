"""Actors and helpers that many tests use."""

from contextlib import asynccontextmanager

import anyio
import attrs

from actorkit import Actor, Signal, handler, query

approval = Signal("approval", bool)


class Declined(Exception):
    pass


@attrs.define
class Tally:
    total: int = 0
    seen: list = attrs.Factory(list)


class Counter(Actor[Tally]):
    @handler
    async def add(self, amount):
        self.scratchpad.total += amount
        return self.scratchpad.total

    @handler
    async def note(self, value, seconds=0):
        if seconds:
            await anyio.sleep(seconds)
        self.scratchpad.seen.append(value)

    @handler(timeout=10)
    async def add_slowly(self, amount, seconds):
        self.scratchpad.total += amount
        await anyio.sleep(seconds)
        return self.scratchpad.total

    @handler(raises=Declined)
    async def add_and_raise(self, amount, error):
        self.scratchpad.total += amount
        raise error

    @handler(raises=Declined)
    async def do(self, function):
        """Run `function(self)` as the turn."""
        return await function(self)

    @handler(timeout=10)
    async def do_briefly(self, function):
        return await function(self)

    @handler
    async def count_to(self, last, pause=0):
        for number in range(1, last + 1):
            self.scratchpad.total += 1
            await anyio.sleep(pause)
            yield number

    @query
    def total(self):
        return self.scratchpad.total

    @query
    def seen(self):
        return self.scratchpad.seen


class Logged(Counter):
    """Writes the start and the end of each life into a list."""

    def __init__(self, log, clean_up=0):
        self.log, self.clean_up = log, clean_up

    @asynccontextmanager
    async def lifespan(self):
        self.log.append(f"+{self.name}")
        yield
        await anyio.sleep(self.clean_up)
        self.log.append(f"-{self.name}")


class Recorder(list):
    """An event sink."""

    async def __call__(self, event):
        self.append(event)

    def of(self, kind):
        return [event for event in self if event.kind == kind]


async def outcome(awaitable):
    """Its result, or its error."""
    try:
        return await awaitable
    except Exception as error:
        return error


@asynccontextmanager
async def background(*awaitables):
    """Run these beside the block. Afterwards the list holds their outcomes."""
    outcomes = [None] * len(awaitables)

    async def run(index, awaitable):
        outcomes[index] = await outcome(awaitable)

    async with anyio.create_task_group() as tasks:
        for index, awaitable in enumerate(awaitables):
            tasks.start_soon(run, index, awaitable)
            await anyio.sleep(1e-6)
        yield outcomes


def node(system, path):
    return next(found for found in system.tree().walk() if found.path == path)


def paths(system):
    return [found.path for found in system.tree().walk()][1:]
