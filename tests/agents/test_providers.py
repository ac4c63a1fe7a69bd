"""ProviderModel with each provider's wire format, through the real SDKs, against loopback."""

import gc
import json
import traceback
from base64 import b64encode
from decimal import Decimal
from functools import partial

import pytest
from pydantic_ai.messages import ModelResponse, TextPart
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.openai import OpenAIChatModel
from pydantic_ai.providers.openai import OpenAIProvider

from actorkit import RateLimit, Semaphore, open_system
from actorkit.agents import (
    Agent,
    Attachment,
    Budget,
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    Price,
    ProviderModel,
    Request,
    UnsupportedAttachment,
    Usage,
)
from agent_kit import results, running, streamed
from model_server import Refuses, Says, model_server
from providers_on_loopback import ENVIRONMENT, NAMES, QUICK, model_for
from wire_formats import SIGNATURE

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

HELLO = Request([Message("user", "hello")])
ADD = ("add", '{"a": 1, "b": 2}')
PHOTO = Attachment(b"\x89PNG a photo", "image/png")
PDF = Attachment(b"%PDF-1.7 a form", "application/pdf")


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name, value in ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    yield
    gc.collect(1)  # So that a leaked connection fails the test that leaked it.


@pytest.fixture(params=NAMES)
def wire_format(request):
    return request.param


def sent(server, index=-1):
    return json.dumps(server.seen[index].body)


@pytest.mark.slow
async def test_text_calls_thinking_and_usage_arrive(wire_format):
    replies = Says("Let me see", [ADD, ("fail", "{}")], thinking="Adding is easy"), Says("It is 3")
    with model_server(*replies) as server:
        async with running(model_for(wire_format, server.url), instructions="Be exact.") as (
            ann,
            _,
        ):
            *updates, result = await streamed(ann)
    messages = [it for it in updates if type(it) is Message]
    assert "".join(it.text for it in updates if type(it) is Delta) == "Let me seeIt is 3"
    assert (messages[0].text, messages[0].thinking) == ("Let me see", "Adding is easy")
    assert results(messages) == ["3", "LookupError: no such thing"]
    assert (result.output, result.usage) == ("It is 3", Usage(200, 14, 120, 2))
    reports_writes = wire_format in ("anthropic", "bedrock")
    counts = result.usage.cache_write_tokens, result.usage.reasoning_tokens
    assert counts == ((20, 0) if reports_writes else (0, 4))
    assert 0 < result.usage.cost < Decimal("0.001")
    assert ("Adding is easy" if wire_format == "chat" else SIGNATURE) in sent(server)
    assert all(text in sent(server) for text in ("Be exact.", "no such thing", "Add two numbers."))


@pytest.mark.slow
async def test_reasoning_goes_to_no_other_provider(wire_format):
    other = "google" if wire_format == "anthropic" else "anthropic"
    with model_server(
        Says("", [ADD], thinking="A private thought"), Refuses(400), Says("3")
    ) as server:
        model = model_for(wire_format, server.url, fallback=model_for(other, server.url))
        async with running(model) as (ann, _):
            assert (await ann.ask(Agent.run, "go")).output == "3"
    assert (SIGNATURE in sent(server), "private" in sent(server)) == (False, False)


def tool_choice_in(body):
    config = body.get("toolConfig", {})
    choice = (
        body.get("tool_choice")
        or config.get("functionCallingConfig", {}).get("mode")
        or next(iter(config.get("toolChoice", ())), "auto")
    )
    name = (choice["type"] if isinstance(choice, dict) else choice).lower()
    return {"any": "required", "validated": "auto"}.get(name, name)


@pytest.mark.slow
async def test_the_last_step_forbids_calls_and_a_typed_answer_is_asked_for(wire_format):
    class Counter(Agent[int]):
        pass

    replies = (
        Says("", [ADD]),
        Says("3"),
        Says("three"),
        Says("", [("final_answer", '{"answer": 3}')]),
    )
    with model_server(*replies) as server:
        model = model_for(wire_format, server.url)
        async with running(model, budget=Budget(steps=2)) as (ann, _):
            assert (await ann.ask(Agent.run, "go")).stop_reason == "steps"
        assert (await Counter(model).run("go")).output == 3
    first, last, _, asked = (tool_choice_in(each.body) for each in server.seen)
    # Bedrock cannot forbid calls, and Anthropic's thinking models cannot be forced to make one.
    assert (first, last) == ("auto", "auto" if wire_format == "bedrock" else "none")
    # DeepSeek's reasoner cannot be forced either.
    assert asked == ("required" if wire_format in ("responses", "google", "bedrock") else "auto")


@pytest.mark.slow
@pytest.mark.parametrize("finish", ["length", "refused"])
async def test_a_limit_or_a_filter_is_reported(wire_format, finish):
    with model_server(Says("Once", finish=finish)) as server:
        assert (await model_for(wire_format, server.url)(HELLO)).finish == finish


