"""Nothing that grows with an actor's state, timers, backlog or history runs in one piece."""

from contextlib import asynccontextmanager
from contextvars import ContextVar
from itertools import pairwise

import anyio
import attrs
import pytest
from anyio.lowlevel import checkpoint

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    DataError,
    Interrupted,
    Log,
    MemoryStore,
    Table,
    gather,
    handler,
    open_system,
    query,
    tool,
)
from stored import Clerk, clerk, deploy

pytestmark = pytest.mark.anyio

MANY = 1200  # More than a page of records.
user = ContextVar("user", default="nobody")


@attrs.define
class Item:
    """Counts its constructions. Decoding makes one, and so does the check after encoding."""

    number: int
    made = 0

    def __attrs_post_init__(self):
        Item.made += 1


@attrs.define
class Shelves:
    items: Table[int, Item] = attrs.Factory(Table)
    rows: Table[str, Log[int]] = attrs.Factory(Table)
    taken: Log[int] = attrs.Factory(Log)


class Shop(Actor[Shelves]):
    @handler
    async def take(self, item: Item) -> int:
        self.scratchpad.taken.append(item.number)
        return item.number

    @handler
    async def stock(self, count: int) -> None:
        self.scratchpad.items.update((number, Item(number)) for number in range(count))

    @handler
    async def change(self, key: int) -> None:
        self.scratchpad.items[key].number += MANY

    @handler
    async def spoil_a_row(self) -> None:
        self.scratchpad.rows["top"] = Log([*range(500), "text"])

    @query
    def taken(self) -> list[int]:
        return list(self.scratchpad.taken)

    @query
    def total(self) -> int:
        return sum(item.number for item in self.scratchpad.items.values())


class ClosedShop(Shop):
    @handler
    async def take(self, item: Item) -> int:
        await anyio.sleep_forever()


def spawn(system, cls=Shop):
    return system.spawn(cls, name="shop", durable=True, capacity=2 * MANY)


@asynccontextmanager
async def in_slices(progress=lambda: Item.made):
    """Check that much work is done in the block, but little between two steps of a bystander."""
    readings = [progress()]

    async def watch():
        while True:
            await checkpoint()
            readings.append(progress())

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        yield
        tasks.cancel_scope.cancel()
    readings.append(progress())
    assert readings[-1] - readings[0] >= MANY
    assert max(after - before for before, after in pairwise(readings)) < 600


async def set_timers(shop, count, delay=lambda number: 100 + number, **options):
    def setter(number):
        timer = shop.options(timer=f"t{number}", delay=delay(number), **options)
        return lambda: timer.tell(Shop.take, Item(number))

    await gather(*map(setter, range(count)))


@pytest.mark.slow
async def test_timers_are_loaded_in_slices_and_each_ticks_once_in_order():
    store = MemoryStore()
    async with open_system(store=store) as system:
        await set_timers(await spawn(system), MANY, delay=lambda number: 2 * MANY - number)
    async with open_system(store=store) as system:
        async with in_slices():
            shop = await spawn(system)
        await anyio.sleep(MANY + 200.5)
        assert await shop.ask(Shop.taken) == [*range(MANY - 1, MANY - 201, -1)]


async def test_a_backlog_is_loaded_in_slices_and_keeps_its_order():
    store = MemoryStore()
    async with open_system(store=store, drain=0) as system:
        shop = await spawn(system, ClosedShop)
        for number in range(MANY):
            await shop.tell(Shop.take, Item(number))
    async with open_system(store=store, drain=0) as system:
        async with in_slices():
            shop = await spawn(system)
        last = shop.options(priority=-1)
        await last.ask(Shop.take, Item(MANY))
        assert await shop.ask(Shop.taken) == [*range(MANY + 1)]


async def test_timers_that_fall_due_together_are_queued_in_slices():
    async with open_system(store=MemoryStore(), drain=0) as system:
        shop = await spawn(system, ClosedShop)
        await set_timers(shop, MANY, delay=lambda number: 100)
        mailbox, lengths = shop._find().mailbox, [0]
        await anyio.sleep(100)
        while lengths[-1] < MANY - 1:
            lengths.append(len(mailbox))
            await checkpoint()
        assert len(set(lengths)) > 5


