"""Four programs of the Savina suite (Imam and Sarkar, 2014), and the Skynet benchmark.

Each is written with actors, and again as a twin on plain asyncio tasks and queues. Each checks its
own result, and returns its CPU time, including the starting and stopping of its actors.
"""

import asyncio
import math
import random
from collections.abc import Awaitable, Callable
from functools import partial, wraps
from time import process_time

import anyio

from actorkit import Actor, Ref, gather, handler, open_system
from workloads import Figures, check

CAPACITY = 1024
FORK_WORKERS = 60
BIG_ACTORS = 120
ACCOUNTS = 1000
BRANCHING = 10


def timed(program: Callable[[int], Awaitable[None]]) -> Callable[[int], Awaitable[Figures]]:
    @wraps(program)
    async def measure(size: int) -> Figures:
        began = process_time()
        await program(size)
        return {"cpu": process_time() - began}

    return measure


async def cancel_all(tasks: list[asyncio.Task]) -> None:
    for task in tasks:
        task.cancel()
    await asyncio.wait(tasks)


class Player(Actor[int]):
    def __init__(self, finished: anyio.Event) -> None:
        self.finished = finished

    @handler
    async def hit(self, opponent: Ref["Player"], hits_left: int) -> None:
        self.scratchpad += 1
        if hits_left > 1:
            await opponent.tell(Player.hit, self.ref, hits_left - 1)
        else:
            self.finished.set()

    @handler
    async def hits(self) -> int:
        return self.scratchpad


@timed
async def ping_pong(hits: int) -> None:
    """Two actors send one message back and forth."""
    finished = anyio.Event()
    async with open_system() as system:
        ping, pong = [await system.spawn(partial(Player, finished)) for _ in range(2)]
        await ping.tell(Player.hit, pong, hits)
        await finished.wait()
        check(await ping.ask(Player.hits) + await pong.ask(Player.hits), hits)


@timed
async def ping_pong_twin(hits: int) -> None:
    finished, counts = asyncio.Event(), [0, 0]
    queues = [asyncio.Queue(CAPACITY) for _ in counts]

    async def play(number: int) -> None:
        inbox = queues[number]
        while True:
            opponent, hits_left = await inbox.get()
            counts[number] += 1
            if hits_left > 1:
                await opponent.put((inbox, hits_left - 1))
            else:
                finished.set()

    tasks = [asyncio.create_task(play(number)) for number in range(2)]
    await queues[0].put((queues[1], hits))
    await finished.wait()
    check(sum(counts), hits)
    await cancel_all(tasks)


def small_computation(angle: float) -> int:
    return int(math.sin(angle) ** 2 > 0)


class Worker(Actor[int]):
    @handler
    async def work(self, angle: float) -> None:
        self.scratchpad += small_computation(angle)

    @handler
    async def total(self) -> int:
        return self.scratchpad


@timed
async def fork_join(rounds: int) -> None:
    """One sender deals messages to 60 workers in turn, and then waits for all of them."""
    async with open_system() as system:
        workers = [await system.spawn(Worker) for _ in range(FORK_WORKERS)]
        for _ in range(rounds):
            for worker in workers:
                await worker.tell(Worker.work, 37.2)
        check(sum([await worker.ask(Worker.total) for worker in workers]), rounds * FORK_WORKERS)


@timed
async def fork_join_twin(rounds: int) -> None:
    async def work(inbox: asyncio.Queue) -> int:
        total = 0
        while (angle := await inbox.get()) is not None:
            total += small_computation(angle)
        return total

    queues = [asyncio.Queue(CAPACITY) for _ in range(FORK_WORKERS)]
    tasks = [asyncio.create_task(work(queue)) for queue in queues]
    for angle in [37.2] * rounds + [None]:
        for queue in queues:
            await queue.put(angle)
    check(sum(await asyncio.gather(*tasks)), rounds * FORK_WORKERS)


class Pinger(Actor[int]):
    def __init__(self, peers: list[Ref["Pinger"]], number: int, pings: int, finish) -> None:
        self.peers, self.number, self.pings, self.finish = peers, number, pings, finish
        self.random = random.Random(number)

    @handler
    async def ping(self, sender: int) -> None:
        await self.peers[sender].tell(Pinger.pong)

    @handler
    async def pong(self) -> None:
        if self.scratchpad == self.pings:
            self.finish(self.scratchpad)
        else:
            self.scratchpad += 1
            await self.random.choice(self.peers).tell(Pinger.ping, self.number)


class Countdown:
    """Adds up a number of reports, and sets an event at the last one."""

    def __init__(self, reports: int) -> None:
        self.left, self.total, self.finished = reports, 0, anyio.Event()

    def report(self, amount: int) -> None:
        self.left, self.total = self.left - 1, self.total + amount
        if not self.left:
            self.finished.set()


@timed
async def big(pings: int) -> None:
    """Each of 120 actors pings a random peer, and pings another when the answer comes."""
    peers, countdown = [], Countdown(BIG_ACTORS)
    async with open_system() as system:
        for number in range(BIG_ACTORS):
            peers.append(
                await system.spawn(partial(Pinger, peers, number, pings, countdown.report))
            )
        for peer in peers:
            await peer.tell(Pinger.pong)
        await countdown.finished.wait()
    check(countdown.total, BIG_ACTORS * pings)


