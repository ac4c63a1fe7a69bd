"""An actor that posts on a schedule, and the site that it posts to."""

from contextlib import asynccontextmanager
from functools import partial

import anyio

from actorkit import Actor, handler, open_system, tool
from actorkit.schedule import Every, Firing, start_job

HOUR = 3600


class Site:
    """Each post follows the next word of `plan`: an error, "drop", "late", or seconds to take."""

    def __init__(self, *plan):
        self.plan, self.posts, self.requests = list(plan), [], []

    @tool
    async def post(self, id: str) -> None:
        self.requests.append(id)
        what = self.plan.pop(0) if self.plan else 0
        if isinstance(what, Exception):
            raise what
        if what == "late":
            self.posts.append(id)
            raise TimeoutError
        if what != "drop":
            await anyio.sleep(what)
            self.posts.append(id)

    async def has(self, firing):
        return firing.id in self.posts


class Poster(Actor):
    def __init__(self, site):
        self.site = site

    @handler(timeout=None)
    async def post(self, firing: Firing) -> None:
        await self.site.post(firing.id)


async def at_minute(minute):
    """Sleep until that minute of an hour."""
    async with open_system() as system:
        await anyio.sleep((minute * 60 - system.now()) % HOUR)


@asynccontextmanager
async def hourly(site, store=None, *, durable=False, schedule=None, sinks=(), **options):
    async with open_system(store=store, drain=0, sinks=sinks) as system:
        poster = await system.spawn(partial(Poster, site), name="poster", durable=durable)
        options = {"verify": site.has} | options
        job = await start_job(
            system, schedule or Every(HOUR), poster, Poster.post, name="news", **options
        )
        yield system, job


async def statuses(job):
    return [receipt.status for receipt in await job.receipts()]