@pytest.mark.parametrize("restarts", [False, True])
async def test_any_of_many_timers_can_be_replaced_or_cancelled(restarts):
    async with open_system(store=MemoryStore()) as system:
        await set_timers(shop := await spawn(system), 150)
        if restarts:
            await shop.stop()
            await spawn(system)
        await shop.cancel_timer("t140")
        await shop.options(timer="t141", delay=1).tell(Shop.take, Item(-1))
        await anyio.sleep(1000)
        assert await shop.ask(Shop.taken) == [-1, *range(140), *range(142, 150)]
        await shop.stop()
        await spawn(system)
        await anyio.sleep(1000)
        assert len(await shop.ask(Shop.taken)) == 149


async def test_each_of_many_repeating_timers_goes_on():
    async with open_system(store=MemoryStore()) as system:
        await set_timers(shop := await spawn(system), 120, delay=lambda number: 10, every=10)
        await anyio.sleep(35)
        assert sorted(await shop.ask(Shop.taken)) == sorted([*range(120)] * 3)


async def test_any_of_many_delayed_messages_is_found_by_its_id():
    async with open_system(store=MemoryStore()) as system:
        shop = await spawn(system)
        for number in [*range(150), 130]:
            await shop.options(message_id=f"{number}", delay=60).tell(Shop.take, Item(number))
        assert await shop.interrupt("140")
        assert await shop.options(message_id="149").ask(Shop.take, Item(-1)) == 149
        with pytest.raises(Interrupted):
            await shop.options(message_id="140").ask(Shop.take, Item(-1))
        assert await shop.ask(Shop.taken) == [*range(140), *range(141, 150)]


async def test_each_of_many_delayed_messages_has_the_context_of_its_sender():
    async def script(self):
        return user.get()

    user.set("the spawner")
    async with deploy(MemoryStore(), script) as (_, ref):
        for number in range(120):
            user.set(f"user {number}")
            await ref.options(delay=5).tell(Clerk.work)
        await anyio.sleep(10)
        assert await ref.ask(Clerk.seen) == [f"user {number}" for number in range(120)]


async def test_a_delayed_message_that_no_longer_decodes_becomes_a_dead_letter(monkeypatch):
    def refuse(item):
        raise ValueError("it has expired")

    async with open_system(store=MemoryStore()) as system:
        await set_timers(shop := await spawn(system), 101)
        monkeypatch.setattr(Item, "__attrs_post_init__", refuse)
        await anyio.sleep(1000)
        assert len(await shop.ask(Shop.taken)) == 100
        assert [type(letter.error) for letter in system.dead_letters] == [DataError]


async def test_a_sleeping_member_wakes_for_each_of_many_timers():
    turns = []

    class Member(Shop):
        @handler
        async def take(self, item: Item) -> int:
            turns.append(item.number)
            return 0

    async with open_system(store=MemoryStore()) as system:
        member = (await system.family(Member, name="shops", idle=1))["a"]
        await set_timers(member, 130, delay=lambda number: 100 if number < 125 else 10 * number)
        await anyio.sleep(2000)
    assert sorted(turns) == [*range(130)]


@pytest.mark.parametrize("decoded", [1, 200, 350])
async def test_a_member_that_is_stopped_while_it_loads_keeps_its_earliest_timer(decoded):
    store = MemoryStore()
    async with open_system(store=store) as system:
        member = (await system.family(Shop, name="shops"))["a"]
        await set_timers(member, 399, delay=lambda number: 10**6)
        await member.options(timer="earliest", delay=100).tell(Shop.take, Item(-1))
    async with open_system(store=store, drain=0) as system, anyio.create_task_group() as tasks:
        member, Item.made = (await system.family(Shop, name="shops"))["a"], 0
        tasks.start_soon(member.ask, Shop.taken)
        while Item.made < decoded:
            await checkpoint()
        tasks.cancel_scope.cancel()
    async with open_system(store=store) as system:
        member, Item.made = (await system.family(Shop, name="shops"))["a"], 0
        await anyio.sleep(200)
        assert Item.made >= 400  # The member has woken by itself.
        assert await member.ask(Shop.taken) == [-1]


