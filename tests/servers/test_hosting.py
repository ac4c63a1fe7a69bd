"""PostgreSQL and NATS as hosting services set them up."""

import ssl
import subprocess
from contextlib import AsyncExitStack
from functools import partial

import anyio
import pytest

from actorkit import PostgresStore, StoreError, gather, open_system
from actorkit.cluster import Cluster, ClusterError
from daemons import PASSWORD, Nats, PgBouncer, Postgres
from nats_credentials import write_credentials
from nodes import Member, cluster_of
from remembering import Topics, anns, texts
from stored import Clerk, clerk, deploy
from traced import beside, report

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

TABLES = "SELECT DISTINCT schemaname FROM pg_tables WHERE tablename IN ('records', 'vectors')"


async def add_one(store):
    async with deploy(store) as (_, ref):
        return await ref.ask(Clerk.add, 1)


@pytest.mark.parametrize("ignored", ["extra_float_digits", "search_path"])
async def test_pgbouncer_in_session_mode(postgres, url, ignored):
    with PgBouncer(postgres, pool_mode="session", ignore_startup_parameters=ignored) as pooler:
        pooled = pooler.url_for(url)
        assert [await add_one(pooled) for _ in range(3)] == [1, 2, 3]
        async with open_system(store=pooled) as system:
            refs = [await clerk(system, name=f"clerk-{number}") for number in range(10)]
            asks = [partial(it.options(message_id="a").ask, Clerk.add, 1) for it in refs]
            assert list(await gather(*asks)) == [1] * 10
            with pytest.raises(StoreError, match="already open"):
                await add_one(pooled)
        async with anns(pooled, embedder=Topics()) as memory:
            await memory.remember("my cat")
            assert texts(await memory.search("kitten")) == ["my cat"]
        assert (await beside(report, "runs", pooled))["runs"]
    assert postgres.sql(url, TABLES) == ["actorkit"]


async def test_a_cluster_outlives_a_restart_of_pgbouncer(postgres, url, nats):
    with PgBouncer(postgres, pool_mode="session") as pooler:
        async with cluster_of("ab", pooler.url_for(url), nats) as cluster:
            ref = cluster.systems["a"].lookup(Member, await cluster.member_on("b"))
            assert await ref.ask(Member.add, 1) == 1
            await beside(pooler.restart, 0.1)
            assert await ref.ask(Member.add, 1) == 2


@pytest.mark.parametrize("mode", ["transaction", "statement"])
@pytest.mark.parametrize(("round_robin", "idle_servers"), [(0, 0), (0, 3), (1, 2), (1, 3)])
async def test_a_pooler_that_shares_connections_is_refused(
    postgres, url, mode, round_robin, idle_servers
):
    with PgBouncer(postgres, pool_mode=mode, server_round_robin=round_robin) as pooler:
        pooled = pooler.url_for(url)
        async with anyio.create_task_group() as tasks:
            for _ in range(idle_servers):
                tasks.start_soon(beside, postgres.sql, pooled, "SELECT pg_sleep(0.2)")
        for _ in range(3):
            with pytest.raises(StoreError, match=r"transaction or statement mode.*session mode"):
                await add_one(pooled)
        # The pooler's other clients must not inherit anything.
        assert postgres.sql(pooled, "SHOW search_path") == ['"$user", public']
        assert postgres.sql(pooled, "SELECT count(*) FROM pg_prepared_statements") == ["0"]
    assert postgres.sql(url, TABLES) == []


async def test_a_pool_of_one_connection_is_refused(postgres, url):
    with PgBouncer(postgres, pool_mode="session", default_pool_size=1) as pooler:
        with pytest.raises(StoreError, match="raise the pool's size"):
            await add_one(PostgresStore(pooler.url_for(url), timeout=1))


@pytest.mark.parametrize("schema", ["extensions", '"Odd Name"'])
async def test_pgvector_in_another_schema_with_an_ordinary_role(postgres, url, schema):
    role = database = url.rpartition("/")[2]
    postgres.sql(
        url,
        f"CREATE SCHEMA {schema}; CREATE EXTENSION vector SCHEMA {schema};"
        f" CREATE ROLE {role} LOGIN PASSWORD '{PASSWORD}';"
        f" GRANT USAGE ON SCHEMA {schema} TO {role}; GRANT CREATE ON DATABASE {database} TO {role}",
    )
    async with anns(url.replace("app:", f"{role}:"), embedder=Topics()) as memory:
        await memory.remember_all(["my cat", "my car"])
        assert texts(await memory.search("kitten")) == ["my cat"]


