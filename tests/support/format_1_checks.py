"""What a store that holds the records of format-1.db must give."""

from decimal import Decimal
from functools import partial
from pathlib import Path
from uuid import UUID

import format_1
from actorkit import Done, Pipeline, Retention, open_system
from actorkit.agents import Agent, ScriptedModel
from actorkit.memory import Adaptive, Memory, Position, Session, failure_patterns
from actorkit.schedule import Check, Every, hold_lease, start_heartbeat, start_job
from actorkit.trace import open_trace, replay
from format_1 import CENTURY, LOOSE, PLACED, TEA, Basket, Helper, Order, Poster, approval
from remembering import texts
from stored import Clerk, clerk, until

FILE = Path(__file__).parents[1] / "store" / "fixtures" / "format-1.db"


async def check_the_rest(system):
    limit, breaker = format_1.guards()
    assert ((await limit.status()).available, (await breaker.status()).reason) == (1, "by hand")
    async with hold_lease(system, "lease") as lease:
        assert lease.fence == 2
    assert await Adaptive(format_1.north, format_1.south)() == "south"
    assert {"reorder": (1, 0)} in [each.remedies for each in await failure_patterns(system)]
    poster = await system.spawn(Poster, name="poster")
    job = await start_job(system, Every(1e9), poster, Poster.post, name="job", verify=None)
    assert "refused" in (await job.receipts())[0].reason
    heart = await start_heartbeat(
        system, [Check(lambda: None, name="disk")], name="heart", every=CENTURY
    )
    assert texts(heart.liveness().findings) == ["low"]

    memory, session = Memory(embedder=format_1.Constant("constant")), Session(system, "task")
    assert texts(await memory.view(system, session="task").search("by meaning", tags="t")) == [
        "a fact"
    ]
    assert texts(await memory.view(system, actor="greeter").notes()) == ["Be brief"]
    assert (await session.get("plan"), await session.position()) == (
        {1: (2, 3)},
        Position("helper", 1),
    )
    assert texts(await session.turns()) == ["hello"]

    factory = partial(Agent, ScriptedModel([]))
    greeter = await system.spawn(factory, name="greeter", durable=True)
    assert (
        texts(await greeter.ask(Agent.history))
        == texts(await greeter.ask(Agent.conversation))
        == ["Greet me", "hi " * 200]
    )
    async with open_trace(system) as trace:
        recording = await trace.recording((await trace.runs(actor="greeter"))[-1].id)
    assert (await replay(recording, {"greeter": factory})).result().output == "hi " * 200
    helper = await system.spawn(Helper, name="helper", durable=True)
    await until(partial(helper.ask, Helper.approvals))
    await helper.signal(Helper.approval, True, id=(await helper.ask(Helper.approvals))[0].id)
    assert (await helper.options(message_id="run").ask(Helper.run, "")).output == "published"


async def check(store):
    format_1.effects.clear()
    async with open_system(store=store, retention=Retention(dead_letters=CENTURY)) as system:
        await check_the_rest(system)
        order, users = await format_1.start(system)
        basket = Basket([TEA], {UUID(int=1): [b"\xff"]}, PLACED, LOOSE, order)
        assert await order.ask(Order.basket) == basket
        assert [each.handler for each in await order.checkpoints()] == [None, "add", "count"]

        await order.signal(approval, True, id=("order", 17))
        await order.options(priority=-2).ask(Order.add, "last")
        assert await order.options(message_id="first").ask(Order.add, "repeat") == TEA
        assert (await order.ask(Order.basket)).items == [TEA, TEA, "queued", "last"]
        assert (await users["ann"].ask(Order.basket)).items == ["told once", "asked once"]
        await users["bob/1"].ask(Order.add, "last")
        assert (await users["bob/1"].ask(Order.basket)).items == ["delayed", "last"]

        async with order.options(message_id="stream").stream(Order.count) as chunks:
            assert [chunk async for chunk in chunks] == [Decimal(1)]
        async with Pipeline(format_1.weigh).run(system, [TEA], name="run", durable=True) as results:
            assert [result async for result in results] == [Done(TEA, Decimal(5))]
        later = await clerk(system, lambda self: self.wait_for(approval), name="later")
        assert await later.ask(Clerk.work) is True

        (letter,) = system.dead_letters
        assert repr(letter.error) == "ConnectionError('down')"
        await system.retry(letter.id)
    assert format_1.effects == ["publish Tides", "charge lid"]
