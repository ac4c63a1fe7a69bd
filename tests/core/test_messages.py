import collections
import dataclasses
import gc
import weakref

import anyio
import attrs
import pytest
import trio

from actorkit import Actor, ActorStopped, Interrupted, MailboxFull, Table, handler, open_system
from cast import Counter, Declined, background, node, outcome
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


async def test_tell_then_ask():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.tell(Counter.add, 2)
        assert await counter.ask(Counter.add, amount=3) == 5


async def test_higher_priority_first_then_order_of_arrival():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.tell(Counter.note, "busy", 1)
        await settle()
        for value, priority in [("a", 0), ("low", -1), ("high", 1), ("b", 0)]:
            await counter.options(priority=priority).tell(Counter.note, value)
        await anyio.sleep(2)
        assert await counter.ask(Counter.seen) == ["busy", "high", "a", "b", "low"]


async def test_a_query_reads_the_last_commit_at_once():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.ask(Counter.add, 1)
        async with background(counter.ask(Counter.add_slowly, 10, 5)) as outcomes:
            with takes(0):
                assert await counter.ask(Counter.total) == 1
        assert outcomes == [11]


async def test_polling_a_query_lets_the_actor_run():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.tell(Counter.add, 1)
        polls = 0
        while not await counter.ask(Counter.total):
            polls += 1
            assert polls < 10


async def test_a_handler_is_a_plain_method_and_overrides_are_followed():
    class Doubler(Counter):
        @handler
        async def add(self, amount):
            return await super().add(2 * amount)

    async with open_system() as system:
        doubler = await system.spawn(Doubler)
        assert await doubler.ask(Counter.add, 1) == 2
        assert await doubler.ask(Doubler.do, lambda self: self.add(1)) == 4


async def test_delays():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.options(delay=5).tell(Counter.note, "late")
        await counter.options(delay=2).tell(Counter.note, "soon")
        await counter.tell(Counter.note, "now")
        with takes(6):
            await counter.options(delay=6).ask(Counter.add, 1)
        assert await counter.ask(Counter.seen) == ["now", "soon", "late"]


async def test_delayed_messages_wait_for_room_in_order():
    async with open_system() as system:
        counter = await system.spawn(Counter, capacity=1)
        await counter.tell(Counter.note, "busy", 10)
        for number in range(5):
            await counter.options(delay=1).tell(Counter.note, number)
        with anyio.move_on_after(2):
            await counter.options(delay=1).ask(Counter.note, "withdrawn")
        await anyio.sleep(20)
        assert await counter.ask(Counter.seen) == ["busy", 0, 1, 2, 3, 4]


async def test_a_message_that_is_not_due_at_the_end_is_a_dead_letter():
    with takes(0):
        async with open_system() as system:
            counter = await system.spawn(Counter)
            await counter.options(delay=3600).tell(Counter.add, 1)
    assert [letter.handler for letter in system.dead_letters] == ["add"]


async def test_a_repeated_id_is_one_message_with_one_reply():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        once = counter.options(message_id="a")
        await once.tell(Counter.add_slowly, 1, 5)
        await once.tell(Counter.add_slowly, 1, 5)
        async with background(*(once.ask(Counter.add_slowly, 1, 5) for _ in "12")) as outcomes:
            pass
        assert outcomes == [1, 1]
        assert await once.ask(Counter.add_slowly, 1, 5) == 1
        with pytest.raises(ValueError, match="already used for add_slowly"):
            await once.tell(Counter.add, 1)


async def test_a_repeated_id_gets_the_same_error():
    async with open_system() as system:
        once = (await system.spawn(Counter)).options(message_id="a")
        first = await outcome(once.ask(Counter.add_and_raise, 1, Declined("first")))
        assert await outcome(once.ask(Counter.add_and_raise, 1, Declined("second"))) is first


