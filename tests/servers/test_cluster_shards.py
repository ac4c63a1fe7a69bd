"""The number of a family's shards, and what placement and the outbox cost, on real servers."""

from collections import Counter
from functools import partial

import anyio
import pytest

from actorkit import PostgresStore, StoreError, gather, handler, open_system
from actorkit.cluster import nodes, owner_of
from actorkit.cluster.outbox import Outbox
from actorkit.store import kinds
from actorkit.store.postgres_session import PostgresSession
from cast import outcome
from nodes import Member, cluster_of, go
from stored import until
from traced import beside, report

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


def with_users(**shards_by_node):
    async def setup(system, name):
        if name in shards_by_node:
            await system.family(partial(Member, name), name="users", shards=shards_by_node[name])

    return setup


async def shards_by_owner(url):
    async with PostgresStore(url)._read() as reader:
        records = await reader.read(kinds.CLUSTER, [kinds.UNIT], "users//", "users//~")
    return Counter(kinds.parse(it)["node"] for it in records)


async def spread(url, shards, node_count):
    """Wait until all the shards have an owner, and every node has at least 0.7 of its share."""

    async def is_spread():
        counts = await shards_by_owner(url)
        is_even = len(counts) == node_count and min(counts.values()) >= 0.7 * shards / node_count
        return is_even and counts.total() == shards

    await until(is_spread)


async def test_every_node_and_process_agrees_on_the_shards(url, nats):
    # The node b leaves the number out, and c does not even declare the family.
    async with cluster_of("abc", url, nats, with_users(a=1000, b=None)) as cluster:
        await spread(url, 1000, 2)
        a, b, c = cluster.systems.values()
        paths = [f"users/{key}" for key in range(16)]
        for path in paths:
            for number, system in enumerate((a, b, c), 1):
                await system.lookup(Member, path).tell(Member.add, 1)
                assert await system.lookup(Member, path).ask(Member.add, 0) == number
        names = {it.name: key for key in "ab" for it in nodes(cluster.systems[key]) if it.is_self}
        refs = [c.lookup(Member, path) for path in paths]

        async def runs_on_its_owner(ref):
            return (await ref.ask(Member.where))[0] == names.get(await owner_of(ref))

        for ref in refs:
            await until(partial(runs_on_its_owner, ref))
        await PostgresStore(url).signal(paths[0], go, "from outside")
        assert await refs[0].ask(Member.wait) == "from outside"
        await c.purge(paths[1])
        await refs[2].stop()
        await c.erase(paths[2])
        await cluster.leave("a")
        await spread(url, 1000, 1)
        assert [await ref.ask(Member.total) for ref in refs] == [3, 0, 0, *[3] * 13]


async def test_of_nodes_that_create_a_family_at_once_one_decides(url, nats):
    async with cluster_of("abc", url, nats) as cluster:
        factory, wanted = partial(Member, "any"), (200, 300, 400)
        outcomes = await gather(
            *(
                partial(outcome, system.family(factory, name="users", shards=shards))
                for system, shards in zip(cluster.systems.values(), wanted, strict=True)
            )
        )
        errors = [it for it in outcomes if isinstance(it, ValueError)]
        [winner] = [n for n, it in zip(wanted, outcomes, strict=True) if it not in errors]
        assert all(f"stored with shards={winner}" in str(it) for it in errors)
        for system, it in zip(cluster.systems.values(), outcomes, strict=True):
            if it in errors:
                await system.family(factory, name="users")
        await spread(url, winner, 3)


async def test_the_number_survives_a_migration_from_sqlite(url, nats, tmp_path):
    async with open_system(store=(file := tmp_path / "agents.db")) as system:
        await with_users(a=5)(system, "a")
        await system.lookup(Member, "users/ann").ask(Member.add, 7)
    await beside(report, "migrate", file, url)
    async with open_system(store=url, cluster=nats.url) as system:
        await with_users(a=None)(system, "a")
        assert await system.lookup(Member, "users/ann").ask(Member.total) == 7
        assert (await shards_by_owner(url)).total() == 5


