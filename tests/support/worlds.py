"""Generated programs that check the runtime against simple models.

Each takes its chance from `dice`. `impatiently(call)` awaits a call and may cancel it, in whatever
way the test is about. `faults(refs)` is entered around the traffic.
"""

from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import partial

import anyio
import attrs

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Deadlock,
    Interrupted,
    Log,
    MailboxFull,
    RestartBudget,
    Semaphore,
    Table,
    gather,
    handler,
    open_system,
    race,
)
from cast import Declined
from mailboxes import Mailbox
from supervisors import open_supervisor

STRATEGIES = ["one_for_one", "one_for_all", "rest_for_one"]
PAUSES = [0, 0, 0, 0.01, 0.02]
FORGIVING = {"budget": RestartBudget(1000), "backoff": None}


async def side_by_side(calls):
    async with anyio.create_task_group() as tasks:
        for call in calls:
            tasks.start_soon(call)


async def mailbox_world(dice, impatiently, faults):
    """Model: every item whose put returned comes out exactly once, in its sender's order; and
    nobody goes on waiting for an item, or for room, that is there."""
    box, put, got = Mailbox(dice.randint(1, 3)), [], []

    waiters = Counter()

    @contextmanager
    def waiting(verb):
        waiters[verb] += 1
        try:
            yield
        finally:
            waiters[verb] -= 1

    async def put_one(item):
        with waiting("put"):
            await box.put(item, item[0])
        put.append(item)
        assert len(box) <= box.capacity

    async def get_one():
        with waiting("get"):
            got.append(await box.get())

    async def check_when_calm():
        await anyio.sleep(3)
        assert not (waiters["get"] and len(box))
        assert not (waiters["put"] and len(box) < box.capacity)

    async def produce(sender):
        for number in range(4):
            await impatiently(partial(put_one, (dice.randint(0, 1), sender, number)))

    async def consume():
        for _ in range(4):
            await impatiently(get_one)

    with faults([]), anyio.move_on_after(10):
        await side_by_side(
            [*(partial(produce, n) for n in range(3)), consume, consume, check_when_calm]
        )
    box.close()
    got += [item async for item in box]
    assert sorted(got) == sorted(put)
    for lane in {item[:2] for item in got}:
        numbers = [item[2] for item in got if item[:2] == lane]
        assert numbers == sorted(numbers)


async def semaphore_world(dice, impatiently, faults):
    """Model: no value has two holders, and all come back."""
    values = list(range(dice.randint(1, 3)))
    keys, held = Semaphore.of(values), set()

    async def hold():
        async with keys as key:
            assert key not in held
            held.add(key)
            try:
                await anyio.sleep(dice.choice(PAUSES))
            finally:
                held.remove(key)

    async def client():
        for _ in range(3):
            await impatiently(dice.choice([hold, partial(race, hold, hold)]))

    with faults([]):
        await side_by_side([client] * 4)
    statistics = keys.statistics()
    assert (statistics.free, statistics.waiters, held) == (len(values), (), set())


async def tree_world(dice, impatiently, faults):
    """Model: no child runs twice at once; when calm, just those run that nobody stopped; and at
    the end they stop in reverse order."""
    running, wanted, stopped, overlaps, crashes = [], [], [], [], Counter()

    async def child(name, task_status):
        overlaps.append(name in running)  # An assert here would only get it restarted.
        running.append(name)
        try:
            for stage in ("starting", "running"):
                await anyio.sleep(dice.choice(PAUSES))
                if crashes[name] and dice.random() < 0.6:
                    crashes[name] -= 1
                    raise KeyError(name)
                if stage == "starting":
                    task_status.started()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await anyio.sleep(dice.choice(PAUSES))
            running.remove(name)
            stopped.append(name)

    async def start(parent, name):
        crashes[name] = dice.randint(0, 3)
        with suppress(KeyError):
            handle = await parent.start(partial(child, name), name=name)
            wanted.append(name)
            if dice.random() < 0.2:
                wanted.remove(name)
                await handle.stop()

    async with open_supervisor(strategy=dice.choice(STRATEGIES), **FORGIVING) as root:
        with faults([]):
            for team in "abc":
                budget = RestartBudget(dice.randint(0, 2))
                parent = await root.supervisor(
                    team, strategy=dice.choice(STRATEGIES), budget=budget
                )
                for number in range(dice.randint(0, 2)):
                    with suppress(RuntimeError):  # Its supervisor gave up during the start.
                        await impatiently(partial(start, parent, f"{team}{number}"))
        await anyio.sleep(100)
        assert sorted(running) == wanted
        stopped.clear()
    assert (stopped, running, any(overlaps)) == (wanted[::-1], [], False)


