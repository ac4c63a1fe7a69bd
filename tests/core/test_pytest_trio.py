import pytest

from actorkit import open_system
from cast import Counter


@pytest.mark.trio
async def test_it_runs_under_pytest_trio(autojump_clock):
    async with open_system() as system:
        counter = await system.spawn(Counter)
        assert await counter.ask(Counter.add_slowly, 1, 9) == 1
