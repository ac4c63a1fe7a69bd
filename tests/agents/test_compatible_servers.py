"""OpenAIModel with the habits of the many servers that speak OpenAI's protocol."""

import json
from base64 import b64encode

import pytest

from actorkit.agents import (
    Agent,
    AnthropicModel,
    Attachment,
    ContextOverflow,
    Delta,
    Message,
    ModelError,
    OpenAIModel,
    Request,
    ToolCall,
    ToolSpec,
)
from agent_kit import results, running, streamed
from model_server import Refuses, Says, Sends, model_server
from providers_on_loopback import QUICK
from wire_formats import chunk

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

HELLO = Request([Message("user", "hello")])
WITH_A_TOOL = Request(
    HELLO.messages, tools=(ToolSpec("add", "", {"type": "object", "properties": {}}),)
)
ARGUMENTS = '{"a": 1, "b": 2}'
USAGE = {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}}


def calling(*parts):
    return Sends(
        [*(chunk({"tool_calls": [part]}) for part in parts), chunk({}, "tool_calls"), "[DONE]"]
    )


def add(arguments=ARGUMENTS, **fields):
    return {"type": "function", "function": {"name": "add", "arguments": arguments}, **fields}


async def run(name, *replies):
    with model_server(*replies) as server:
        async with running(OpenAIModel(name, base_url=server.url, retry=None)) as (ann, _):
            *updates, result = await streamed(ann)
    return server.seen[-1].body.get("messages"), updates, result


@pytest.mark.slow
@pytest.mark.parametrize("name", ["deepseek-reasoner", "kimi-k2-thinking", "a-local-model"])
async def test_reasoning_content_goes_back(name):
    messages, *_ = await run(name, Says("", [("add", ARGUMENTS)], thinking="Add them"), Says("3"))
    assert (messages[1]["reasoning_content"], messages[1]["content"]) == ("Add them", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gemini-3-flash-preview", "a-gateways-alias"])
async def test_geminis_signature_goes_back(name):
    extra = {"google": {"thought_signature": "c2lnbmVk"}}
    messages, *_ = await run(name, calling(add(id="", extra_content=extra)), Says("3"))
    assert messages[1]["tool_calls"][0]["extra_content"] == extra


async def test_a_providers_own_ids_go_back():
    replies = [calling(add(index=0, id=f"functions.add:{number}")) for number in range(2)]
    messages, *_ = await run("kimi-k2", *replies, Says("3"))
    ids = [it.get("tool_call_id") or it["tool_calls"][0]["id"] for it in messages[1:]]
    assert ids == ["functions.add:0"] * 2 + ["functions.add:1"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "pieces",
    [
        ["<think>", "Easy.", "</think>", "\n\nIt is 3"],
        ["<think>Easy.</think>It is 3"],
        ["<th", "ink>\nEasy.\n</thi", "nk>\n", "It is 3"],
    ],
)
async def test_a_think_block_is_not_part_of_the_answer(pieces):
    reply = Sends([*(chunk({"content": it}) for it in pieces), chunk({}, "stop")])
    _, (*deltas, message), result = await run("qwen3", reply)
    assert (deltas, message.thinking, result.output) == ([Delta("It is 3")], "Easy.", "It is 3")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([add({"a": 1, "b": 2}, index=0, id="x")], ["3"]),
        ([add(id="x"), add('{"a": 2, "b": 2}', id="y")], ["3", "4"]),
        ([add(index=0), add('{"a": 2, "b": 2}', index=0)], ["3", "4"]),
        ([add('{"a": 1, ', index=0, id="x"), add('"b": 2}', index=0, id="x")], ["3"]),
        (
            [
                add("", index=1, id="x"),
                {"index": 1, "id": "", "function": {"name": "", "arguments": ARGUMENTS}},
            ],
            ["3"],
        ),
        (
            [
                {"index": 0, "id": "x"},
                add(None, index=0),
                {"index": 0, "function": {"arguments": ARGUMENTS}},
            ],
            ["3"],
        ),
    ],
)
async def test_calls_are_read_however_they_are_cut(parts, expected):
    _, updates, _ = await run("m", calling(*parts), Says("done"))
    assert results(it for it in updates if type(it) is Message) == expected


