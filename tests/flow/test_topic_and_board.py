from functools import partial

import anyio
import pytest

from actorkit import Board, Topic, gather, open_system, tool
from cast import Counter, background
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


async def test_each_subscriber_gets_its_own_copy_until_it_leaves():
    async with open_system() as system:
        topic, event = Topic(list), [1]
        stays, leaves, stops = refs = [await system.spawn(Counter) for _ in range(3)]
        for ref in (*refs, stays):
            topic.subscribe(ref, Counter.note)
        await topic.publish(event)
        event.append(2)
        await settle()
        topic.unsubscribe(leaves)
        await stops.stop()
        await topic.publish(event)
        await settle()
        assert await stays.ask(Counter.seen) == [[1], [1, 2]]
        assert await leaves.ask(Counter.seen) == [[1]]
        assert system.dead_letters == []


@pytest.mark.parametrize(
    ("overflow", "seen", "waited"),
    [("wait", [1, 2], 9), ("reject", [1], 0), ("drop_newest", [1], 0), ("drop_oldest", [2], 0)],
)
async def test_a_slow_subscriber_follows_its_own_policy(overflow, seen, waited):
    async with open_system() as system:
        topic = Topic(int)
        slow = await system.spawn(Counter, capacity=1, overflow=overflow)
        quick = await system.spawn(Counter)
        topic.subscribe(slow, Counter.note)
        topic.subscribe(quick, Counter.note)
        await slow.tell(Counter.add_slowly, 0, 9)
        await settle()
        with takes(waited):
            async with background(topic.publish(1), topic.publish(2)):
                assert await quick.ask(Counter.seen) == [1, 2]
        await anyio.sleep(10)
        assert await slow.ask(Counter.seen) == seen
        assert len(system.dead_letters) == 2 - len(seen)


async def test_a_topic_refuses_a_wrong_event_or_method():
    async with open_system() as system:
        topic = Topic(int, name="prices")
        with pytest.raises(TypeError, match="prices cannot carry a str"):
            await topic.publish("1")
        with pytest.raises(TypeError, match="missing a required argument"):
            topic.subscribe(await system.spawn(Counter), Counter.add_slowly)


async def test_a_board_is_shared_and_its_values_are_copied():
    async def write(self):
        board["plan"].append("lost")
        board["status"] = "done"

    async with open_system() as system:
        board = Board(plan=["a"])
        await (await system.spawn(Counter)).ask(Counter.do, write)
        assert dict(board) == {"plan": ["a"], "status": "done"}


async def test_compare_and_set_loses_no_update():
    board = Board()

    async def increment():
        while True:
            seen = board.get("count")
            await anyio.sleep(1)
            if board.compare_and_set("count", seen, (seen or 0) + 1):
                return

    await gather(*[increment] * 10)
    assert board["count"] == 10


async def test_waiting_for_a_change_misses_none():
    board = Board(task="a")
    async with background(board.changed("task", "a")) as outcomes:
        board.update(other=1, task="a")
        await anyio.sleep(1)
        assert outcomes == [None]
        board["task"] = "b"
    assert outcomes == ["b"]
    assert await board.changed("task", "a") == "b"


def test_rendering_keeps_values_as_text():
    board = Board(user="$secret ${secret} {secret}", secret="hidden", count=2)
    assert board.render('{"n": $count} costs $5: $user') == (
        '{"n": 2} costs $5: $secret ${secret} {secret}'
    )
    with pytest.raises(KeyError, match="has no missing"):
        board.render("$missing")


def test_a_board_is_bounded():
    with pytest.raises(ValueError, match="at most 10,000"):
        Board().update((str(number), 0) for number in range(10_001))


async def test_a_new_actor_does_not_inherit_its_namesakes_subscription():
    async with open_system() as system:
        topic, old = Topic(int), await system.spawn(Counter, name="a")
        topic.subscribe(old, Counter.add)
        await old.stop()
        new = await system.spawn(Counter, name="a")
        await topic.publish(1)
        assert await new.ask(Counter.add, 0) == 0


@pytest.mark.real_time
async def test_a_write_from_a_thread_wakes_the_waiters():
    board = Board()
    write = partial(tool(board.update), task="done")
    assert await gather(partial(board.changed, "task", None), write) == ["done", None]