@pytest.mark.slow
@pytest.mark.parametrize(("status", "requests"), [(500, 3), (429, 3), (400, 1), (403, 1)])
async def test_only_actorkit_retries_and_the_reason_is_shown(wire_format, status, requests):
    with model_server(lambda body: Refuses(status, "you are unwelcome")) as server:
        with pytest.raises(ModelError, match="you are unwelcome"):
            await model_for(wire_format, server.url)(HELLO)
    assert len(server.seen) == requests


@pytest.mark.slow
@pytest.mark.parametrize("then", ["cut", "reset", "error", "odd"])
async def test_a_broken_stream_is_asked_for_again(wire_format, then):
    with model_server(Says("half an", then=then), Says("whole")) as server:
        reply = await model_for(wire_format, server.url)(HELLO)
    assert (reply.text, reply.usage.requests, reply.usage.cost > 0) == ("whole", 2, True)


@pytest.mark.slow
async def test_an_overflow_is_recognised(wire_format):
    text = "The input token count (1200000) exceeds the maximum number of tokens allowed (1048576)."
    with model_server(Refuses(400, text)) as server, pytest.raises(ContextOverflow):
        await model_for(wire_format, server.url)(HELLO)


WITH_A_KEY = ["chat", "responses", "anthropic", "google"]


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", WITH_A_KEY)
async def test_no_error_shows_the_key(wire_format):
    with model_server(Refuses(401, "made-up-key is wrong")) as server:
        with pytest.raises(ModelError, match=r"\*\*\* is wrong") as caught:
            await model_for(wire_format, server.url)(HELLO)
    assert "made-up" not in "".join(traceback.format_exception(caught.value, limit=0))


async def test_no_error_shows_a_header_from_the_settings():
    settings = {"extra_headers": {"x-api-key": "made-up-header"}}
    with model_server(Refuses(401, "made-up-header is wrong")) as server:
        with pytest.raises(ModelError, match=r"\*\*\* is wrong"):
            await model_for("chat", server.url, settings=settings)(HELLO)


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", WITH_A_KEY)
async def test_each_call_uses_the_key_that_it_was_lent(wire_format):
    keys = Semaphore.of(["first-made-up-key", "second-made-up-key"])
    with model_server(lambda body: Says("hi")) as server:
        model = model_for(wire_format, server.url, api_key=keys, headers={"X-Team": "blue"})
        async with open_system():
            await model(HELLO)
            await model(HELLO)
    for seen, key in zip(server.seen, ["first-made", "second-made"], strict=True):
        assert (key in str(seen.headers), seen.headers["x-team"]) == (True, "blue")


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", ["chat", "responses", "anthropic"])
async def test_the_headers_of_a_success_reach_the_rate_limit(wire_format):
    limit = RateLimit(100, per=1)
    headers = [("x-ratelimit-remaining", 0), ("x-ratelimit-reset", 30)]
    with model_server(Says("hi", headers=headers)) as server:
        async with open_system():
            await model_for(wire_format, server.url, guards=[limit])(HELLO)
            assert (await limit.status()).available == 0


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wire_format", "finish"),
    [("google", "MALFORMED_FUNCTION_CALL"), ("bedrock", "malformed_tool_use")],
)
async def test_a_call_that_the_provider_cannot_parse_is_tried_again(wire_format, finish):
    with model_server(Says(finish=finish), Says("done")) as server:
        async with running(model_for(wire_format, server.url)) as (ann, _):
            assert (await ann.ask(Agent.run, "go")).output == "done"
    assert "could not be read" in sent(server)


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", ["responses", "anthropic", "google", "bedrock"])
async def test_attachments_of_prompts_and_results_are_sent(wire_format):
    async def screenshot() -> Attachment:
        return PHOTO

    with model_server(Says("", [("screenshot", "{}")]), Says("ok")) as server:
        async with running(model_for(wire_format, server.url), tools=[screenshot]) as (ann, _):
            await ann.ask(Agent.run, "Look.", attachments=[PDF])
    assert [sent(server).count(b64encode(it.data).decode()) for it in (PDF, PHOTO)] == [1, 1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wire_format", "name", "is_passed_on"),
    [
        ("responses", "a.png", True),
        ("responses", "a.pdf", True),
        ("responses", "a.mp3", False),
        ("anthropic", "a.pdf", True),
        ("google", "a.png", False),
        ("bedrock", "a.png", False),
        ("chat", "a.pdf", False),
    ],
)
async def test_a_url_is_passed_on_or_refused_but_never_fetched(wire_format, name, is_passed_on):
    with model_server(Says("ok")) as server:
        url = f"{server.url}/{name}"
        run = partial(
            Agent(model_for(wire_format, server.url)).run,
            "Look.",
            attachments=[Attachment.from_url(url)],
        )
        if is_passed_on:
            await run()
            assert url in sent(server)
        else:
            with pytest.raises(UnsupportedAttachment, match="never fetches"):
                await run()
    assert (len(server.seen), server.fetched) == (is_passed_on, [])


