"""A file of each released format opens whole."""

import shutil
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import pytest

import format_1
from actorkit import Done, Pipeline, Retention, open_system
from format_1 import CENTURY, LOOSE, PLACED, TEA, Basket, Order, approval
from stored import Clerk, clerk, kinds_in

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


async def test_format_1(tmp_path):
    path = shutil.copy(Path(__file__).parent / "fixtures" / "format-1.db", tmp_path)
    assert len(kinds_in(path)) == 10
    format_1.effects.clear()
    async with open_system(store=path, retention=Retention(dead_letters=CENTURY)) as system:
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
    assert format_1.effects == ["charge lid"]