async def test_an_id_whose_asker_left_can_be_asked_again():
    async with open_system() as system:
        once = (await system.spawn(Counter)).options(message_id="a")
        with anyio.move_on_after(1):
            await once.ask(Counter.add_slowly, 1, 5)
        assert await once.ask(Counter.add_slowly, 1, 5) == 1


async def test_a_turn_goes_on_while_one_of_its_askers_stays():
    async with open_system() as system:
        once = (await system.spawn(Counter)).options(message_id="a")
        with takes(5):
            async with background(once.ask(Counter.add_slowly, 1, 5)) as outcomes:
                with anyio.move_on_after(1):
                    await once.ask(Counter.add_slowly, 1, 5)
        assert outcomes == [1]


async def test_twins_that_both_wait_for_room_are_one_message():
    async with open_system() as system:
        counter = await system.spawn(Counter, capacity=1)
        await counter.tell(Counter.note, "busy", 1)
        await counter.tell(Counter.note, "queued")
        once = counter.options(message_id="a")
        async with background(once.ask(Counter.add, 1), once.ask(Counter.add, 1)) as outcomes:
            pass
        assert outcomes == [1, 1]


async def test_old_ids_are_forgotten():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        for number in range(10_001):
            await counter.options(message_id=str(number)).tell(Counter.add, 1)
        await settle()
        assert await counter.options(message_id="1").ask(Counter.add, 1) == 2
        assert await counter.options(message_id="0").ask(Counter.add, 1) == 10_002


@pytest.mark.parametrize("delay", [0, 5])
async def test_interrupt_by_id_finds_a_message_before_its_turn(delay):
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.tell(Counter.note, "busy", 1)
        later = counter.options(message_id="a", delay=delay)
        async with background(later.ask(Counter.note, "never")) as outcomes:
            assert await counter.interrupt("a")
            assert not await counter.interrupt("a")
            assert not await counter.interrupt("unknown")
        await anyio.sleep(10)
        assert isinstance(outcomes[0], Interrupted)
        assert await counter.ask(Counter.seen) == ["busy"]


async def test_a_flooded_actor_stays_bounded_and_can_be_stopped():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c", capacity=3)
        await counter.tell(Counter.note, "stalled", 200)
        await settle()
        async with background(*(counter.tell(Counter.add, 1) for _ in range(10))) as outcomes:
            assert node(system, "c").queued == 3
            with takes(0):
                await counter.stop()
        assert outcomes[:3] == [None] * 3
        assert all(isinstance(error, ActorStopped) for error in outcomes[3:])
        assert len(system.dead_letters) == 4


async def test_reject_tells_the_sender():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c", capacity=1, overflow="reject")
        await counter.tell(Counter.add, 1)
        with pytest.raises(MailboxFull, match="mailbox of c"):
            await counter.options(message_id="a").tell(Counter.add, 10)
        await settle()
        assert await counter.options(message_id="a").ask(Counter.add, 10) == 11


@pytest.mark.parametrize(
    ("overflow", "kept", "lost"), [("drop_oldest", 2, 1), ("drop_newest", 1, 2)]
)
async def test_a_dropped_tell_is_a_dead_letter_and_a_dropped_ask_fails(overflow, kept, lost):
    async with open_system() as system:
        counter = await system.spawn(Counter, capacity=1, overflow=overflow)
        await counter.tell(Counter.add, 1)
        await counter.tell(Counter.add, 2)
        await settle()
        assert await counter.ask(Counter.total) == kept
        assert [letter.args for letter in system.dead_letters] == [(lost,)]
        await counter.tell(Counter.note, "busy", 1)
        await settle()
        async with background(counter.ask(Counter.add, 0), counter.ask(Counter.add, 0)) as asked:
            pass
        assert isinstance(asked[lost - 1], MailboxFull)
        assert asked[kept - 1] == kept


async def test_dead_letters_are_bounded():
    async with open_system() as system:
        counter = await system.spawn(Counter, capacity=1, overflow="drop_newest")
        await counter.tell(Counter.note, "busy", 1)
        for number in range(1100):
            await counter.tell(Counter.add, number)
        assert len(system.dead_letters) == 1000
        assert system.dead_letters[-1].args == (1099,)


