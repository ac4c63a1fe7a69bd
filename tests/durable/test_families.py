"""The members of a family wake when they have work, and leave memory when they are idle."""

import gc
import weakref
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorStopped,
    DataError,
    MemoryStore,
    Topic,
    gather,
    handler,
    open_system,
    query,
    race,
    tool,
)
from cast import background, node
from stored import Clerk, approval, clerk
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio

DAY = 86_400


@pytest.fixture
def store():
    return MemoryStore()


class Member(Clerk):
    @query
    def who(self):
        return self.key

    @handler
    async def count(self):
        yield self.key


@asynccontextmanager
async def users_of(store, script=None, drain=0, **options):
    async with open_system(store=store, drain=drain) as system:
        yield system, await system.family(partial(Member, script), name="users", **options)


def awake(system):
    return sorted(member.path.removeprefix("users/") for member in node(system, "users").children)


@pytest.mark.slow
async def test_a_member_wakes_on_a_message_and_leaves_memory_when_idle(store):
    instances = weakref.WeakSet()

    async def script(self):
        instances.add(self)

    async with users_of(store, script, idle=60) as (system, users):
        ann = users["ann"]
        assert await ann.ask(Clerk.add, 2) == 2
        await ann.ask(Clerk.work)
        await anyio.sleep(59)
        assert (node(system, "users").kind, awake(system)) == ("family", ["ann"])
        await anyio.sleep(2)
        gc.collect()
        assert (awake(system), len(instances)) == ([], 0)
        assert await ann.ask(Clerk.total) == 2


async def test_every_verb_of_a_ref_wakes_it(store):
    async with users_of(store, idle=1) as (system, users):
        ann = system.lookup(Member, "users/ann")
        await ann.tell(Clerk.add, 1)
        await anyio.sleep(5)
        assert [each.scratchpad.total for each in await ann.checkpoints()] == [0, 1]
        await anyio.sleep(5)
        await ann.rollback(0)
        await anyio.sleep(5)
        async with ann.stream(Member.count) as chunks:
            assert [chunk async for chunk in chunks] == ["ann"]
        await anyio.sleep(5)
        assert not await ann.interrupt()
        await ann.stop()
        assert await users["ann"].ask(Clerk.total) == 0


@pytest.mark.parametrize("key", ["a/b", "100%", "a%2Fb", "x~1", "李\n\x00\ud800", " ", "Ann"])
async def test_any_text_is_a_key(store, key):
    async with users_of(store) as (_, users):
        await users["ann"].ask(Clerk.add, 1)
        assert (await users[key].ask(Member.who), await users[key].ask(Clerk.total)) == (key, 0)


async def test_no_more_than_awake_members_are_in_memory(store):
    most = 0

    async def script(self):
        nonlocal most
        most = max(most, len(awake(self.system)))
        await anyio.sleep(1)
        self.scratchpad.total += 1

    async with users_of(store, script, awake=5) as (_, users):
        await gather(*(partial(users[str(key % 50)].tell, Clerk.work) for key in range(100)))
        await anyio.sleep(100)
        assert [await users[str(key)].ask(Clerk.total) for key in range(50)] == [2] * 50
    assert 5 <= most <= 10  # Members that are stopping are still in the tree.


async def test_members_that_ask_each_other_do_not_wait_for_room(store):
    async def script(self, depth):
        peer = self.system.lookup(Clerk, f"users/{depth}")
        return depth and await peer.ask(Clerk.work, depth - 1) + 1

    async with users_of(store, script, awake=2) as (_, users):
        with takes(0):
            assert await users["first"].ask(Clerk.work, 6) == 6


async def test_a_timer_wakes_a_sleeping_member_also_in_a_later_system(store):
    rang = []

    async def ring(self):
        rang.append((self.key, round(self.system.now() - began)))

    async with users_of(store, ring) as (system, users):
        began = system.now()
        for key, delay in (("ann", 2 * DAY), ("bob", 500), ("ann", 300)):
            await users[key].options(delay=delay).tell(Clerk.work)
        await anyio.sleep(DAY)
        assert awake(system) == []
    async with users_of(store, ring) as (system, _):
        await anyio.sleep(1)
        assert awake(system) == []
        await anyio.sleep(2 * DAY)
    assert rang == [("ann", 300), ("bob", 500), ("ann", 2 * DAY)]


