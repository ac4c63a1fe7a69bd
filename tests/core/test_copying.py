"""What a copy keeps of its original, and what the copies of a `Log` or `Table` share."""

import copy
import dataclasses
import random
from collections import OrderedDict, defaultdict, deque
from typing import NamedTuple

import attrs
import pytest

from actorkit import Actor, ActorCrashed, Log, Table, handler, open_system, query
from cast import Declined, outcome

pytestmark = pytest.mark.anyio


@attrs.define(eq=False)
class Slotted:
    part: object = None


@attrs.frozen(eq=False)
class Frozen:
    part: object = None


@attrs.define(eq=False)
class Validated:
    part: object = attrs.field(default=None, validator=lambda *_: None)


@dataclasses.dataclass(eq=False)
class Plain:
    part: object = None


@dataclasses.dataclass(eq=False)
class SlotsAndDict(Slotted):
    other: int = 0

    def __init__(self, part=None):
        self.part, self.other = part, 1


class Named(NamedTuple):
    part: object


RECORDS = [Slotted, Frozen, Validated, Plain, SlotsAndDict]


class Keeper(Actor[Slotted]):
    @handler
    async def echo(self, value):
        return value

    @handler(raises=Declined)
    async def change(self, function, fail=False):
        function(self.scratchpad)
        if fail:
            raise Declined

    @handler
    async def replace(self, make):
        self.scratchpad = make()

    @query
    def read(self, function):
        return function(self.scratchpad)


async def echoed(value):
    async with open_system() as system:
        return await (await system.spawn(Keeper)).ask(Keeper.echo, value)


@pytest.mark.parametrize("record", RECORDS)
async def test_a_copy_keeps_cycles_and_shared_parts(record):
    value = record(parts := [])
    parts += [value, shared := {"a": [1]}, (shared,), Named(shared), Log([shared])]
    duplicate = await echoed(value)
    itself, first, in_tuple, in_named, in_log = duplicate.part
    assert type(duplicate) is record
    assert itself is duplicate is not value
    assert first is in_tuple[0] is in_named.part is in_log[0] is not shared
    assert first == shared


async def test_a_frozen_record_is_copied_only_if_it_holds_something_mutable():
    constant, holder = Frozen((1, Frozen("a"))), Frozen([1])
    first, second, third = await echoed([constant, holder, holder])
    assert first is constant
    assert second is third is not holder


async def test_subclasses_of_containers_keep_their_type_and_settings():
    value = [defaultdict(list, a=[1]), OrderedDict(a=[1]), deque([[1]], maxlen=2)]
    duplicate = await echoed(value)
    assert (duplicate, [*map(type, duplicate)]) == (value, [*map(type, value)])
    assert (duplicate[0].default_factory, duplicate[2].maxlen) == (list, 2)
    assert duplicate[0]["a"] is not value[0]["a"]


async def test_a_slot_without_a_value_stays_so():
    del (value := Slotted()).part
    assert not hasattr(await echoed(value), "part")


@pytest.mark.parametrize("double", [lambda it: [it, it], lambda it: (it, it)])
async def test_a_part_is_copied_once_however_often_it_is_reached(double):
    value = []
    for _ in range(60):
        value = double(value)
    left, right = await echoed(value)
    is_shared_and_new = left is right is not value[0]  # A failure must not print the value.
    assert is_shared_and_new


async def test_a_scratchpad_may_change_its_class_and_refer_to_itself():
    def looped():
        scratchpad = Plain()
        scratchpad.part = [scratchpad]
        return scratchpad

    async with open_system() as system:
        keeper = await system.spawn(Keeper)
        await keeper.ask(Keeper.replace, looped)
        await keeper.ask(Keeper.change, lambda pad: pad.part.append(1))
        await outcome(keeper.ask(Keeper.change, lambda pad: pad.part.clear(), True))
        assert await keeper.ask(Keeper.read, lambda pad: pad.part == [pad, 1])


async def test_a_scratchpad_that_is_too_deep_crashes_its_turn():
    def deepen(pad):
        for _ in range(5000):
            pad.part = [pad.part]

    async with open_system() as system:
        with pytest.raises(ActorCrashed, match="nested too deeply to copy"):
            await (await system.spawn(Keeper)).ask(Keeper.change, deepen)


async def test_a_scratchpad_that_becomes_slow_late_is_reported_too(caplog):
    async with open_system() as system:
        keeper = await system.spawn(Keeper)
        for turn in range(150):
            part = [0] * 30_000 if turn > 70 else None
            await keeper.ask(Keeper.change, lambda pad, part=part: setattr(pad, "part", part))
    assert len(caplog.records) == 1


class Key:
    """A key that counts how often it is hashed."""

    hashed = 0

    def __init__(self, number):
        self.number = number

    def __hash__(self):
        Key.hashed += 1
        return self.number

    def __eq__(self, other):
        return self.number == other.number


async def test_rollbacks_and_replies_do_not_visit_the_entries_of_a_table():
    def fill(pad):
        pad.part = Table((Key(number), [number]) for number in range(5000))

    async with open_system() as system:
        keeper = await system.spawn(Keeper)
        await keeper.ask(Keeper.change, fill)
        Key.hashed = 0
        await keeper.ask(Keeper.change, lambda pad: pad.part.pop(Key(7)))
        await keeper.rollback((await keeper.checkpoints())[-2].id)
        table = await keeper.ask(Keeper.read, lambda pad: pad.part)
        table[Key(7)].append("changed by the asker")
        await keeper.ask(Keeper.change, lambda pad: pad.part[Key(8)].append("by the actor"))
        assert await keeper.ask(Keeper.read, lambda pad: pad.part[Key(7)]) == [7]
        assert table[Key(8)] == [8]
        assert Key.hashed < 100
        assert [key.number for key in table] == list(range(5000))


async def test_a_table_and_a_log_of_many_pages_behave_like_a_dict_and_a_list():
    choices = random.Random(0)

    def edit(table, log, seed):
        choose = random.Random(seed).randrange
        for _ in range(choose(2500)):
            table[choose(6000)] = seed
            log.append(seed)
            table.pop(choose(6000), None)
        for key in list(table)[: choose(2) * choose(4000)]:
            del table[key]
        if table:
            table.popitem()
        keep = choose(5000) + 1
        log.trim(keep=keep) if isinstance(log, Log) else log.__delitem__(slice(-keep))

    def view(table, log):
        return list(table.items()), list(log), len(table), len(log)

    async with open_system() as system:
        keeper, history = await system.spawn(Keeper), [None, ({}, [])]
        await keeper.ask(Keeper.change, lambda pad: setattr(pad, "part", (Table(), Log())))
        for seed in range(12):
            history.append(copy.deepcopy(history[-1]))
            edit(*history[-1], seed)
            await keeper.ask(Keeper.change, lambda pad, seed=seed: edit(*pad.part, seed))
            if choices.random() < 0.3:
                await keeper.rollback(len(history) - 2)
                history.append(history[-2])
            assert await keeper.ask(Keeper.read, lambda pad: view(*pad.part)) == view(*history[-1])
