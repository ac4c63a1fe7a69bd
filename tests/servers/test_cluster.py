"""Several nodes in one process, on real servers."""

import json
import socket
import ssl
from collections import Counter
from functools import partial
from itertools import pairwise

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Breaker,
    BreakerOpen,
    DataError,
    Deadlock,
    Interrupted,
    MemoryStore,
    Pool,
    PostgresStore,
    RateLimit,
    Semaphore,
    StoreError,
    StreamRestarted,
    Topic,
    gather,
    handler,
    open_system,
    tool,
)
from actorkit.agents import Agent, Delta, ScriptedModel
from actorkit.cluster import Cluster, ClusterError, nodes, owner_of
from actorkit.schedule import Every, Firing, start_job
from cast import outcome
from daemons import PASSWORD, Nats, Postgres
from nodes import Declined, Member, cluster_of, go
from ports import free_port
from stored import until
from traced import beside, report

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


async def total_is(ref, total):
    async def is_so():
        return await ref.ask(Member.total) == total

    await until(is_so)


async def test_any_node_reaches_any_member(url, nats):
    async with cluster_of("ab", url, nats) as cluster:
        a, b = cluster.systems.values()
        ref = a.lookup(Member, await cluster.member_on("b"))
        assert await owner_of(ref) == next(it.name for it in nodes(b) if it.is_self)
        assert [it.state for it in nodes(a)] == ["alive"] * 2
        for _ in range(5):
            await ref.tell(Member.add, 1)
        await ref.options(message_id="once").tell(Member.add, 10)
        assert await ref.options(message_id="once").ask(Member.add, 10) == 15
        assert await ref.ask(Member.total) == 15
        assert await ref.ask(Member.where, "x" * 2_000_000) == ("b", "x" * 2_000_000)
        async with ref.stream(Member.count, 3) as chunks:
            assert [each async for each in chunks] == [0, 1, 2]
        with pytest.raises(Declined, match="not -1"):
            await ref.ask(Member.add, -1)
        with pytest.raises(ActorCrashed, match="no such thing") as caught:
            await ref.ask(Member.crash)
        assert isinstance(caught.value.__cause__, LookupError)
        with pytest.raises(DataError):
            await ref.ask(Member.add, "one")
        await ref.signal(go, "early")
        assert await ref.ask(Member.wait) == "early"
        waited, _ = await gather(
            lambda: outcome(ref.ask(Member.wait)), partial(until, ref.interrupt)
        )
        assert isinstance(waited, Interrupted)
        await ref.options(delay=0.2).tell(Member.add, 1)
        await total_is(ref, 16)
        await ref.stop()
        await a.erase(ref.path)
        assert await ref.ask(Member.total) == 0


async def test_an_agent_streams_from_another_node(url, nats):
    async def setup(system, name):
        await system.spawn(
            partial(Agent, ScriptedModel([f"from {name}"])), name="ann", durable=True
        )

    async with cluster_of("ab", url, nats, setup) as cluster:
        async with (
            cluster.systems["b"].lookup(Agent, "ann").stream(Agent.run_stream, "hi") as updates
        ):
            *others, result = [each async for each in updates]
        assert (
            "".join(it.text for it in others if isinstance(it, Delta)) == result.output == "from a"
        )
        await cluster.leave("a")
    spans = (await beside(report, "trace", url, result.run))["spans"]
    assert [it["kind"] for it in spans[:2]] == ["turn", "model"]


async def test_a_stream_starts_again_when_its_actor_moves(url, nats):
    async def first_node(*, task_status):
        # Without a drain, it does not wait for the stream's turn to end.
        async with open_system(store=url, cluster=nats.url, drain=0) as system:
            await system.spawn(partial(Member, "a"), name="one", durable=True)
            task_status.started()
            await must_leave.wait()
        has_left.set()

    must_leave, has_left = anyio.Event(), anyio.Event()
    async with anyio.create_task_group() as tasks:
        await tasks.start(first_node)
        async with open_system(store=url, cluster=nats.url) as system:
            ref = await system.spawn(partial(Member, "b"), name="one", durable=True)
            async with ref.stream(Member.count, 3) as chunks:
                assert await anext(chunks) == 0
                must_leave.set()
                await has_left.wait()
                with pytest.raises(StreamRestarted):
                    await anext(chunks)
                assert [each async for each in chunks] == [0, 1, 2]
                assert chunks.restarted