async def test_reopening_wakes_only_those_with_unfinished_work(store):
    woken = []

    class Noted(Member):
        @asynccontextmanager
        async def lifespan(self):
            woken.append(self.key)
            yield

    async with users_of(store) as (_, users):
        for key in range(30):
            await users[str(key)].ask(Clerk.add, 1)
        for key in range(5):
            await users[str(key)].tell(Clerk.note, "unfinished", seconds=5)
    async with open_system(store=store) as system:
        await system.family(Noted, name="users", awake=2)
    assert sorted(woken) == ["0", "1", "2", "3", "4"]
    async with users_of(store) as (_, users):
        assert [await users[key].ask(Clerk.seen) for key in woken] == [["unfinished"]] * 5


async def test_a_member_that_waits_for_a_signal_sleeps_until_it_comes_or_times_out(store):
    async def wait(self):
        try:
            return await self.wait_for(approval, timeout=2 * DAY)
        except TimeoutError:
            return "too late"

    async with users_of(store, wait) as (system, users):
        for key in ("ann", "bob", "cy"):
            await users[key].tell(Clerk.work)
        await users["ann"].tell(Clerk.note, "behind")
        await anyio.sleep(DAY)
        assert awake(system) == []
    async with users_of(store, wait) as (system, users):
        await settle()
        assert awake(system) == []
        await users["ann"].signal(approval, True)
        await store.signal("users/bob", approval, False)
        await anyio.sleep(DAY + 1)
        assert awake(system) == ["cy"]
        seen = [await users[key].ask(Clerk.seen) for key in ("ann", "bob", "cy")]
    assert seen == [[True, "behind"], [False], ["too late"]]


async def test_a_member_with_a_waiting_asker_stays_and_blocks_nobody(store):
    async def wait(self):
        return await self.wait_for(approval)

    async with users_of(store, wait, awake=1) as (_, users):
        async with background(users["ann"].ask(Clerk.work)) as asked:
            await anyio.sleep(600)
            assert await users["bob"].ask(Clerk.add, 1) == 1
            await users["ann"].signal(approval, True)
    assert asked == [True]


async def test_a_subscription_lasts_while_the_member_sleeps(store):
    topic = Topic(int)
    async with users_of(store, idle=1) as (_, users):
        topic.subscribe(users["ann"], Clerk.add)
        for _ in range(2):
            await topic.publish(4)
            await anyio.sleep(5)
        assert await users["ann"].ask(Clerk.total) == 8


async def test_a_member_that_cannot_start_keeps_its_work_and_is_tried_again(store):
    broken = True

    class Fragile(Member):
        @asynccontextmanager
        async def lifespan(self):
            if broken:
                raise OSError("no database")
            yield

    async with users_of(store) as (_, users):
        await users["ann"].tell(Clerk.note, "kept", seconds=1)
    async with open_system(store=store) as system:
        users = await system.family(Fragile, name="users")
        with pytest.raises(ActorStopped):
            await users["bob"].ask(Clerk.add, 1)
        await anyio.sleep(200)
        broken = False
        await anyio.sleep(70)
        assert awake(system) == ["ann"]
        assert await users["ann"].ask(Clerk.seen) == ["kept"]


async def test_misuse_names_the_mistake(store):
    class Other(Actor[int]):
        @handler
        async def go(self):
            pass

    async with users_of(store) as (system, users):
        await users["ann"].ask(Clerk.add, 1)
        with pytest.raises(TypeError, match=r"use str\(key\)"):
            users[17]
        with pytest.raises(ValueError, match="1 to 1,000 characters"):
            users[""]
        with pytest.raises(ValueError, match="users already exists"):
            await system.family(Member, name="users")
    with pytest.raises(ActorStopped, match="ended with its system"):
        await users["ann"].tell(Clerk.add, 1)
    async with open_system(store=store) as system:
        with pytest.raises(DataError, match="users/ann: scratchpad is declared as int"):
            await (await system.family(Other, name="users"))["ann"].tell(Other.go)
    async with open_system() as system:
        with pytest.raises(ValueError, match="a family needs a store"):
            await system.family(Member, name="users")


