"""Secrets in an agent's JSON text and in URLs stay out of the trace, its exports and the log."""

import json
from functools import partial

import anyio
import pytest
from hypothesis import given, strategies as st
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from actorkit import Actor, MemoryStore, handler, open_system, tool
from actorkit.agents import Agent, ContextPolicy, Reply, ScriptedModel, Worker, Workspace
from actorkit.trace import OpenTelemetry, Tracing, open_trace, replay
from agent_kit import by_step, call, collector, page, results, streamed
from cast import outcome
from stored import Clerk, deploy, sql
from traced import beside, command, newest

pytestmark = pytest.mark.anyio

SECRET = "hunter2"


@tool
async def account(padding: int = 0) -> dict[str, str]:
    return {"user": "ann", "password": SECRET, "email": "ann@example.com", "bio": "x " * padding}


@tool
async def log_in(how: str) -> str:
    raise PermissionError({"sent": how, "api_key": "another-1"})


class Echo(Actor):
    @handler
    async def echo(self, text: str) -> str:
        return text


def stored_text(store):
    return "".join(each.key + each.data for each in store._tables._records.values())


async def as_traced(texts, **options):
    async with open_system(store=(store := MemoryStore()), **options) as system:
        echo = await system.spawn(Echo)
        for text in texts:
            assert await echo.ask(Echo.echo, text) == text
    async with open_trace(store) as trace:
        runs = reversed(await trace.runs(len(texts)))
        return [(await trace.recording(run.id)).spans[0].output for run in runs]


def team():
    """A worker reads a password, passes it on under another name, and quotes it in its report."""
    steps = [call("account"), call("log_in", how=f"as ann/{SECRET}"), f"The password is {SECRET}."]
    clerk = partial(Agent, ScriptedModel(by_step(*steps)), tools=[account, log_in])
    leading = by_step(call("clerk", task="Log in."), lambda it: results(it.messages)[-1])
    return Agent(ScriptedModel(leading), tools=[Worker(clerk, name="clerk", sees="all")])


@pytest.mark.real_time
@pytest.mark.parametrize("durable", [False, True], ids=["plain", "durable"])
async def test_a_tools_secret_is_in_no_trace_record_and_no_export(tmp_path, durable):
    class Reader(Actor):
        @handler
        async def read(self) -> str:
            return (await streamed(self.system.lookup(Agent, "lead")))[-1].output

    file, exporter = tmp_path / "a.db", InMemorySpanExporter()
    tracing = Tracing(sinks=[OpenTelemetry(exporter, content=True)])
    async with open_system(store=file, trace=tracing) as system:
        await system.spawn(team, name="lead", durable=durable)
        assert await (await system.spawn(Reader)).ask(Reader.read) == f"The password is {SECRET}."
    run = (await newest(file, "run")).id
    records = sql(file, "SELECT key || data FROM records WHERE owner = '/trace'")
    texts = ["".join(text for (text,) in records)]
    texts += ["".join(span.to_json() for span in exporter.get_finished_spans())]
    for form in ("jsonl", "chat", "recording"):
        texts += [(await beside(command, "export", file, "--format", form, "--run", run)).stdout]
    for text in texts:
        assert SECRET not in text
        assert "another-1" not in text
        assert "The password is ***." in text
    assert (await replay(await newest(file, "recording"), {"lead": team})).difference is None


def hide_email(field, text):
    return "[address]" if field == "email" else text