async def test_nodes_join_and_leave_under_load_and_nothing_is_lost_or_repeated(url, nats):
    async def client(key):
        ref = first.lookup(Member, f"members/{key}")
        while not is_over:
            await ref.tell(Member.add, 1)
            counts[key] += 2
            assert await ref.ask(Member.add, 1, 0.01) == counts[key]

    counts, is_over = Counter(), False
    async with cluster_of("a", url, nats) as cluster, anyio.create_task_group() as tasks:
        first = cluster.systems["a"]
        for key in range(12):
            tasks.start_soon(client, key)
        for step, name in ((cluster.join, "b"), (cluster.join, "c"), (cluster.leave, "b")):
            await step(name)
            await cluster.come_to_rest()
        is_over = True
        assert first.dead_letters == []


async def test_a_durable_actor_runs_on_one_node_moves_and_stops_for_all(url, nats):
    async def setup(system, name):
        await system.spawn(partial(Member, name), name="one", durable=True)

    async with cluster_of("abc", url, nats, setup) as cluster:
        ref = cluster.systems["c"].lookup(Member, "one")
        assert (await ref.ask(Member.add, 1), await ref.ask(Member.where)) == (1, ("a", ""))
        slow, _ = await gather(partial(ref.ask, Member.add, 1, 1.5), partial(cluster.leave, "a"))
        assert (slow, await ref.ask(Member.total)) == (2, 2)
        await ref.stop()
        with pytest.raises(ActorStopped):
            await ref.tell(Member.add, 1)
        await setup(cluster.systems["b"], "b")
        assert await cluster.systems["b"].lookup(Member, "one").ask(Member.total) == 2


async def test_a_tell_arrives_while_nats_is_down_and_an_ask_when_it_is_back(url, caplog):
    with Nats() as nats:
        async with cluster_of("ab", url, nats) as cluster:
            path = await cluster.member_on("b")
            far, near = (each.lookup(Member, path) for each in cluster.systems.values())
            nats.stop()
            await far.tell(Member.add, 1)
            await total_is(near, 1)
            assert (await gather(partial(far.ask, Member.add, 1), partial(beside, nats.start)))[
                0
            ] == 2
    assert ("is unreachable" in caplog.text, PASSWORD in caplog.text) == (True, False)


async def test_a_cycle_across_nodes_is_a_deadlock_and_a_long_wait_is_not(url, nats):
    async with cluster_of("ab", url, nats) as cluster:
        paths = await cluster.member_on("a"), await cluster.member_on("b")
        one, other = (cluster.systems["a"].lookup(Member, path) for path in paths)
        with pytest.raises(Deadlock) as caught:
            await one.ask(Member.pass_on, [other.path, one.path])
        assert (set(caught.value.cycle), "nodes.py:" in str(caught.value)) == (set(paths), True)
        asks = [
            partial(it.ask, Member.pass_on, [to.path], 0.1)
            for it, to in ((one, other), (other, one))
        ]
        ends = await gather(*(lambda ask=ask: outcome(ask()) for ask in asks))
        assert sorted(type(each).__name__ for each in ends) == ["Deadlock", "int"]
        assert await one.ask(Member.total) + await other.ask(Member.total) == 1

        async def approve_late():
            await anyio.sleep(2.5)
            await other.signal(go, "yes")

        assert (await gather(partial(one.ask, Member.wait_with, other.path), approve_late))[
            0
        ] == "yes"


