"""Stops, passivations, conditions and retries never walk a whole backlog or journal at once."""

from contextlib import asynccontextmanager, suppress
from functools import partial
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
    Log,
    MemoryStore,
    ReplayDiverged,
    Signal,
    StoreError,
    gather,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.core.timers import Timers
from actorkit.durable import StoredMessage
from actorkit.journal import Step
from stored import Clerk, Declined, deploy

pytestmark = pytest.mark.anyio

MANY = 300


@attrs.define
class Ticket:
    number: int = attrs.field()
    are_valid = True
    made = 0

    @number.validator
    def _check(self, attribute, value):
        Ticket.made += 1
        if not Ticket.are_valid:
            raise ValueError("it has expired")


class Desk(Actor[Log[int]]):
    conditions_tested = 0

    def __init__(self):
        self.scratchpad = Log()

    def _is_next(self, number):
        Desk.conditions_tested += 1
        return bool(self.scratchpad) and self.scratchpad[-1] + 1 == number

    @handler
    async def take(self, number: int) -> int:
        self.scratchpad.append(number)
        return number

    @handler(when=_is_next)
    async def take_in_order(self, number: int) -> None:
        self.scratchpad.append(number)

    @handler
    async def punch(self, ticket: Ticket) -> None:
        self.scratchpad.append(ticket.number)

    @handler
    async def rest(self) -> None:
        await anyio.sleep(10)

    @query
    def taken(self) -> list[int]:
        return list(self.scratchpad)


def spawn(system, durable=True):
    return system.spawn(Desk, name="desk", durable=durable, capacity=10 * MANY)


def count_uses(monkeypatch, owner, name):
    """Return a function that says how often a method or an attribute has been looked up."""
    original, uses = vars(owner)[name], []

    def get(self):
        uses.append(None)
        return original.__get__(self, owner)

    monkeypatch.setattr(owner, name, property(get, getattr(original, "__set__", None)))
    return uses.__len__


@asynccontextmanager
async def at_most(limit, progress):
    """Check how much `progress()` grows between two steps of a bystander."""
    readings = [progress()]

    async def watch():
        while True:
            readings.append(progress())
            await checkpoint()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(watch)
        yield
        readings.append(progress())  # Leaving the group takes more steps, which nobody watches.
        tasks.cancel_scope.cancel()
    assert max(after - before for before, after in pairwise(readings)) <= limit


def tell_all(ref, method, numbers):
    return gather(*(partial(ref.tell, method, number) for number in numbers))


async def set_timers(ref, count):
    timers = (ref.options(timer=f"t{number}", delay=100 + number) for number in range(count))
    await gather(*(partial(it.tell, Desk.punch, Ticket(n)) for n, it in enumerate(timers)))


async def test_a_stop_does_not_visit_the_messages_that_nobody_waits_for(monkeypatch):
    async with open_system(store=MemoryStore(), trace=None) as system:
        await (desk := await spawn(system)).tell(Desk.rest)
        await tell_all(desk, Desk.take, range(MANY))
        async with at_most(20, count_uses(monkeypatch, StoredMessage, "first_write")):
            await desk.stop()
        await (await spawn(system)).ask(Desk.take, MANY)
        assert sorted(await desk.ask(Desk.taken)) == [*range(MANY + 1)]


@pytest.mark.parametrize("is_cancelled", [False, True])
async def test_a_stop_stores_abandoned_asks_in_slices_before_the_next_start(
    monkeypatch, is_cancelled
):
    async with open_system(store=MemoryStore(), trace=None) as system:
        await (desk := await spawn(system)).tell(Desk.rest)
        with anyio.move_on_after(1):
            await gather(*(partial(desk.ask, Desk.take, number) for number in range(MANY)))
        written = count_uses(monkeypatch, StoredMessage, "as_record")
        async with at_most(110, written), anyio.create_task_group() as tasks:
            tasks.start_soon(desk.stop)
            while is_cancelled and not tasks.cancel_scope.cancel_called:
                await checkpoint()
                if written() > MANY / 3:
                    tasks.cancel_scope.cancel()
        assert (written() < MANY) == is_cancelled
        await desk.join()
        await (await spawn(system)).ask(Desk.take, MANY)
        assert sorted(await desk.ask(Desk.taken)) == [*range(MANY + 1)]


@pytest.mark.parametrize("durable", [False, True])
async def test_a_stop_fails_every_asker_in_slices(monkeypatch, durable):
    failed = []

    async def ask(number):
        with pytest.raises(ActorStopped):
            await desk.ask(Desk.take, number)
        failed.append(number)

    async with open_system(store=MemoryStore(), trace=None) as system:
        await (desk := await spawn(system, durable)).tell(Desk.rest)
        async with anyio.create_task_group() as tasks:
            for number in range(MANY):
                tasks.start_soon(ask, number)
            await anyio.sleep(1)
            async with at_most(110, failed.__len__):
                await desk.stop()
        assert sorted(failed) == [*range(MANY)]


