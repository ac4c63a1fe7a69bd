"""`mcp_server`, with the official client: in memory, over stdio and over HTTP on loopback."""

import dataclasses
import json
import socket
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import anyio
import attrs
import httpx2
import pydantic
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver.exceptions import ToolError
from mcp.types import (
    ElicitationCapability,
    ElicitResult,
    ErrorData,
    UrlElicitationCapability,
)
from starlette.applications import Starlette
from starlette.routing import Mount

from actorkit import Actor, MemoryStore, handler, open_system, query, report_progress
from actorkit.agents import (
    Agent,
    Budget,
    Offer,
    ScriptedModel,
    Team,
    ToolCall,
    Worker,
    current_deps,
    decide,
)
from actorkit.integrations.mcp import Expose, Target, calls, mcp_server, turns
from ports import free_port, wait_until_served

pytestmark = pytest.mark.anyio

EXAMPLE = Path(__file__).parents[2] / "examples" / "mcp_server.py"
NO_TELEMETRY = {"OTEL_SDK_DISABLED": "true"}
YES = ElicitResult(action="accept", content={"approve": True})

# "auto" is version 2026-07-28 of the protocol, and "legacy" is the version before it.
both_versions = pytest.mark.parametrize("mode", ["auto", "legacy"])
plain_and_durable = pytest.mark.parametrize("durable", [False, True], ids=["plain", "durable"])
only_asyncio = pytest.mark.parametrize("anyio_backend", ["asyncio"])  # uvicorn needs it.


@pytest.fixture(autouse=True)
def no_telemetry(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")


@pytest.fixture
async def system():
    async with open_system(store=MemoryStore(), drain=0) as system:
        yield system


@attrs.frozen
class Point:
    x: int
    y: int = 0


@dataclasses.dataclass
class Line:
    points: list[Point]


class Label(pydantic.BaseModel):
    text: str = pydantic.Field(alias="labelText", min_length=1)


@attrs.frozen
class Tree:
    children: list["Tree"]


class Studio(Actor):
    @handler
    async def draw(self, start: Point, label: Label) -> Line:
        """Draw a line.

        Args:
            start: Where it begins.
        """
        return Line([start, Point(len(label.text))])

    @handler
    async def label(self, line: Line) -> Label:
        return Label(labelText=f"{line.points[0].x}")

    @query
    def forest(self) -> list[Tree]:
        return [Tree([Tree([])])]

    @handler
    async def greet(self) -> str:
        return "hello"

    @handler
    async def rest(self) -> None: ...

    @handler
    async def untyped(self):
        return {"a": 1}

    @handler
    async def mistyped(self) -> int:
        return "secret"

    @handler(raises=LookupError)
    async def fail(self, declared: bool) -> None:
        raise KeyError("no such brush \udcff") if declared else RuntimeError("secret")

    @handler(raises=Exception)
    async def delegate(self) -> None:
        await (await self.spawn(Studio, name="secret")).ask(Studio.fail, False)

    @handler
    async def count(self, last: int) -> AsyncIterator[Point]:
        for number in range(last):
            yield Point(number)


class Desk(Actor):
    """Its jobs run until a test lets them end."""

    def __init__(self, log, may_end):
        self.log, self.may_end = log, may_end

    @handler(timeout=None)
    async def work(self, job: str) -> str:
        self.log.append(f"{job} began")
        try:
            await self.may_end.wait()
        except anyio.get_cancelled_exc_class():
            self.log.append(f"{job} was interrupted")
            raise
        return job

    @handler(timeout=None)
    async def work_aloud(self, job: str) -> AsyncIterator[str]:
        yield "started"
        yield await self.work(job)


def text_of(result):
    return "".join(each.text for each in result.content)


def error_of(result):
    assert result.is_error, result
    return text_of(result)


class Progress(list):
    async def __call__(self, progress, total, message):
        self.append(message if progress == len(self) + 1 else f"out of order: {progress}")


async def until(condition):
    while not condition():  # noqa: ASYNC110
        await anyio.sleep(0.01)


@asynccontextmanager
async def cancelled_at_the_end(function, *args, **kwargs):
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(partial(function, *args, **kwargs))
        yield
        tasks.cancel_scope.cancel()


async def studio_server(system, *methods, **options):
    studio = await system.spawn(Studio)
    return mcp_server(*(Expose(method, studio) for method in methods), **options)


# Handlers.


async def test_only_what_was_chosen_is_offered(system):
    async with Client(await studio_server(system, Studio.draw, Studio.forest)) as client:
        draw, forest = (await client.list_tools()).tools
        assert (draw.name, draw.description, draw.annotations) == ("draw", "Draw a line.", None)
        assert draw.input_schema["properties"]["start"]["description"] == "Where it begins."
        assert {*draw.input_schema["required"]} == {"start", "label"}
        assert forest.annotations.read_only_hint
        assert "Unknown tool" in error_of(await client.call_tool("greet"))


@both_versions
async def test_records_are_arguments_and_results(system, mode):
    line = {"points": [{"x": 5, "y": 0}, {"x": 2, "y": 0}]}
    cases = {
        Studio.draw: ({"start": {"x": 5}, "label": {"labelText": "ab"}}, line, json.dumps(line)),
        Studio.label: ({"line": line}, {"labelText": "5"}, '{"labelText": "5"}'),
        Studio.forest: (
            {},
            {"result": [{"children": [{"children": []}]}]},
            '[{"children": [{"children": []}]}]',
        ),
        Studio.greet: ({}, None, "hello"),
        Studio.rest: ({}, None, ""),
        Studio.untyped: ({}, None, '{"a": 1}'),
    }
    async with Client(await studio_server(system, *cases), mode=mode) as client:
        schemas = {each.name: each.output_schema for each in (await client.list_tools()).tools}
        for method, (arguments, structured, text) in cases.items():
            result = await client.call_tool(method.__name__, arguments)
            assert (result.structured_content, text_of(result)) == (structured, text)
            assert not result.is_error
            assert (schemas[method.__name__] is None) == (structured is None)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ({"start": {"x": 1}}, "label"),
        ({"start": {"x": "far"}, "label": {"labelText": "a"}}, "start.x"),
        ({"start": {"x": 1}, "label": {"labelText": ""}}, "at least 1 character"),
        ({"start": {"x": 1}, "label": {"labelText": "a"}, "self": 1}, "no parameter 'self'"),
    ],
)
async def test_invalid_arguments_are_explained(system, arguments, problem):
    async with Client(await studio_server(system, Studio.draw)) as client:
        assert problem in error_of(await client.call_tool("draw", arguments))


