"""An agent keeps its working copy of the conversation between runs, which must change nothing."""

from functools import partial
from random import Random

import pytest

from actorkit import MemoryStore, open_system
from actorkit.agents import Agent, Attachment, ContextPolicy, ScriptedModel
from agent_kit import call, page

pytestmark = pytest.mark.anyio

POLICY = ContextPolicy(mask_after=2, mask_batch=2, keep_rounds=2)


def script(request):
    if not request.tools:
        return "a summary"
    if (last := request.messages[-1]).role == "user" and "read" in last.text:
        return call("page", number=len(request.messages), size=900)
    return "done " * 40


async def act(agent, random):
    choice = random.random()
    agent = agent.options(session="b") if random.random() < 0.1 else agent
    if choice < 0.1:
        await agent.ask(Agent.rewind)
    else:
        image = Attachment(random.randbytes(50), "image/png")
        prompt, attachments = random.choice(["read", "read", "chat"]), [image] * (choice < 0.3)
        await agent.ask(Agent.run, prompt, attachments=attachments)


async def requests_of(seed, actions_in_each_process):
    model, store, random = ScriptedModel(script, window=6000), MemoryStore(), Random(seed)
    factory = partial(Agent, model, tools=[page], context=POLICY)
    for count in actions_in_each_process:
        async with open_system(store=store, trace=None) as system:
            agent = await system.spawn(factory, name="ann", durable=True)
            for _ in range(count):
                await act(agent, random)
    return [(request.messages, request.tokens) for request in model.requests]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
async def test_an_agent_sends_the_same_requests_as_one_that_is_restarted_for_every_run(seed):
    requests = await requests_of(seed, [30])
    assert requests == await requests_of(seed, [1] * 30)
    texts = [message.text for messages, _ in requests for message in messages]
    assert any("old result" in text for text in texts)
    assert any("old attachment dropped" in text for text in texts)