@attrs.define
class Ledger:
    log: Log = attrs.Factory(Log)
    table: Table = attrs.Factory(Table)
    count: int = 0


class Member(Actor[Ledger]):
    def __init__(self, alive):
        self.alive = alive

    @asynccontextmanager
    async def lifespan(self):
        self.alive.append(self.name)
        if self.alive.count(self.name) > 1:
            self.alive.append(f"{self.name} twice at once")  # An assert would only restart it.
        try:
            yield
            await anyio.sleep(0.01)
        finally:
            self.alive.remove(self.name)

    @handler(raises=Declined)
    async def apply(self, id, work):
        self.scratchpad.log.append(id)
        self.scratchpad.table[id] = True
        try:
            await work()
        except* (ActorCrashed, ActorStopped, Deadlock, Interrupted, MailboxFull):
            raise Declined from None
        self.scratchpad.count += 1

    @handler
    async def read(self):
        return self.scratchpad


async def actor_world(dice, impatiently, faults):
    """Model: an answered ask is applied once, and a failed one never; a told message is applied
    once or is one dead letter; and a turn is in every field of the scratchpad or in none."""
    alive, lock, fates = [], Semaphore(dice.randint(1, 2)), {}

    async def work(depth):
        deed = dice.choice(
            ["pause", "pause", "decline", "crash", "lock", "send", "both"][: 4 + 3 * depth]
        )
        await anyio.sleep(dice.choice(PAUSES))
        if deed in ("decline", "crash") and dice.random() < 0.5:
            raise Declined if deed == "decline" else KeyError
        if deed == "lock":
            async with lock:
                await work(depth - 1)
        elif deed == "send":
            await send(depth - 1)
        elif deed == "both":
            await dice.choice([gather, race])(*[partial(send, depth - 1)] * 2)

    async def send(depth):
        id, ref = f"m{len(fates)}", dice.choice(refs)
        verb = dice.choice(["ask", "ask", "tell"])
        fates[id] = "unknown" if verb == "ask" else "not sent"
        if dice.random() < 0.5:
            ref = ref.options(message_id=id, priority=dice.randint(0, 1), delay=dice.choice(PAUSES))
        try:
            await getattr(ref, verb)(Member.apply, id, partial(work, depth))
        except Exception:
            fates[id] = "not applied" if verb == "ask" else "not sent"
            raise
        fates[id] = "applied" if verb == "ask" else "told"

    async def client():
        for _ in range(3):
            with suppress(ActorCrashed, ActorStopped, Deadlock, Declined, Interrupted, MailboxFull):
                await impatiently(partial(send, 2))
            if asks := [id for id, fate in fates.items() if fate == "unknown"]:
                await dice.choice(refs).interrupt(dice.choice(asks))

    async with open_system(strategy=dice.choice(STRATEGIES), **FORGIVING) as system:
        team = await system.supervisor(
            "team", strategy=dice.choice(STRATEGIES), budget=RestartBudget(1)
        )
        refs = [
            await dice.choice([system, team]).spawn(
                partial(Member, alive),
                capacity=dice.randint(1, 3),
                overflow=dice.choice(["wait", "wait", "reject", "drop_oldest"]),
            )
            for _ in range(dice.randint(1, 3))
        ]
        with faults(refs):
            await side_by_side([client] * 2)
        await anyio.sleep(100)
        ledgers = [await ref.ask(Member.read) for ref in refs]
    assert (alive, lock.statistics().holders) == ([], ())
    for ledger in ledgers:
        assert (list(ledger.table), ledger.count) == (list(ledger.log), len(ledger.log))
    applied = Counter(id for ledger in ledgers for id in ledger.log)
    dead = Counter(letter.args[0] for letter in system.dead_letters)
    allowed = {
        "applied": [(1, 0)],
        "not applied": [(0, 0)],
        "unknown": [(0, 0), (1, 0)],
        "told": [(1, 0), (0, 1)],
        "not sent": [(0, 0)],
    }
    for id, fate in fates.items():
        assert (applied[id], dead[id]) in allowed[fate], (id, fate)


WORLDS = [mailbox_world, semaphore_world, tree_world, actor_world]
