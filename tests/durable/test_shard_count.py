"""The number of a family's shards is stored even without a cluster, which may come later."""

import pytest

from actorkit import Actor, MemoryStore, handler, open_system

pytestmark = pytest.mark.anyio


class Counter(Actor[int]):
    @handler
    async def add(self) -> int:
        self.scratchpad += 1
        return self.scratchpad


async def add_one(store, **options):
    async with open_system(store=store) as system:
        return await (await system.family(Counter, name="users", **options))["ann"].ask(Counter.add)


@pytest.mark.parametrize("shards", [0, -1, 4097, 2.0, "8", True])
async def test_an_invalid_number_is_refused_and_not_stored(shards):
    store = MemoryStore()
    with pytest.raises(ValueError, match="users: shards must be a whole number from 1 to 4,096"):
        await add_one(store, shards=shards)
    assert await add_one(store, shards=4096) == 1


async def test_another_number_is_refused_and_loses_nothing():
    store = MemoryStore()
    assert await add_one(store, shards=1) == 1
    with pytest.raises(ValueError, match=r"stored with shards=1, .* shards=64\. Leave out"):
        await add_one(store, shards=64)
    assert await add_one(store) == 2
    assert await add_one(store, shards=1) == 3


async def test_a_family_that_was_used_without_a_number_has_64():
    store = MemoryStore()
    assert await add_one(store) == 1
    with pytest.raises(ValueError, match="stored with shards=64"):
        await add_one(store, shards=256)
    assert await add_one(store, shards=64) == 2


async def test_the_number_is_erased_with_the_family_but_not_with_a_member():
    store = MemoryStore()
    await add_one(store, shards=8)
    async with open_system(store=store) as system:
        await system.purge("users/ann")
        with pytest.raises(ValueError, match="stored with shards=8"):
            await system.family(Counter, name="users", shards=16)
        await system.erase("users")
    assert await add_one(store, shards=16) == 1


async def test_a_family_whose_name_is_in_use_stores_no_number():
    store = MemoryStore()
    async with open_system(store=store) as system:
        await system.spawn(Counter, name="users")
        with pytest.raises(ValueError, match="users already exists"):
            await system.family(Counter, name="users", shards=8)
    assert await add_one(store, shards=16) == 1


async def test_a_family_can_be_erased_for_another_number_by_following_the_errors_advice():
    store = MemoryStore()
    await add_one(store, shards=8)
    async with open_system(store=store) as system:
        await system.family(Counter, name="users")
        with pytest.raises(ValueError, match="in a system that has not started the family"):
            await system.erase("users")
    async with open_system(store=store) as system:
        await system.erase("users")
    assert await add_one(store, shards=16) == 1


@pytest.mark.parametrize(("options", "shards"), [({}, 64), ({"shards": 8}, 8)])
async def test_a_family_shows_its_stored_number(options, shards):
    store = MemoryStore()
    for each_options in options, {}:
        async with open_system(store=store) as system:
            family = await system.family(Counter, name="users", **each_options)
            assert (family.shards, repr(family)) == (shards, f"<Family users shards={shards}>")
