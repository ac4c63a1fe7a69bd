"""A stored `Log` or `Table` of many pages comes back as it was, whatever its turns did."""

from typing import Any, ClassVar

import attrs
import pytest

from actorkit import Actor, Log, Table, handler, open_system, query
from actorkit.store import MemoryStore

pytestmark = pytest.mark.anyio

KEYS = [f"key-{number}" for number in range(600)]


@attrs.define
class Shelf:
    table: Table[str, Log[int] | None] = attrs.Factory(Table)
    log: Log[int] = attrs.Factory(Log)


@attrs.define
class PlainShelf:
    table: dict[str, Any]
    log: list[Any]


class Reader:
    @query
    def shelf(self) -> Any:
        return self.scratchpad


class Librarian(Reader, Actor[Shelf]):
    @handler
    async def add(self, keys: list[str], lines: int = 0) -> None:
        self.scratchpad.table.update((key, Log(range(lines)) or None) for key in keys)
        self.scratchpad.log.extend(range(lines))

    @handler
    async def replace(self, table: Table[str, Log[int] | None]) -> None:
        self.scratchpad.table = table


class PlainLibrarian(Reader, Actor[PlainShelf]):
    def __init__(self):
        self.scratchpad = PlainShelf({}, [])


async def reopened(store, actor=Librarian):
    async with open_system(store=store) as system:
        return await (await system.spawn(actor, name="a", durable=True)).ask(actor.shelf)


@pytest.mark.parametrize(("keys", "lines"), [(600, 1), (2, 300), (20, 20)])
@pytest.mark.parametrize("actor", [Librarian, PlainLibrarian])
async def test_collections_inside_collections_are_loaded_whole(keys, lines, actor):
    async with open_system(store=(store := MemoryStore())) as system:
        librarian = await system.spawn(Librarian, name="a", durable=True)
        await librarian.ask(Librarian.add, KEYS[:keys], lines)
    shelf = await reopened(store, actor)
    assert list(shelf.table.items()) == [(key, list(range(lines))) for key in KEYS[:keys]]
    assert shelf.log == list(range(lines))


async def test_a_key_that_takes_the_position_of_another_is_stored():
    async with open_system(store=(store := MemoryStore())) as system:
        librarian = await system.spawn(Librarian, name="a", durable=True)
        await librarian.ask(Librarian.add, KEYS[:100])
        branch = (await librarian.ask(Librarian.shelf)).table
        branch["second"] = None
        await librarian.ask(Librarian.add, ["first"])
        await librarian.ask(Librarian.replace, branch)
    assert list((await reopened(store)).table) == [*KEYS[:100], "second"]


@attrs.define
class Room:
    lines: Log[int]
    constructed: ClassVar[int] = 0

    def __attrs_post_init__(self):
        Room.constructed += 1


@attrs.define
class Hotel:
    by_name: dict[str, Room]
    in_order: list[Room]


def new_hotel(rooms):
    by_name = {key: Room(Log(range(70))) for key in KEYS[:rooms]}
    return Hotel(by_name, [Room(Log(range(70 + number))) for number in range(rooms)])


async def test_loading_does_not_start_again_for_each_log_in_a_plain_container():
    class Manager(Reader, Actor[Hotel]):
        def __init__(self):
            self.scratchpad = Hotel({}, [])

        @handler
        async def build(self) -> None:
            self.scratchpad = new_hotel(30)

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(Manager, name="a", durable=True)).ask(Manager.build)
    expected, Room.constructed = new_hotel(30), 0
    assert await reopened(store, Manager) == expected
    assert Room.constructed < 300


async def test_the_encoder_of_a_record_is_generated_once_for_a_whole_list(monkeypatch):
    @attrs.define
    class Book:
        pages: int

    class Buyer(Actor):
        @handler
        async def buy(self, books: list[Book]) -> int:
            return len(books)

    sources, real_compile = [], compile

    def spy(source, *args, **kwargs):
        sources.append(source)
        return real_compile(source, *args, **kwargs)

    async with open_system(store=MemoryStore()) as system:
        buyer = await system.spawn(Buyer, name="a", durable=True)
        monkeypatch.setattr("builtins.compile", spy)
        assert await buyer.ask(Buyer.buy, [*map(Book, range(200))]) == 200
    assert 0 < sum("value.pages" in str(source) for source in sources) < 5