@both_versions
async def test_only_declared_errors_reach_the_client(system, mode, caplog):
    server = await studio_server(system, Studio.fail, Studio.delegate, Studio.mistyped)
    async with Client(server, mode=mode) as client:
        declared = await client.call_tool("fail", {"declared": True})
        assert error_of(declared).startswith("KeyError: 'no such brush")
        for call in [("fail", {"declared": False}), ("delegate", {}), ("mistyped", {})]:
            caplog.clear()
            assert "secret" not in error_of(await client.call_tool(*call))
            assert "secret" in caplog.text


async def test_a_stopped_actor_and_a_faulty_function_reveal_nothing(system, caplog):
    studio = await system.spawn(Studio, name="secret")
    await studio.stop()
    server = mcp_server(
        Expose(Studio.greet, studio),
        Expose(Agent, studio),
        Expose(Studio.rest, lambda context: {}["secret"]),
        Expose(Studio.forest, lambda context: "secret"),
    )
    async with Client(server) as client:
        for call in [("greet",), ("agent", {"prompt": "Hi"}), ("rest",), ("forest",)]:
            caplog.clear()
            assert error_of(await client.call_tool(*call)).startswith("The call failed on the")
            assert "secret" in caplog.text


@both_versions
@plain_and_durable
async def test_chunks_are_progress_and_the_result(system, mode, durable):
    studio, progress = await system.spawn(Studio, name="studio", durable=durable), Progress()
    async with Client(mcp_server(Expose(Studio.count, studio)), mode=mode) as client:
        result = await client.call_tool("count", {"last": 2}, progress_callback=progress)
    assert progress == ['{"x": 0, "y": 0}', '{"x": 1, "y": 0}']
    assert result.structured_content == {"result": [{"x": 0, "y": 0}, {"x": 1, "y": 0}]}


async def test_a_slow_client_misses_progress_but_does_not_delay_the_actor(system):
    studio, seen, may_read = await system.spawn(Studio), [], anyio.Event()

    async def read_slowly(progress, total, message):
        seen.append(message)
        await may_read.wait()

    async def use_the_actor():
        await until(lambda: seen)
        await studio.ask(Studio.greet)
        may_read.set()

    async with Client(mcp_server(Expose(Studio.count, studio))) as client:
        async with cancelled_at_the_end(use_the_actor):
            result = await client.call_tool("count", {"last": 1100}, progress_callback=read_slowly)
    assert (len(seen), len(result.structured_content["result"])) == (1001, 1100)