@pytest.mark.parametrize("around", ["tool", "deadline"])
async def test_a_member_stays_awake_in_a_wait_that_a_sleep_would_spoil(store, around):
    runs = []

    async def wait(self):
        runs.append(around)
        await self.wait_for(approval)

    async def script(self):
        with pytest.raises(TimeoutError), anyio.fail_after(3600 if around == "deadline" else None):
            await (tool(timeout=3600)(partial(wait, self))() if around == "tool" else wait(self))

    async with users_of(store, script) as (_, users):
        await users["ann"].tell(Clerk.work)
        await anyio.sleep(3601)
        assert (await users["ann"].ask(Clerk.seen), len(runs)) == ([None], 1)


async def test_a_member_sleeps_in_a_race_of_signals(store):
    async def script(self):
        return await race(*(partial(self.wait_for, approval, id=id) for id in "ab"))

    async with users_of(store, script) as (system, users):
        await users["ann"].tell(Clerk.work)
        await anyio.sleep(100)
        assert awake(system) == []
        await users["ann"].signal(approval, False, id="b")
        await settle()
        assert await users["ann"].ask(Clerk.seen) == [False]


class WithChild(Member):
    @asynccontextmanager
    async def lifespan(self):
        await anyio.sleep(1)
        self.child = await clerk(self, self.script)
        yield

    @query
    def child_ref(self):
        return self.child


async def test_a_query_or_an_interrupt_waits_for_the_lifespan(store):
    async with open_system(store=store, drain=0) as system:
        await (await system.family(WithChild, name="users"))["ann"].tell(Clerk.note, 1, seconds=9)
    async with open_system(store=store) as system:
        users = await system.family(WithChild, name="users")
        assert await users["ann"].interrupt()
        assert (await users["bob"].ask(WithChild.child_ref)).path == "users/bob/clerk"


async def test_a_member_is_woken_for_the_work_of_its_durable_child(store):
    rang = []

    async def ring(self):
        rang.append(self.ref.path)

    for first in (True, False):
        async with open_system(store=store, drain=0) as system:
            users = await system.family(partial(WithChild, ring), name="users")
            if first:
                child = await users["ann"].ask(WithChild.child_ref)
                await child.options(delay=100).tell(Clerk.work)
                await users["ann"].ask(Clerk.add, 1)
            await anyio.sleep(0 if first else 200)
    assert rang == ["users/ann/clerk"]


async def test_a_member_that_waits_without_a_timeout_is_not_woken_by_a_reopening(store):
    runs = []

    async def wait(self):
        runs.append(self.key)
        await self.wait_for(approval)

    for first in (True, False):
        async with users_of(store, wait) as (_, users):
            if first:
                await users["ann"].tell(Clerk.work)
            await anyio.sleep(100)
    assert runs == ["ann"]


async def test_a_sleeping_member_can_be_subscribed_while_its_family_stops():
    topic, subscribed = Topic(str), []

    class Reader(Actor):
        @asynccontextmanager
        async def lifespan(self):
            yield
            topic.subscribe(readers["asleep"], Reader.read)
            subscribed.append(self.key)

        @handler
        async def read(self, news: str) -> None:
            pass

    async with open_system(store=MemoryStore()) as system:
        readers = await system.family(Reader, name="readers")
        await readers["awake"].ask(Reader.read, "hello")
    assert subscribed == ["awake"]


async def test_a_member_that_is_stopped_while_it_starts_has_not_failed(store, caplog):
    class Slow(Member):
        @asynccontextmanager
        async def lifespan(self):
            await anyio.sleep(5)
            yield

    async def ask():
        with pytest.raises(ActorStopped):
            await users["ann"].ask(Clerk.add, 1)

    async def stop():
        await anyio.sleep(1)
        await users["ann"].stop()

    async with open_system(store=store) as system:
        users = await system.family(partial(Slow, None), name="users")
        await gather(ask, stop)
        await settle()
    assert caplog.messages == []