@timed
async def big_twin(pings: int) -> None:
    queues, countdown = [asyncio.Queue(CAPACITY) for _ in range(BIG_ACTORS)], Countdown(BIG_ACTORS)

    async def serve(number: int) -> None:
        inbox, sent, chooser = queues[number], 0, random.Random(number)
        while True:
            kind, sender = await inbox.get()
            if kind == "ping":
                await queues[sender].put(("pong", None))
            elif sent == pings:
                countdown.report(sent)
            else:
                sent += 1
                await chooser.choice(queues).put(("ping", number))

    tasks = [asyncio.create_task(serve(number)) for number in range(BIG_ACTORS)]
    for queue in queues:
        await queue.put(("pong", None))
    await countdown.finished.wait()
    await cancel_all(tasks)
    check(countdown.total, BIG_ACTORS * pings)


def transfers(count: int) -> list[tuple[int, int, int]]:
    """Money goes only to an account with a higher number, so the asks cannot form a cycle."""
    chooser = random.Random(0)
    pairs = (sorted(chooser.sample(range(ACCOUNTS), 2)) for _ in range(count))
    return [(source, target, chooser.randrange(1, 100)) for source, target in pairs]


class BankAccount(Actor[int]):
    def __init__(self, report: Callable[[int], None]) -> None:
        self.report = report

    @handler
    async def deposit(self, amount: int) -> int:
        self.scratchpad += amount
        return self.scratchpad

    @handler
    async def transfer(self, target: Ref["BankAccount"], amount: int) -> None:
        self.scratchpad -= amount
        await target.ask(BankAccount.deposit, amount)
        self.report(1)


async def banking(count: int) -> Figures:
    """A teller orders transfers among 1,000 accounts. Each source asks its target to deposit."""
    orders, countdown, began = transfers(count), Countdown(count), process_time()
    async with open_system() as system:
        factory = partial(BankAccount, countdown.report)
        accounts = [await system.spawn(factory) for _ in range(ACCOUNTS)]
        for source, target, amount in orders:
            await accounts[source].tell(BankAccount.transfer, accounts[target], amount)
        await countdown.finished.wait()
        balances = [await account.ask(BankAccount.deposit, 0) for account in accounts]
    check(sum(balances), 0)
    return {"cpu": process_time() - began}


async def banking_twin(count: int) -> Figures:
    orders, countdown, began = transfers(count), Countdown(count), process_time()

    async def deposit(account: asyncio.Queue, amount: int) -> int:
        reply = asyncio.get_running_loop().create_future()
        await account.put((None, amount, reply))
        return await reply

    async def serve(inbox: asyncio.Queue) -> None:
        balance = 0
        while True:
            target, amount, reply = await inbox.get()
            if target is None:
                balance += amount
                reply.set_result(balance)
            else:
                balance -= amount
                await deposit(target, amount)
                countdown.report(1)

    accounts = [asyncio.Queue(CAPACITY) for _ in range(ACCOUNTS)]
    tasks = [asyncio.create_task(serve(account)) for account in accounts]
    for source, target, amount in orders:
        await accounts[source].put((accounts[target], amount, None))
    await countdown.finished.wait()
    balances = [await deposit(account, 0) for account in accounts]
    await cancel_all(tasks)
    check(sum(balances), 0)
    return {"cpu": process_time() - began}


class SkynetNode(Actor):
    @handler
    async def total(self, first: int, leaves: int) -> int:
        if leaves == 1:
            return first
        share = leaves // BRANCHING
        asks = [
            partial((await self.spawn(SkynetNode)).ask, SkynetNode.total, start, share)
            for start in range(first, first + leaves, share)
        ]
        return sum(await gather(*asks))


@timed
async def skynet(leaves: int) -> None:
    """Each actor starts ten more, down to the leaves, and the leaves' numbers are added up."""
    async with open_system() as system:
        root = await system.spawn(SkynetNode)
        check(await root.ask(SkynetNode.total, 0, leaves), sum(range(leaves)))


@timed
async def skynet_twin(leaves: int) -> None:
    """As with actors, each node has a task and a queue, and lives until the end."""
    tasks = []

    async def start_and_ask(first: int, leaves: int) -> asyncio.Future:
        inbox, reply = asyncio.Queue(CAPACITY), asyncio.get_running_loop().create_future()
        tasks.append(asyncio.create_task(serve(inbox)))
        await inbox.put((first, leaves, reply))
        return reply

    async def serve(inbox: asyncio.Queue) -> None:
        while True:
            first, leaves, reply = await inbox.get()
            if leaves == 1:
                reply.set_result(first)
                continue
            share = leaves // BRANCHING
            starts = range(first, first + leaves, share)
            replies = [await start_and_ask(start, share) for start in starts]
            reply.set_result(sum(await asyncio.gather(*replies)))

    check(await (await start_and_ask(0, leaves)), sum(range(leaves)))
    await cancel_all(tasks)