async def test_a_pool_spans_the_nodes(url, nats):
    async def setup(system, name):
        if name != "c":
            await Pool(partial(Member, name), workers=2).start(system, name="pool")

    async with cluster_of("abc", url, nats, setup) as cluster:
        pool = cluster.systems["c"].lookup(Member, "pool")
        assert {(await pool.ask(Member.where))[0] for _ in range(40)} == {"a", "b"}
        await pool.tell(Member.add, 1)
        with pytest.raises(Declined):
            await pool.ask(Member.add, -1)
        async with pool.stream(Member.count, 3) as chunks:
            assert [each async for each in chunks] == [0, 1, 2]
        for _ in range(8):  # Each would keep a worker, if it were not withdrawn.
            with anyio.move_on_after(0.05):
                await pool.ask(Member.add, 1, 1000)
        await cluster.leave("a")
        assert {(await pool.ask(Member.where))[0] for _ in range(10)} == {"b"}


async def test_a_topic_reaches_each_subscriber_once(url, nats):
    topics, plain = {}, {}

    async def setup(system, name):
        topics[name], plain[name] = (
            Topic(int, name="amounts"),
            await system.spawn(partial(Member, name)),
        )
        topics[name].subscribe(plain[name], Member.add)
        topics[name].subscribe(system.lookup(Member, "members/by all"), Member.add)
        if name != "a":
            topics[name].subscribe(system.lookup(Member, "members/by some"), Member.add)
        if name == "a":
            topics["publisher"] = await system.spawn(Publisher)

    class Publisher(Actor):
        @handler
        async def publish(self, amount: int) -> None:
            await topics["a"].publish(amount)

    async with cluster_of("abc", url, nats, setup) as cluster:
        for amount in (1, 10, 100):
            await topics["publisher"].ask(Publisher.publish, amount)
        members = [
            cluster.systems["a"].lookup(Member, f"members/by {it}") for it in ("all", "some")
        ]
        for ref in (*plain.values(), *members):
            await total_is(ref, 111)
        assert [await ref.ask(Member.add, 0) for ref in members] == [111, 111]


class Caller(Actor):
    def __init__(self, work):
        self.work = work

    @handler(raises=Exception)
    async def call(self):
        return await self.work()


async def callers(cluster, make):
    """Each node has guards of its own, as a process would."""
    return [await system.spawn(partial(Caller, make())) for system in cluster.systems.values()]


async def test_a_semaphore_and_a_rate_limit_hold_for_the_cluster(url, nats):
    lent, most, starts = set(), [0], []

    def make():
        keys = Semaphore.of(["key-1", "key-2"], name="keys")

        @tool(guards=[RateLimit(10, per=0.5, name="api"), keys])
        async def use():
            assert keys.current not in lent
            lent.add(keys.current)
            starts.append(anyio.current_time())
            most[0] = max(most[0], len(lent))
            await anyio.sleep(0.03)
            lent.remove(keys.current)

        return partial(gather, *[use] * 8)

    async with cluster_of("abc", url, nats) as cluster:
        await gather(*(partial(ref.ask, Caller.call) for ref in await callers(cluster, make)))
    assert (len(starts), most) == (24, [2])
    assert min(late - early for early, late in zip(starts, starts[10:], strict=False)) >= 0.5


async def test_a_breaker_counts_opens_and_closes_for_the_cluster(url, nats):
    calls, is_down = [], True

    def make():
        @tool(guards=[Breaker(failures=2, cooldown=0.5, name="api")])
        async def use():
            calls.append(anyio.current_time())
            await anyio.sleep(0.1)
            if is_down:
                raise ConnectionError

        return use

    async with cluster_of("abc", url, nats) as cluster:
        refs = await callers(cluster, make)
        ends = [type(await outcome(ref.ask(Caller.call))) for ref in refs]
        assert ends == [ConnectionError, ConnectionError, BreakerOpen]
        is_down = False
        await anyio.sleep(0.6)
        await gather(*(lambda ref=ref: outcome(ref.ask(Caller.call)) for ref in refs))
        assert len(calls) == 3
        assert [await ref.ask(Caller.call) for ref in refs] == [None] * 3


