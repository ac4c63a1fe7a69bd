from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, MailboxFull, Pipeline, Semaphore, gather, open_system, race
from cast import Counter, Declined, approval, background, outcome
from virtual_time import takes

pytestmark = pytest.mark.anyio

DAY = 86400


def wait(self, **options):
    return self.wait_for(approval, **options)


async def test_each_signal_reaches_only_its_own_wait_early_or_late():
    async def wait_for_all(self):
        return await gather(*(partial(wait, self, id=id) for id in "abc"))

    async with open_system() as system:
        actor = await system.spawn(Counter)
        await actor.signal(approval, True, id="c")
        async with background(actor.ask(Counter.do, wait_for_all)) as outcomes:
            await actor.signal(approval, False, id="b")
            await actor.signal(approval, True, id="a")
        assert outcomes == [[True, False, True]]


async def test_a_signal_is_consumed_only_by_a_commit():
    async def take_and_fail(self):
        await wait(self)
        raise Declined

    async with open_system() as system:
        actor = await system.spawn(Counter)
        await actor.signal(approval, True)
        await actor.signal(approval, False)
        await outcome(actor.ask(Counter.do, take_and_fail))
        assert [await actor.ask(Counter.do, wait) for _ in "12"] == [True, False]
        with takes(DAY), pytest.raises(ActorCrashed, match="no signal approval within"):
            await actor.ask(Counter.do, partial(wait, timeout=DAY))


async def test_the_turns_timeout_pauses_and_then_goes_on_where_it_was():
    async def work(self):
        await anyio.sleep(4)
        await wait(self)
        await anyio.sleep(99)

    async with open_system() as system:
        actor = await system.spawn(Counter)
        with takes(DAY + 6):
            async with background(actor.ask(Counter.do_briefly, work)) as outcomes:
                await anyio.sleep(DAY)
                await actor.signal(approval, True)
        assert isinstance(outcomes[0].__cause__, TimeoutError)


async def through_a_pipeline(parent, call):
    async with Pipeline(lambda _: call(), workers=2).then(str).run(parent, [1]) as results:
        return [result async for result in results]


ROUTES = {
    "ask": lambda self, call: call(),
    "gather": lambda self, call: gather(call, partial(anyio.sleep, 1)),
    "race": lambda self, call: race(call, partial(self.add_and_raise, 0, Declined())),
    "pipeline": through_a_pipeline,
}


@pytest.mark.parametrize("route", ROUTES)
async def test_a_childs_approval_never_times_out_those_above_it(route):
    async def approve_then_work(self):
        await wait(self)
        await anyio.sleep(5)

    async with open_system() as system:
        top, middle, child = [await system.spawn(Counter) for _ in range(3)]
        ask_child = partial(child.ask, Counter.do, approve_then_work)
        ask_middle = partial(middle.ask, Counter.do_briefly, partial(ROUTES[route], call=ask_child))
        async with background(top.ask(Counter.do_briefly, lambda self: ask_middle())) as outcomes:
            await anyio.sleep(DAY)
            await child.signal(approval, True)
        assert not isinstance(outcomes[0], Exception)


async def test_the_pause_covers_a_queued_ask_and_a_semaphore_that_came_first():
    lock = Semaphore(1)

    async def hold_then_wait(self):
        async with lock:
            await anyio.sleep(5)
            await wait(self)

    async def take(self):
        async with lock:
            return "taken"

    async with open_system() as system:
        holder, asker, taker = [await system.spawn(Counter) for _ in range(3)]
        await holder.tell(Counter.do, hold_then_wait)
        await anyio.sleep(1)
        queued = asker.ask(Counter.do_briefly, lambda self: holder.ask(Counter.add, 1))
        async with background(queued, taker.ask(Counter.do_briefly, take)) as outcomes:
            await anyio.sleep(DAY)
            await holder.signal(approval, True)
        assert outcomes == [1, "taken"]


async def test_a_turn_that_is_also_blocked_on_something_else_still_times_out():
    async with open_system() as system:
        parent, child = await system.spawn(Counter), await system.spawn(Counter)
        both = partial(gather, partial(child.ask, Counter.do, wait), anyio.sleep_forever)
        with takes(10), pytest.raises(ActorCrashed, match="waits for the signal approval"):
            await parent.ask(Counter.do_briefly, lambda self: both())


async def test_a_wrong_value_and_a_flood_are_refused():
    async with open_system() as system:
        actor = await system.spawn(Counter, name="a")
        with pytest.raises(TypeError, match="cannot carry a str"):
            await actor.signal(approval, "yes")
        with pytest.raises(MailboxFull, match="10,000 signals"):
            for number in range(10_001):
                await actor.signal(approval, True, id=number)
        async with background(actor.ask(Counter.do, wait)) as outcomes:
            await actor.signal(approval, True)
        assert outcomes == [True]


async def test_the_loser_of_a_race_consumes_no_signal():
    async def either(self):
        return await race(partial(wait, self, id=True), partial(wait, self, id=False))

    async with open_system() as system:
        actor = await system.spawn(Counter)
        async with background(actor.ask(Counter.do, either)) as outcomes:
            await gather(*(partial(actor.signal, approval, id, id=id) for id in (True, False)))
        assert await actor.ask(Counter.do, either) is not outcomes[0]