@pytest.mark.real_time
@pytest.mark.parametrize("how", ["whole", "cut", "in_a_workspace"])
async def test_redact_sees_the_fields_of_a_result_and_the_run_replays(tmp_path, how):
    def agent():
        script = by_step(call("account", padding=0 if how == "whole" else 2000), "done")
        tools = [account, *([Workspace(tmp_path)] if how == "in_a_workspace" else [])]
        return Agent(ScriptedModel(script), tools=tools, context=ContextPolicy(result_tokens=200))

    async with open_system(store=(store := MemoryStore()), trace=Tracing(redact=hide_email)) as it:
        await (await it.spawn(agent, name="ann")).ask(Agent.run, "go")
    assert SECRET not in stored_text(store)
    assert "ann@example.com" not in stored_text(store)
    recording = await newest(store, "recording")
    [result] = [json.loads(span.output) for span in recording.spans if span.name == "account"]
    assert (result["user"], result["password"], result["email"]) == ("ann", "***", "[address]")
    replayed = await replay(recording, {"ann": agent}, redact=hide_email)
    assert (replayed.difference, replayed.result().output) == (None, "done")


async def test_a_replay_still_notices_that_the_code_cuts_a_result_elsewhere():
    def agent(tokens):
        model = ScriptedModel(by_step(call("page", number=1), "done"))
        return Agent(model, tools=[page], context=ContextPolicy(result_tokens=tokens))

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(partial(agent, 100), name="ann")).ask(Agent.run, "go")
    replayed = await replay(await newest(store, "recording"), {"ann": partial(agent, 200)})
    assert "messages[2].text" in str(replayed.difference)


async def test_a_run_replays_if_its_prompt_has_a_secret_that_is_recognised_only_later():
    @tool
    async def sign_in(password: str) -> bool:
        return True

    def agent():
        script = by_step(Reply("", [call("sign_in", password=SECRET)]), "done")
        return Agent(ScriptedModel(script), tools=[sign_in])

    async with open_system(store=(store := MemoryStore())) as system:
        await (await system.spawn(agent, name="ann")).ask(Agent.run, f"Sign in with {SECRET}")
    assert (await replay(await newest(store, "recording"), {"ann": agent})).difference is None


# Each § stands for a secret.
WITH_SECRETS = [
    '{"password":"§"}',
    '{\n  "a": [1, null, {"Api-Key" : "§", "b": "kept"}]\n}',
    '{"credentials": {"a": ["§", {"b": "§"}]}, "c": "kept"}',
    '[["Authorization", "§"], ["token", "kept", "kept"]]',
    'a 5" nail, and it\'s {"token": "§"} twice {"secret": "§"}',
    '[The start of 900 characters.]\n{"a": 1, "password": "§',
    'end of a page", "password": "§", "b": "kept"}]}',
    json.dumps({"body": json.dumps({"body": json.dumps({"password": "PLACE"})})}),
    '{"\\u0070assword": "§"}',
    "KeyError: {'when': datetime.date(2020, 1, 1), 'db': <Pool 1>, 'password': '§'}",
    "Login(user='ann', password='§', cookie=b'§')",
    "redis://§@host/0",
    "https://host/path?a=1&token=§&b=2",
    "/path?api_key=§",
    "https://host/?X-Amz-Signature=§&X-Amz-Security-Token=§&sig=§&key=§",
    "https://host/#access_token=§",
    "postgresql://db/x?sslmode=require&password=§",
    "host=db user=ann password=§ dbname=x",
    "PGPASSWORD=§ psql",
    "Server=db;Uid=ann;Pwd=§;Database=x",
    "AccountName=a;AccountKey=§;EndpointSuffix=b",
    "ann:§@tcp(db:3306)/x",
    "jdbc:oracle:thin:§@db:1521/x",
    "https://hooks.slack.com/services/§",
    "https://host/?next=redis%3A%2F%2F§%40db",
]
USERS = [":pw", "ann:pw", "a-token", "token:", "ann@example.com:pw", ":p@ss", "ann:p/w", "ann:/pw"]
USERS += [":p#w?x", "ann:p%40w", "ann:a:b", ":123/45", "ann:123/45", "ann:my pass", "ann:пароль"]
USERS += ['ann:p"w', "ann:p'w", ":p\\w", "ann:p@s/s", ":" + "long" * 200, ":p?a=b", "ann:(p),[w]"]
ORDINARY = [
    "https://medium.com/@ann and http://host:80/a@b?email=ann@example.com",
    "http://[::1]:80/a@b file://C:/a@b mailto:ann@example.com",
    "http://host: refused, so write to ann@example.com",
    '{"url":"http://host:80","email":"ann@example.com", "tokens": "5", "key": "a"}',
    "https://host/?page_token=2&monkey=1&q=password",
    "log_in(password=given) or log_in(user, password=given) if password==other",
    "The token's password is on the key.",
]