@pytest.mark.slow
@pytest.mark.parametrize(
    "end",
    [
        [USAGE, "[DONE]"],
        ["[DONE]"],
        [USAGE],
        [{"choices": [{"index": 0, "finish_reason": "stop"}]}],
        [chunk({}, "eos_token"), {"usage": USAGE["usage"]}],
        [
            {"choices": [{"index": 1, "delta": {"content": "another"}}]},
            chunk({"content": None}, "stop"),
        ],
    ],
)
async def test_any_ending_that_a_server_sends_is_read(end):
    _, _, result = await run("m", Sends([{"choices": []}, chunk({"content": "hi"}), *end]))
    assert (result.output, result.stop_reason) == ("hi", "answered")


async def test_usage_in_every_chunk_is_counted_once():
    events = [chunk({"content": "hi"}) | {"usage": USAGE["usage"]}] * 3
    assert (await run("m", Sends([*events, "[DONE]"])))[2].usage.tokens == 11


async def test_a_refusal_keeps_its_text():
    _, _, result = await run("m", Sends([chunk({"refusal": "I cannot."}), chunk({}, "stop")]))
    assert (result.output, result.stop_reason) == ("I cannot.", "refused")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("status", "text"),
    [
        (400, "Please reduce the length of the messages or completion."),
        (413, "Request too large for model `llama` on tokens per minute (TPM): Limit 6000"),
        (
            400,
            "The input token count (9000) exceeds the maximum number of tokens allowed (8192).",
        ),
        (400, "Your input exceeds the context window of this model."),
        (
            400,
            "This model's maximum prompt length is 131072 but the request contains 140000 tokens.",
        ),
        (400, "litellm.ContextWindowExceededError: the request is too large"),
        (400, "Invalid request: Your request exceeded model token limit: 131072"),
        (400, "Range of input length should be [1, 30720]"),
        (400, "The input (5000 tokens) is longer than the model's context length (4096 tokens)."),
        (422, "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4097."),
        (
            500,
            "The number of tokens to keep from the prompt is greater than the context length",
        ),
        (400, "Input is too long for requested model."),
    ],
)
async def test_an_overflow_is_recognised_in_any_wording(status, text):
    body = [{"error": {"code": status, "message": text}}]
    with model_server(Refuses(status, text), Refuses(status, body=body)) as server:
        for _ in range(2):
            with pytest.raises(ContextOverflow):
                await OpenAIModel("m", base_url=server.url, retry=None)(HELLO)


async def test_a_rate_limit_is_not_an_overflow():
    with model_server(Refuses(429, "Too many tokens, please wait.")) as server:
        with pytest.raises(ModelError) as caught:
            await OpenAIModel("m", base_url=server.url, retry=None)(HELLO)
    assert not isinstance(caught.value, ContextOverflow)


@pytest.mark.slow
@pytest.mark.parametrize("cls", [OpenAIModel, AnthropicModel])
@pytest.mark.parametrize(
    "body",
    [
        [{"error": {"message": "the reason"}}],
        {"detail": "the reason"},
        {"detail": [{"msg": "the reason"}]},
        {"error": "the reason"},
        "the reason",
    ],
)
async def test_the_providers_reason_is_in_the_error(cls, body):
    with (
        model_server(Refuses(400, body=body)) as server,
        pytest.raises(ModelError, match="the reason"),
    ):
        await cls("m", base_url=server.url)(HELLO)


BAD_CALL = {
    "error": {
        "message": "Failed to call a function.",
        "type": "invalid_request_error",
        "code": "tool_use_failed",
    }
}


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure", [Refuses(400, body=BAD_CALL), Sends([chunk({"role": "assistant"}), BAD_CALL])]
)
async def test_a_call_that_groq_refuses_gets_another_try(failure):
    messages, _, result = await run("m", failure, Says("done"))
    assert (result.output, "could not be read" in messages[-1]["content"]) == ("done", True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "request_", "settings", "path"),
    [
        ("gpt-4o", WITH_A_TOOL, {}, "/chat/completions"),
        ("gpt-5.6", HELLO, {}, "/chat/completions"),
        ("gpt-5.6", WITH_A_TOOL, {}, "/responses"),
        ("gpt-5.6", WITH_A_TOOL, {"reasoning_effort": "none"}, "/chat/completions"),
        ("gpt-5.4", WITH_A_TOOL, {"reasoning_effort": "low"}, "/responses"),
        ("gpt-5-pro", HELLO, {}, "/responses"),
        ("gemini-2.5-pro", WITH_A_TOOL, {}, "/chat/completions"),
    ],
)
async def test_the_responses_api_is_used_where_a_model_needs_it(name, request_, settings, path):
    with model_server(Says("hi")) as server:
        settings = {"max_completion_tokens": 99, **settings}
        assert (
            await OpenAIModel(name, base_url=server.url, settings=settings)(request_)
        ).text == "hi"
    [seen] = server.seen
    assert seen.path == path
    if path == "/responses":
        assert (seen.body["max_output_tokens"], settings.keys() & seen.body.keys()) == (99, set())
        assert seen.body.get("reasoning", {}).get("effort") == settings.get("reasoning_effort")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "is_priced"),
    [
        ("gpt-4o", True),
        ("gemini-2.5-pro", True),
        ("claude-sonnet-5-5", True),
        ("deepseek-r1:8b", False),
        ("deepseek-r1-distill-qwen-7b", False),
        ("gpt-oss-20b", False),
        ("mistral-7b", False),
        ("m", False),
    ],
)
async def test_only_a_makers_own_name_has_a_price_at_an_unknown_address(name, is_priced):
    _, _, result = await run(name, Says("hi"))
    assert (result.usage.cost is not None, result.usage.cached_tokens) == (is_priced, 60)