async def test_audio_reaches_a_model_that_hears_and_no_other():
    sound = Attachment(b"RIFF a sound", "audio/wav")
    with model_server(Says("ok")) as server:
        deaf = model_for("anthropic", server.url)
        with pytest.raises(
            UnsupportedAttachment, match=r"claude-sonnet-5-5 cannot take.*audio/wav"
        ):
            await Agent(deaf).run("Listen.", attachments=[sound])
        with_fallback = model_for("anthropic", server.url, fallback=model_for("google", server.url))
        await Agent(with_fallback).run("Listen.", attachments=[sound])
    assert (len(server.seen), b64encode(sound.data).decode() in sent(server)) == (1, True)


async def test_the_cost_counts_cache_reads_and_writes():
    with model_server(lambda body: Says("hi")) as server:
        listed = await ProviderModel("anthropic:claude-sonnet-4-5", base_url=server.url)(HELLO)
        given = await model_for("anthropic", server.url, price=Price(1, 2))(HELLO)
    # Claude Sonnet 4.5 costs $3 for input, $3.75 to write, $0.30 to read and $15 for output.
    assert listed.usage.cost == Decimal(30 * 300 + 10 * 375 + 60 * 30 + 7 * 1500) / 10**8
    assert given.usage.cost == Decimal(100 + 2 * 7) / 10**6


async def test_an_instance_of_pydantic_ai_makes_no_retries_of_its_own():
    with model_server(Refuses(429), Refuses(429), Refuses(429), Says("hi")) as server:
        provider = OpenAIProvider(base_url=server.url, api_key="made-up-key")
        model = ProviderModel(
            OpenAIChatModel("gpt-4o", provider=provider, settings={"max_tokens": 50}), retry=QUICK
        )
        with pytest.raises(ModelError):
            await model(HELLO)
        assert (await model(HELLO)).usage.cost > 0
    assert (model.name, server.seen[-1].body["max_completion_tokens"]) == ("gpt-4o", 50)


async def test_a_model_that_cannot_stream():
    model = ProviderModel(FunctionModel(lambda messages, info: ModelResponse([TextPart("hi")])))
    assert (await Agent(model).run("go")).output == "hi"


async def test_text_names_a_model(monkeypatch):
    class Claude(Agent):
        model = "anthropic:claude-haiku-4-5"

    with model_server(lambda body: Says("hi")) as server:
        monkeypatch.setenv("ANTHROPIC_BASE_URL", server.url)
        monkeypatch.setenv("ANTHROPIC_API_KEY", "key-of-the-environment")
        agents = Agent("anthropic:claude-haiku-4-5"), Claude()
        assert [(await each.run("go")).output for each in agents] == ["hi", "hi"]
    assert (agents[0].model is agents[1].model, agents[0].model.window) == (True, 200_000)
    assert "key-of-the-environment" in str(server.seen[0].headers)


async def test_azure_is_reached_at_its_endpoint(monkeypatch):
    monkeypatch.setenv("OPENAI_API_VERSION", "2024-10-21")
    with model_server(Says("hi")) as server:
        model = ProviderModel("azure:gpt-4o", base_url=server.url, api_key="made-up-key")
        assert (await model(HELLO)).usage.cost > 0
    assert server.seen[0].path == "/openai/deployments/gpt-4o/chat/completions"


@pytest.mark.parametrize(
    ("model", "error", "text"),
    [
        ("gpt-5", ValueError, "named with its provider"),
        ("nobody:gpt-5", ValueError, "nobody"),
        (5, TypeError, "text or a pydantic-ai model"),
    ],
)
def test_a_wrong_name_is_explained(model, error, text):
    with pytest.raises(error, match=text):
        ProviderModel(model)


@pytest.mark.parametrize("wire_format", ["chat", "responses"])
async def test_a_tools_error_is_marked_in_a_format_without_a_field_for_that(wire_format):
    with model_server(Says("", [ADD, ("fail", "{}")]), Says("ok")) as server:
        async with running(model_for(wire_format, server.url)) as (ann, _):
            await ann.ask(Agent.run, "go")
    body = server.seen[-1].body
    *_, good, bad = (
        it.get("output") or it.get("content") for it in body.get("input") or body["messages"]
    )
    assert (good, json.loads(bad)) == ("3", {"error": "LookupError: no such thing"})


@pytest.mark.slow
@pytest.mark.parametrize("wire_format", ["responses", "anthropic", "google", "bedrock"])
async def test_a_pdf_follows_its_name_and_comes_before_the_prompt(wire_format):
    named = Attachment(PDF.data, "application/pdf", name="claim.pdf")
    with model_server(Says("ok")) as server:
        await Agent(model_for(wire_format, server.url)).run("Look.", attachments=[named])
    places = [sent(server).index(it) for it in ("claim.pdf", b64encode(PDF.data).decode(), "Look.")]
    assert places == sorted(places)