@plain_and_durable
async def test_a_stream_that_is_too_long_is_interrupted(system, durable, monkeypatch):
    monkeypatch.setattr(turns, "_MAX_STREAM_LENGTH", 5)
    desk = await system.spawn(partial(Desk, [], anyio.Event()), name="desk", durable=durable)
    async with Client(mcp_server(Expose(Desk.work_aloud, desk))) as client:
        assert "longer than 5" in error_of(await client.call_tool("work_aloud", {"job": "a"}))
    assert not await desk.interrupt()


async def test_a_stream_that_starts_again_repeats_no_chunk_in_the_result():
    log, may_end, progress = [], anyio.Event(), Progress()

    async def restart_the_desk():
        await until(lambda: log)
        await sibling.tell(Studio.fail, False)
        await until(lambda: log.count("a began") == 2)
        may_end.set()

    async with open_system(store=MemoryStore(), strategy="one_for_all") as system:
        desk = await system.spawn(partial(Desk, log, may_end), name="desk", durable=True)
        sibling = await system.spawn(Studio)
        async with Client(mcp_server(Expose(Desk.work_aloud, desk, name="work"))) as client:
            async with cancelled_at_the_end(restart_the_desk):
                result = await client.call_tool("work", {"job": "a"}, progress_callback=progress)
    assert result.structured_content == {"result": ["started", "a"]}
    assert progress == ["started", "started", "a"]


# Cancellation.


@both_versions
@plain_and_durable
@pytest.mark.parametrize("method", [Desk.work, Desk.work_aloud])
async def test_cancelling_ends_that_call_and_no_other(system, mode, durable, method):
    log, may_end, results = [], anyio.Event(), []
    desk = await system.spawn(partial(Desk, log, may_end), name="desk", durable=durable)
    scopes = {job: anyio.CancelScope() for job in ("running", "queued", "last")}

    async def call(job):
        with scopes[job]:
            results.append(await client.call_tool("work", {"job": job}))

    async with Client(mcp_server(Expose(method, desk, name="work")), mode=mode) as client:
        async with anyio.create_task_group() as tasks:
            for job in scopes:
                tasks.start_soon(call, job)
                await anyio.sleep(1)
            scopes["queued"].cancel()
            await anyio.sleep(1)
            assert log == ["running began"]
            scopes["running"].cancel()
            await anyio.sleep(1)
            may_end.set()
    assert log == ["running began", "running was interrupted", "last began"]
    assert ["last" in text_of(each) for each in results] == [True]


@pytest.mark.slow
@plain_and_durable
async def test_the_server_may_end_a_call_too(system, durable):
    log = []
    desk = await system.spawn(partial(Desk, log, anyio.Event()), name="desk", durable=durable)

    async def interrupt():
        await until(lambda: "b began" in log)
        await desk.interrupt()

    async with Client(mcp_server(Expose(Desk.work, desk, timeout=30))) as client:
        async with cancelled_at_the_end(interrupt):
            assert "after 30 seconds" in error_of(await client.call_tool("work", {"job": "a"}))
            assert "server interrupted" in error_of(await client.call_tool("work", {"job": "b"}))
    assert log == ["a began", "a was interrupted", "b began", "b was interrupted"]


async def test_a_full_mailbox_is_reported(system):
    log = []
    desk = await system.spawn(partial(Desk, log, anyio.Event()), capacity=1, overflow="reject")
    await desk.tell(Desk.work, "a")
    await until(lambda: log)
    await desk.tell(Desk.work, "b")
    async with Client(mcp_server(Expose(Desk.work, desk))) as client:
        assert "busy" in error_of(await client.call_tool("work", {"job": "c"}))


@both_versions
@plain_and_durable
@pytest.mark.parametrize("approvals", ["deny", "ask"])
async def test_cancelling_interrupts_an_agent(system, mode, durable, approvals):
    log = []
    model = ScriptedModel([ToolCall("work", {"job": "a"}), "Never."])

    async def work(job: str) -> str:
        return await Desk(log, anyio.Event()).work(job)

    agent = await system.spawn(partial(Agent, model, tools=[work]), name="a", durable=durable)
    server = mcp_server(Expose(Agent, agent, approvals=approvals))
    async with Client(server, mode=mode, elicitation_callback=User()) as client:
        async with cancelled_at_the_end(client.call_tool, "agent", {"prompt": "Work."}):
            await until(lambda: log)
        await anyio.sleep(1)
        assert (log, len(model.requests)) == (["a began", "a was interrupted"], 1)


# Agents.


def recite(request):
    return " ".join(each.text for each in request.messages if each.role == "user")


class Parrot(Agent):
    model = ScriptedModel(recite)


class Parrots(Team):
    members = (Parrot,)