async def test_a_failing_store_fails_the_askers_behind_a_stored_message_in_slices(monkeypatch):
    store, failed = MemoryStore(), []

    async def ask(number):
        with pytest.raises(ActorCrashed):
            await desk.ask(Desk.take, number)
        failed.append(number)

    def refuse(*args):
        raise StoreError("the disk is full")

    async with open_system(store=store, trace=None) as system:
        await (desk := await spawn(system)).tell(Desk.rest)
        async with anyio.create_task_group() as tasks:
            for number in range(MANY):
                tasks.start_soon(ask, number)
            await anyio.sleep(1)
            monkeypatch.setattr(store._tables, "apply", refuse)
            await anyio.sleep(9)
            async with at_most(200, failed.__len__):
                while len(failed) < MANY:
                    await checkpoint()
        monkeypatch.undo()
        assert await desk.ask(Desk.take, -1) == -1
        assert await desk.ask(Desk.taken) == [-1]


async def test_a_member_goes_to_sleep_without_visiting_its_held_messages(monkeypatch):
    async with open_system(store=MemoryStore(), trace=None) as system:
        desk = (await system.family(Desk, name="desks", idle=5))["a"]
        await tell_all(desk, Desk.take_in_order, range(1, 101))
        await anyio.sleep(1)
        visits = count_uses(monkeypatch, StoredMessage, "first_write")
        await anyio.sleep(10)
        assert "desks/a" not in system._runtime.inboxes
        assert visits() < 20
        await desk.tell(Desk.take, 0)
        await anyio.sleep(1)
        assert await desk.ask(Desk.taken) == [*range(101)]


@pytest.mark.slow
@pytest.mark.parametrize("durable", [False, True])
async def test_the_conditions_of_many_messages_are_tested_in_slices(durable):
    async with open_system(store=MemoryStore(), trace=None) as system:
        await (desk := await spawn(system, durable)).tell(Desk.rest)
        await tell_all(desk, Desk.take_in_order, range(10, 2500))
        await desk.tell(Desk.take_in_order, 2)
        await desk.tell(Desk.take_in_order, 1)
        await desk.tell(Desk.take, 0)
        await anyio.sleep(10)
        async with at_most(1500, lambda: Desk.conditions_tested):
            await desk.ask(Desk.take, 5)
        assert await desk.ask(Desk.taken) == [0, 1, 2, 5]


async def test_cancelled_alarms_are_dropped_a_few_at_a_time_and_no_other_is_lost():
    timers, called, looked_up = Timers(), [], []

    class Callbacks(dict):
        def __contains__(self, alarm):
            looked_up.append(alarm)
            return super().__contains__(alarm)

    timers._callbacks, now = Callbacks(), anyio.current_time()
    alarms = [timers.call_at(now + 1 + n, partial(called.append, n)) for n in range(1000)]
    for alarm in alarms[100:603]:
        looked_up.clear()
        timers.cancel(alarm)
        assert len(looked_up) <= 100
    with anyio.move_on_after(2000):
        await timers.run()
    assert called == [*range(100), *range(603, 1000)]


async def test_a_member_whose_timers_were_mostly_cancelled_wakes_only_for_the_others():
    async with open_system(store=MemoryStore(), trace=None) as system:
        desk = (await system.family(Desk, name="desks", idle=1))["a"]
        await set_timers(desk, 150)
        for number in [*range(1, 140), 0]:
            await desk.cancel_timer(f"t{number}")
        Ticket.made = 0
        await anyio.sleep(239)
        assert Ticket.made == 0
        await anyio.sleep(20)
        assert await desk.ask(Desk.taken) == [*range(140, 150)]


async def test_listing_timers_decodes_no_arguments():
    async with open_system(store=MemoryStore(), trace=None) as system:
        await set_timers(desk := await spawn(system), 130)
        for number in range(125):
            await desk.cancel_timer(f"t{number}")
        Ticket.made = 0
        listing = str(system.tree())
        assert all(f'timer "t{number}", which tells punch' in listing for number in range(125, 130))
        assert Ticket.made == 0


@pytest.mark.parametrize("other_timers", [0, 120])
async def test_a_repeating_timer_that_no_longer_decodes_ends_with_a_dead_letter(
    monkeypatch, other_timers
):
    async with open_system(store=MemoryStore()) as system:
        desk = await spawn(system)
        for number in range(other_timers):
            await desk.options(timer=f"t{number}", delay=10**6).tell(Desk.take, number)
        await desk.options(timer="poll", delay=10, every=10).tell(Desk.punch, Ticket(7))
        await anyio.sleep(15)
        monkeypatch.setattr(Ticket, "are_valid", False)
        await anyio.sleep(100)
        [letter] = system.dead_letters
        assert (letter.handler, type(letter.error)) == ("punch", DataError)
        await desk.stop()
        before = await (await spawn(system)).ask(Desk.taken)
        monkeypatch.undo()
        await system.retry(letter.id)
        await anyio.sleep(100)
        assert await desk.ask(Desk.taken) == [*before, 7]


