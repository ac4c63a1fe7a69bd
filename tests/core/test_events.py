import asyncio

import anyio
import pytest

from actorkit import Deadlock, RestartBudget, Semaphore, open_system, tool
from cast import Counter, Recorder, background, node, outcome
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


@tool
async def nap():
    await anyio.sleep(2)


async def test_every_kind_of_event():
    events = Recorder()
    async with open_system(sinks=[events], budget=RestartBudget(1)) as system:
        good, bad = (
            await system.spawn(Counter, name="good"),
            await system.spawn(Counter, name="bad"),
        )
        await good.ask(Counter.do, lambda self: nap())
        with pytest.raises(Deadlock):
            await good.ask(Counter.do, lambda self: good.ask(Counter.add, 1))
        await bad.tell(Counter.add_and_raise, 0, KeyError("first"))
        await settle()
        await outcome(bad.ask(Counter.add_and_raise, 0, KeyError("second")))
        await settle()
    assert [(event.kind, event.path, event.outcome) for event in events] == [
        ("start", "good", None),
        ("start", "bad", None),
        ("tool_call", "good", "returned"),
        ("turn", "good", "returned"),
        ("deadlock", "good", None),
        ("turn", "good", "raised"),
        ("turn", "bad", "crashed"),
        ("dead_letter", "bad", None),
        ("crash", "bad", None),
        ("restart", "bad", None),
        ("turn", "bad", "crashed"),
        ("crash", "bad", None),
        ("give_up", "bad", None),
        ("stop", "good", None),
    ]
    call, turn = events[2:4]
    assert (call.name, turn.name, call.turn) == ("nap", "do", turn.turn)
    assert call.duration == turn.duration == pytest.approx(2)
    assert turn.time - events[0].time == pytest.approx(2, abs=0.001)
    assert events.of("crash")[0].error == "KeyError: 'first'"
    assert "in add_and_raise" in events.of("crash")[0].traceback


async def test_trace_and_session_travel_with_messages():
    events = Recorder()
    async with open_system(sinks=[events]) as system:
        first, second = await system.spawn(Counter), await system.spawn(Counter)
        relay = first.options(session="ann")
        await relay.ask(Counter.do, lambda self: second.tell(Counter.do, lambda self: nap()))
        await second.ask(Counter.add, 1)
    sender, receiver, unrelated = events.of("turn")
    (call,) = events.of("tool_call")
    assert sender.run == receiver.run == call.run != unrelated.run
    assert (sender.cause, receiver.cause) == (None, sender.turn)
    assert [each.session for each in (receiver, call, unrelated)] == ["ann", "ann", None]


async def test_a_sink_that_fails_or_hangs_stops_nobody(caplog):
    async def failing(event):
        raise OSError("disk full")

    async def hanging(event):
        await anyio.sleep_forever()

    events = Recorder()
    with takes(5):
        async with open_system(sinks=[failing, hanging, events]) as system:
            counter = await system.spawn(Counter)
            with takes(0):
                for _ in range(12_000):
                    await counter.tell(Counter.add, 1)
                assert await counter.ask(Counter.add, 0) == 12_000
    assert len(events.of("turn")) == 12_001
    assert "disk full" in caplog.text
    assert "events were dropped" in caplog.text
    assert len(caplog.records) < 15


async def test_a_plain_function_is_no_sink():
    with pytest.raises(TypeError, match="async def"):
        async with open_system(sinks=[print]):
            pass


async def test_a_healthy_run_logs_nothing(caplog):
    async with open_system() as system:
        await (await system.spawn(Counter)).tell(Counter.add, 1)
    assert not caplog.records


async def test_the_tree_shows_queues_and_who_waits_for_what():
    search = Semaphore(1, name="search")

    async def plan(self):
        async with search:
            await scout.ask(Counter.note, "slow", 9)

    async with open_system() as system:
        team = await system.supervisor("team")
        planner, scout = [await team.spawn(Counter, name=name) for name in ("planner", "scout")]
        await system.start(anyio.sleep_forever, name="poller")
        await planner.tell(Counter.do, plan)
        async with background(planner.ask(Counter.add, 1)):
            line = plan.__code__.co_firstlineno + 2
            root, outside, *rest = str(system.tree()).splitlines()
            assert root == "/  (system, running)"
            assert "asks team/planner.add at cast.py" in outside
            assert rest == [
                "├── team  (supervisor, running)",
                "│   ├── planner  (actor, in do, 1 queued)",
                f"│   │       holds search (1 of 1), asks team/scout.note at test_events.py:{line}",
                "│   └── scout  (actor, in note)",
                "└── poller  (task, running)",
            ]
        assert (node(system, "team/planner").state, system.tree().waits) == ("idle", ())


def test_a_stray_cancelled_error_in_a_sink_is_only_its_failure():
    async def sink(event):
        raise asyncio.CancelledError

    async def main():
        async with open_system(sinks=[sink]) as system:
            counter = await system.spawn(Counter)
            assert [await counter.ask(Counter.add, 1) for _ in range(20)][-1] == 20

    asyncio.run(main())