async def test_the_urls_of_other_libraries(url):
    rest = url.removeprefix("postgresql")
    urls = [f"{scheme}{rest}" for scheme in ("postgresql+asyncpg", "postgres+psycopg2", "postgres")]
    urls += [f"{url}?ssl=prefer&prepared_statement_cache_size=0&connect_timeout=15"]
    urls += [f"{url}?channel_binding={value}" for value in ("prefer", "disable")]
    assert [await add_one(each) for each in urls] == [1, 2, 3, 4, 5, 6]
    assert (await beside(report, "runs", urls[0]))["runs"]


@pytest.mark.parametrize(
    ("query", "words"),
    [
        ("ssl=require", "rejected SSL"),
        ("channel_binding=require", "rejected SSL"),
        ("channel_binding=require&sslmode=disable", "does not support channel binding"),
        ("channel_binding=yes", "must be require, prefer or disable"),
        ("ssl=require&sslmode=disable", "both ssl and sslmode"),
    ],
)
async def test_a_url_that_demands_tls_never_connects_without_it(url, query, words):
    with pytest.raises(StoreError, match=words) as caught:
        await add_one(f"{url}?{query}")
    assert PASSWORD not in str(caught.value)


@pytest.fixture(scope="module")
def with_tls(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    key, certificate = folder / "key.pem", folder / "certificate.pem"
    words = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=tests"]
    words += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(words, check=True, capture_output=True)
    postgres = Postgres("-c", "ssl=on")
    postgres.give({"server.key": key, "server.crt": certificate})
    with postgres:
        yield postgres, certificate


async def test_required_channel_binding_verifies_the_server(with_tls, monkeypatch):
    postgres, certificate = with_tls
    unverified = f"{postgres.new_database()}?sslmode=require"
    url = f"{unverified}&channel_binding=require"
    assert await add_one(unverified) == 1
    with pytest.raises(StoreError, match=r"CERTIFICATE_VERIFY_FAILED.*add sslrootcert"):
        await add_one(url)
    assert await add_one(f"{url}&sslrootcert={certificate}") == 2
    with pytest.raises(StoreError, match="Hostname mismatch"):
        await add_one(f"{url.replace('127.0.0.1', 'localhost')}&sslrootcert={certificate}")

    context = ssl.create_default_context(cafile=certificate)
    assert await add_one(PostgresStore(url, ssl=context)) == 3
    context.check_hostname = False
    with pytest.raises(StoreError, match="these TLS settings turn off"):
        await add_one(PostgresStore(url, ssl=context))

    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))  # As if a public authority had signed it.
    assert await add_one(url) == 4


async def test_nodes_join_with_a_nats_credentials_file(url, tmp_path):
    configuration, credentials = write_credentials(tmp_path)
    with Nats("--config", configuration, with_password=False) as nats:
        async with AsyncExitStack() as stack:
            for name, file in (("a", credentials), ("b", str(credentials))):
                cluster = Cluster(nats.url, user_credentials=file)
                system = await stack.enter_async_context(open_system(store=url, cluster=cluster))
                ref = await system.spawn(partial(Member, name), name="one", durable=True)
            assert await ref.ask(Member.where) == ("a", "")


async def test_wrong_nats_credentials_give_a_clear_error(url, tmp_path, caplog):
    configuration, _ = write_credentials(tmp_path)
    _, foreign = write_credentials(tmp_path / "foreign")
    seed = foreign.read_text().splitlines()[5]
    (seed_only := tmp_path / "seed").write_text(seed)
    with Nats("--config", configuration, with_password=False) as nats:
        for credentials, words in (
            (foreign, "Authorization"),
            (seed_only, "must be a .creds file"),
            (tmp_path / "missing", "No such file"),
            (foreign.read_text(), "cannot be read"),
        ):
            cluster = Cluster(nats.url, user_credentials=credentials)
            with pytest.raises(ClusterError, match=words) as caught:
                async with open_system(store=url, cluster=cluster):
                    pass
            assert seed not in f"{caught.value} {caplog.text}"