async def test_owner_of_has_no_effect_wherever_it_is_cancelled(url, nats):
    async def cancel_after(steps, scope):
        for _ in range(steps):
            await anyio.lowlevel.checkpoint()
        scope.cancel()

    async with cluster_of("a", url, nats) as cluster:
        ref = cluster.systems["a"].lookup(Member, await cluster.member_on("a"))
        owner = await owner_of(ref)
        for steps in range(30):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(cancel_after, steps, tasks.cancel_scope)
                await owner_of(ref)
            assert await owner_of(ref) == owner is not None


async def test_a_job_fires_each_slot_once_and_moves_with_its_node(url, nats):
    fired = []

    class Poster(Actor):
        def __init__(self, node):
            self.node = node

        @handler
        async def post(self, firing: Firing) -> None:
            fired.append((self.node, firing.slot))

    async def setup(system, name):
        poster = await system.spawn(partial(Poster, name), name="poster")
        await start_job(system, Every(0.2), poster, Poster.post, name="job", verify=None)

    async def has_fired(name):
        return sum(node == name for node, _ in fired) >= 3

    async def is_shown_on(name):
        own = next(it.name for it in nodes(cluster.systems[name]) if it.is_self)
        rows = (await beside(report, "tree", url))["nodes"]
        return [it.get("node") for it in rows if it["path"] == "job"] == [own]

    async with cluster_of("ab", url, nats, setup) as cluster:
        await until(partial(has_fired, "a"))
        assert {node for node, _ in fired} == {"a"}
        await until(partial(is_shown_on, "a"))
        await cluster.leave("a")
        await until(partial(has_fired, "b"))
        await until(partial(is_shown_on, "b"))
    assert all(earlier < later for (_, earlier), (_, later) in pairwise(fired))


async def test_what_is_malformed_oversized_or_undeclared_becomes_a_dead_letter(postgres, url, nats):
    async with cluster_of("a", url, nats) as cluster:
        system = cluster.systems["a"]
        await system.spawn(partial(Member, "a"), name="plain")
        [opening] = postgres.sql(url, "SELECT data FROM actorkit.records WHERE key = 'opening'")
        subject = f"actorkit.{json.loads(opening)['id']}.node.{nodes(system)[0].name}"

        def ask(number, path, name, **arguments):
            message = {"handler": name, "arguments": arguments}
            return json.dumps(
                {"verb": "ask", "from": "x", "call": f"{number}", "path": path, "message": message}
            )

        bad = ["{not json", "[]", json.dumps("x" * 300_000), ask(1, "members/m", "undeclared")]
        bad += [ask(4, "members/m", "total").replace('"x"', f'"{"x" * 5000}"')]
        bad += [ask(2, "members/m", "add", amount="1"), ask(3, "plain", "add", amount=1)]
        with socket.create_connection(("127.0.0.1", nats.port)) as server:
            lines = [f"CONNECT {json.dumps({'user': 'node', 'pass': PASSWORD, 'verbose': False})}"]
            lines += [f"PUB {subject} {len(each)}\r\n{each}" for each in bad]
            server.sendall("".join(f"{line}\r\n" for line in lines).encode())

            async def are_all_there():
                return len(system.dead_letters) == len(bad)

            await until(are_all_there)
        assert [
            await system.lookup(Member, it).ask(Member.total) for it in ("members/m", "plain")
        ] == [0, 0]
    assert len((await beside(report, "dead-letters", url))["letters"]) == len(bad)


