"""From a program that sometimes hangs, to a failing test, to the fix.

    pytest examples/test_scenarios.py -s

A cache lets the first caller download a page while the others wait for it. If that first caller is
cancelled, the others wait for ever. docs/guides/testing.md walks through it.
"""

from functools import partial

import anyio
import pytest

from actorkit import Semaphore, gather, tool
from actorkit.testing import ScheduleFailure, Simulation, explore, slow

connections = Semaphore(2, name="connections")


@tool(guards=[connections], timeout=10)
async def download(url: str) -> str:
    raise ConnectionError("the tests stub this tool, so that they need no network")


class Cache:
    def __init__(self) -> None:
        self.pages: dict[str, str] = {}
        self.downloads: dict[str, anyio.Event] = {}

    async def get(self, url: str) -> str:
        if url in self.downloads:
            await self.downloads[url].wait()
        else:
            self.downloads[url] = anyio.Event()
            self.pages[url] = await download(url)
            self.downloads[url].set()  # Never reached if the download is cancelled.
        return self.pages[url]


class FixedCache(Cache):
    async def get(self, url: str) -> str:
        while url in self.downloads:
            await self.downloads[url].wait()
        if url not in self.pages:
            self.downloads[url] = anyio.Event()
            try:
                self.pages[url] = await download(url)
            finally:
                self.downloads.pop(url).set()  # Whatever happened, the next caller takes over.
        return self.pages[url]


async def two_readers(make_cache: type[Cache], sim: Simulation) -> None:
    cache = make_cache()
    sim.stub(download, slow(lambda url: f"the text of {url}", seconds=2))

    async def impatient() -> None:
        with sim.cancel_anywhere():
            await cache.get("news")

    async def patient() -> None:
        assert await cache.get("news") == "the text of news"

    await gather(impatient, patient)


def test_the_hang_is_found_and_replays() -> None:
    with pytest.raises(ScheduleFailure, match="A hang") as found:
        explore(partial(two_readers, Cache))
    print(found.value)
    with pytest.raises(ScheduleFailure, match="failed in run 1"):
        explore(partial(two_readers, Cache), seed=found.value.seed)


def test_the_fix_holds_wherever_the_first_reader_is_cancelled() -> None:
    covered = explore(partial(two_readers, FixedCache))
    print(covered)
    assert covered.points > 0
    assert covered.points_missed == 0
