"""One test or more for each row of the table "How a turn ends"."""

import asyncio
import traceback
from functools import partial

import anyio
import pytest

from actorkit import ActorCrashed, ActorStopped, Interrupted, gather, handler, open_system, tool
from cast import Counter, Declined, Logged, background, node, outcome
from virtual_time import VirtualLoop, settle, takes

pytestmark = pytest.mark.anyio


class Keeper(Counter):
    @handler(interrupted="commit")
    async def add_slowly(self, amount, seconds):
        return await super().add_slowly(amount, seconds)

    @handler(raises=Declined, raised="commit")
    async def add_and_raise(self, amount, error):
        return await super().add_and_raise(amount, error)


@pytest.mark.parametrize(("error", "kept"), [(Declined(), 5), (KeyError(), 0)])
async def test_raised_commit_keeps_the_changes_of_a_declared_error_only(error, kept):
    async with open_system() as system:
        keeper = await system.spawn(Keeper)
        await outcome(keeper.ask(Keeper.add_and_raise, 5, error))
        assert await keeper.ask(Keeper.add, 0) == kept


async def test_a_declared_error_rolls_back_and_the_actor_goes_on():
    async with open_system() as system:
        counter, error = await system.spawn(Counter, name="c"), Declined()
        assert await outcome(counter.ask(Counter.add_and_raise, 5, error)) is error
        assert await counter.ask(Counter.add, 1) == 1
        assert node(system, "c").restarts == 0


async def test_a_declared_error_is_recognised_inside_a_task_groups_wrapping():
    async def in_a_group(self):
        async with anyio.create_task_group():
            raise Declined

    async with open_system() as system:
        counter = await system.spawn(Counter)
        with pytest.raises(Declined):
            await counter.ask(Counter.do, in_a_group)


async def test_any_other_error_restarts_it_with_its_checkpoint_and_its_queue():
    log, error = [], KeyError()
    async with open_system() as system:
        counter = await system.spawn(partial(Logged, log), name="c")
        await counter.tell(Counter.add_slowly, 1, 1)
        asks = counter.ask(Counter.add_and_raise, 5, error), counter.ask(Counter.add, 1)
        async with background(*asks) as outcomes:
            pass
        assert isinstance(outcomes[0], ActorCrashed)
        assert (outcomes[0].__cause__, outcomes[0].path, outcomes[1]) == (error, "c", 2)
        assert log == ["+c", "-c", "+c"]


async def test_a_timeout_is_a_crash_that_shows_where_the_turn_was():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        await counter.ask(Counter.add_slowly, 1, 9)
        with takes(10), pytest.raises(ActorCrashed, match="timeout of 10 s") as caught:
            await counter.ask(Counter.add_slowly, 5, 99)
        assert isinstance(caught.value.__cause__, TimeoutError)
        assert "await anyio.sleep(seconds)" in "".join(traceback.format_exception(caught.value))
        assert await counter.ask(Counter.add, 0) == 1
        assert node(system, "c").restarts == 1


async def test_each_turn_has_its_own_timeout_and_idling_has_none():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.ask(Counter.add, 0)
        with takes(10), pytest.raises(ActorCrashed):
            await counter.ask(Counter.add_slowly, 1, 99)
        await counter.ask(Counter.add_slowly, 1, 1)
        await counter.ask(Counter.note, "longer than the last handler allows", 200)
        await anyio.sleep(1000)
        with takes(300), pytest.raises(ActorCrashed):
            await counter.ask(Counter.note, "too long", 999)


@pytest.mark.parametrize(("cls", "total"), [(Counter, 0), (Keeper, 5)])
async def test_interrupt(cls, total):
    async with open_system() as system:
        counter = await system.spawn(cls, name="c")
        assert not await counter.interrupt()
        async with background(counter.ask(Counter.add_slowly, 5, 9)) as outcomes:
            with takes(0):
                assert await counter.interrupt()
            assert await counter.ask(Counter.total) == total
        assert isinstance(outcomes[0], Interrupted)
        assert await counter.ask(Counter.add, 1) == total + 1
        assert node(system, "c").restarts == 0


