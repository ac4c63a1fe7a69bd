"""A turn never sees the context variables of another request."""

import gc
import weakref
from contextlib import asynccontextmanager
from contextvars import Context, ContextVar

import anyio
import pytest

from actorkit import Actor, MemoryStore, Pool, gather, handler, open_system, tool

pytestmark = pytest.mark.anyio

user = ContextVar("user", default="nobody")
database = ContextVar("database", default="none")


class Desk(Actor):
    seen = None

    @handler
    async def who(self) -> tuple[str, str]:
        Desk.seen = user.get(), database.get()
        return Desk.seen

    @handler(raises=KeyError)
    async def log_in(self, name: str, fails: bool = False) -> list[str]:
        user.set(name)
        database.set(f"{name}'s")
        await anyio.sleep(1)
        if fails:
            raise KeyError(name)
        return [user.get(), *await gather(tool(read_user))]


async def read_user() -> str:
    return user.get()


class Connected(Desk):
    @asynccontextmanager
    async def lifespan(self):
        token = database.set("main")
        await self.spawn(Desk, name="early")
        yield
        database.reset(token)

    @handler
    async def hire(self) -> None:
        user.set("the one who hired")
        await self.spawn(Desk, name="late")


async def in_a_request(name, work):
    """As a web server does: in a task with a context of its own."""
    results = []

    async def request():
        if name is not None:
            user.set(name)
        results.append(await work())

    async with anyio.create_task_group() as tasks:
        tasks.create_task(request(), context=Context())
    return results[0]


@pytest.fixture(params=["plain", "durable", "pool", "family"])
def start(request):
    async def start(system, cls):
        if request.param == "pool":
            return await Pool(cls, workers=1).start(system)
        if request.param == "family":
            return (await system.family(cls, name="desks"))["one"]
        return await system.spawn(cls, name="desk", durable=request.param == "durable")

    return start


@pytest.mark.parametrize("is_set_first", [False, True])
async def test_the_spawners_value_does_not_reach_another_request(start, is_set_first):
    if is_set_first:
        user.set("alice")
    async with open_system(store=MemoryStore()) as system:
        user.set("alice")
        ref = await start(system, Desk)
        await ref.ask(Desk.who)
        assert (await in_a_request("bob", lambda: ref.ask(Desk.who)))[0] in ("bob", "nobody")
        assert (await in_a_request(None, lambda: ref.ask(Desk.who)))[0] == "nobody"


async def test_a_value_that_the_whole_program_shares_stays_visible():
    async with open_system() as system:
        database.set("shared")
        assert await (await system.spawn(Desk)).ask(Desk.who) == ("nobody", "shared")


async def test_what_a_turn_sets_ends_with_it_and_the_lifespans_value_stays(start):
    for cls, kept in ((Desk, "none"), (Connected, "main")):
        async with open_system(store=MemoryStore()) as system:
            ref = await start(system, cls)
            assert await ref.ask(Desk.log_in, "alice") == ["alice", "alice"]
            assert await ref.ask(Desk.who) == ("nobody", kept)
            with pytest.raises(KeyError):
                await ref.ask(Desk.log_in, "alice", fails=True)
            await ref.tell(Desk.log_in, "alice")
            assert await ref.ask(Desk.who) == ("nobody", kept)


async def test_each_turn_of_a_burst_starts_from_its_own_senders_value(start):
    user.set("the spawner")
    async with open_system(store=MemoryStore()) as system:
        desk = await start(system, Desk)
        for name in ("ann", "ann", "bob", "the spawner"):
            user.set(name)
            await desk.tell(Desk.log_in, "an intruder")
            assert await desk.ask(Desk.who) == (name, "none")
            assert await desk.ask(Desk.who) == (name, "none")


@pytest.mark.slow
async def test_a_stopped_actor_lets_go_of_its_last_senders_value():
    class Account:
        pass

    user.set("the spawner")
    async with open_system() as system:
        desk, account = await system.spawn(Desk), Account()
        token, is_alive = user.set(account), weakref.ref(account)
        await desk.ask(Desk.who)
        user.reset(token)
        await desk.stop()
        Desk.seen = account = None
        gc.collect()
        assert is_alive() is None


async def test_children_keep_the_values_of_their_parents_lifespan():
    async with open_system() as system:
        await (await system.spawn(Connected, name="parent")).ask(Connected.hire)
        for name in ("early", "late"):
            assert await system.lookup(Desk, f"parent/{name}").ask(Desk.who) == ("nobody", "main")


async def test_a_stored_message_does_not_see_whoever_spawns_its_actor():
    store = MemoryStore()
    async with open_system(store=store) as system:
        await (await system.spawn(Desk, name="a", durable=True)).options(delay=5).tell(Desk.who)
    async with open_system(store=store) as system:
        user.set("alice")
        Desk.seen = None
        await system.spawn(Desk, name="a", durable=True)
        await anyio.sleep(10)
    assert Desk.seen == ("nobody", "none")
