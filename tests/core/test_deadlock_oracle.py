"""The detector against brute force, on generated wait graphs that real actors build.

Each actor takes some semaphore slots, and then, one actor after another, begins a wait: an ask,
a join, a semaphore, a sleep, or a gather or race of those. The oracle knows nothing of the
detector. It tries every subset of the actors, and calls one stuck if no wait in it can end while
all in it stand still.
"""

import itertools
import random
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

from actorkit import Deadlock, Semaphore, gather, open_system, race
from cast import Counter, Recorder
from virtual_time import settle

pytestmark = pytest.mark.anyio


def generate(dice):
    actors = range(dice.randint(1, 6))
    holders = [dice.choices(actors, k=dice.randint(1, 3)) for _ in range(dice.randint(1, 3))]

    def wait(depth):
        kind = dice.choice(
            ["ask", "join", "take", "take", "sleep"] + ["gather", "race", "race"] * depth
        )
        if kind in ("gather", "race"):
            return kind, [wait(depth - 1) for _ in range(dice.randint(1, 3))]
        return kind, dice.randrange(len(holders) if kind == "take" else len(actors))

    return holders, [wait(2) for _ in actors]


def can_end(wait, still, holders):
    kind, target = wait
    if kind in ("gather", "race"):
        return (all if kind == "gather" else any)(can_end(w, still, holders) for w in target)
    if kind == "take":
        return not still.issuperset(holders[target])
    return kind == "sleep" or target not in still


def stuck(waits, holders):
    subsets = itertools.chain.from_iterable(
        map(set, itertools.combinations(range(len(waits)), size)) for size in range(len(waits) + 1)
    )
    return set().union(
        *(still for still in subsets if not any(can_end(waits[a], still, holders) for a in still))
    )


async def play(holders, waits):
    """Compare the two after each new wait. Returns whether it came to a deadlock."""
    alarms = []
    semaphores = [Semaphore(len(each), name=f"s{n}") for n, each in enumerate(holders)]
    go = [anyio.Event() for _ in waits]

    async def perform(wait):
        kind, target = wait
        if kind in ("gather", "race"):
            await (gather if kind == "gather" else race)(*(partial(perform, w) for w in target))
        elif kind == "ask":
            await refs[target].ask(Counter.add, 1)
        elif kind == "join":
            await refs[target].join()
        elif kind == "take":
            async with semaphores[target]:
                pass
        else:
            await anyio.sleep_forever()

    async def turn(number, self):
        async with AsyncExitStack() as stack:
            for semaphore, each in zip(semaphores, holders, strict=True):
                for _ in range(each.count(number)):
                    await stack.enter_async_context(semaphore)
            await go[number].wait()
            try:
                await perform(waits[number])
            except Deadlock as error:
                alarms.append(error)
            await anyio.sleep_forever()

    events = Recorder()
    async with open_system(drain=0, sinks=[events]) as system:
        refs = [await system.spawn(Counter, name=str(number)) for number in range(len(waits))]
        for number, ref in enumerate(refs):
            await ref.tell(Counter.do, partial(turn, number))
        await settle()
        for number in range(len(waits)):
            go[number].set()
            await settle()
            expected = stuck(waits[: number + 1], holders)
            assert bool(events.of("deadlock")) == bool(expected)
            if expected:
                (alarm,) = alarms
                assert {int(name) for name in alarm.cycle if name.isdigit()} <= expected
                return True
    return False


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(4))
async def test_none_missed_and_none_false(batch, caplog):
    caplog.set_level("CRITICAL", "actorkit")
    verdicts = []
    for seed in range(batch * 150, (batch + 1) * 150):
        try:
            verdicts.append(await play(*generate(random.Random(seed))))
        except BaseException as error:
            error.add_note(f"seed {seed}: {generate(random.Random(seed))}")
            raise
    assert min(verdicts.count(True), verdicts.count(False)) > 20
