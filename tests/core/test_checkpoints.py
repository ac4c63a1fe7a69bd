import copy
import dataclasses
import functools
from typing import Generic, TypeVar

import anyio
import attrs
import pytest
from hypothesis import given, strategies as st

from actorkit import Actor, Log, MemoryStore, Table, handler, open_system, query
from cast import Counter, Declined, background, outcome

pytestmark = pytest.mark.anyio

T = TypeVar("T")


class Holder(Actor[T], Generic[T]):
    @handler(raises=Declined)
    async def change(self, function, fail=False, seconds=0):
        function(self.scratchpad)
        await anyio.sleep(seconds)
        if fail:
            raise Declined

    @query
    def read(self, function=lambda scratchpad: scratchpad):
        return function(self.scratchpad)


@attrs.define
class Archive:
    log: Log = attrs.Factory(Log)
    table: Table = attrs.Factory(Table)
    plain: list = attrs.Factory(list)


class Archivist(Holder[Archive]):
    pass


async def test_the_last_three_are_kept_and_a_rollback_is_a_new_one():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        for _ in range(4):
            await counter.ask(Counter.add, 1)
        kept = await counter.checkpoints()
        assert [(c.id, c.handler, c.scratchpad.total) for c in kept] == [
            (number, "add", number) for number in (2, 3, 4)
        ]
        kept[0].scratchpad.total = 99
        await counter.rollback(kept[0].id)
        assert await counter.ask(Counter.add, 10) == 12
        assert [c.scratchpad.total for c in await counter.checkpoints()] == [4, 2, 12]
        with pytest.raises(LookupError, match=r"c has no checkpoint 2: it keeps \[4, 5, 6\]"):
            await counter.rollback(2)


@attrs.define
class Slotted:
    value: object = 0


@attrs.define
class Validated:
    value: object = attrs.field(default=0, validator=lambda *_: None)


@dataclasses.dataclass
class Plain:
    value: object = 0


@pytest.mark.parametrize("kind", [Slotted, Validated, Plain])
async def test_rollback_as_a_field_goes_from_simple_to_nested(kind):
    class Sample(Holder[kind]):
        pass

    async with open_system() as system:
        actor = await system.spawn(Sample)
        await actor.ask(Holder.change, lambda pad: setattr(pad, "value", 1))
        await outcome(actor.ask(Holder.change, lambda pad: setattr(pad, "value", 2), True))
        assert await actor.ask(Holder.read) == kind(1)
        await actor.ask(Holder.change, lambda pad: setattr(pad, "value", [[]]))
        await outcome(actor.ask(Holder.change, lambda pad: pad.value[0].append(1), True))
        assert await actor.ask(Holder.read) == kind([[]])


async def test_init_may_give_the_first_scratchpad_but_not_that_after_a_restart():
    class Started(Counter):
        def __init__(self):
            self.scratchpad = type(self).first

    async with open_system() as system:
        Started.first = (await (await system.spawn(Counter)).checkpoints())[0].scratchpad
        Started.first.total = 10
        actor = await system.spawn(Started)
        await actor.ask(Counter.add, 1)
        await outcome(actor.ask(Counter.add_and_raise, 1, KeyError()))
        assert (await actor.ask(Counter.add, 0), Started.first.total) == (11, 10)


async def test_a_query_sees_no_open_turn_and_can_change_nothing():
    def fill(pad):
        pad.log.append([1])
        pad.table["key"] = [1]

    def grow(pad):
        pad.log[0].append(2)
        pad.table["key"].append(2)

    async with open_system() as system:
        actor = await system.spawn(Archivist)
        await actor.ask(Holder.change, fill)
        async with background(actor.ask(Holder.change, grow, seconds=1)):
            await actor.ask(Holder.read, grow)
            assert await actor.ask(Holder.read) == Archive([[1]], {"key": [1]})
        assert await actor.ask(Holder.read) == Archive([[1, 2]], {"key": [1, 2]})


async def test_a_turn_copies_only_the_entries_that_it_touches():
    copies = []

    class Spy(list):
        def __copy__(self):
            copies.append(self[0])
            return Spy(self)

    def fill(pad):
        pad.log.extend(Spy([f"log {n}"]) for n in range(1000))
        pad.table.update((n, Spy([f"table {n}"])) for n in range(1000))

    async with open_system() as system:
        actor = await system.spawn(Archivist)
        await actor.ask(Holder.change, fill)
        copies.clear()
        await actor.ask(Holder.change, lambda pad: (pad.log[5], pad.table[7], 8 in pad.table))
        await actor.ask(Holder.read, lambda pad: len(pad.table))
        assert set(copies) == {"log 5", "table 7"}


