"""The differences between two checkpoints of a durable actor."""

import re
from collections import OrderedDict
from decimal import Decimal
from typing import Any

import anyio
import attrs
import pytest
from hypothesis import assume, given, strategies

from actorkit import Actor, Log, MemoryStore, Table, handler, open_system
from actorkit.trace import open_trace, reports
from traced import command, newest, report

pytestmark = pytest.mark.anyio


@attrs.frozen
class Line:
    item: str
    count: int


@attrs.define
class State:
    value: Any = None
    lines: list[Line] = attrs.Factory(list)
    table: Table[int, Line] = attrs.Factory(Table)
    log: Log[int] = attrs.Factory(Log)


class Keeper(Actor[State]):
    def __init__(self, edits):
        self.edits = edits

    @handler
    async def edit(self, number: int) -> None:
        self.edits[number](self.scratchpad)


async def store_edits(store, *edits):
    async with open_system(store=store) as system:
        keeper = await system.spawn(lambda: Keeper(edits), name="keeper", durable=True)
        for number in range(len(edits)):
            await keeper.ask(Keeper.edit, number)


async def changes_of(*edits):
    await store_edits(store := MemoryStore(), *edits)
    async with open_trace(store) as trace:
        changes = (await reports.checkpoints(trace._records, "keeper", None))["diff"]["changes"]
    return [it | {"place": it["place"].removeprefix("scratchpad")} for it in changes]


def assign(value, field="value"):
    return lambda state: setattr(state, field, value)


def change(place, **sides):
    return {"place": f".value{place}", **sides}


@pytest.mark.parametrize(
    ("was", "now", "expected"),
    [
        ([1, 2, 3], [0, 1, 2, 3], [change("[0]", now=0)]),
        ([1, 2, 3, 4], [1, 3, 4, 5], [change("[1]", was=2), change("[3]", now=5)]),
        ([0, 0, 0], [0, 1, 0], [change("[1]", was=0, now=1)]),
        (
            [0, 1] * 5000,
            [1, *[0, 1] * 5000, 1],
            [change("[0]", now=1), change("[10001]", now=1)],
        ),
        (
            [{"id": 0, "n": 0}, {"id": 1, "n": 0}],
            [{"id": 9, "n": 5}, {"id": 0, "n": 1}, {"id": 1, "n": 0}],
            [change("[0]", now={"id": 9, "n": 5}), change("[1].n", was=0, now=1)],
        ),
        (
            [["a", 1], ["b", 1]],
            [["b", 2], ["c", 3]],
            [
                change("[0]", was=["a", 1]),
                change("[0][1]", was=1, now=2),
                change("[1]", now=["c", 3]),
            ],
        ),
        (
            [{"id": id, "n": 0} for id in range(300)],
            [{"id": id, "n": 1} for id in range(-1, 300)],
            [
                change("[0]", now={"id": -1, "n": 1}),
                *(change(f"[{at}].n", was=0, now=1) for at in range(1, 301)),
            ],
        ),
        (
            None,
            {1: "a", (2, 3): {"$b": 4}},
            [change("", was=None, now={"1": "a", "[2, 3]": {"$b": 4}})],
        ),
        (None, {1: "a", "1": "b"}, [change("", was=None, now=[[1, "a"], ["1", "b"]])]),
        ({"b", "c"}, {"a", "b"}, [change('{"c"}', was="c"), change('{"a"}', now="a")]),
        ({5: "x", 7: "y"}, {1: "w", 7: "y", 5: "x"}, [change("[1]", now="w")]),
        ({(1, 2): {"n": 1}}, {(1, 2): {"n": 2}}, [change("[[1, 2]].n", was=1, now=2)]),
        ({"a": 1}, {"a": 1, "$b": 2}, [change('["$b"]', now=2)]),
        ({"1": 1}, {1: 1}, [change('["1"]', was=1), change("[1]", now=1)]),
        ({"a": 1, "b": 2}, {"b": 2, "a": 1}, []),
        (
            {"cache": OrderedDict(a=1, b=2)},
            {"cache": OrderedDict(b=2, a=1)},
            [change(".cache (order of keys)", was=["a", "b"], now=["b", "a"])],
        ),
        ({"a": None}, {}, [change(".a", was=None)]),
        ([2**64], [2**64 + 1], [change("[0]", was=2**64, now=2**64 + 1)]),
        ([1], [True], [change("[0]", was=1, now=True)]),
        ((1,), [1], [change("", was=[1], now=[1], was_type="tuple", now_type="list")]),
        (Decimal(1), "1", [change("", was="1", now="1", was_type="Decimal", now_type="str")]),
    ],
)
async def test_a_difference_has_only_what_has_changed(was, now, expected):
    assert await changes_of(assign(was), assign(now)) == expected


async def test_tables_logs_and_records():
    def first(state):
        state.table.update({key: Line("tea", key) for key in (30, 10, 20)})
        state.log.extend(range(5))
        state.lines = [Line("tea", 1), Line("pot", 1)]

    def second(state):
        del state.table[30]
        state.table[20], state.table[5] = Line("tea", 21), Line("cup", 1)
        state.log = Log([2, 3, 4, 5])
        state.lines[1] = Line("pot", 2)

    assert await changes_of(first, second) == [
        {"place": ".lines[1].count", "was": 1, "now": 2},
        {"place": ".table[30]", "was": {"item": "tea", "count": 30}},
        {"place": ".table[20].count", "was": 20, "now": 21},
        {"place": ".table[5]", "now": {"item": "cup", "count": 1}},
        {"place": ".log[0]", "was": 0},
        {"place": ".log[1]", "was": 1},
        {"place": ".log[3]", "now": 5},
    ]


@pytest.mark.slow
@given(*[strategies.lists(strategies.integers(0, 3), max_size=12)] * 2)
def test_the_changes_of_a_list_turn_the_old_list_into_the_new(was, now):
    assume(was != now)
    changes = anyio.run(changes_of, assign(was), assign(now))
    indexed = [(int(re.findall(r"\d+", it["place"])[0]), it) for it in changes]
    removed = {index for index, it in indexed if "now" not in it}
    rebuilt = [item for index, item in enumerate(was) if index not in removed]
    for index, each in indexed:
        if "now" in each:
            if "was" in each:
                assert rebuilt.pop(index) == each["was"]
            rebuilt.insert(index, each["now"])
    assert rebuilt == now


def test_the_command_says_what_it_leaves_out(tmp_path):
    was, now = {"text": "a" * 3000}, {"text": "b", **dict.fromkeys(range(1200), 10**30 + 1)}
    anyio.run(store_edits, file := tmp_path / "a.db", assign(was), assign(now))
    diff = report("checkpoints", file, "keeper")["diff"]
    assert (len(diff["changes"]), diff["omitted"], diff["is_cut"]) == (1000, 201, True)
    assert len(diff["changes"][0]["was"]) + diff["changes"][0]["was_omitted"] == 3002
    shown = command("checkpoints", file, "keeper").stdout
    assert "and 1,002 more characters" in shown
    assert "and 201 more changes" in shown
    shown = command("checkpoints", file, "keeper", "--full").stdout
    assert f'= "{"a" * 3000}"\n' in shown
    assert shown.endswith(f"+ scratchpad.value[1199] = {10**30 + 1}\n")


async def test_a_span_has_a_large_integer_exactly():
    class Multiplier(Actor):
        @handler
        async def square(self, number: int) -> int:
            return number**2

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(Multiplier)).ask(Multiplier.square, 2**300 + 1)
        [span] = await newest(system)
    assert (span.input, span.output) == ({"number": 2**300 + 1}, (2**300 + 1) ** 2)
