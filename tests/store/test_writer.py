"""How the writer divides the waiting writes into commits."""

import copy

import anyio
import pytest

from actorkit.base import current_loop
from actorkit.store import Expect, MemorySession, Record, Writer

pytestmark = pytest.mark.anyio


@pytest.mark.parametrize(
    ("idle_seconds", "count", "sizes"), [(2, 100, [50, 50]), (0.5, 100, [100]), (2, 20, [20])]
)
async def test_a_large_batch_is_halved_only_if_the_store_was_idle_for_longer_than_a_commit(
    idle_seconds, count, sizes
):
    commits = []

    class SlowSession(MemorySession):
        async def commit(self, changes):
            commits.append(changes[1:])
            await anyio.sleep(1)
            await super().commit(changes)

    loop = copy.copy(current_loop())
    loop.is_real = True
    writer = Writer(loop, SlowSession())
    writer.fence = Expect("", "fence", "", None)
    records = [Record("a", "note", f"{number}", "1") for number in range(count)]
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(writer.run)
        await writer.write(records[:1]).wait()
        await anyio.sleep(idle_seconds)
        for write in [writer.write([record]) for record in records]:
            await write.wait()
        writer.close()
    assert [len(changes) for changes in commits[1:]] == sizes
    assert [record for changes in commits[1:] for record in changes] == records
