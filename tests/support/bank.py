"""Durable accounts that pass money by `tell`. As a program, it runs until it is killed.

Its trail is a list of words: `effect KEY` when a tool's body runs, `finished KEY` when its result
has come back, and `accepted N` when the tell of a transfer has returned.
"""

import os
import random
import sys
from functools import partial

import anyio
import attrs

from actorkit import Actor, Log, gather, handler, idempotency_key, open_system, query, tool

START = 1000
NAMES = ["ann", "bob", "members/cy", "members/di", "members/ed"]


@attrs.define
class Books:
    balance: int = START
    sent: Log[int] = attrs.Factory(Log)
    received: Log[int] = attrs.Factory(Log)


class Account(Actor[Books]):
    def __init__(self, trail):
        self.trail = trail

    @tool
    async def audit(self, number: int, stamp: str) -> str:
        self.trail(f"effect {idempotency_key()} {number}")
        await anyio.lowlevel.checkpoint()
        return idempotency_key()

    @handler
    async def transfer(self, number: int, to: str, amount: int) -> None:
        self.scratchpad.balance -= amount
        self.trail(f"finished {await self.audit(number, self.system.new_id())}")
        await self.system.lookup(Account, to).tell(Account.deposit, number, amount)
        self.scratchpad.sent.append(number)

    @handler
    async def deposit(self, number: int, amount: int) -> None:
        self.scratchpad.balance += amount
        self.scratchpad.received.append(number)

    @query
    def books(self) -> Books:
        return self.scratchpad


async def open_accounts(system, trail):
    """One after the other, so that stored work begins before its peers are there."""
    for name in NAMES[:2]:
        await system.spawn(partial(Account, trail), name=name, durable=True)
    await system.family(partial(Account, trail), name="members", awake=2)


async def order(system, trail, number):
    dice = random.Random(number)
    source, target = dice.sample(NAMES, 2)
    ref = system.lookup(Account, source).options(message_id=f"transfer-{number}")
    await ref.tell(Account.transfer, number, target, dice.randrange(1, 100))
    trail(f"accepted {number}")


async def check(store, read_trail, trail, may_pause=False):
    """Let the stored work finish, and hold the books against the trail.

    A node that was paused just before a tool's body runs it when it wakes, under the same key.
    """
    async with open_system(store=store) as system:
        await open_accounts(system, trail)
    async with open_system(store=store) as system:
        await open_accounts(system, trail)
        books = [await system.lookup(Account, name).ask(Account.books) for name in NAMES]
        assert system.dead_letters == []
    assert sum(each.balance for each in books) == START * len(NAMES)
    sent = sorted(number for each in books for number in each.sent)
    assert sent == sorted(set(sent)) == sorted(n for each in books for n in each.received)
    finished, keys, applied = set(), {}, set(sent)
    for word, value, *number in map(str.split, read_trail()):
        if word == "finished":
            finished.add(value)
        elif word == "effect":
            assert may_pause or value not in finished, "a finished call ran again"
            assert keys.setdefault(number[0], value) == value, "a repeat had another key"
        else:
            assert int(value) in applied, "an accepted transfer was lost"
    return len(sent)


async def killed_anywhere(sim, numbers=(1, 2, 3)):
    lines = []
    with sim.kill_anywhere():
        async with open_system(store=sim.store) as system:
            await open_accounts(system, lines.append)
            await gather(*(partial(order, system, lines.append, number) for number in numbers))
    await check(sim.store, lambda: lines, lines.append)
    async with open_system(store=sim.store) as system:  # The client tries again.
        await open_accounts(system, lines.append)
        for number in numbers:
            await order(system, lines.append, number)
    assert await check(sim.store, lambda: lines, lines.append) == len(numbers)


def write_to(descriptor, line):
    os.write(descriptor, f"{line}\n".encode())


async def main(store, trail_file, first):
    trail = partial(write_to, os.open(trail_file, os.O_WRONLY | os.O_APPEND | os.O_CREAT))

    async def client(start):
        for number in range(start, 2**62, 4):
            await order(system, trail, number)
            await anyio.sleep(0.004)

    print("starting", flush=True)
    async with open_system(store=store) as system:
        await open_accounts(system, trail)
        await gather(*(partial(client, first + offset) for offset in range(4)))


if __name__ == "__main__":
    anyio.run(main, *sys.argv[1:3], int(sys.argv[3]), backend=sys.argv[4])
