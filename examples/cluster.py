"""One node of a cluster. Start it in several terminals, and kill any of them.

    python examples/cluster.py postgresql://localhost/agents nats://127.0.0.1:4222

Each second it counts a visit for each of six users, wherever they live. docs/guides/cluster.md says
how to start the two servers.
"""

import argparse
import itertools
import os
from contextlib import suppress
from functools import partial

import anyio

from actorkit import Actor, gather, handler, open_system
from actorkit.cluster import Cluster, nodes

USERS = ("ann", "bob", "cai", "dee", "eli", "fay")


class Visits(Actor[int]):
    @handler
    async def count(self) -> str:
        self.scratchpad += 1
        return f"{self.key} {self.scratchpad} in {os.getpid()}"


async def main(store: str, servers: str, rounds: int | None) -> None:
    async with open_system(store=store, cluster=Cluster(servers, lease=3)) as system:
        users = await system.family(Visits, name="users")
        for _ in itertools.islice(itertools.count(), rounds):
            counts = await gather(*(partial(users[name].ask, Visits.count) for name in USERS))
            print(f"{len(nodes(system))} nodes:", ", ".join(counts), flush=True)
            await anyio.sleep(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("store")
    parser.add_argument("servers")
    parser.add_argument("--rounds", type=int, help="by default, until Ctrl-C")
    given = parser.parse_args()
    with suppress(KeyboardInterrupt):
        anyio.run(main, given.store, given.servers, given.rounds)