@pytest.fixture
def long_turn():
    """A script that makes many calls and fails in its first run, with the calls that it made."""
    calls, runs = [], []

    @tool
    async def count(number: int) -> int:
        calls.append(number)
        return number

    async def script(self):
        total = sum([await count(number) for number in range(MANY)])
        runs.append(None)
        if len(runs) == 1:
            raise Declined("not yet")
        return total

    return script, calls


@pytest.mark.slow
@pytest.mark.parametrize("cut_off_by", [None, "cancellation", "stop"])
async def test_a_long_journal_is_retried_in_slices_and_nothing_is_lost(
    monkeypatch, long_turn, cut_off_by
):
    store, (script, calls), restored = MemoryStore(), long_turn, []
    from_json = Step.from_json
    monkeypatch.setattr(
        Step, "from_json", lambda *args, **kw: restored.append(None) or from_json(*args, **kw)
    )

    async def retry(system):
        with suppress(ActorStopped):
            await system.retry(system.dead_letters[0].id)

    async with deploy(store, script, trace=None) as (system, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        if cut_off_by is not None:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(retry, system)
                while not restored:
                    await checkpoint()
                await ref.stop() if cut_off_by == "stop" else tasks.cancel_scope.cancel()
            await anyio.sleep(1)
    async with deploy(store, script, trace=None) as (system, ref):
        assert await ref.ask(Clerk.seen) == []
        async with at_most(200, restored.__len__):
            await retry(system)
    async with deploy(store, script, trace=None) as (system, ref):
        await anyio.sleep(1)
        assert await ref.ask(Clerk.seen) == [sum(range(MANY))]
        assert (calls, system.dead_letters) == ([*range(MANY)], [])


async def test_a_resumed_turn_takes_back_its_signals_without_a_pass_over_its_journal(monkeypatch):
    store, vote = MemoryStore(), Signal("vote", int)

    async def script(self):
        return [await self.wait_for(vote) for _ in range(151)]

    async with deploy(store, script, trace=None) as (_, ref):
        await ref.tell(Clerk.work)
        for number in range(150):
            await ref.signal(vote, number)
        await anyio.sleep(1)
    visits = count_uses(monkeypatch, Step, "is_note")
    async with at_most(140, visits), deploy(store, script, trace=None) as (_, ref):
        await ref.signal(vote, 150)
        await ref.signal(vote, 151)
        await ref.ask(Clerk.add, 1)
        assert await ref.ask(Clerk.seen) == [[*range(151)]]


@pytest.mark.slow
async def test_many_notes_are_written_a_slice_at_a_time_and_none_is_lost(monkeypatch):
    store, runs = MemoryStore(), []

    async def script(self):
        runs.append(ids := [])
        for _ in range(2500):
            ids.append(self.system.new_id())
            await checkpoint()
        await anyio.sleep(100)

    encoded = []
    monkeypatch.setattr(Step, "to_json", lambda it, f=Step.to_json: encoded.append(it) or f(it))
    async with at_most(1000, encoded.__len__), deploy(store, script, trace=None) as (_, ref):
        await ref.tell(Clerk.work)
        while len(encoded) < 2000:
            await checkpoint()
        for _ in range(2000):
            await checkpoint()
    async with deploy(store, script, trace=None):
        await anyio.sleep(1)
    assert len(runs[1]) == 2500
    assert runs[0] == runs[1]


@pytest.mark.slow
async def test_a_changed_call_is_compared_with_a_long_journal_in_slices(monkeypatch):
    store, paid, amounts = MemoryStore(), [], [1, 2]

    @tool(on_unknown="fail")
    async def pay(amount: int) -> None:
        paid.append(amount)

    async def script(self):
        for _ in range(3500):
            self.system.now()
        await anyio.sleep(1)
        await pay(amounts.pop(0))
        await anyio.sleep(100)

    async with deploy(store, script, trace=None) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
    async with deploy(store, script, trace=None) as (system, _):
        await anyio.sleep(0.5)
        visits = count_uses(monkeypatch, Step, "name")
        await anyio.sleep(0.5)
        async with at_most(1200, visits):
            while not system.dead_letters:
                await checkpoint()
        assert visits() >= 3500
        assert (paid, type(system.dead_letters[0].error)) == ([1], ReplayDiverged)
