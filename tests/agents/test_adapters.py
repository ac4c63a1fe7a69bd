"""OpenAIModel and AnthropicModel, through the real SDKs, against a server on loopback."""

import gc
import traceback

import anyio
import pytest

from actorkit import Backoff, Retry, Semaphore
from actorkit.agents import (
    Agent,
    AnthropicModel,
    ContextOverflow,
    ContextPolicy,
    Delta,
    Message,
    ModelError,
    OpenAIModel,
    Request,
    Usage,
)
from agent_kit import results, running, streamed
from model_server import Refuses, Says, model_server
from wire_formats import SIGNATURE

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

QUICK = Retry(on=("timeout", "rate_limit", "service"), backoff=Backoff(0.001))
HELLO = Request([Message("user", "hello")])


@pytest.fixture(params=[OpenAIModel, AnthropicModel])
def connect(request):
    yield lambda server, **options: request.param("m", base_url=server.url, retry=QUICK, **options)
    gc.collect(1)  # So that a leaked connection fails the test that leaked it.


@pytest.mark.slow
async def test_text_calls_and_usage_arrive(connect):
    calls = ("add", '{"a": 1, "b": 2}'), ("add", '{"a": 1,'), ("fail", "")
    with model_server(Says("Let me see", calls), Says("It is 3")) as server:
        model = connect(server, settings={"temperature": 0.5})
        async with running(model, instructions="Be exact.") as (ann, _):
            *updates, result = await streamed(ann)
    assert [it.text for it in updates if type(it) is Delta] == [
        "Let ",
        "me ",
        "see",
        "It ",
        "is ",
        "3",
    ]
    assert (result.output, result.usage) == ("It is 3", Usage(200, 14, 120, 2))
    three, broken, failed = results(it for it in updates if type(it) is Message)
    assert (three, "not valid JSON" in broken, "LookupError" in failed) == ("3", True, True)
    body = server.seen[1].body
    assert (body["temperature"], body["max_tokens"], len(body["tools"])) == (0.5, 16_384, 4)
    if isinstance(model, OpenAIModel):
        system, _, asked, *answers = body["messages"]
        assert system == {"role": "system", "content": "Be exact."}
        assert [it["function"]["arguments"] for it in asked["tool_calls"]] == [
            calls[0][1],
            "{}",
            "{}",
        ]
        assert [it["tool_call_id"] for it in answers] == ["id0", "id1", "id2"]
    else:
        _, asked, answers = (turn["content"] for turn in body["messages"])
        assert [block["input"] for block in asked[1:]] == [{"a": 1, "b": 2}, {}, {}]
        assert [block.get("is_error", False) for block in answers] == [False, True, True]
        assert body["system"][0]["cache_control"] == answers[-1]["cache_control"]


@pytest.mark.parametrize("finish", ["length", "refused"])
async def test_a_limit_or_a_filter_is_told(connect, finish):
    with model_server(Says("Once", finish=finish)) as server:
        assert (await connect(server)(HELLO)).finish == finish


@pytest.mark.slow
async def test_429_and_5xx_are_retried_no_sooner_than_asked(connect):
    replies = Refuses(429, headers=[("retry-after", "0.2")]), Refuses(529), Says("ok")
    with model_server(*replies) as server:
        assert (await connect(server)(HELLO)).text == "ok"
    assert server.seen[1].time - server.seen[0].time >= 0.2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("refusal", "requests"),
    [
        (Refuses(500), 3),
        (Refuses(400), 1),
        (Refuses(401), 1),
        (Refuses(429, "You have reached your specified API usage limits."), 1),
        (Refuses(429, headers=[("retry-after", "100000")]), 1),
    ],
)
async def test_the_sdk_adds_no_retries_of_its_own(connect, refusal, requests):
    with model_server(lambda body: refusal) as server, pytest.raises(ModelError) as caught:
        await connect(server)(HELLO)
    assert (len(server.seen), caught.value.__cause__.status_code) == (requests, refusal.status)


@pytest.mark.slow
@pytest.mark.parametrize("then", ["cut", "reset", "garbage", "error", "odd"])
async def test_a_broken_stream_is_tried_again_and_its_text_taken_back(connect, then):
    with model_server(Says("half an", then=then), Says("whole")) as server:
        async with running(connect(server)) as (ann, _):
            *deltas, message, result = await streamed(ann)
            assert (await ann.ask(Agent.usage)).requests == 2
    assert deltas == [Delta("half "), Delta("an"), Delta("", restarted=True), Delta("whole")]
    assert (message.text, result.output) == ("whole", "whole")


@pytest.mark.parametrize(
    "text",
    [
        "This model's maximum context length is 4096 tokens.",
        "prompt is too long: 250000 tokens > 200000 maximum",
        "request (3000 tokens) exceeds the available context size (2048 tokens)",
    ],
)
async def test_an_overflow_is_recognised(connect, text):
    with model_server(Refuses(400, text)) as server, pytest.raises(ContextOverflow):
        await connect(server)(HELLO)