async def test_a_stop_fails_the_askers_behind_a_backlog():
    async with open_system(store=MemoryStore()) as system:
        shop = await spawn(system, ClosedShop)
        for number in range(150):
            await shop.tell(Shop.take, Item(number))

        async def ask():
            with pytest.raises(ActorStopped, match="kept for its next start"):
                await shop.options(message_id="last").ask(Shop.take, Item(150))

        async def stop():
            await anyio.sleep(1)
            await shop.stop()

        await gather(ask, stop)
        assert await (await spawn(system)).options(message_id="last").ask(Shop.take, Item(0)) == 150


async def test_a_large_table_is_written_loaded_and_rolled_back_in_slices():
    store, total = MemoryStore(), sum(range(MANY))

    class StockedShop(Shop):
        def __init__(self):
            self.scratchpad = Shelves(Table(enumerate(stock)))

    stock = [Item(number) for number in range(MANY)]
    async with open_system(store=store) as system:
        async with in_slices():
            shop = await spawn(system, StockedShop)
        await shop.ask(Shop.change, 7)
    async with open_system(store=store, trace=None) as system:
        async with in_slices():
            shop = await spawn(system)
        assert await shop.ask(Shop.total) == total + MANY
        async with in_slices():
            await shop.rollback(0)
    async with open_system(store=store) as system:
        assert await (await spawn(system)).ask(Shop.total) == total


async def test_checkpoints_of_many_pages_are_whole_while_turns_replace_entries():
    async with open_system(store=MemoryStore()) as system:
        shop = await spawn(system)
        await shop.ask(Shop.stock, MANY)
        for _ in range(20):
            await shop.tell(Shop.change, MANY - 1)
        async with anyio.create_task_group() as tasks:
            for _ in range(40):
                tasks.start_soon(shop.tell, Shop.change, MANY - 1)
            checkpoints = await shop.checkpoints()
        for each in checkpoints:
            assert each.scratchpad.items[MANY - 1].number == MANY * each.id - 1


async def test_a_bad_entry_in_a_late_slice_is_named_and_nothing_is_committed():
    async with open_system(store=MemoryStore()) as system:
        shop = await spawn(system)
        with pytest.raises(ActorCrashed, match=r"scratchpad\.rows\['top'\]\[500\] is") as raised:
            await shop.ask(Shop.spoil_a_row)
        assert isinstance(raised.value.__cause__, DataError)
        assert [each.id for each in await shop.checkpoints()] == [0]


async def test_a_long_journal_is_restored_in_slices_and_no_call_is_repeated(monkeypatch):
    from actorkit.journal import Step, matcher

    store, calls, handled = MemoryStore(), [], []

    @tool
    async def count(number: int) -> int:
        calls.append(number)
        return number

    async def script(self):
        total = sum([await count(number) for number in range(MANY // 2)])
        if not handled:
            await anyio.sleep_forever()
        return total

    async with deploy(store, script) as (_, ref):
        await ref.options(message_id="1").tell(Clerk.work)
        await anyio.sleep(1)
    for owner, name in (Step, "from_json"), (matcher.Matcher, "add"):

        def counting(*args, original=getattr(owner, name), **kwargs):  # noqa: B008
            handled.append(None)
            return original(*args, **kwargs)

        monkeypatch.setattr(owner, name, counting)
    async with open_system(store=store) as system, in_slices(handled.__len__):
        ref = await clerk(system, script)
        assert await ref.options(message_id="1").ask(Clerk.work) == sum(range(MANY // 2))
    assert calls == [*range(MANY // 2)]


async def test_the_ids_of_many_actors_are_looked_up_together(monkeypatch):
    store, queries = MemoryStore(), []
    read_each = store._tables.read_each
    monkeypatch.setattr(
        store._tables, "read_each", lambda *args: queries.append(args) or read_each(*args)
    )
    async with open_system(store=store) as system:
        refs = [await clerk(system, name=f"{number}") for number in range(30)]

        def adding(number):
            return lambda: refs[number].options(message_id="1").ask(Clerk.add, number)

        await gather(*map(adding, range(0, 30, 2)))
        queries.clear()
        assert [*await gather(*map(adding, range(30)))] == [*range(30)]
        assert len(queries) <= 2
