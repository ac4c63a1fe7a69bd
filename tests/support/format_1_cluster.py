"""The node that wrote tests/store/fixtures/format-1.sql, and died with all of it unfinished.

Every later version must open that dump. To write it: `python tests/support/format_1_cluster.py`.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import anyio

from actorkit import Breaker, RateLimit, Semaphore, open_system
from actorkit.cluster import Cluster
from actorkit.memory import Memory
from daemons import Nats, Postgres, program
from nodes import Member, go
from remembering import Topics, texts

FILE = Path(__file__).parents[1] / "store" / "fixtures" / "format-1.sql"
CENTURY = 100 * 365 * 86400


def node(url, servers):
    return open_system(store=url, cluster=Cluster(servers, lease=1), trace=None)


def guards():
    return Breaker(cooldown=CENTURY, name="api"), RateLimit(1, per=CENTURY, name="api")


async def hold(url, servers):
    async with node(url, servers) as system, Semaphore(1, name="only"), guards()[1]:
        await guards()[0].trip("by hand")
        await (await system.spawn(partial(Member, ""), name="one", durable=True)).ask(Member.add, 1)
        await (await system.spawn(partial(Member, ""), name="two", durable=True)).stop()
        await Memory(embedder=Topics()).view(system, actor="one").remember("my cat")
        await Memory(embedder=Topics()).view(system, actor="one").search("cat")
        os._exit(0)


async def post(url, servers):
    async with node(url, servers) as system:
        await system.lookup(Member, "one").tell(Member.add, 10)
        await system.lookup(Member, "one").signal(go, "posted")
        os._exit(0)


async def check(url, servers):
    async with node(url, servers) as system, Semaphore(1, name="only"):
        ref = await system.spawn(partial(Member, ""), name="one", durable=True)
        assert (await ref.ask(Member.wait), await ref.ask(Member.add, 0)) == ("posted", 11)
        stopped = await system.spawn(partial(Member, ""), name="two", durable=True)
        assert await stopped.ask(Member.add, 2) == 2
        breaker, limit = guards()
        assert (await breaker.status()).reason == "by hand"
        with anyio.move_on_after(0.2) as waiting:
            async with limit:
                pass
        assert waiting.cancelled_caught
        assert texts(
            await Memory(embedder=Topics()).view(system, actor="one").search("kitten")
        ) == ["my cat"]


def write():
    with Postgres() as postgres, Nats() as nats:
        url = postgres.new_database()
        for part in ("hold", "post"):
            subprocess.run([sys.executable, __file__, part, url, nats.url], check=True)
        postgres.sql(url, "UPDATE actorkit.records SET expires = 5e9 WHERE expires < 5e9")
        words = [program("pg_dump"), "--inserts", "--no-owner", url]
        lines = subprocess.check_output(words, text=True).splitlines()
    FILE.write_text("".join(f"{it}\n" for it in lines if it and not it.startswith(("--", "\\"))))


if __name__ == "__main__":
    anyio.run({"hold": hold, "post": post}[sys.argv[1]], *sys.argv[2:]) if sys.argv[1:] else write()
