"""One node of the bank, which also orders transfers, until it is killed or told to leave."""

import os
import signal
import sys
from functools import partial

import anyio

import bank
from actorkit import open_system
from actorkit.cluster import Cluster

LEASE = 2


async def main(url, servers, trail_file, first):
    trail = partial(bank.write_to, os.open(trail_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT))

    async def client():
        for number in range(first, 2**62):
            await bank.order(system, trail, number)
            await anyio.sleep(0.03)

    with anyio.open_signal_receiver(signal.SIGTERM) as signals:
        async with open_system(store=url, cluster=Cluster(servers, lease=LEASE)) as system:
            await bank.open_accounts(system, trail)
            print("started", flush=True)
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(client)
                await anext(signals)
                tasks.cancel_scope.cancel()


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:4], int(sys.argv[4]), backend=sys.argv[5])