async def test_an_image_from_a_tool_follows_the_results():
    photo = Attachment(b"\x89PNG a photo", "image/png")
    call = Message("assistant", "", (ToolCall("look", id="1"),))
    result = Message("tool", "here", call_id="1", attachments=[photo])
    with model_server(Says("hi")) as server:
        await OpenAIModel("m", base_url=server.url)(Request([*HELLO.messages, call, result]))
    *_, answer, shown = server.seen[0].body["messages"]
    assert (answer["role"], shown["role"]) == ("tool", "user")
    assert b64encode(photo.data).decode() in json.dumps(shown)


@pytest.mark.slow
async def test_a_reply_with_thinking_equals_the_plain_message():
    with model_server(Says("hi", thinking="hm")) as server:
        agent = Agent(OpenAIModel("m", base_url=server.url))
        await agent.run("go")
    reply, plain = agent.conversation()[-1], Message("assistant", "hi")
    assert (reply, repr(reply), reply.thinking) == (plain, repr(plain), "hm")


@pytest.mark.slow
async def test_thinking_that_the_first_release_stored_goes_back_to_anthropic_only():
    thought = {"type": "thinking", "thinking": "hm", "signature": "signed"}
    hidden = {"type": "redacted_thinking", "data": "opaque"}
    use = {"type": "tool_use", "id": "1", "name": "add", "input": {}}
    stored = json.dumps({"seal": "0" * 24, "blocks": [thought, hidden, use]})
    call = Message("assistant", "", (ToolCall("add", id="1"),), reasoning=stored)
    request = Request([*HELLO.messages, call, Message("tool", "3", call_id="1")])
    with model_server(lambda body: Says("hi")) as server:
        for cls in (AnthropicModel, OpenAIModel):
            await cls("m", base_url=server.url)(request)
    assert server.seen[0].body["messages"][1]["content"] == [thought, hidden, use]
    assert "hm" not in json.dumps(server.seen[1].body)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("parts", "expected"),
    [
        ([add(id="x"), add("", id="x")], [ARGUMENTS]),
        ([add(" ", id="x"), add(id="x")], [f" {ARGUMENTS}"]),
        ([add('{"a": "}', id="x"), add('"}', id="x")], ['{"a": "}"}']),
        ([add('{"a": "\\"{"}'), add()], ['{"a": "\\"{"}', ARGUMENTS]),
    ],
)
async def test_a_repeated_name_begins_a_call_only_after_whole_arguments(parts, expected):
    with model_server(calling(*parts)) as server:
        reply = await OpenAIModel("m", base_url=server.url)(WITH_A_TOOL)
    assert [call.arguments for call in reply.calls] == expected


@pytest.mark.slow
@pytest.mark.parametrize("rest", [[], [chunk({"content": "half"})]])
async def test_usage_at_the_start_does_not_hide_a_cut(rest):
    with pytest.raises(ModelError, match="ended before the reply"):
        await run("m", Sends([USAGE, *rest]))


THROTTLED = "Too many tokens, please wait before trying again."


@pytest.mark.slow
@pytest.mark.parametrize(
    "failure", [Refuses(503, THROTTLED), Sends([{"error": {"message": THROTTLED}}])]
)
async def test_throttling_behind_a_gateway_is_retried_and_is_not_an_overflow(failure):
    with model_server(failure, Says("hi")) as server:
        assert (await OpenAIModel("m", base_url=server.url, retry=QUICK)(HELLO)).text == "hi"
