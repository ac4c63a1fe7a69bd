"""A new kind of destination needs a `Route`, and no change to the core."""

import pytest

from actorkit import Actor, MemoryStore, handler, open_system
from actorkit.core.routes import Route, router_of

pytestmark = pytest.mark.anyio


class Echo(Actor):
    @handler
    async def say(self, text: str) -> str:
        return text

    @handler
    async def pass_on(self, path: str, text: str) -> str:
        return await self.system.lookup(Echo, path).ask(Echo.say, text)


class Shouting(Route):
    def claims(self, path):
        return path.startswith("loud/")

    async def ask(self, ref, method, arguments):
        (text,), _ = arguments
        return text.upper()


@pytest.mark.parametrize("durable", [False, True])
async def test_a_route_takes_the_paths_that_it_claims_and_no_others(durable):
    async with open_system(store=MemoryStore() if durable else None) as system:
        router_of(system._runtime).add(Shouting())
        echo = await system.spawn(Echo, name="echo", durable=durable)
        assert await echo.ask(Echo.say, "hello") == "hello"
        assert await system.lookup(Echo, "loud/1").ask(Echo.say, "hello") == "HELLO"
        assert await echo.ask(Echo.pass_on, "loud/1", "hello") == "HELLO"