async def search(topic: str) -> str:
    await anyio.sleep(1)
    await report_progress("halfway")
    await anyio.sleep(1)
    return "private result"


async def ask(client, prompt="Go.", tool="agent", **options):
    return await client.call_tool(tool, {"prompt": prompt}, **options)


@both_versions
@plain_and_durable
async def test_an_agent_reports_its_tools_and_gives_typed_output(system, mode, durable):
    class Surveyor(Agent[Point]):
        """Find a place."""

        instructions = "private"
        tools = (search,)
        model = ScriptedModel(
            [
                ToolCall("search", {"topic": "private"}),
                ToolCall("search", {}),
                ToolCall("final_answer", {"x": 3}),
            ]
        )

    surveyor, progress = await system.spawn(Surveyor, name="s", durable=durable), Progress()
    async with Client(mcp_server(Expose(Surveyor, surveyor)), mode=mode) as client:
        [tool] = (await client.list_tools()).tools
        assert (tool.description, tool.output_schema["required"]) == ("Find a place.", ["x"])
        result = await ask(client, tool="surveyor", progress_callback=progress)
    assert result.structured_content == {"x": 3, "y": 0}
    assert progress == [
        *("Calling search", "search: halfway", "search has finished"),
        *("Calling search", "search has failed"),
    ]


async def test_the_tools_of_a_worker_are_reported(system):
    class Scout(Agent):
        model = ScriptedModel([ToolCall("search", {"topic": "a"}), "Found."])
        tools = (search,)

    model, progress = ScriptedModel([ToolCall("scout", {"task": "Look."}), "Done."]), Progress()
    agent = await system.spawn(partial(Agent, model, tools=[Worker(Scout, name="scout")]))
    async with Client(mcp_server(Expose(Agent, agent))) as client:
        assert text_of(await ask(client, progress_callback=progress)) == "Done."
    assert progress == ["Calling scout", "Calling search", "search: halfway", "scout has finished"]


@plain_and_durable
@pytest.mark.parametrize("cls", [Parrot, Parrots])
async def test_calls_share_a_conversation_only_by_a_session(system, cls, durable):
    ref = await system.spawn(cls, name="parrot", durable=durable)
    await ref.ask(cls.run, "local")
    server = mcp_server(
        Expose(cls, ref, name="once"), Expose(cls, Target(ref, session="chat"), name="chat")
    )
    async with Client(server) as client:
        asked = [("a", "chat"), ("b", "once"), ("c", "once"), ("d", "chat")]
        assert [text_of(await ask(client, *each)) for each in asked] == ["a", "b", "c", "a d"]


async def test_the_conversation_of_a_single_call_is_dropped(system):
    parrot = await system.spawn(Parrot)
    async with Client(mcp_server(Expose(Parrot, parrot))) as client:
        assert text_of(await ask(client, "forget me", "parrot")) == "forget me"
    await parrot.ask(Parrot.run, "keep me")
    stored = (await parrot.checkpoints())[-1].scratchpad
    assert {each.text for each in stored.messages.values()} == {"keep me"}


async def test_the_client_cannot_choose_deps_or_a_blank_prompt(system):
    async with Client(mcp_server(Expose(Agent, await system.spawn(Parrot)))) as client:
        chosen = await client.call_tool("agent", {"prompt": "Hi", "deps": "admin"})
        assert "no parameter 'deps'" in error_of(chosen)
        assert "not blank" in error_of(await ask(client, " "))


async def test_a_run_without_an_answer_is_an_error(system, caplog):
    class Typed(Agent[Point]):
        model = ScriptedModel(lambda request: "No idea.")
        budget = Budget(steps=2)

    class Spent(Agent):
        model = ScriptedModel([ToolCall("search", {"topic": "a"}), "So far, nothing."])
        tools, budget = (search,), Budget(steps=2)

    class Broken(Agent):
        model = ScriptedModel([PermissionError("secret")])

    tools = [Expose(cls, await system.spawn(cls)) for cls in (Typed, Spent, Broken)]
    async with Client(mcp_server(*tools)) as client:
        stopped = "The agent stopped before it had finished (steps)."
        assert error_of(await ask(client, tool="typed")) == stopped
        assert error_of(await ask(client, tool="spent")) == f"{stopped}\n\nSo far, nothing."
        assert "secret" not in error_of(await ask(client, tool="broken"))
        assert "secret" in caplog.text


# Approvals.


async def pay(cents: int) -> str:
    return f"paid {cents}"


def pay_each(request):
    if request.messages[-1].role == "user":
        return [ToolCall("pay", {"cents": int(it)}) for it in request.messages[-1].text.split()]
    return "; ".join(each.text for each in request.messages if each.role == "tool")


