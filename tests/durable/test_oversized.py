"""An oversized value is refused before it is copied or encoded, and no other value is refused."""

import json
from collections import Counter, deque
from datetime import date, datetime
from typing import Any
from uuid import UUID

import attrs
import pydantic
import pytest

from actorkit import Actor, ActorCrashed, DataError, Log, Table, handler, open_system, tool
from actorkit.codec import dumps, fast_dumps, loads, sizes
from actorkit.core import codec_for
from actorkit.store import MemoryStore

pytestmark = pytest.mark.anyio


class Spy(list):
    def __copy__(self):
        raise AssertionError("an oversized value was copied")


@attrs.define
class Row:
    left: "Row | list[Row] | float"
    right: "Row | str | None" = None


class Model(pydantic.BaseModel):
    numbers: tuple[int, ...]
    data: bytes


def repeated(first, double, times=60):
    older = newer = first
    for _ in range(times):
        older, newer = newer, double(older, newer)
    return newer


# Each is over the limit only because of the digits of its floats, or of its shared parts.
OVERSIZED = {
    "floats": lambda: [[1 / 3] * 2000] * 2000,
    "dicts": lambda: [[{"id": number, "score": 1 / 3} for number in range(1500)]] * 1500,
    "records": lambda: Row([Row([Row(number / 7) for number in range(1500)])] * 1500),
    "sets": lambda: [{1 / number for number in range(1, 2000)}] * 2000,
    "logs": lambda: Log([Log([1 / 3] * 2000)] * 2000),
    "tables": lambda: [Table(dict.fromkeys(range(2000), 1 / 3))] * 2000,
    "texts": lambda: {"key": ["x" * 2**20] * 5000},
    "shared records": lambda: repeated(Row(1), lambda _, it: Row(it, it)),
    "overlapping lists": lambda: repeated([], lambda older, newer: [older, newer]),
}


def with_a_spy():
    return [OVERSIZED["floats"](), Spy()]


@attrs.define
class Pad:
    field: Any = None
    log: Log[Any] = attrs.Factory(Log)


@tool
async def produce() -> Any:
    return with_a_spy()


class Taker(Actor[Pad]):
    @handler
    async def take(self, value: Any = None, row: Row | None = None) -> None:
        pass

    @handler
    async def reply(self) -> Any:
        return with_a_spy()

    @handler
    async def call(self) -> None:
        await produce()

    @handler
    async def keep(self) -> None:
        self.scratchpad.field = with_a_spy()

    @handler
    async def append(self) -> None:
        self.scratchpad.log.append(with_a_spy())


@pytest.mark.parametrize("make", [with_a_spy, *OVERSIZED.values()], ids=["spy", *OVERSIZED])
async def test_an_oversized_message_is_refused(make):
    arguments = {"row" if isinstance(value := make(), Row) else "value": value}
    async with open_system(store=MemoryStore()) as system:
        taker = await system.spawn(Taker, name="taker", durable=True)
        with pytest.raises(DataError, match="over the limit of 64 MB"):
            await taker.tell(Taker.take, **arguments)


@pytest.mark.parametrize("method", [Taker.reply, Taker.call, Taker.keep, Taker.append])
async def test_an_oversized_value_of_a_turn_is_refused(method):
    async with open_system(store=MemoryStore()) as system:
        taker = await system.spawn(Taker, name="taker", durable=True)
        with pytest.raises(ActorCrashed, match="over the limit of 64 MB"):
            await taker.options(message_id="1").ask(method)


MANY = range(300)


@pytest.mark.parametrize(
    ("hint", "value"),
    [
        (Any, [None, True, -1, 1e16, float("nan"), "", "é\n", [], {}, (), set(), b"abc"] * 30),
        (Any, [{"a": number, "b": [number / 3]} for number in MANY]),
        (Any, [{str(number): 1} for number in MANY]),
        (Any, [{number: (1,), "$": deque([1])} for number in MANY]),
        (Any, [Counter("ab"), frozenset("ab"), Log("ab"), Table({"a": 1})] * 99),
        (Any, [date.min, datetime.min, UUID(int=0)] * 300),
        (list[Row], [Row(number, str(number)) for number in MANY]),
        (list[Model], [Model(numbers=(1, 2), data=b"x" * 30) for _ in MANY]),
    ],
)
def test_a_value_that_is_exactly_at_the_limit_passes_the_estimate(monkeypatch, hint, value):
    codec = codec_for(None)
    size = len(codec.text_of(value, hint, "it"))
    monkeypatch.setattr(sizes, "_SMALL", 0)
    monkeypatch.setattr(sizes, "MAX_JSON_BYTES", size)
    codec.check_size(value, "it")
    monkeypatch.setattr(sizes, "MAX_JSON_BYTES", size // 3)
    with pytest.raises(DataError, match="over the limit"):
        codec.check_size(value, "it")


@pytest.mark.parametrize(
    "data", [*map(chr, (0, 0x1F, 0x22, 0x2F, 0x7F, 0xE9, 0xD800, 0x1F600)), -(2**70), 0.1, None]
)
def test_the_compiled_json_library_agrees_with_the_standard_one(data):
    assert fast_dumps({"key": [data]}) == dumps({"key": [data]})
    assert loads(text := json.dumps([data])) == json.loads(text) == [data]