@pytest.mark.slow
async def test_old_dead_letters_let_go_of_their_actors(caplog):
    caplog.set_level("CRITICAL", "actorkit")  # pytest would keep each logged traceback.
    lives = weakref.WeakSet()

    class Fragile(Actor):
        @handler
        async def crash(self):
            lives.add(self)
            try:
                raise KeyError("first")
            except KeyError as error:
                raise ValueError("second") from error

    async with open_system() as system:
        for _ in range(120):
            await (await system.spawn(Fragile, restart="temporary")).tell(Fragile.crash)
        await system.join()
        errors = [letter.error for letter in system.dead_letters]
        assert [each.__traceback__ is not None for each in errors] == [False] * 70 + [True] * 50
        gc.collect()
        assert (len(lives), repr(errors[0].__cause__)) == (50, "KeyError('first')")


class Chatter(Actor):
    @handler
    async def again(self, count, turns):
        turns()
        if count:
            await self.ref.tell(Chatter.again, count - 1, turns)


@pytest.mark.parametrize("who", ["a sender", "an actor"])
async def test_nobody_starves_another_task(who):
    progress, gaps = [0], []

    def advance():
        progress[0] += 1

    async def bystander():
        while progress[0] < 5000:
            before = progress[0]
            await anyio.lowlevel.checkpoint()
            gaps.append(progress[0] - before)

    async with open_system() as system, anyio.create_task_group() as tasks:
        tasks.start_soon(bystander)
        chatter = await system.spawn(Chatter, capacity=100_000)
        if who == "an actor":
            await chatter.tell(Chatter.again, 5000, advance)
        else:
            for _ in range(5000):
                await chatter.tell(Chatter.again, 0, int)
                advance()
    assert max(gaps) <= 600


@attrs.define
class Mutable:
    items: list


@attrs.frozen
class Frozen:
    items: object


@dataclasses.dataclass
class Data:
    items: list


Pair = collections.namedtuple("Pair", "items other")


class Echo(Actor):
    @handler
    async def keep(self, value):
        self.kept = value

    @handler
    async def give(self):
        return self.kept


@pytest.mark.parametrize(
    "wrap",
    [
        lambda items: items,
        lambda items: {"key": [items]},
        lambda items: (1, items),
        lambda items: Pair(items, 1),
        lambda items: collections.deque([items], maxlen=3),
        lambda items: collections.defaultdict(list, key=items),
        lambda items: Table({"key": items}),
        Mutable,
        Frozen,
        Data,
    ],
)
async def test_arguments_and_replies_are_isolated(wrap):
    async with open_system() as system:
        echo, items = await system.spawn(Echo), [1]
        await echo.tell(Echo.keep, value=wrap(items))
        items.append(2)
        first, second = await echo.ask(Echo.give), await echo.ask(Echo.give)
        assert first == wrap([1])
        assert type(first) is type(wrap([1]))
        assert first is not second


async def test_handles_and_plain_objects_pass_by_reference():
    send, receive = anyio.create_memory_object_stream()
    async with open_system() as system, send, receive:
        echo = await system.spawn(Echo)
        for value in (object(), Frozen(1), anyio.Event(), trio.Event(), send, echo):
            await echo.tell(Echo.keep, [value])
            assert (await echo.ask(Echo.give))[0] is value


async def test_a_copy_keeps_its_cycles_and_a_bottomless_value_is_refused():
    async with open_system() as system:
        echo, ring = await system.spawn(Echo), Mutable([{1}])
        ring.items.append(ring)
        await echo.tell(Echo.keep, ring)
        copy = await echo.ask(Echo.give)
        assert copy.items[1] is copy is not ring
        assert copy.items[0] is not ring.items[0]
        deep = []
        for _ in range(5000):
            deep = [deep]
        with pytest.raises(ValueError, match="nested too deeply"):
            await echo.tell(Echo.keep, deep)