class Cashier(Agent):
    model = ScriptedModel(pay_each)
    tools = (Offer(pay, approval=True),)


class Cashiers(Team):
    members = (Cashier,)


class User:
    def __init__(self, answer=YES, seconds=0):
        self.answer, self.seconds, self.questions = answer, seconds, []

    async def __call__(self, context, params):
        self.questions.append(params.message)
        await anyio.sleep(self.seconds)
        return self.answer(params.message) if callable(self.answer) else self.answer


@pytest.mark.slow
@both_versions
@plain_and_durable
@pytest.mark.parametrize("cls", [Cashier, Cashiers])
async def test_the_user_decides_each_call(system, mode, durable, cls):
    ref = await system.spawn(cls, name="cashier", durable=durable)
    user = User(lambda question: YES if "5" in question else ElicitResult(action="decline"))
    server = mcp_server(Expose(cls, ref, name="agent", approvals="ask"))
    async with Client(server, mode=mode, elicitation_callback=user) as client:
        denied = "Not run: approval was denied. The reason: the user did not allow it."
        assert text_of(await ask(client, "5 9")) == f"paid 5; {denied}"
    assert sorted(user.questions) == [
        f'The agent wants to call pay with {{"cents":{cents}}}' for cents in (5, 9)
    ]


@both_versions
@pytest.mark.parametrize(
    "answer",
    [
        ElicitResult(action="accept", content={"approve": False}),
        ElicitResult(action="accept", content={"approve": "false"}),
        ElicitResult(action="accept", content={}),
        ElicitResult(action="cancel", content={"approve": True}),
    ],
)
async def test_only_a_clear_yes_approves(system, mode, answer):
    server = mcp_server(Expose(Agent, await system.spawn(Cashier), approvals="ask"))
    async with Client(server, mode=mode, elicitation_callback=User(answer)) as client:
        assert "did not allow" in text_of(await ask(client, "5"))


@both_versions
@pytest.mark.parametrize("case", ["not allowed", "no elicitation", "only URLs"])
async def test_a_call_is_denied_at_once_if_nobody_can_be_asked(system, mode, case):
    user, began = User(), anyio.current_time()
    options = {} if case == "no elicitation" else {"elicitation_callback": user}
    if case == "only URLs":
        options["elicitation_capabilities"] = ElicitationCapability(url=UrlElicitationCapability())
    policy = {} if case == "not allowed" else {"approvals": "ask"}
    server = mcp_server(Expose(Agent, await system.spawn(Cashier), **policy))
    async with Client(server, mode=mode, **options) as client:
        assert "nobody can approve" in text_of(await ask(client, "5"))
    assert (user.questions, anyio.current_time() - began < 1) == ([], True)


@pytest.mark.parametrize(
    ("user", "text"),
    [(User(seconds=61), "in time"), (User(ErrorData(code=-1, message="no")), "nobody can")],
)
async def test_an_older_client_that_does_not_answer_denies(system, user, text):
    tool = Expose(Agent, await system.spawn(Cashier), approvals="ask", approval_timeout=60)
    async with Client(mcp_server(tool), mode="legacy", elicitation_callback=user) as client:
        assert text in text_of(await ask(client, "5"))


@both_versions
async def test_a_restart_during_a_question_loses_no_answer(mode):
    async def restart_the_cashier():
        await until(lambda: user.questions)
        await sibling.tell(Studio.fail, False)

    async with open_system(store=MemoryStore(), strategy="one_for_all") as system:
        cashier = await system.spawn(Cashier, name="cashier", durable=True)
        sibling, user = await system.spawn(Studio), User(seconds=60)
        server = mcp_server(Expose(Agent, cashier, approvals="ask"))
        async with Client(server, mode=mode, elicitation_callback=user) as client:
            async with cancelled_at_the_end(restart_the_cashier):
                assert text_of(await ask(client, "5")) == "paid 5"
    assert len(user.questions) == 1


async def test_a_client_is_asked_only_about_its_own_run(system):
    cashier, users = await system.spawn(Cashier), {"5": User(seconds=10), "9": User(seconds=10)}
    server = mcp_server(Expose(Agent, Target(cashier, session="shared"), approvals="ask"))

    async def call(cents):
        async with Client(server, elicitation_callback=users[cents]) as client:
            assert text_of(await ask(client, cents)).endswith(f"paid {cents}")

    async with anyio.create_task_group() as tasks:
        for cents in users:
            tasks.start_soon(call, cents)
    assert [[it[-2] for it in user.questions] for user in users.values()] == [["5"], ["9"]]


