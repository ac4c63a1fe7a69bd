"""Guards, fallbacks, custom models and the scripted model."""

import subprocess
import sys

import pytest

from actorkit import Breaker, RateLimit, Semaphore, gather
from actorkit.agents import (
    Agent,
    Delta,
    Message,
    Model,
    ModelError,
    Reply,
    Request,
    ScriptedModel,
    ToolCall,
    Usage,
)
from agent_kit import running, streamed
from virtual_time import takes

pytestmark = pytest.mark.anyio

HELLO = Request([Message("user", "hello")])


async def test_a_model_of_the_users_own_needs_one_method():
    class Parrot(Model):
        async def complete(self, request):
            return Reply(request.messages[-1].text)

    async with running(Parrot("parrot")) as (ann, _):
        delta, _, result = await streamed(ann, "two words")
    assert (delta, result.output) == (Delta("two words"), "two words")
    assert result.usage.output_tokens > 0


async def test_a_model_is_called_under_its_guards():
    model = ScriptedModel(lambda request: "hi", seconds=1, guards=[Semaphore(2)])
    with takes(3):
        await gather(*[lambda: model(HELLO)] * 6)


async def test_a_limit_of_tokens_is_corrected_by_the_real_usage():
    tokens, calls = RateLimit(1000, per=60), RateLimit(10, per=60)
    guards = [calls, tokens.weighted(lambda request: request.tokens)]
    await ScriptedModel([Reply("hi", usage=Usage(300, 100))], guards=guards)(HELLO)
    assert [(await each.status()).available for each in (calls, tokens)] == [9, 600]


async def test_the_fallback_answers_and_an_open_breaker_spares_the_first(caplog):
    spare = ScriptedModel(lambda request: "spare")
    first = ScriptedModel(
        lambda it: ConnectionError(), guards=[Breaker(failures=2)], fallback=spare
    )
    agent = Agent(first)
    assert [(await agent.run("go")).output for _ in range(3)] == ["spare"] * 3
    assert len(first.requests) == 2
    assert "is asked, because" in caplog.text


@pytest.mark.parametrize(
    ("messages", "text"),
    [
        ([Message("assistant", "", (ToolCall("a", id="1"),))], "have no results"),
        ([Message("tool", "x", call_id="1")], "follows no such call"),
        ([Message("user", "hi")], "no reply left"),
    ],
)
async def test_the_scripted_model_refuses_what_a_provider_would(messages, text):
    with pytest.raises(ModelError, match=text):
        await ScriptedModel([])(Request(messages))


@pytest.mark.slow
def test_an_sdk_is_loaded_on_first_use_and_its_absence_names_the_extra():
    program = """
import sys, actorkit
assert "msgspec" not in sys.modules
import actorkit.agents
assert not {"openai", "anthropic", "mcp", "pydantic"} & set(sys.modules)
sys.modules["openai"] = None
actorkit.agents.OpenAIModel("m", base_url="http://127.0.0.1:1")
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert done.stderr.strip().endswith(
        'OpenAIModel needs openai: in a clone, pip install ".[openai]"'
    )


async def test_the_error_has_the_reasons_of_the_model_and_of_its_fallback():
    spare = ScriptedModel([LookupError("no such model")])
    with pytest.raises(ModelError, match=r"(?s)no such model.*wrong key") as caught:
        await ScriptedModel([PermissionError("wrong key")], fallback=spare)(HELLO)
    assert isinstance(caught.value.__cause__, LookupError)
