"""`Log` and `Table` on disk: only changes are written, and three checkpoints can be restored."""

import random

import attrs
import pytest

from actorkit import Actor, Log, MemoryStore, Table, handler, open_system
from cast import Declined, outcome
from stored import kinds_in, sql

pytestmark = pytest.mark.anyio


@attrs.define
class Line:
    text: str


@attrs.define
class Pad:
    log: Log[Line] = attrs.Factory(Log)
    table: Table[int, list[int]] = attrs.Factory(Table)
    threads: Table[str, Log[int]] = attrs.Factory(Table)
    spare: list[Log[int]] = attrs.Factory(list)


class Keeper(Actor[Pad]):
    @handler(raises=Declined)
    async def change(self, seed: int) -> None:
        dice = random.Random(seed)
        for _ in range(dice.randrange(6)):
            mutate(self.scratchpad, dice)
        if dice.random() < 0.2:
            raise Declined

    @handler
    async def fill(self) -> None:
        self.scratchpad.log.extend(Line("x" * 100) for _ in range(500))
        self.scratchpad.table.update({key: [key] for key in range(500)})
        self.scratchpad.threads["a"] = Log(range(500))

    @handler
    async def read_all_and_touch_three(self) -> None:
        pad = self.scratchpad
        pad.log.append(Line(max(line.text for line in pad.log)))
        pad.table[7].append(sum(map(len, pad.table.values())))
        pad.threads["a"].append(sum(pad.threads["a"]))


def mutate(pad, dice):
    key, name, number = dice.randrange(4), dice.choice("ab"), dice.randrange(1000)
    match dice.randrange(13):
        case 0 | 1:
            pad.log.append(Line(str(number)))
        case 2:
            pad.log.trim(keep=key)
        case 3 if pad.log:
            pad.log[-1].text += "!"
        case 4 | 5:
            pad.table.setdefault(key, []).append(number)
        case 6:
            pad.table.pop(key, None)
        case 7 | 8:
            pad.threads.setdefault(name, Log()).append(number)
        case 9:
            pad.threads.pop(name, None) if key else pad.table.clear()
        case 10 if name in pad.threads:
            pad.spare.insert(0, pad.threads.pop(name))
        case 11 if pad.spare:
            pad.threads[name] = pad.spare.pop()
        case 12 if pad.spare:
            dice.choice(pad.spare).append(number)


async def keeper(system, durable=True):
    return await system.spawn(Keeper, name=f"keeper-{durable}", durable=durable)


@pytest.mark.parametrize("seed", range(3))
async def test_across_restarts_it_matches_an_actor_that_never_stopped(seed):
    dice, store = random.Random(seed), MemoryStore()
    async with open_system() as lasting:
        model = await keeper(lasting, durable=False)
        for _ in range(15):
            async with open_system(store=store) as system:
                ref = await keeper(system)
                for _ in range(dice.randrange(12)):
                    change, back = dice.random(), dice.choice(await model.checkpoints()).id
                    for each in (model, ref):
                        if change < 0.1:
                            await each.rollback(back)
                        else:
                            await outcome(each.ask(Keeper.change, int(change * 1e9)))
                    assert repr(await ref.checkpoints()) == repr(await model.checkpoints())


@pytest.mark.real_time
async def test_no_record_outlives_the_checkpoints_that_need_it(tmp_path):
    path = tmp_path / "a.db"
    for seeds in (range(40), range(40, 80), range(80, 120)):
        async with open_system(store=path) as system:
            ref = await keeper(system)
            for seed in seeds:
                await outcome(ref.ask(Keeper.change, seed))
    idle = next(
        s for s in range(99) if not (dice := random.Random(s)).randrange(6) and dice.random() > 0.2
    )
    async with open_system(store=path) as system:
        ref = await keeper(system)
        for _ in range(3):
            await ref.ask(Keeper.change, idle)
        pad = (await ref.checkpoints())[-1].scratchpad
    collections = [pad.log, pad.table, pad.threads, *pad.threads.values(), *pad.spare]
    assert kinds_in(path) == {"checkpoint": 3, "entry": sum(map(len, collections))}


@pytest.mark.real_time
async def test_a_turn_writes_only_what_it_changed_also_after_a_restart(tmp_path):
    path = tmp_path / "a.db"
    async with open_system(store=path) as system:
        await (await keeper(system)).ask(Keeper.fill)
    for _ in range(2):
        before = set(sql(path, "SELECT key, data FROM records WHERE kind = 'entry'"))
        async with open_system(store=path) as system:
            await (await keeper(system)).ask(Keeper.read_all_and_touch_three)
        after = set(sql(path, "SELECT key, data FROM records WHERE kind = 'entry'"))
        assert len(after - before) == 4  # The fourth holds the new length of the inner Log.