async def test_a_family_that_has_only_a_tell_on_its_way_keeps_64(postgres, url, nats):
    async with open_system(store=url, cluster=nats.url) as system:
        # An older version stored no number. For that version, users/ann is in this shard.
        message = '{"handler": "add", "arguments": {"amount": 7}}'
        values = f"'/post', 'users//37', 'users/ann' || chr(1) || '0', '{message}', 0"
        postgres.sql(url, f"INSERT INTO actorkit.records VALUES ({values})")
        with pytest.raises(ValueError, match="stored with shards=64"):
            await with_users(a=256)(system, "a")
        await with_users(a=None)(system, "a")
        assert await system.lookup(Member, "users/ann").ask(Member.add, 0) == 7


async def test_an_older_node_keeps_a_newer_one_out(postgres, url, nats):
    async with open_system(store=url):
        pass
    postgres.sql(url, "COMMENT ON SCHEMA actorkit IS 'actorkit format 3'")
    async with PostgresStore(url)._visit() as older_node:
        assert await older_node.link.lock(shared=True)
        with pytest.raises(StoreError, match=r"format 3.*stop all the older nodes"):
            async with open_system(store=url, cluster=nats.url):
                pass


async def test_a_node_that_disagrees_takes_no_shard(postgres, url, nats, caplog):
    async with cluster_of("a", url, nats, with_users(a=100, b=200)) as cluster:
        postgres.sql(url, "DELETE FROM actorkit.records WHERE kind = 'shards'")
        await cluster.join("b")
        assert "disagree about the number of shards of users" in caplog.text
        assert list((await shards_by_owner(url)).values()) == [100]
        await cluster.leave("a")
        await spread(url, 200, 1)


@pytest.fixture
def reads(monkeypatch):
    """The owner and the kinds of each read of the store."""
    log, read = [], PostgresSession.read

    async def logged(self, owner, wanted, *args, **options):
        log.append((owner, wanted))
        return await read(self, owner, wanted, *args, **options)

    monkeypatch.setattr(PostgresSession, "read", logged)
    return log


async def test_an_idle_node_reads_nothing_for_each_shard(url, nats, reads):
    async def has_read_three_times():
        return len(reads) >= 3

    async with open_system(store=url, cluster=nats.url) as system:
        await with_users(a=4096)(system, "a")
        assert (await shards_by_owner(url)).total() == 4096
        for _ in range(2):  # At first, the node reads what it has just changed.
            reads.clear()
            await until(has_read_three_times)
        assert not any(owner == kinds.POST or kinds.UNIT in wanted for owner, wanted in reads)


async def test_a_remote_ask_reads_the_outbox_only_after_a_tell(url, nats, reads):
    async def asks_skip_the_outbox():
        reads.clear()
        await gather(*[partial(ref.ask, Member.add, 0)] * 5)
        return all(owner != kinds.POST for owner, _ in reads)

    async with cluster_of("ab", url, nats) as cluster:
        ref = cluster.systems["a"].lookup(Member, await cluster.member_on("b"))
        await ref.tell(Member.add, 1)
        assert await ref.ask(Member.add, 0) == 1
        await until(asks_skip_the_outbox)


class Relay(Member):
    @handler
    async def tell_one(self) -> str:
        await self.system.lookup(Member, "users/ann").tell(Member.add, 1)
        return self.node

    @handler
    async def ask_total(self) -> tuple[str, int]:
        return self.node, await self.system.lookup(Member, "users/ann").ask(Member.add, 0)


@pytest.mark.parametrize("asks_from", ["b", "c"])
async def test_an_ask_does_not_overtake_a_stored_tell(url, nats, monkeypatch, asks_from):
    async def setup(system, name):
        if name == "a":
            await system.family(partial(Member, name), name="users")
        else:
            await system.spawn(partial(Relay, name), name="relay", durable=True)

    # As if the notification were lost, and the receiver's scans were too slow.
    monkeypatch.setattr(Outbox, "deliver_soon", lambda *args: None)
    async with cluster_of("abc", url, nats, setup) as cluster:
        relay = cluster.systems["c"].lookup(Relay, "relay")
        assert await relay.ask(Relay.tell_one) == "b"
        if asks_from == "c":
            await cluster.leave("b")
        await anyio.sleep(0.6)  # The sender's node scans the outbox meanwhile.
        assert await relay.ask(Relay.ask_total) == (asks_from, 1)
