"""A new kind of destination needs a `Route`, and no change to the core."""

import anyio
import pytest

from actorkit import Actor, MemoryStore, handler, open_system
from actorkit.core import Route, router_of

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


class Alias(Route):
    def claims(self, path):
        return path.startswith("alias/")

    async def ask(self, ref, method, arguments):
        target = self.redirect(ref, ref.path.removeprefix("alias/"))
        return await target.ask(method, *arguments[0], **arguments[1])


async def test_a_redirected_ask_is_handled_once_although_its_durable_sender_runs_again():
    store, calls, began = MemoryStore(), [], anyio.Event()

    class Target(Actor):
        @handler
        async def work(self) -> int:
            calls.append("work")
            return len(calls)

    class Sender(Actor):
        @handler
        async def run(self) -> int:
            result = await self.system.lookup(Target, "alias/target").ask(Target.work)
            if not began.is_set():
                began.set()
                await anyio.sleep_forever()
            return result

    async def start(system):
        router_of(system._runtime).add(Alias())
        await system.spawn(Target, name="target", durable=True)
        return (await system.spawn(Sender, name="sender", durable=True)).options(message_id="1")

    async with open_system(store=store, drain=0) as system:
        await (await start(system)).tell(Sender.run)
        await began.wait()
    async with open_system(store=store) as system:
        assert await (await start(system)).ask(Sender.run) == 1
    assert calls == ["work"]