async def test_clear_errors_at_the_start(url, nats, caplog):
    down = f"nats://node:{PASSWORD}@127.0.0.1:{free_port()}"
    for servers, words in (
        (down, "ConnectionRefused"),
        (nats.url.replace("node:", "node:x"), "Authorization"),
    ):
        with pytest.raises(
            ClusterError, match=f"NATS at 127.0.0.1:.* cannot be reached.*{words}"
        ) as caught:
            async with open_system(store=url, cluster=servers):
                pass
        assert PASSWORD not in f"{caught.value} {caplog.text}"
    with pytest.raises(ValueError, match="PostgreSQL"):
        async with open_system(store=MemoryStore(), cluster=nats.url):
            pass


async def test_a_full_mailbox_or_a_bad_tell_holds_up_no_signal_or_query(url, nats):
    async def setup(system, name):
        await system.spawn(partial(Member, name), name="one", durable=True, capacity=2)

    async with cluster_of("ab", url, nats, setup) as cluster:
        ref = cluster.systems["b"].lookup(Member, "one")
        await ref.options(message_id="used").ask(Member.add, 0)
        await ref.options(message_id="used").tell(Member.where)
        await ref.tell(Member.wait)
        for _ in range(5):
            await ref.tell(Member.add, 1)
        assert await ref.ask(Member.total) == 0
        await ref.signal(go, "now")
        assert await ref.ask(Member.add, 0) == 5
        assert [it.handler for it in cluster.systems["a"].dead_letters] == ["where"]


async def test_a_node_that_joins_or_leaves_cuts_off_no_turn(url, nats):
    @tool(on_unknown="fail")
    async def charge() -> None:
        await anyio.sleep(1.5)

    class Payer(Actor):
        @handler
        async def pay(self) -> None:
            await charge()
            await self.ref.tell(Payer.note)

        @handler
        async def note(self) -> None:
            pass

    async def setup(system, name):
        await system.family(Payer, name="payers")

    async def soon(step, name):
        await anyio.sleep(0.3)
        await step(name)

    async with cluster_of("a", url, nats, setup) as cluster:
        refs = [cluster.systems["a"].lookup(Payer, f"payers/{key}") for key in range(10)]
        for step in (cluster.join, cluster.leave):
            await gather(partial(soon, step, "b"), *(partial(it.ask, Payer.pay) for it in refs))
            await anyio.sleep(0.5)
        assert cluster.systems["a"].dead_letters == []


async def test_a_key_that_is_free_is_lent_though_another_node_has_the_first(url, nats):
    lent = set()

    def make():
        keys = Semaphore.of(["key-1", "key-2"], each=RateLimit(9, per=1, name="each"), name="keys")

        async def use():
            async with keys as key:
                lent.add(key)
                await until(have_both)

        return use

    async def have_both():
        return len(lent) == 2

    async with cluster_of("ab", url, nats) as cluster:
        await gather(*(partial(ref.ask, Caller.call) for ref in await callers(cluster, make)))
    assert lent == {"key-1", "key-2"}


async def test_credentials_and_tls_reach_both_clients(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=localhost"]
    words += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    await anyio.run_process(words)
    trusting, doubting = (
        ssl.create_default_context(cafile=certificate),
        ssl.create_default_context(),
    )
    postgres = Postgres("-c", "ssl=on")
    postgres.give({"server.key": key, "server.crt": certificate})
    with postgres, Nats("--tls", "--tlscert", certificate, "--tlskey", key) as nats:
        url, servers = (
            f"postgresql://app@127.0.0.1:{postgres.port}/postgres",
            f"tls://127.0.0.1:{nats.port}",
        )

        def system_with(for_postgres, for_nats):
            cluster = Cluster(servers, tls=for_nats, user="node", password=PASSWORD)
            return open_system(
                store=PostgresStore(url, ssl=for_postgres, password=PASSWORD), cluster=cluster
            )

        async with system_with(trusting, trusting) as system:
            assert len(nodes(system)) == 1
        for contexts in ((doubting, trusting), (trusting, doubting)):
            with pytest.raises((StoreError, ClusterError), match="CERTIFICATE_VERIFY_FAILED"):
                async with system_with(*contexts):
                    pass