async def test_the_application_may_decide(system):
    cashier, progress = await system.spawn(Cashier), Progress()

    async def approve():
        await anyio.sleep(30)
        [approval] = await cashier.ask(Agent.approvals)
        await decide(cashier, approval.id, True)

    tool = Expose(Agent, cashier, approvals="wait", approval_timeout=60)
    async with Client(mcp_server(tool), elicitation_callback=User()) as client:
        async with cancelled_at_the_end(approve):
            assert text_of(await ask(client, "5", progress_callback=progress)) == "paid 5"
        assert "nobody approved it in time" in text_of(await ask(client, "5"))
    assert progress == ["Calling pay", "Waiting for approval of pay", "pay has finished"]


def send(client, paused=None):
    """Send one request of a call. If the call is paused, approve all that it asks."""
    return client.session.call_tool(
        "agent",
        {"prompt": "5"},
        input_responses=paused and dict.fromkeys(paused.input_requests, YES),
        request_state=paused and paused.request_state,
        allow_input_required=True,
    )


@plain_and_durable
@pytest.mark.parametrize("ending", ["timeout", "shutdown"])
async def test_an_abandoned_pause_frees_the_agent(system, durable, ending):
    cashier = await system.spawn(Cashier, name="cashier", durable=durable)
    server = mcp_server(Expose(Agent, cashier, approvals="ask", approval_timeout=60))
    async with Client(server, elicitation_callback=User()) as client:
        paused = await send(client)
        await anyio.sleep(59)
        assert len(await cashier.ask(Agent.approvals)) == 1
        if ending == "timeout":
            await anyio.sleep(2)
            assert await cashier.ask(Agent.approvals) == []
            assert "expired" in error_of(await send(client, paused))
    assert await cashier.ask(Agent.approvals) == []


async def test_a_pause_is_resumed_once_and_only_for_the_same_target(system):
    family, user = await system.family(Cashier, name="cashiers"), "ann"
    server = mcp_server(Expose(Agent, lambda context: family[user], approvals="ask"))
    async with Client(server, elicitation_callback=User()) as client:
        paused, user = await send(client), "bob"
        assert "expired" in error_of(await send(client, paused))
        user = "ann"
        assert text_of(await send(client, paused)) == "paid 5"
        assert "already answered" in error_of(await send(client, paused))
        with pytest.raises(MCPError, match="Invalid or expired"):
            await send(client, paused.model_copy(update={"request_state": "made up"}))


async def test_the_result_is_kept_if_someone_else_decides_during_a_pause(system):
    cashier = await system.spawn(Cashier)
    server = mcp_server(Expose(Agent, cashier, approvals="ask"))
    async with Client(server, elicitation_callback=User()) as client:
        paused = await send(client)
        await decide(cashier, *paused.input_requests, False, "the manager said no.")
        await anyio.sleep(10)
        assert "the manager said no" in text_of(await send(client, paused))


async def test_a_resumed_call_may_outlast_the_approval_timeout(system):
    model = ScriptedModel(pay_each, seconds=20)
    cashier = await system.spawn(partial(Cashier, model))
    server = mcp_server(Expose(Agent, cashier, approvals="ask", approval_timeout=10))
    async with Client(server, elicitation_callback=User(seconds=9)) as client:
        assert text_of(await ask(client, "5")) == "paid 5"


async def test_the_number_of_paused_calls_is_bounded(system, monkeypatch):
    monkeypatch.setattr(calls, "_MAX_PAUSED_CALLS", 1)
    cashiers = iter([await system.spawn(Cashier), await system.spawn(Cashier)])
    server = mcp_server(Expose(Agent, lambda context: next(cashiers), approvals="ask"))
    async with Client(server, elicitation_callback=User()) as client:
        await send(client)
        assert "too many calls" in text_of(await send(client))


# Setting up.


async def test_mistakes_are_refused_when_the_server_is_built(system):
    class Typed(Agent[Point]):
        pass

    ref, family = await system.spawn(Studio), await system.family(Parrot, name="parrots")
    greet = Expose(Studio.greet, ref)
    mistakes = {
        "own deps and budget": lambda: Expose(Typed.run, ref),
        "instead of its run": lambda: Expose(Team.run_stream, ref),
        "For a family": lambda: Expose(Parrot, family),
        "is a Ref, a Target or a function": lambda: Expose(Studio.greet, Studio),
        "1 to 128": lambda: Expose(Parrot, ref, name="a b"),
        "approvals is one of": lambda: Expose(Parrot, ref, approvals="allow"),
        "has approvals": lambda: Expose(Studio.greet, ref, approvals="ask"),
        "positive": lambda: Expose(Parrot, ref, timeout=0),
        "takes deps": lambda: Expose(Studio.greet, Target(ref, deps=1)),
        "not empty": lambda: Target(ref, session=""),
        "text or None": lambda: Target(ref, session=1),
        "takes tools such as": lambda: mcp_server(ref),
        "two tools": lambda: mcp_server(greet, greet),
        "named 'greet'": lambda: mcp_server(greet).add_tool(pay, "greet"),
    }
    for text, mistake in mistakes.items():
        with pytest.raises((TypeError, ValueError), match=text):
            mistake()


