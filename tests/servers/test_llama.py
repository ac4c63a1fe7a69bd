"""Both adapters against llama.cpp. The model is tiny, so only structure is asserted."""

import json

import anyio
import attrs
import httpx
import pytest

from actorkit.agents import (
    Agent,
    AnthropicModel,
    Budget,
    ContextOverflow,
    Delta,
    Message,
    OpenAIModel,
    Request,
    ToolCall,
)
from agent_kit import collector, is_paired, running, streamed

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture(params=["openai", "anthropic"])
def connect(request, llama):
    kind, url = (
        (OpenAIModel, f"{llama}/v1") if request.param == "openai" else (AnthropicModel, llama)
    )

    def connect(max_tokens=40, **settings):
        return kind(
            "smol", base_url=url, max_tokens=max_tokens, settings={"temperature": 0, **settings}
        )

    return connect


def exchanges(tool, result, answer):
    """Without two examples, this model makes no well-formed call."""
    for city in ("Paris", "Rome"):
        yield Message("user", f"What is the weather in {city}?")
        yield Message("assistant", "", (ToolCall(tool, {"city": city}, city),))
        yield Message("tool", result, call_id=city)
        yield Message("assistant", answer.format(city))


async def test_a_tool_call(connect):
    cities = []

    async def get_weather(city: str) -> str:
        """Get the weather in a city."""
        cities.append(city)
        return "sunny"

    examples = [*exchanges("get_weather", '{"temp": 12}', "It is 12 degrees in {}.")]
    async with running(connect(), tools=[get_weather], examples=examples) as (ann, _):
        result = await ann.ask(Agent.run, "What is the weather in Oslo?", budget=Budget(steps=4))
        kept = await ann.ask(Agent.conversation)
    assert cities[0] == json.loads(kept[1].calls[0].arguments)["city"]
    assert (kept[2].text, is_paired(kept)) == ("sunny", True)
    assert 0 < result.usage.cached_tokens < result.usage.input_tokens


async def test_streaming(connect):
    async with running(connect(), tools=[]) as (ann, _):
        *deltas, message, result = await streamed(ann, "Tell me about the sea.")
    assert len(deltas) > 3
    assert "".join(each.text for each in deltas) == message.text == result.output
    assert 3 < result.usage.output_tokens <= 40


@attrs.frozen
class Place:
    city: str


class Locator(Agent[Place]):
    examples = (*exchanges("final_answer", "Accepted.", "I gave {}."),)


async def test_typed_output(connect):
    async with running(connect(), Locator) as (ann, _):
        result = await ann.ask(Locator.run, "What is the weather in Oslo?", budget=Budget(steps=4))
    assert isinstance(result.output, Place)
    assert result.output.city


async def test_cancellation_stops_the_server(connect, llama):
    async with running(connect(max_tokens=1900), tools=[]) as (ann, _), httpx.AsyncClient() as http:
        async with ann.stream(
            Agent.run_stream, "Repeat the word sea for ever: sea sea sea"
        ) as updates:
            shown = [await anext(updates) for _ in range(3)]
        kept = (await ann.ask(Agent.conversation))[-1]
        while (await http.get(f"{llama}/slots")).json()[0]["is_processing"]:  # noqa: ASYNC110
            await anyio.sleep(0.05)
        [slot] = (await http.get(f"{llama}/slots")).json()
    assert {type(each) for each in shown} == {Delta}
    assert (kept.text, kept.status) == ("".join(each.text for each in shown), "interrupted")
    assert slot["next_token"][0]["n_decoded"] < 500


async def test_an_overflow_is_recognised_and_answered_by_a_summary(connect):
    with pytest.raises(ContextOverflow):
        await connect()(Request([Message("user", "sea " * 3000)]))
    events, sink = collector()
    async with running(connect(max_tokens=8), tools=[], sinks=[sink]) as (ann, _):
        for text in ("The sea is deep and cold. " * 100, "The sky is wide and blue. " * 200):
            await ann.ask(Agent.run, f"{text}What is it like?")
    assert [each.outcome for each in events if each.name == "context"] == ["summarised"]
