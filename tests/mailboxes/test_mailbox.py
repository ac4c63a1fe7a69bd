import asyncio
import random

import anyio
import pytest
from hypothesis import given, strategies as st

from cast import background
from mailboxes import Mailbox, MailboxClosed, MailboxEmpty, MailboxFull
from virtual_time import settle

pytestmark = pytest.mark.anyio


def drain(box):
    return [box.get_nowait() for _ in range(len(box))]


def test_higher_priority_first_then_order_of_arrival():
    box = Mailbox()
    for item, priority in [("a", 0), ("b", 5), ("c", -1), ("d", 5), ("e", 0)]:
        box.put_nowait(item, priority=priority)
    assert list(box.queued()) == drain(box) == ["b", "d", "a", "e", "c"]
    with pytest.raises(MailboxEmpty):
        box.get_nowait()


@pytest.mark.parametrize(
    "options", [{"capacity": 0}, {"capacity": -1}, {"capacity": 1.5}, {"overflow": "drop"}]
)
def test_bad_options_are_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        Mailbox(**options)


@pytest.mark.parametrize("priority", ["high", None, float("nan")])
def test_a_bad_priority_is_refused_and_harms_nothing(priority):
    box = Mailbox()
    box.put_nowait("a")
    with pytest.raises(TypeError, match="priority"):
        box.put_nowait("b", priority)
    assert drain(box) == ["a"]


@pytest.mark.parametrize(
    ("overflow", "kept", "dropped"), [("drop_oldest", [2, 3], [1]), ("drop_newest", [1, 2], [3])]
)
async def test_dropping(overflow, kept, dropped):
    lost = []
    box = Mailbox(2, overflow, on_drop=lost.append)
    for item in (1, 2, 3):
        await box.put(item)
    assert (drain(box), lost) == (kept, dropped)


async def test_reject():
    box = Mailbox(1, "reject")
    await box.put(1)
    with pytest.raises(MailboxFull):
        await box.put(2)
    assert drain(box) == [1]


async def test_waiting_putters_get_in_by_priority_then_arrival():
    box = Mailbox(1)
    await box.put("first")
    async with background(box.put("a"), box.put("b"), box.put("urgent", 9)):
        assert box.get_nowait() == "first"
        with pytest.raises(MailboxFull):
            box.put_nowait("jumps the queue")
        assert [await box.get() for _ in range(3)] == ["urgent", "a", "b"]


async def test_waiting_getters_are_served_in_order():
    box = Mailbox()
    async with background(box.get(), box.get(), box.get()) as got:
        for item in "abc":
            box.put_nowait(item)
    assert got == ["a", "b", "c"]


async def test_close_fails_putters_and_lets_the_rest_be_read():
    box = Mailbox(1)
    await box.put(1)
    async with background(box.put(2), box.put(3)) as outcomes:
        box.close()
    assert [type(outcome) for outcome in outcomes] == [MailboxClosed] * 2
    assert [item async for item in box] == [1]
    with pytest.raises(MailboxClosed):
        box.get_nowait()


async def test_close_wakes_every_getter():
    box = Mailbox()
    async with background(box.get(), box.get()) as outcomes:
        box.close()
    assert [type(outcome) for outcome in outcomes] == [MailboxClosed] * 2


async def test_in_a_cancelled_scope_nothing_is_put_or_taken():
    box = Mailbox()
    box.put_nowait(1)
    for operation in (box.get, lambda: box.put(2)):
        with anyio.CancelScope() as scope:
            scope.cancel()
            await operation()
        assert scope.cancelled_caught
    assert drain(box) == [1]


async def test_remove_makes_room():
    box = Mailbox(1)
    box.put_nowait("a")
    async with background(box.put("b")):
        assert box.remove("a")
        assert not box.remove("a")
    assert drain(box) == ["b"]


def test_a_native_cancel_of_a_woken_getter_passes_the_item_on():
    async def main():
        box = Mailbox()
        first, second = asyncio.create_task(box.get()), asyncio.create_task(box.get())
        await anyio.wait_all_tasks_blocked()
        box.put_nowait("item")
        first.cancel()
        assert await second == "item"

    asyncio.run(main())


@pytest.mark.parametrize("seed", range(5))
async def test_nothing_is_lost_or_doubled_under_cancellation(seed):
    dice, box, put, got = random.Random(seed), Mailbox(2), [], []

    async def produce(first):
        for item in range(first, first + 50):
            with anyio.move_on_after(dice.randint(0, 2)):
                await box.put(item, dice.randint(0, 2))
                put.append(item)
            await anyio.sleep(dice.randint(0, 1))

    async def consume():
        for _ in range(50):
            with anyio.move_on_after(dice.randint(0, 2)):
                got.append(await box.get())
            await anyio.sleep(dice.randint(0, 2))

    async with anyio.create_task_group() as tasks:
        for number in range(4):
            tasks.start_soon(produce, number * 100)
            tasks.start_soon(consume)
    await settle()
    assert 0 < len(put) < 200
    assert sorted(got + drain(box)) == sorted(put)


@given(
    st.sampled_from(["drop_oldest", "drop_newest"]),
    st.lists(st.tuples(st.sampled_from(["put", "put", "get", "remove"]), st.integers(-2, 2))),
)
def test_it_behaves_like_a_sorted_list(overflow, steps):
    box, model = Mailbox(3, overflow), []
    for number, (step, priority) in enumerate(steps):
        if step == "put":
            box.put_nowait((-priority, number), priority)
            model = sorted([*model, (-priority, number)])
            if len(model) > 3:
                lowest = [item for item in model if item[0] == model[-1][0]]
                model.remove(lowest[0 if overflow == "drop_oldest" else -1])
        elif model and step == "get":
            assert box.get_nowait() == model.pop(0)
        elif model:
            assert box.remove(model.pop(priority % len(model)))
        assert list(box.queued()) == model
        assert len(box) == len(model)


async def test_take_all_empties_the_mailbox_at_once_and_makes_room():
    box = Mailbox[str](capacity=2)
    box.put_nowait("routine")
    box.put_nowait("urgent", priority=1)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(box.put, "late")
        tasks.start_soon(box.put, "later")
        await anyio.wait_all_tasks_blocked()
        taken = box.take_all()
        assert len(box) == 0
    assert list(taken) == ["urgent", "routine"]
    assert sorted(box.queued()) == ["late", "later"]