@pytest.mark.slow
async def test_a_slow_checkpoint_warns_once_naming_the_field(caplog):
    async with open_system() as system:
        actor = await system.spawn(Archivist, name="a")
        await actor.ask(Holder.change, lambda pad: pad.log.extend([n] for n in range(30_000)))
        assert not caplog.records
        for _ in range(3):
            await actor.ask(Holder.change, lambda pad: pad.plain.extend(range(30_000)))
    (record,) = caplog.records
    assert all(word in record.message for word in ("a:", "scratchpad.plain", "Log", "Table"))


@pytest.mark.parametrize("durable", [False, True])
async def test_several_short_lists_can_make_a_checkpoint_slow(caplog, durable):
    class Grid(Actor[list[list[int]]]):
        @handler
        async def fill(self) -> None:
            self.scratchpad = [[0] * 1500 for _ in range(20)]

    async with open_system(store=MemoryStore(), trace=None) as system:
        grid = await system.spawn(Grid, name="grid", durable=durable)
        for _ in range(5):
            await grid.ask(Grid.fill)
    (record,) = caplog.records
    assert "grid: checkpoints are slow" in record.message


def test_log_and_table_alone():
    log, table = Log("abc"), Table({"a": 1})
    log.trim(keep=2)
    assert (log[-1], log[:1], log, repr(log)) == ("c", ["b"], Log("bc"), "Log(['b', 'c'])")
    with pytest.raises(IndexError):
        log[2]
    with pytest.raises(ValueError, match="keep"):
        log.trim(keep=-1)
    with pytest.raises(KeyError):
        del table["b"]
    with pytest.raises(RuntimeError, match="changed size"):
        for key in table:
            table[key * 2] = 1
    for twin in (copy.copy(table), copy.deepcopy(table)):
        twin["a"] = 2
    copy.copy(log).append("d")
    log.append("e")
    assert (table["a"], log) == (1, ["b", "c", "e"])


def edit(pad, operation, number):
    log, table = pad.log, pad.table
    if operation == "append":
        log.append([number])
    elif operation == "trim" and isinstance(log, Log):
        log.trim(keep=number)
    elif operation == "trim":
        del log[: max(len(log) - number, 0)]
    elif operation == "grow entry" and log:
        log[number % len(log)].append(number)
    elif operation == "set":
        table[number] = [number]
    elif operation == "grow value":
        table.setdefault(number, []).append(number)
    elif operation == "delete":
        table.pop(number, None)
    elif operation == "pop last" and table:
        table.popitem()
    elif operation == "clear" and number == 0:
        table.clear()


def view(pad):
    return list(pad.log), list(pad.table.items()), len(pad.log), len(pad.table)


OPERATIONS = ["append", "trim", "grow entry", "set", "grow value", "delete", "pop last", "clear"]
EDITS = st.lists(st.tuples(st.sampled_from(OPERATIONS), st.integers(0, 4)), max_size=6)


@pytest.mark.slow
@given(st.lists(st.tuples(EDITS, st.sampled_from(["commit", "commit", "fail", 0, 1, "list"]))))
def test_log_and_table_behave_like_deep_copies_of_a_list_and_a_dict(turns):
    async def main():
        history = [Archive([], {})]
        async with open_system() as system:
            actor = await system.spawn(Archivist)
            for edits, ending in turns:
                model = copy.deepcopy(history[-1])

                def apply(pad, edits=edits, model=model):
                    for step in edits:
                        edit(pad, *step)
                        edit(model, *step)
                    assert view(pad) == view(model)

                try:
                    await actor.ask(Holder.change, apply, ending == "fail")
                    history.append(model)
                except Declined:
                    pass
                if ending == "list":
                    kept = [view(each.scratchpad) for each in await actor.checkpoints()]
                    assert kept == [view(each) for each in history[-3:]]
                elif isinstance(ending, int):
                    number = max(len(history) - 2 - ending, 0)
                    await actor.rollback(number)
                    history.append(history[number])
                assert await actor.ask(Holder.read, view) == view(history[-1])

    anyio.run(main)


async def test_listing_checkpoints_does_not_disturb_a_turn_that_iterates():
    class Walker(Archivist):
        @handler
        async def walk(self):
            return [await anyio.sleep(1) or key for key in self.scratchpad.table]

    async with open_system() as system:
        actor = await system.spawn(Walker)
        await actor.ask(Holder.change, lambda pad: pad.table.update(a=1, b=2))
        async with background(actor.ask(Walker.walk)) as outcomes:
            await actor.checkpoints()
        assert outcomes == [["a", "b"]]


async def test_a_checkpoint_computes_no_cached_property_and_shares_no_default():
    @attrs.define
    class Cached:
        log: Log = attrs.field(default=Log())

        @functools.cached_property
        def size(self):
            return len(self.log)

    class Sample(Holder[Cached]):
        pass

    async with open_system() as system:
        for _ in range(2):
            actor = await system.spawn(Sample)
            await actor.ask(Holder.change, lambda pad: pad.log.append(1))
            assert await actor.ask(Holder.read, lambda pad: pad.size) == 1