async def test_interrupt_returns_once_the_tools_have_ended():
    ticks, ended = [], []

    @tool
    async def ticker():
        try:
            while True:
                ticks.append(anyio.current_time())
                await anyio.sleep(1)
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(2)
            ended.append(True)

    async with open_system() as system:
        counter = await system.spawn(Counter)
        await counter.tell(Counter.do, lambda self: gather(ticker, ticker))
        await anyio.sleep(2.5)
        await counter.interrupt()
        assert ended == [True, True]
        await anyio.sleep(10)
        assert len(ticks) == 6
        assert system.dead_letters == []


async def test_a_turn_that_shields_itself_from_an_interrupt_is_still_rolled_back():
    async def stubborn(self):
        with anyio.CancelScope(shield=True):
            await self.add_slowly(5, 2)

    async with open_system() as system:
        counter = await system.spawn(Counter)
        async with background(counter.ask(Counter.do, stubborn)) as outcomes:
            await counter.interrupt()
        assert isinstance(outcomes[0], Interrupted)
        assert await counter.ask(Counter.add, 1) == 1


@pytest.mark.parametrize(("cls", "total"), [(Counter, 0), (Keeper, 5)])
async def test_losing_the_asker_interrupts_the_turn(cls, total):
    async with open_system() as system:
        counter = await system.spawn(cls)
        with takes(1):
            with anyio.move_on_after(1):
                await counter.ask(Counter.add_slowly, 5, 9)
            assert await counter.ask(Counter.add, 0) == total


async def test_a_turn_does_not_commit_for_an_asker_that_is_cancelled_but_has_not_run():
    async def cancel_the_asker(self):
        self.scratchpad.total = 5
        scope.cancel()

    async with open_system() as system:
        counter = await system.spawn(Counter)
        with anyio.CancelScope() as scope:
            await counter.ask(Counter.do, cancel_the_asker)
        assert scope.cancelled_caught
        assert await counter.ask(Counter.add, 0) == 0


async def test_a_queued_ask_is_withdrawn():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        await counter.tell(Counter.note, "busy", 5)
        with anyio.move_on_after(1):
            await counter.ask(Counter.add, 1)
        assert node(system, "c").queued == 0
        assert await counter.ask(Counter.add, 0) == 0


def test_asyncios_own_timeouts_withdraw_an_ask_too():
    async def main():
        async with open_system() as system:
            counter = await system.spawn(Counter)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(counter.ask(Counter.add_slowly, 1, 5), 1)
            with pytest.raises(TimeoutError):
                async with asyncio.timeout(1):
                    await counter.ask(Counter.add_slowly, 1, 5)
            assert await counter.ask(Counter.add, 0) == 0

    with asyncio.Runner(loop_factory=VirtualLoop) as runner:
        runner.run(main())


def test_a_stray_cancelled_error_is_a_crash():
    async def stray(self):
        raise asyncio.CancelledError

    async def main():
        async with open_system() as system:
            counter = await system.spawn(Counter)
            with pytest.raises(ActorCrashed, match="was cancelled"):
                await counter.ask(Counter.do, stray)
            assert await counter.ask(Counter.add, 1) == 1

    asyncio.run(main())


async def test_a_stop_cuts_off_the_turn_and_strands_nobody():
    async with open_system() as system:
        counter = await system.spawn(Counter)
        slow = counter.ask(Counter.add_slowly, 1, 9)
        asks = [counter.ask(Counter.add, 1) for _ in range(5)]
        with takes(0):
            async with background(slow, *asks, counter.stop(), counter.stop()) as outcomes:
                pass
        assert [type(each) for each in outcomes] == [ActorStopped] * 6 + [type(None)] * 2
        with pytest.raises(ActorStopped):
            await counter.tell(Counter.add, 1)


