"""What the actors on one task share."""

from functools import partial

import anyio
import attrs
import pytest

from actorkit import DataError, MemoryStore, Retention, gather, open_system
from actorkit.memory import Memory, Position, ScopeError, Session
from actorkit.testing import explore
from actorkit.trace import replay
from remembering import texts
from stored import Clerk, clerk, deploy
from traced import newest

pytestmark = pytest.mark.anyio

memory = Memory()


@attrs.frozen
class Plan:
    steps: list[str]


async def test_the_id_travels_and_a_write_is_seen_at_once():
    async def lead(self):
        await Session.current().set("plan", {"steps": ("read", "write")})
        return await self.system.lookup(Clerk, "helper").ask(Clerk.work)

    async with open_system(store=MemoryStore()) as system:
        await clerk(system, lambda self: Session.current().get("plan"), "helper")
        ref = await clerk(system, lead)
        assert await ref.options(session="task").ask(Clerk.work) == {"steps": ("read", "write")}
        assert await Session(system, "other").get("plan", "none") == "none"


async def test_a_turn_reaches_no_other_session():
    async def script(self):
        for reach in (Session.current, partial(Session, self.system, "a")):
            with pytest.raises(ScopeError):
                reach()
        with pytest.raises(ScopeError):
            await handle.values()
        return "refused"

    async with deploy(MemoryStore(), script) as (system, ref):
        handle = Session(system, "a")
        assert await ref.ask(Clerk.work) == "refused"


async def writes(self):
    session = Session.current()
    await session.set("count", await session.get("count", 0) + 1)
    await session.add_turn("user", "hello")
    await session.advance()
    return (await memory.remember("a lesson")).count


@pytest.mark.slow
def test_no_write_is_repeated_or_lost_wherever_the_process_is_killed():
    async def scenario(sim):
        with sim.kill_anywhere():
            async with deploy(sim.store, writes) as (_, ref):
                await ref.options(session="s", message_id="m").ask(Clerk.work)
        async with deploy(sim.store, writes) as (system, ref):
            assert await ref.options(session="s", message_id="m").ask(Clerk.work) == 1
            session = Session(system, "s")
            assert (await session.values(), await session.position()) == (
                {"count": 1},
                Position("clerk", 1),
            )
            assert texts(await session.turns()) == ["hello"]

    explore(scenario, runs=150)


async def test_a_replay_writes_nothing():
    async with deploy(store := MemoryStore(), writes) as (_, ref):
        await ref.options(session="s").ask(Clerk.work)
    replayed = await replay(await newest(store, "recording"), {"clerk": partial(Clerk, writes)})
    assert (replayed.difference, replayed.result()) == (None, 1)


async def test_concurrent_steps_are_all_counted():
    async with open_system() as system:
        await gather(*[Session(system, "s").advance] * 20)
        assert (await Session(system, "s").position()).step == 20


async def test_a_snapshot_restores_in_another_store():
    async with open_system(store=MemoryStore()) as system:
        session = Session(system, "a/\x00")
        await session.set("tags", {"x", "y"})
        await session.add_turn("user", "hello")
        await session.advance("writer")
        await memory.view(system, session=session.id).remember("a fact", scope="session")
        snapshot = await session.snapshot()
    async with open_system(store=MemoryStore()) as system:
        await (session := Session(system, "b")).set("old", 1)
        for bad in ("", "[]", snapshot[:-5], snapshot.replace('"step":1', '"step":"1"')):
            with pytest.raises(ValueError, match="not a session's snapshot"):
                await session.restore(bad)
        await session.restore(snapshot)
        await session.add_turn("assistant", "hi")
        assert (await session.values(), await session.position()) == (
            {"tags": ["x", "y"]},
            Position("writer", 1),
        )
        assert texts(await session.turns()) == ["hello", "hi"]
        assert texts(await (seen := memory.view(system, session="b")).search("fact")) == ["a fact"]
        assert await session.get("tags") == {"x", "y"}
        await session.erase()
        assert await seen.search("fact") == await session.turns() == []


async def test_a_session_goes_whole_after_its_retention():
    async with open_system(store=MemoryStore(), retention=Retention(sessions=1000)) as system:
        idle, busy = Session(system, "idle"), Session(system, "busy")
        await idle.set("a", 1)
        await busy.set("a", 1)
        for _ in range(3):
            await anyio.sleep(600)
            await busy.advance()
        assert (await idle.values(), await busy.values()) == ({}, {"a": 1})


async def test_limits():
    async with open_system() as system:
        session = Session(system, "s")
        for number in range(1000):
            await session.set(str(number), number)
        with pytest.raises(ValueError, match="at most 1,000"):
            await session.set("more", 1)
        await session.set("0", None)
        await session.set("more", Plan(["a"]))
        assert await session.get("more", type=Plan) == Plan(["a"])
        for bad in (object(), "x" * 1_000_001):
            with pytest.raises(DataError):
                await session.set("more", bad)