async def test_the_features_of_the_sdk_still_work(system):
    @asynccontextmanager
    async def lifespan(server):
        yield await system.spawn(Parrot)

    async def from_lifespan(context):
        return context.request_context.lifespan_context

    studio = await system.spawn(Studio)
    tools = Expose(Agent, from_lifespan, approvals="ask"), Expose(Studio.count, studio)
    server = mcp_server(*tools, instructions="Be brief.", lifespan=lifespan)
    server.tool()(pay)
    assert text_of(await server.call_tool("count", {"last": 1})) == '[{"x": 0, "y": 0}]'
    server.remove_tool("count")
    async with Client(server, elicitation_callback=User()) as client:
        assert client.instructions == "Be brief."
        assert [each.name for each in (await client.list_tools()).tools] == ["agent", "pay"]
        assert text_of(await client.call_tool("pay", {"cents": 1})) == "paid 1"
        assert text_of(await ask(client, "Hi")) == "Hi"


def test_a_missing_package_names_the_extra():
    code = "import sys; sys.modules['mcp'] = None; import actorkit.integrations.mcp"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'pip install ".[mcp]"' in done.stderr


# Real transports.

PROGRAM = """
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import anyio
from actorkit import Actor, MemoryStore, handler, open_system
from actorkit.integrations.mcp import Expose, mcp_server


class Noisy(Actor):
    @asynccontextmanager
    async def lifespan(self):
        print("noise before")
        yield
        print("noise after", flush=True)

    @handler(timeout=None)
    async def hang(self) -> AsyncIterator[str]:
        yield "started"
        await anyio.sleep_forever()

    @handler
    async def greet(self) -> str:
        print("noise during")
        return "hello"


async def main():
    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Noisy, name="noisy", durable=True)
        await mcp_server(Expose(Noisy.hang, ref), Expose(Noisy.greet, ref)).run_stdio_async()


anyio.run(main, backend=sys.argv[1])
"""


def command(*arguments):
    return StdioServerParameters(command=sys.executable, args=[*arguments], env=NO_TELEMETRY)


@pytest.mark.slow
@pytest.mark.real_time
@both_versions
async def test_progress_and_cancellation_over_stdio(anyio_backend, mode):
    progress = Progress()
    async with Client(command("-c", PROGRAM, anyio_backend), mode=mode) as client:
        async with cancelled_at_the_end(client.call_tool, "hang", progress_callback=progress):
            await until(lambda: progress)
        # The actor is durable, so it would hang for ever if its turn were not interrupted.
        assert text_of(await client.call_tool("greet")) == "hello"
    assert progress == ["started"]