async def test_secrets_in_text_are_masked_and_all_else_is_unchanged():
    texts = [text.replace("PLACE", "§") for text in WITH_SECRETS]
    for text in texts:  # Each in a system of its own, which has not seen the secret before.
        assert await as_traced([text.replace("§", "s3cr3t")]) == [text.replace("§", "***")]
    assert await as_traced(ORDINARY) == ORDINARY


@pytest.mark.parametrize(
    "around",
    [
        "{}".format,
        "cannot reach '{}', so write to ann@example.com".format,
        "{0},{0}".format,
        lambda url: json.dumps({"url": url, "to": "a@b"}, separators=",:"),
        lambda url: json.dumps([url]).replace("/", "\\/"),
    ],
)
async def test_any_user_and_password_of_a_url(around):
    traced = await as_traced([around(f"db+driver://{user}@host/0") for user in USERS])
    expected = around("db+driver://***@host/0").replace("\\/", "/")
    assert dict(zip(USERS, traced, strict=True)) == dict.fromkeys(USERS, expected)


async def test_quoted_passwords_of_connection_strings():
    texts = ["password='a b\\'c' host=db", "Uid=a;Pwd={a;b}}c};X=1", "Uid=a;Password=a b;X=1"]
    assert await as_traced(texts) == [
        "password='***' host=db",
        "Uid=a;Pwd=***;X=1",
        "Uid=a;Password=***;X=1",
    ]


NAMES = st.sampled_from(["password", "token", "Cookie", "email", "a b", "'"])
WORDS = st.text(st.sampled_from("ab \"'\\\n:,é"), max_size=5)
VALUES = st.recursive(
    WORDS | st.integers() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner, max_size=3),
    max_leaves=6,
)


@given(st.dictionaries(NAMES, VALUES, max_size=3), st.sampled_from([None, 1]))
def test_json_text_is_masked_exactly_as_the_value_itself(value, indent):
    async def traced():
        tracing = Tracing(redact=hide_email)
        return await as_traced([value, json.dumps(value, indent=indent)], trace=tracing)

    direct, as_text = anyio.run(traced)
    assert json.loads(as_text) == direct


@pytest.mark.slow
def test_long_repetitive_text_does_not_hang():
    """With quadratic time, these would take minutes."""
    pieces = ["://", "://a:", "a:@", "?a", ";pwd={", "password='", '{"', '"token', "[", "'\\"]
    pieces += ["%3A%2F%2F", ":", " ", "a", "a='", '("a":']
    texts = [f'@tcp( %40 a://["token": {piece * (100_000 // len(piece))}' for piece in pieces]
    assert len(anyio.run(as_traced, texts)) == len(texts)


@pytest.mark.real_time
async def test_a_urls_password_is_in_no_span_event_log_record_or_report(tmp_path, caplog):
    @tool
    async def connect(url: str) -> None:
        raise ConnectionError(f"cannot reach {url}")

    file, (events, sink), url = tmp_path / "a.db", collector(), f"redis://:{SECRET}@host/0"
    async with deploy(file, lambda self: connect(url), sinks=[sink]) as (_, ref):
        await ref.tell(Clerk.work)
        await outcome(ref.ask(Clerk.add, 1))
    texts = [
        "".join(it for (it,) in sql(file, "SELECT data FROM records WHERE owner = '/trace'")),
        "".join(f"{event} {event.traceback}" for event in events),
        caplog.text,
        (await beside(command, "dead-letters", file)).stdout,
    ]
    for text in texts:
        assert SECRET not in text
        assert "cannot reach redis://***@host/0" in text
