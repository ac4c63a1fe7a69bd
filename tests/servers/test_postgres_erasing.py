"""After a purge, no row of any table in PostgreSQL holds the person, in a cluster too."""

import anyio
import pytest

from actorkit import PostgresStore, open_system
from actorkit.cluster import Cluster, nodes, owner_of
from actorkit.core.routes import router_of
from erasing_contract import *  # noqa: F403
from erasing_contract import (
    KEY,
    OTHER_KEY,
    OTHER_TEXT,
    SECRET,
    Person,
    Service,
    fill,
    found,
    go,
    is_gone,
    keys_of,
)
from nodes import Member, cluster_of
from stored import until
from traced import beside

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture
def store(url):
    return PostgresStore(url)


@pytest.fixture
def contents(postgres, url):
    def read():
        tables = postgres.sql(url, "SELECT tablename FROM pg_tables WHERE schemaname = 'actorkit'")
        query = " UNION ALL ".join(f"SELECT it::text FROM actorkit.{name} it" for name in tables)
        return "\n".join(postgres.sql(url, query)).encode()

    return read


@pytest.fixture
def families():
    return {}


@pytest.fixture
def setup(families):
    async def start(system, name):
        families[name] = await system.family(Person, name="users")
        await system.spawn(Service, name="service")

    return start


async def owner_and_other(cluster, path):
    first, second = cluster.systems.values()
    own_name = next(node.name for node in nodes(first) if node.is_self)
    is_first = await owner_of(first.lookup(Person, path)) == own_name
    return (first, second) if is_first else (second, first)


@pytest.mark.parametrize("is_remote", [False, True])
async def test_purge_reaches_every_node(url, nats, contents, setup, families, is_remote):
    path = f"users/{KEY}"
    async with cluster_of("ab", url, nats, setup) as cluster:
        await until(lambda: owner_of(families["a"][KEY]))
        owner, other = await owner_and_other(cluster, path)
        await families["a"][OTHER_KEY].ask(Person.write, OTHER_TEXT)
        await other.lookup(Person, path).ask(Person.write, SECRET * 30_000)  # Too large for NATS.
        await fill(owner, owner.lookup(Person, path), SECRET)
        # The other node has a dead letter in its memory, and spans that it has not yet written.
        service = other.lookup(Service, "service")
        await service.tell(Service.forward, path, SECRET)
        await other.lookup(Person, path).signal(go, SECRET)
        assert [await keys_of(it) for it in families.values()] == [[KEY, OTHER_KEY]] * 2

        async def is_forwarded():
            return any(node.path == path and node.queued for node in owner.tree().walk())

        await until(is_forwarded)
        await (other if is_remote else owner).purge(path)
        assert await service.ask(Service.work, "") == 1
        assert (owner.dead_letters, other.dead_letters) == ([], [])
        assert await keys_of(families["b"]) == [OTHER_KEY]
    assert is_gone(contents)
    assert found(contents, OTHER_TEXT)


async def test_purge_reaches_a_node_that_had_the_member_before(
    url, nats, contents, setup, families
):
    async with cluster_of("a", url, nats, setup) as cluster:
        refs = [families["a"][f"{KEY}{number}"] for number in range(12)]
        for ref in refs:
            await ref.tell(Person.fail, SECRET)
            await ref.ask(Person.write, SECRET)
        first, second = cluster.systems["a"], await cluster.join("b")

        async def some_have_moved():
            return len({await owner_of(ref) for ref in refs} - {None}) == 2

        await until(some_have_moved)
        assert len(first.dead_letters) == 12
        for ref in refs:
            await second.purge(ref.path)
        assert first.dead_letters == []
    assert is_gone(contents)


async def test_erase_removes_what_waits_in_the_post(url, nats, contents):
    def node():
        return open_system(store=url, cluster=Cluster(nats.url), trace=None, drain=0)

    async with node() as first, node() as second:
        family = await first.family(Person, name="users", capacity=1)

        async def is_known():
            return router_of(second._runtime).is_known(family[KEY].path)

        await until(is_known)
        for key, text in ((KEY, SECRET), (OTHER_KEY, OTHER_TEXT)):
            await family[key].tell(Person.wait, text)
            for _ in range(5):  # The mailbox takes one, and the others stay in the post.
                await second.lookup(Person, family[key].path).tell(Person.write, text)
        with pytest.raises(ValueError, match="users is running"):
            await second.erase("users")
        await second.purge(family[KEY].path)
        await anyio.sleep(0.6)  # The post is looked at four times a second.
        assert await beside(is_gone, contents)
    assert found(contents, "/post") == ["/post"]
    async with open_system(store=url, trace=None) as system:
        await system.erase("users")
    assert found(contents, "/post", OTHER_TEXT) == []


async def test_erase_refuses_what_runs_on_another_node(url, nats):
    async with cluster_of("ab", url, nats) as cluster:
        first, second = cluster.systems.values()
        team = await first.supervisor("team")
        ref = await team.spawn(lambda: Member("a"), name="writer", durable=True)
        await ref.ask(Member.add, 5)
        for path in ("team", "team/writer"):
            with pytest.raises(ValueError, match="team/writer is running"):
                await second.erase(path)
        await ref.stop()
        await first.erase("team")
        await team.spawn(lambda: Member("a"), name="writer", durable=True)
        assert await ref.ask(Member.add, 1) == 1