@pytest.mark.slow
def test_only_the_protocol_reaches_stdout():
    client = {"name": "test", "version": "1"}
    hello = {"protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client}
    requests = [("initialize", hello), ("tools/call", {"name": "greet"})]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    arguments = [sys.executable, "-E", "-c", PROGRAM, "asyncio"]  # -E ignores PYTHONUNBUFFERED.
    with subprocess.Popen(arguments, text=True, **pipes) as process:
        for id, (method, params) in enumerate(requests):
            request = {"jsonrpc": "2.0", "id": id, "method": method, "params": params}
            print(json.dumps(request), file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["id"] == id
        rest, errors = process.communicate(timeout=60)
    assert (rest, errors.count("noise"), process.returncode) == ("", 3, 0)


@asynccontextmanager
async def serving(server, **options):
    """Mount the server in another application, and yield its URL."""
    routes = [Mount("/tools", server.streamable_http_app(**options))]
    app = Starlette(routes=routes, lifespan=lambda app: server.session_manager.run())
    web = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(web.serve, [listener])
            await until(lambda: web.started)
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}/tools/mcp"
            finally:
                web.should_exit = True


@asynccontextmanager
async def connected(url, token="made-up", **options):
    headers = {"authorization": f"Bearer {token}"}
    async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
        async with Client(streamable_http_client(url, http_client=http), **options) as client:
            yield client


@pytest.mark.real_time
@only_asyncio
@both_versions
async def test_progress_cancellation_and_approval_over_http(system, mode):
    log, progress = [], Progress()
    desk = await system.spawn(partial(Desk, log, anyio.Event()), name="desk", durable=True)
    cashier = Expose(Agent, await system.spawn(Cashier), approvals="ask")
    async with (
        serving(mcp_server(Expose(Desk.work_aloud, desk), cashier)) as url,
        connected(url, mode=mode, elicitation_callback=User()) as client,
    ):
        call = partial(client.call_tool, "work_aloud", {"job": "a"}, progress_callback=progress)
        async with cancelled_at_the_end(call):
            await until(lambda: progress and log)
        await until(lambda: "a was interrupted" in log)
        assert text_of(await ask(client, "5")) == "paid 5"
    assert progress == ["started"]


class Tokens:
    async def verify_token(self, token):
        user = {"made-up-1": "ann", "made-up-2": "bob", "made-up-3": "eve"}.get(token)
        return user and AccessToken(token=token, client_id="app", scopes=[], subject=user)


@pytest.mark.slow
@pytest.mark.real_time
@only_asyncio
@both_versions
async def test_each_signed_in_user_has_a_member_and_deps(system, mode):
    class Personal(Agent[str, str]):
        model = ScriptedModel(lambda request: f"{request.instructions}: {recite(request)}")

        def instructions(self):
            return current_deps()

    family = await system.family(Personal, name="users")

    def to_user(context):
        if (user := get_access_token().subject) == "eve":
            raise ToolError("Your account is closed.")
        return Target(family[user], session="mcp", deps=user)

    address = "http://127.0.0.1:1"  # It is only named in responses.
    auth = AuthSettings(
        issuer_url=address, resource_server_url=address, validate_token_resource=False
    )
    server = mcp_server(Expose(Personal, to_user, name="agent"), auth=auth, token_verifier=Tokens())
    answers = []
    async with serving(server) as url:
        for number, prompt in [(1, "a"), (2, "b"), (1, "c"), (3, "d")]:
            async with connected(url, f"made-up-{number}", mode=mode) as client:
                answers.append(text_of(await ask(client, prompt)))
        async with httpx2.AsyncClient(trust_env=False) as http:
            assert (await http.post(url, json={})).status_code == 401
    assert answers == ["ann: a", "bob: b", "ann: a c", "Your account is closed."]


@pytest.mark.real_time
async def test_the_app_serves_on_each_backend_and_refuses_bad_requests(system):
    server = await studio_server(system, Studio.greet)
    transport, url = httpx2.ASGITransport(server.streamable_http_app()), "http://127.0.0.1:1/mcp"
    good = {"content-type": "application/json", "accept": "application/json, text/event-stream"}
    cases = [
        (400, {}, b"{"),
        (400, {}, b"{}"),
        (403, {"origin": "http://other.invalid"}, b"{}"),
        (413, {}, b" " * (4 * 2**20 + 1)),
        (421, {"host": "other.invalid"}, b"{}"),
    ]
    async with server.session_manager.run(), httpx2.AsyncClient(transport=transport) as http:
        for status, headers, body in cases:
            response = await http.post(url, headers=good | headers, content=body)
            assert response.status_code == status
        async with Client(streamable_http_client(url, http_client=http)) as client:
            assert text_of(await client.call_tool("greet")) == "hello"


async def use_the_example(client):
    progress = Progress()
    tools = [each.name for each in (await client.list_tools()).tools]
    assert tools == ["look_up", "take_inventory", "assistant"]
    result = await ask(client, "Some tea, please.", "assistant")
    assert result.structured_content == {"reserved": True, "remark": "One tea is reserved."}
    result = await client.call_tool("look_up", {"name": "tea"})
    assert result.structured_content == {"name": "tea", "count": 1}
    await client.call_tool("take_inventory", progress_callback=progress)
    await until(lambda: len(progress) == 2)


@pytest.mark.slow
@pytest.mark.real_time
@only_asyncio
async def test_the_example_over_stdio():
    async with Client(command(str(EXAMPLE)), elicitation_callback=User()) as client:
        await use_the_example(client)


@pytest.mark.slow
@pytest.mark.real_time
@only_asyncio
async def test_the_example_over_http():
    arguments = [sys.executable, EXAMPLE, "--port", str(port := free_port())]
    with subprocess.Popen(arguments) as process:  # noqa: ASYNC220
        try:
            await anyio.to_thread.run_sync(wait_until_served, process, port)
            url = f"http://127.0.0.1:{port}/mcp"
            async with connected(url, elicitation_callback=User()) as client:
                await use_the_example(client)
        finally:
            process.kill()