async def test_a_siblings_crash_cuts_off_the_turn_but_keeps_the_queue():
    async with open_system(strategy="one_for_all") as system:
        first, second = await system.spawn(Counter), await system.spawn(Counter)
        async with background(
            first.ask(Counter.add_slowly, 5, 9), first.ask(Counter.add, 1)
        ) as got:
            await second.tell(Counter.add_and_raise, 0, KeyError())
        assert isinstance(got[0], ActorStopped)
        assert got[1] == 1


@pytest.mark.parametrize("error", [Declined("no"), KeyError("no")])
async def test_a_told_message_that_fails_runs_once_and_is_a_dead_letter(error, caplog):
    effects = []

    async def fail(self):
        effects.append(1)
        raise error

    async with open_system() as system:
        counter, boss = await system.spawn(Counter, name="c"), await system.spawn(Counter, name="b")
        await boss.ask(Counter.do, lambda self: counter.tell(Counter.do, fail))
        await anyio.sleep(100)
    (letter,) = system.dead_letters
    assert (letter.path, letter.handler, letter.sender, letter.error) == ("c", "do", "b", error)
    assert effects == [1]
    assert "dead letter for c.do from b" in caplog.text
    assert "raise error" in caplog.text


async def test_a_rollback_does_not_take_messages_back():
    async with open_system() as system:
        first, second = await system.spawn(Counter), await system.spawn(Counter)

        async def tell_then_fail(self):
            await second.tell(Counter.add, 1)
            raise Declined

        await outcome(first.ask(Counter.do, tell_then_fail))
        await settle()
        assert await second.ask(Counter.total) == 1


@pytest.mark.parametrize("error", [Declined(), KeyError()])
async def test_a_traceback_shows_both_sides(error):
    async with open_system() as system:
        counter = await system.spawn(Counter)
        with pytest.raises((Declined, ActorCrashed)) as caught:
            await counter.ask(Counter.add_and_raise, 1, error)
    text = "".join(traceback.format_exception(caught.value))
    assert "in add_and_raise" in text
    assert "in test_a_traceback_shows_both_sides" in text


@pytest.mark.parametrize("stopped", [False, True])
async def test_a_loop_of_asks_is_cancelled_at_once(stopped):
    async with open_system() as system:
        counter, asks = await system.spawn(Counter), 0
        if stopped:
            await counter.stop()
        with anyio.CancelScope() as scope:
            while asks < 1000:
                await outcome(counter.ask(Counter.add, 1))
                asks += 1
                if asks == 10:
                    scope.cancel()
        assert asks == 10


async def test_an_asker_does_not_wait_for_a_turn_that_will_not_unwind(caplog):
    async def stubborn(self):
        with anyio.CancelScope(shield=True):
            await anyio.sleep(100)

    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        with takes(11), pytest.raises(ActorCrashed, match="timeout"):
            await counter.ask(Counter.do_briefly, stubborn)
    assert "c.do_briefly was cut off but still runs" in caplog.text


async def test_an_id_that_a_siblings_crash_cut_off_can_be_asked_again():
    async with open_system(strategy="one_for_all") as system:
        once = (await system.spawn(Counter)).options(message_id="a")
        async with background(once.ask(Counter.add_slowly, 5, 9)):
            await (await system.spawn(Counter)).tell(Counter.add_and_raise, 0, KeyError())
        assert await once.ask(Counter.add_slowly, 5, 9) == 5


async def test_of_several_declared_errors_at_once_the_asker_gets_one():
    async def twice(self):
        raise ExceptionGroup("branches", [Declined("first"), Declined("second")])

    async with open_system() as system:
        with pytest.raises(Declined, match=r"first\n.*at the same time: .*second"):
            await (await system.spawn(Counter)).ask(Counter.do, twice)
