"""Messages are freed at once. Reference cycles would keep the garbage collector busy."""

import gc

import pytest

from actorkit import Actor, handler, open_system

pytestmark = pytest.mark.anyio


class Echo(Actor):
    @handler
    async def echo(self, number: int) -> int:
        return number


@pytest.mark.slow
async def test_answered_asks_leave_nothing_for_the_garbage_collector():
    async with open_system() as system:
        echo = await system.spawn(Echo)
        gc.collect()
        gc.disable()
        try:
            for number in range(1000):
                assert await echo.ask(Echo.echo, number) == number
            assert gc.collect() < 100
        finally:
            gc.enable()