async def test_an_interruption_hangs_up(connect):
    with model_server(Says("one two", then="hang"), Says("ok")) as server:
        async with running(connect(server)) as (ann, _):
            async with ann.stream(Agent.run_stream, "go") as updates:
                await anext(updates)
            assert await anyio.to_thread.run_sync(server.hung_up.wait, 20)
            assert (await ann.ask(Agent.run, "again")).output == "ok"
    assert "one " in str(server.seen[1].body["messages"][1])


async def test_a_hung_stream_times_out(connect):
    with model_server(lambda body: Says("one", then="hang")) as server:
        with pytest.raises(ModelError, match="timeout"):
            await connect(server, timeout=0.1)(HELLO)


async def test_a_key_reaches_only_the_server_that_it_is_for(connect, monkeypatch):
    for name in ("OPENAI_API_KEY", "ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"):
        monkeypatch.setenv(name, "sk-from-the-environment")
    with model_server(lambda body: Refuses(401, "sk-given-key is wrong")) as server:
        with pytest.raises(ModelError):
            await connect(server)(HELLO)
        for key in ("sk-given-key", Semaphore.of(["sk-given-key"])):
            with pytest.raises(ModelError) as caught:
                await connect(server, api_key=key)(HELLO)
            shown = traceback.format_exception(caught.value, limit=0)
            assert "sk-given" in str(server.seen[-1].headers)
            assert "sk-given" not in "".join(shown)
    assert "environment" not in str([each.headers for each in server.seen])


async def test_thinking_is_given_back_only_while_all_before_it_is_unchanged():
    def script(body):
        return (
            Says("done")
            if len(server.seen) == 4
            else Says("", [("page", '{"number": 1}')], thinking="hm")
        )

    with model_server(script) as server:
        policy = ContextPolicy(mask_after=1, mask_batch=2)
        async with running(AnthropicModel("m", base_url=server.url), context=policy) as (ann, _):
            await ann.ask(Agent.run, "go")
    replies = [[it["content"] for it in each.body["messages"][1::2]] for each in server.seen]
    thought = {"type": "thinking", "thinking": "hm", "signature": SIGNATURE}
    assert [[blocks[0] == thought for blocks in each] for each in replies[2:]] == [
        [True, True],
        [True, False, False],
    ]
    assert len({blocks[-1]["id"] for blocks in replies[2]}) == 2


async def test_attempts_that_were_cut_count_against_the_budget(connect):
    with model_server(Says("one two", then="cut"), Says("done")) as server:
        async with running(connect(server)) as (ann, _):
            result = await ann.ask(Agent.run, "go")
            assert (result.usage, result.usage.requests) == (await ann.ask(Agent.usage), 2)


async def test_an_error_names_the_server_but_not_a_headers_token(connect):
    with model_server(Refuses(401, "bad token-of-the-gateway")) as server:
        model = connect(server, headers={"X-Gateway": "Bearer token-of-the-gateway"})
        with pytest.raises(ModelError, match=r"at 127.0.0.1:\d+ failed.*bad \*\*\*"):
            await model(
                Request([Message("assistant", "a", reasoning="another's"), *HELLO.messages])
            )


async def test_a_reply_that_the_server_aborted_is_asked_for_again():
    with model_server(Says("half", finish="abort"), Says("whole")) as server:
        assert (await OpenAIModel("m", base_url=server.url, retry=QUICK)(HELLO)).text == "whole"


async def test_an_error_gives_the_reason_once_and_keeps_its_details(connect):
    body = {"error": {"message": "Incorrect key", "code": "key_revoked"}}
    with model_server(Refuses(401, body=body)) as server, pytest.raises(ModelError) as caught:
        await connect(server)(HELLO)
    assert [str(caught.value).count(it) for it in body["error"].values()] == [1, 1]


async def test_a_404_shows_the_path(connect):
    path = r"path was (/chat/completions|/v1/messages)\. Check base_url"
    with model_server(Refuses(404)) as server, pytest.raises(ModelError, match=path):
        await connect(server)(HELLO)


@pytest.mark.parametrize("value", [object(), float("nan")], ids=["object", "nan"])
async def test_a_setting_that_is_not_json_is_blamed(connect, value):
    with (
        model_server(Says("hi")) as server,
        pytest.raises(ModelError, match="settings is not JSON"),
    ):
        await connect(server, settings={"seed": value})(HELLO)


def test_a_setting_that_is_given_as_an_option_is_explained(connect):
    with model_server(Says("hi")) as server:
        with pytest.raises(TypeError, match=r'settings=\{"temperature"'):
            connect(server, temperature=0)
