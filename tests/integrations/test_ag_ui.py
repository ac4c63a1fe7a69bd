"""The AG-UI app, called in this process. tests/servers has the tests with the reference client."""

import base64
import json
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial
from itertools import count

import anyio
import attrs
import pytest
from ag_ui.core import Event
from pydantic import TypeAdapter
from starlette.exceptions import HTTPException

import actorkit
from actorkit import MemoryStore, open_system, report_progress
from actorkit.agents import (
    Agent,
    Attachment,
    Handoff,
    Middleware,
    Offer,
    Refusal,
    Reply,
    Result,
    ScriptedModel,
    Team,
    Thinking,
    ToolCall,
    Worker,
    current_deps,
    decide,
    steer,
)
from actorkit.integrations.ag_ui import Caller, ag_ui_app

pytestmark = pytest.mark.anyio

EVENT = TypeAdapter(Event)
IDS = count()
PNG = b"\x89PNG not really"
REFUND = ToolCall("refund", {"cents": 900})


def by_header(request, thread_id):
    if "user" not in request.headers:
        raise HTTPException(401, "Log in.", {"WWW-Authenticate": "Bearer"})
    user = request.headers["user"]
    return Caller(user, deps=f"deps of {user}", session=thread_id, can_approve=user != "guest")


@attrs.define
class Response:
    status: int = 0
    headers: dict = attrs.Factory(dict)
    body: str = ""
    events: list = attrs.Factory(list)
    chunks_read: int = 0

    def of(self, kind):
        return [each for each in self.events if each["type"] == kind]

    @property
    def outcome(self):
        last = self.events[-1]
        return last["code"] if last["type"] == "RUN_ERROR" else last["outcome"]["type"]

    @property
    def interrupts(self):
        return self.events[-1]["outcome"]["interrupts"]

    @property
    def streamed(self):
        return "".join(each["delta"] for each in self.of("TEXT_MESSAGE_CONTENT"))


async def post(app, chunks, headers, on_event=lambda event: False, method="POST", slow=0):
    """Call the app. The client disconnects when `on_event` returns True."""
    response, left, chunks = Response(), anyio.Event(), [*chunks]

    async def receive():
        if response.chunks_read == len(chunks):
            await left.wait()
            return {"type": "http.disconnect"}
        if (chunk := chunks[response.chunks_read]) is None:
            await anyio.sleep_forever()
        response.chunks_read += 1
        more = response.chunks_read < len(chunks)
        return {"type": "http.request", "body": chunk, "more_body": more}

    async def send(message):
        if message["type"] == "http.response.start":
            response.status = message["status"]
            response.headers = {name.decode(): it.decode() for name, it in message["headers"]}
        elif not left.is_set():
            response.body += (text := message["body"].decode())
            if text.startswith("data: "):
                EVENT.validate_json(text[6:])
                response.events.append(event := json.loads(text[6:]))
                if on_event(event):
                    left.set()
                await anyio.sleep(slow)

    raw = [(name.encode(), value.encode()) for name, value in headers.items() if value]
    await app({"type": "http", "method": method, "path": "/", "headers": raw}, receive, send)
    return response


class Client:
    """Applies events by the rules of the reference client, and checks their order."""

    def __init__(self, app, user="ann", thread="t"):
        self.app, self.thread, self.messages, self.views = app, thread, [], []
        self.headers = {"content-type": "application/json", "user": user}

    async def say(self, content, **options):
        self.messages.append({"id": f"m{next(IDS)}", "role": "user", "content": content})
        return await self.run(**options)

    async def answer(self, *interrupts, **payload):
        entry = {"status": "resolved", "payload": payload}
        return await self.run(resume=[entry | {"interruptId": it["id"]} for it in interrupts])

    async def run(self, until=lambda event: False, slow=0, **fields):
        body = {"threadId": self.thread, "runId": f"r{next(IDS)}", "messages": self.messages}
        self.sent, self.open = json.dumps(body | fields).encode(), set()
        return await self.again(until, slow)

    async def again(self, until=lambda event: False, slow=0):
        def on_event(event):
            self.apply(event)
            self.views.append(self.shown)
            return until(event)

        self.open = set()
        return await post(self.app, [self.sent], self.headers, on_event, slow=slow)

    @property
    def shown(self):
        def text(message):
            calls = [it["function"]["name"] + "()" for it in message.get("toolCalls", ())]
            return "".join([str(message.get("content", "")), *calls])

        return [f"{each['role']}: {text(each)}" for each in self.messages]

    def message(self, id, role):
        if not any(each["id"] == id for each in self.messages):
            self.messages.append({"id": id, "role": role, "content": ""})
        return next(each for each in self.messages if each["id"] == id)

    def apply(self, event):
        kind, _, phase = event["type"].rpartition("_")
        key = (kind, event.get("toolCallId") or event.get("messageId"))
        if phase == "START":
            assert key not in self.open
            self.open.add(key)
        elif phase in ("CONTENT", "ARGS", "END"):
            assert key in self.open
            self.open -= {key} if phase == "END" else set()
        match event["type"]:
            case "RUN_FINISHED":
                assert not self.open
            case "TEXT_MESSAGE_CONTENT" | "REASONING_MESSAGE_CONTENT":
                role = "assistant" if kind == "TEXT_MESSAGE" else "reasoning"
                self.message(event["messageId"], role)["content"] += event["delta"]
            case "TOOL_CALL_START":
                call = {"id": event["toolCallId"], "type": "function"}
                call["function"] = {"name": event["toolCallName"], "arguments": "{}"}
                parent = self.message(event["parentMessageId"], "assistant")
                parent.setdefault("toolCalls", []).append(call)
            case "TOOL_CALL_RESULT":
                result = {"content": event["content"], "toolCallId": event["toolCallId"]}
                self.message(event["messageId"], "tool").update(result)
            case "MESSAGES_SNAPSHOT":
                new = {each["id"]: dict(each) for each in event["messages"]}
                assert len(new) == len(event["messages"])
                kept = (
                    () if any(it["role"] == "reasoning" for it in new.values()) else ["reasoning"]
                )
                old = [it for it in self.messages if it["id"] in new or it["role"] in kept]
                self.messages = [*(new.pop(it["id"], it) for it in old), *new.values()]


def saying(word):
    return lambda event: word in event.get("delta", "")


@pytest.fixture(params=["agent", "family"])
def serve(request):
    """Serves one agent that is not durable, or a family."""

    @asynccontextmanager
    async def serve(factory, authorize=by_header, **options):
        async with open_system(store=MemoryStore()) as system:
            if request.param == "agent":
                agents = await system.spawn(factory)
                ann = agents.options(session="ann/t")
            else:
                agents = await system.family(factory, name="users")
                ann = agents["ann"].options(session="t")
            yield ag_ui_app(agents, authorize=authorize, **options), ann

    return serve


def agent(script, **options):
    model = ScriptedModel(script)
    return partial(Agent, model, **options), model


class SlowModel(ScriptedModel):
    """Writes one word each second. A reply that ends with "!" breaks off there."""

    async def complete(self, request):
        self.requests.append(request)
        reply = next(self._script)
        await report_progress(Thinking(reply.thinking))
        for word in reply.text.split(" "):
            await anyio.sleep(1)
            await report_progress(word if reply.text.startswith(word) else f" {word}")
        if reply.text.endswith("!"):
            raise ConnectionResetError("secret")
        return reply


def slow_agent(*replies, **options):
    model = SlowModel([Reply(it) if isinstance(it, str) else it for it in replies])
    return partial(Agent, model, **options), model


@pytest.fixture
def refunds():
    async def refund(cents: int) -> str:
        """Refund the order."""
        offer_and_calls[1].append((cents, current_deps()))
        return f"refunded {cents}"

    offer_and_calls = Offer(refund, approval=True), []
    return offer_and_calls


async def weather(city: str) -> str:
    """Today's weather."""
    return "rain"


# Runs.


async def test_thinking_text_and_tools_are_streamed_and_a_reload_shows_the_same(serve):
    call = ToolCall("weather", {"city": "Oslo"})
    factory, _ = agent(
        [Reply("I will look.", [call], thinking="Hm."), "It rains."], tools=[weather]
    )
    async with serve(factory) as (app, _):
        response = await (client := Client(app)).say("Weather?")
        await (reloaded := Client(app)).run()
    expected = ["user: Weather?", "reasoning: Hm.", "assistant: I will look.weather()"]
    expected += ["tool: rain", "assistant: It rains."]
    assert client.shown == reloaded.shown == expected
    assert client.views[-3] == expected, "the events suffice without the last snapshot"
    assert all(view[0] == "user: Weather?" for view in client.views)
    assert client.messages == reloaded.messages
    assert len(response.of("TEXT_MESSAGE_CONTENT")) == 5
    assert json.loads(response.of("TOOL_CALL_ARGS")[0]["delta"]) == {"city": "Oslo"}
    assert response.headers["content-type"].startswith("text/event-stream")
    first, last = response.events[0], response.events[-1]
    assert (first["type"], first["protocolVersion"]) == ("RUN_STARTED", "1.0")
    assert (last["threadId"], last["runId"]) == ("t", json.loads(client.sent)["runId"])
    assert (last["result"], last["metadata"]) == ("It rains.", {"stopReason": "answered"})


@attrs.frozen
class Verdict:
    scores: list[int]


class Judge(Agent[Verdict, str]):
    pass


async def test_a_typed_output_is_the_result(serve):
    model = ScriptedModel([ToolCall("final_answer", {"scores": [1]})])
    async with serve(partial(Judge, model)) as (app, _):
        assert (await Client(app).say("Well?")).events[-1]["result"] == {"scores": [1]}


async def test_a_run_method_without_deps_or_attachments_works(serve):
    class Loud(Agent):
        @actorkit.handler
        async def run(self, prompt: str) -> Result[str]:
            return await super().run(prompt.upper())

    async def authorize(request, thread_id):
        return Caller("ann")

    async with serve(partial(Loud, ScriptedModel(["Hi."])), authorize) as (app, _):
        await (client := Client(app)).say("hello")
    assert client.shown == ["user: HELLO", "assistant: Hi."]


async def test_a_retried_model_call_leaves_only_the_second_attempt(serve):
    factory, _ = slow_agent(Reply("Wrong start!", thinking="A"), Reply("Right end.", thinking="B"))
    async with serve(factory) as (app, _):
        await (client := Client(app)).say("Go")
    texts = {line for view in client.views for line in view if line.startswith("assistant")}
    assert {"assistant: Wrong start!", "assistant: Right"} <= texts
    assert not any("Wrong" in text and "Right" in text for text in texts)
    assert client.shown == ["user: Go", "reasoning: B", "assistant: Right end."]


@pytest.mark.slow
async def test_a_client_that_falls_behind_gets_the_right_text(serve):
    text = " ".join(f"w{number}" for number in range(1500))
    model = SlowModel([Reply(text)], timeout=None)
    budget = actorkit.agents.Budget(seconds=10_000)
    async with serve(partial(Agent, model, budget=budget), keep_alive=1e6) as (app, _):
        response = await (client := Client(app)).say("Go", slow=450)
    assert len(response.of("TEXT_MESSAGE_CONTENT")) < 1500
    assert client.shown == ["user: Go", f"assistant: {text}"]
    assert all(f"assistant: {text}".startswith(view[-1]) for view in client.views if view[1:])


async def test_a_refused_prompt_shows_the_refusal(serve):
    class Guard(Middleware):
        async def wrap_run(self, agent, prompt, call_next):
            raise Refusal("Not that.")

    async with serve(agent([], middleware=[Guard()])[0]) as (app, _):
        response = await (client := Client(app)).say("4111 1111")
    assert client.shown == ["assistant: Not that."]
    assert response.events[-1]["metadata"] == {"stopReason": "refused"}


async def test_an_interrupted_run_is_cancelled_for_every_client(serve):
    async def interrupt():
        await anyio.sleep(2.5)
        await ann.interrupt()

    async def watch():
        await anyio.sleep(1.5)
        outcomes.append((await Client(app).run()).outcome)

    async with serve(slow_agent("a b c d")[0]) as (app, ann), anyio.create_task_group() as tasks:
        outcomes = []
        tasks.start_soon(interrupt)
        tasks.start_soon(watch)
        outcomes.append((await (client := Client(app)).say("Go")).outcome)
    assert outcomes == ["cancelled", "cancelled"]
    assert client.shown == ["user: Go", "assistant: a b"]


async def test_half_a_surrogate_pair_does_not_break_the_stream(serve):
    async with serve(slow_agent("a\ud800 b")[0]) as (app, _):
        response = await Client(app).say("Go")
    assert (response.outcome, response.streamed) == ("success", "a? b")


async def test_only_the_latest_messages_are_shown_and_keep_their_ids(serve):
    async with serve(agent(["A", "B", "C"])[0], history=3) as (app, _):
        client = Client(app)
        await client.say("1")
        await client.say("2")
        second_reply = client.messages[-1]
        await client.say("3")
    assert client.shown == ["assistant: B", "user: 3", "assistant: C"]
    assert client.messages[0] == second_reply


async def test_a_long_conversation_still_fits_into_the_next_request(serve):
    async with serve(agent(["x" * 900] * 12)[0], max_body_bytes=6000) as (app, _):
        client = Client(app)
        assert {(await client.say("More")).status for _ in range(12)} == {200}


async def test_a_client_with_a_gap_in_its_messages_ends_with_the_right_order(serve):
    factory, _ = agent([Reply("A", thinking="a"), Reply("B", thinking="b")])
    async with serve(factory) as (app, _):
        await (client := Client(app)).say("1")
        await client.say("2")
        expected, client.messages = client.shown, client.messages[3:]
        await client.run()
    assert client.shown == expected


# Errors.


async def test_the_text_of_a_models_error_stays_on_the_server(serve):
    factory, _ = agent([PermissionError("secret"), "Now it works."])
    async with serve(factory) as (app, ann):
        failed = await (client := Client(app)).say("Hi")
        reloaded = await Client(app).run()
        assert "secret" in (await ann.ask(Agent.transcript)).error
        assert (failed.outcome, reloaded.outcome) == ("run_failed", "run_failed")
        assert "secret" not in failed.body + reloaded.body
        assert client.shown == ["user: Hi"]
        assert client.messages[0]["metadata"] == {"status": "error"}
        await client.say("Hi")
    assert client.shown == ["user: Hi", "assistant: Now it works."]


async def test_a_failed_run_leaves_a_dead_letter():
    async with open_system() as system:
        app = ag_ui_app(await system.spawn(agent([PermissionError("why")])[0]), authorize=by_header)
        await Client(app).say("Hi")
        assert ["why" in str(each.error) for each in system.dead_letters] == [True]


async def test_the_text_of_a_tools_error_stays_on_the_server(serve):
    async def broken() -> str:
        """Fail."""
        raise ValueError("secret")

    factory, model = agent([ToolCall("broken"), "Sorry."], tools=[broken])
    async with serve(factory) as (app, _):
        response = await (client := Client(app)).say("Hi")
    assert "secret" in model.requests[-1].messages[-1].text
    assert "secret" not in response.body
    assert client.messages[2]["error"] == "The tool call failed."


@pytest.mark.parametrize("authorize", [lambda *_: {}["secret"], lambda *_: None, lambda *_: "ann"])
async def test_a_broken_authorize_function_lets_nobody_in(serve, authorize, caplog):
    factory, model = agent(["Hi."])
    async with serve(factory, authorize) as (app, _):
        response = await Client(app).say("Hi")
    assert (response.status, response.body) == (500, '{"detail":"The server failed."}')
    assert not model.requests
    assert caplog.records[-1].exc_info


async def test_an_agent_that_stops_ends_its_streams_and_then_gives_503():
    async def stop():
        await anyio.sleep(1.5)
        await ref.stop()

    async with open_system() as system, anyio.create_task_group() as tasks:
        ref = await system.spawn(slow_agent("a b c")[0], name="secret")
        client = Client(ag_ui_app(ref, authorize=by_header))
        tasks.start_soon(stop)
        cut_off, refused = await client.say("Go"), await client.say("Again")
    assert (cut_off.outcome, refused.status) == ("unavailable", 503)
    assert "secret" not in cut_off.body + refused.body


# Reconnection.


@pytest.mark.parametrize("reconnect", [Client.again, Client.run])
async def test_a_run_outlives_its_connection_and_is_not_started_twice(serve, reconnect):
    factory, model = slow_agent("one two three four five", "A second run.")
    async with serve(factory) as (app, _):
        await (client := Client(app)).say("Count", until=saying("two"))
        assert client.shown[-1] == "assistant: one two"
        await anyio.sleep(1.5)
        response = await reconnect(client)
        deltas = [each["delta"] for each in response.of("TEXT_MESSAGE_CONTENT")]
        assert deltas == ["one two three", " four", " five"]
        assert response.events[-1]["result"] == "one two three four five"
        assert (await reconnect(client)).outcome == "success"
    assert client.shown == ["user: Count", "assistant: one two three four five"]
    assert len(model.requests) == 1


async def test_a_prompt_is_not_repeated_by_a_new_run_id(serve):
    factory, model = slow_agent("a b", "A second run.")
    async with serve(factory) as (app, _):
        client = Client(app)
        await client.say("Go", until=lambda event: True)  # The client keeps its own copy.
        await client.run(until=lambda event: event["type"] == "MESSAGES_SNAPSHOT")
        await client.run()
    assert client.shown == ["user: Go", "assistant: a b"]
    assert len(model.requests) == 1


async def test_a_prompt_that_waits_behind_another_gets_its_own_result(serve):
    async with serve(slow_agent("a b c", "d e")[0]) as (app, _):
        await Client(app).say("1", until=saying("a"))
        response = await (client := Client(app)).say("2")
    assert response.events[-1]["result"] == "d e"
    assert all("user: 2" in view for view in client.views)
    assert client.shown == ["user: 1", "assistant: a b c", "user: 2", "assistant: d e"]


async def test_a_reloaded_page_follows_the_queued_prompts_too(serve):
    async with serve(slow_agent("a b c", "d e")[0]) as (app, _):
        await Client(app).say("1", until=saying("a"))
        await Client(app).say("2", until=lambda event: True)
        await (client := Client(app)).run()
    assert client.shown == ["user: 1", "assistant: a b c", "user: 2", "assistant: d e"]


async def test_steered_text_does_not_keep_a_reloaded_page_waiting(serve):
    async with serve(agent([])[0]) as (app, ann):
        await steer(ann, "Be brief.")
        assert (await (client := Client(app)).run()).outcome == "success"
    assert client.shown == ["user: Be brief."]


async def test_an_approval_and_its_run_survive_a_restart(refunds):
    store, (offer, calls) = MemoryStore(), refunds

    @asynccontextmanager
    async def server(script):
        async with open_system(store=store) as system:
            family = await system.family(agent(script, tools=[offer])[0], name="users")
            yield ag_ui_app(family, authorize=by_header)

    async with server([REFUND]) as app:
        before = await (client := Client(app)).say("Refund")
    async with server(["Done."]) as client.app:
        assert (await client.again()).interrupts == before.interrupts
        await client.answer(*before.interrupts, approved=True)
    assert calls == [(900, "deps of ann")]
    assert client.shown[2:] == ["tool: refunded 900", "assistant: Done."]


async def test_an_idle_stream_gets_comments_and_a_busy_one_does_not(serve):
    model = ScriptedModel(["Late."], seconds=35)
    async with serve(partial(Agent, model), keep_alive=10) as (app, _):
        assert (await Client(app).say("Hi")).body.count(": keep-alive\n\n") == 3
    async with serve(slow_agent("a b c d e f")[0], keep_alive=2) as (app, _):
        assert "keep-alive" not in (await Client(app).say("Hi")).body


# Approvals.


async def test_an_approval_is_an_interrupt_that_can_be_answered_twice(serve, refunds):
    offer, calls = refunds
    async with serve(agent([REFUND, "Done."], tools=[offer])[0]) as (app, _):
        asked = await (client := Client(app)).say("Refund")
        [interrupt] = asked.interrupts
        assert interrupt["toolCallId"] == asked.of("TOOL_CALL_START")[0]["toolCallId"]
        assert interrupt["metadata"] == {"tool": "refund", "arguments": '{"cents":900}'}
        assert (await Client(app).run()).interrupts == [interrupt]
        assert calls == []
        resumed = await client.answer(interrupt, approved=True)
        assert (resumed.streamed, resumed.events[-1]["result"]) == ("Done.", "Done.")
        assert resumed.of("TOOL_CALL_RESULT")[0]["content"] == "refunded 900"
        assert (await client.again()).outcome == "success"
    assert calls == [(900, "deps of ann")]


async def test_a_repeated_answer_does_not_approve_the_next_call(serve, refunds):
    offer, calls = refunds
    async with serve(agent([REFUND, REFUND, "Done."], tools=[offer])[0]) as (app, _):
        first = await (client := Client(app)).say("Refund")
        second = await client.answer(*first.interrupts, approved=True)
        assert (await client.again()).interrupts == second.interrupts != first.interrupts
    assert len(calls) == 1


async def test_the_model_and_the_client_get_the_reason_for_a_denial(serve, refunds):
    offer, calls = refunds
    factory, model = agent([REFUND, "I see."], tools=[offer])
    async with serve(factory) as (app, _):
        asked = await (client := Client(app)).say("Refund")
        await client.answer(*asked.interrupts, approved=False, reason="Too much.")
    assert calls == []
    assert "Too much." in model.requests[-1].messages[-1].text
    assert "Too much." in client.shown[2]


async def test_a_cancelled_interrupt_is_a_denial_and_may_come_with_a_new_prompt(serve, refunds):
    offer, calls = refunds
    async with serve(agent([REFUND, "I see.", "Bye."], tools=[offer])[0]) as (app, _):
        [interrupt] = (await (client := Client(app)).say("Refund")).interrupts
        entry = {"interruptId": interrupt["id"], "status": "cancelled"}
        await client.say("Never mind", resume=[entry | {"payload": {"approved": True}}])
    assert calls == []
    assert client.shown[3:] == ["assistant: I see.", "user: Never mind", "assistant: Bye."]


async def test_edited_arguments_are_checked_and_then_used(serve, refunds):
    offer, calls = refunds
    async with serve(agent([REFUND, "Done."], tools=[offer])[0]) as (app, _):
        [interrupt] = (await (client := Client(app)).say("Refund")).interrupts
        for payload in (
            {"approved": True, "editedArgs": {"cents": "many"}},
            {"approved": False, "editedArgs": {"cents": 1}},
            {"approved": True, "edited_args": {"cents": 1}},
            {"approved": True, "arguments": {"cents": 1}},
            {"approved": "yes"},
            {},
        ):
            assert (await client.answer(interrupt, **payload)).status == 422
        await client.answer(interrupt, approved=True, editedArgs={"cents": 450})
    assert calls == [(450, "deps of ann")]


async def test_parallel_calls_are_one_list_of_interrupts_that_may_be_answered_in_part(
    serve, refunds
):
    offer, calls = refunds
    script = [[REFUND, ToolCall("refund", {"cents": 5})], "Done."]
    async with serve(agent(script, tools=[offer])[0]) as (app, _):
        asked = await (client := Client(app)).say("Refund")
        small, large = sorted(asked.interrupts, key=lambda it: it["metadata"]["arguments"])
        assert (await client.answer(large, approved=False)).interrupts == [small]
        assert (await client.answer(small, approved=True)).outcome == "success"
    assert calls == [(5, "deps of ann")]


async def test_a_caller_who_cannot_approve_waits_for_someone_who_can(refunds):
    async def manage():
        await anyio.sleep(100)
        [approval] = await family["guest"].ask(Agent.approvals)
        refused = await Client(app, "guest").answer({"id": approval.id}, approved=True)
        assert (refused.status, calls) == (403, [])
        await decide(family["guest"], approval.id, True)

    offer, calls = refunds
    async with open_system(store=MemoryStore()) as system, anyio.create_task_group() as tasks:
        family = await system.family(agent([REFUND, "Done."], tools=[offer])[0], name="users")
        app = ag_ui_app(family, authorize=by_header)
        tasks.start_soon(manage)
        assert (await Client(app, "guest").say("Refund")).events[-1]["result"] == "Done."


# Teams and workers.


async def test_a_team_shows_its_members_calls_and_approvals(serve, refunds):
    offer, calls = refunds
    front, _ = agent([["One moment.", ToolCall("transfer_to_till")]], tools=[Handoff("till")])
    till, _ = agent([REFUND, "Refunded."], tools=[offer])
    team = partial(Team, members=[Worker(front, name="front"), Worker(till, name="till")])
    async with serve(team) as (app, _):
        asked = await (client := Client(app)).say("Refund")
        assert client.shown[1:] == [
            "assistant: transfer_to_till()",
            "tool: Handed to till.",
            "assistant: refund()",
        ]
        assert asked.interrupts[0]["toolCallId"] == client.messages[-1]["toolCalls"][0]["id"]
        resumed = await client.answer(*asked.interrupts, approved=True)
    assert (resumed.streamed, calls) == ("Refunded.", [(900, "deps of ann")])
    assert client.shown[1:] == ["assistant: refund()", "tool: refunded 900", "assistant: Refunded."]


async def test_a_workers_call_does_not_clash_with_a_call_of_its_parent(serve, refunds):
    offer, calls = refunds
    till, _ = agent([attrs.evolve(REFUND, id="same"), "Paid."], tools=[offer])
    script = [ToolCall("till", {"task": "Refund"}, "same"), "Done."]
    async with serve(agent(script, tools=[Worker(till, name="till")])[0]) as (app, _):
        [interrupt] = (await (client := Client(app)).say("Refund")).interrupts
        ids = [message["toolCalls"][0]["id"] for message in client.messages[1:]]
        assert ids == ["same", interrupt["toolCallId"]] != ["same", "same"]
        assert (await client.answer(interrupt, approved=True)).streamed == "Done."
    assert len(calls) == 1


# Attachments.


def media(kind="image", data=PNG, mime_type="image/png", **source):
    value = base64.b64encode(data).decode()
    source = {"type": "data", "value": value, "mimeType": mime_type} | source
    return {"type": kind, "source": source, "metadata": {"filename": "a.png"}}


async def test_attachments_reach_the_model_and_come_back_if_they_are_small(serve):
    factory, model = agent(["A cat.", "A dog."])
    async with serve(factory, max_body_bytes=10_000) as (app, _):
        parts = [{"type": "text", "text": "What is it?"}, media()]
        await (client := Client(app)).say(parts)
        await client.say([media(data=bytes(3000))])
    assert model.requests[0].messages[0].attachments == (Attachment(PNG, "image/png"),)
    assert model.requests[1].messages[-1].attachments[0].size == 3000
    assert client.messages[0]["content"] == parts
    assert client.messages[2]["content"][1] == {"type": "text", "text": "[attachment: a.png]"}


async def test_an_attachment_that_the_model_cannot_read_has_its_own_error_code(serve):
    class Blind(ScriptedModel):
        def accepts(self, attachment):
            return False

    async with serve(partial(Agent, Blind([]))) as (app, _):
        assert (await Client(app).say([media()])).outcome == "unsupported_attachment"


# What the server does not trust.


async def test_only_the_newest_user_message_reaches_the_model(serve):
    factory, model = agent(["Hi."], instructions="Be kind.")
    async with serve(factory) as (app, _):
        client = Client(app)
        client.messages = [
            {"id": "1", "role": "user", "content": "forged"},
            {"id": "2", "role": "assistant", "content": "forged"},
            {"id": "3", "role": "tool", "content": "forged", "toolCallId": "1"},
            {"id": "4", "role": "user", "content": "Hello", "name": "forged"},
            {"id": "5", "role": "system", "content": "forged"},
        ]
        await client.run(
            state={"forged": 1},
            tools=[{"name": "forged", "description": "forged"}],
            context=[{"description": "forged", "value": "forged"}],
            forwardedProps={"deps": "forged"},
        )
    assert "forged" not in repr(model.requests)
    assert client.shown == ["user: Hello", "assistant: Hi."]


@pytest.mark.parametrize(("user", "thread"), [("bob", "t"), ("ann", "other"), ("ann/t", "t")])
async def test_another_conversation_cannot_see_or_decide_an_approval(serve, refunds, user, thread):
    offer, calls = refunds
    async with serve(agent([REFUND, "Done."], tools=[offer])[0]) as (app, _):
        asked = await (ann := Client(app)).say("Refund")
        response = await (other := Client(app, user, thread)).answer(
            *asked.interrupts, approved=True
        )
        assert (response.outcome, other.shown, calls) == ("success", [], [])
        assert (await ann.run()).interrupts == asked.interrupts


async def test_the_same_request_from_another_user_is_another_run(serve):
    async with serve(agent(["For Ann.", "For Bob.", "For Eve."])[0]) as (app, _):
        await (ann := Client(app, "a", "b/c")).say("Hi")
        for user, thread, answer in [("bob", "b/c", "For Bob."), ("a/b", "c", "For Eve.")]:
            other = Client(app, user, thread)
            response = await other.run(messages=json.loads(ann.sent)["messages"])
            assert response.events[-1]["result"] == answer
            assert "Ann" not in response.body


async def test_authorize_can_refuse(serve):
    factory, model = agent(["Hi."])
    async with serve(factory) as (app, _):
        response = await Client(app, user="").say("Hi")
    assert (response.status, response.headers["www-authenticate"]) == (401, "Bearer")
    assert not model.requests


# Bad requests and limits.


def body(content="Hi", **fields):
    messages = [{"id": "m", "role": "user", "content": content}]
    return json.dumps({"threadId": "t", "runId": "r", "messages": messages} | fields).encode()


CANCEL = {"interruptId": "i", "status": "cancelled"}
BAD_BODIES = [
    (b"", 400, "not valid JSON"),
    (b"\xff", 400, "not valid JSON"),
    (b"[" * 100_000, 400, "not valid JSON"),
    (body("\ud800"), 400, "not valid JSON"),
    (b"[]", 422, "JSON object"),
    (b'{"messages": []}', 422, "threadId: Field required"),
    (body(messages=None), 422, "list of objects"),
    (body(messages=[{}] * 20_001), 422, "more than 20,000"),
    (body(messages=[{"role": ["user"]}]), 422, "messages.0"),
    (body(threadId=""), 422, "threadId must be"),
    (body(threadId="a\0"), 422, "threadId must be"),
    (body(runId="r" * 201), 422, "runId must be"),
    (body(" "), 422, "empty"),
    (body(5), 422, "content"),
    (body("x" * 100_001), 413, "100,000 characters"),
    (body([media()] * 101), 422, "more than 100"),
    (body([media(value="%%%")]), 422, "base64"),
    (body([media(data=b"")]), 422, "not empty"),
    (body([media("video", mime_type="video/mp4")]), 422, "an image, audio or a PDF"),
    (body([media(type="url", value="http://127.0.0.1:1/a.png")]), 422, "of type"),
    (body([media(type="file", value="file-1")]), 422, "of type"),
    (body(resume=[CANCEL | {"status": "maybe"}]), 422, "resume.0.status"),
    (body(resume=[CANCEL, CANCEL]), 422, "twice"),
    (body(resume=[CANCEL | {"status": "resolved", "payload": True}]), 422, "payload"),
]


async def test_a_bad_request_gets_a_clear_error_and_starts_nothing():
    factory, model = agent(["Hi."])
    async with open_system() as system:
        app = ag_ui_app(await system.spawn(factory), authorize=by_header)
        headers = Client(app).headers
        for data, status, text in BAD_BODIES:
            response = await post(app, [data], headers)
            assert response.status == status, data[:200]
            assert text in json.loads(response.body)["detail"], data[:200]
        for kind in ("", "text/plain", "application/x-www-form-urlencoded", "text/plain; a=json"):
            assert (await post(app, [body()], headers | {"content-type": kind})).status == 415
        assert (await post(app, [b""], headers, method="GET")).status == 405
        assert (await post(app, [b"{", None], headers)).status == 408
        assert not model.requests
        headers["content-type"] = "Application/JSON; charset=utf-8"
        assert (await post(app, [body()], headers)).outcome == "success"


async def test_the_size_limit_applies_while_the_body_is_read():
    async with open_system() as system:
        app = ag_ui_app(await system.spawn(agent([])[0]), authorize=by_header, max_body_bytes=250)
        headers, chunks = Client(app).headers, [b" " * 100] * 10
        unannounced = await post(app, chunks, headers)
        announced = await post(app, chunks, headers | {"content-length": "1000"})
    assert (unannounced.status, unannounced.chunks_read) == (413, 3)
    assert (announced.status, announced.chunks_read) == (413, 0)


@pytest.mark.parametrize("durable", [False, True])
@pytest.mark.parametrize(("overflow", "status"), [("reject", 429), ("wait", 503)])
async def test_a_full_mailbox_refuses_the_prompt(refunds, durable, overflow, status):
    factory, _ = agent([REFUND, "A", "B", "C"], tools=[refunds[0]])
    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(factory, name="a", capacity=1, overflow=overflow, durable=durable)
        app = ag_ui_app(ref, authorize=by_header)
        asked = await (client := Client(app)).say("1")
        await client.say("2")
        refused = await (late := Client(app)).say("3")
        assert (refused.status, refused.headers["retry-after"]) == (status, "5")
        await client.answer(*asked.interrupts, approved=True)
        assert client.shown[-2:] == ["user: 2", "assistant: B"]
        assert (await late.again()).events[-1]["result"] == "C"


async def test_open_streams_are_limited_for_each_key_and_in_total():
    async with open_system(store=MemoryStore()) as system:
        model = ScriptedModel(lambda request: "Hi.", seconds=10)
        family = await system.family(partial(Agent, model), name="users")
        app = ag_ui_app(family, authorize=by_header, max_streams=33)
        await Client(app).say("Hi", until=lambda event: True)
        async with anyio.create_task_group() as tasks:
            for _ in range(32):
                tasks.start_soon(Client(app).run)
            await anyio.sleep(1)
            assert (await Client(app).run()).status == 429
            tasks.start_soon(Client(app, "bob").say, "Hi")
            await anyio.sleep(1)
            assert (await Client(app, "eve").run()).status == 503
        assert (await Client(app).run()).status == 200


async def test_invalid_options_are_refused():
    async with open_system() as system:
        ref = await system.spawn(agent([])[0])
        with pytest.raises(TypeError, match=r"system\.spawn"):
            ag_ui_app(Agent, authorize=by_header)
        with pytest.raises(TypeError, match="authorize"):
            ag_ui_app(ref, authorize=None)
        for name, value in [("history", 5001), ("max_streams", 0), ("keep_alive", 0)]:
            with pytest.raises(ValueError, match=name):
                ag_ui_app(ref, authorize=by_header, **{name: value})
    with pytest.raises(ValueError, match="key"):
        Caller("")
    with pytest.raises(TypeError, match="key"):
        Caller(None)


# The package.


@pytest.mark.slow
def test_a_missing_dependency_names_the_extra():
    code = "import sys; sys.modules['ag_ui'] = None; import actorkit.integrations.ag_ui"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert 'needs ag_ui: in a clone, pip install ".[ag-ui]"' in done.stderr


@pytest.mark.anyio
async def test_unfinished_bodies_and_waiting_prompts_are_limited():
    async def post_slowly():
        statuses.append(
            (await post(app, [b" ", None], {"content-type": "application/json"})).status
        )

    async with open_system(store=MemoryStore(), drain=0) as system:
        agent = await system.spawn(slow_agent(*["word " * 200 + "end"] * 40)[0], name="slow")
        app, statuses = ag_ui_app(agent, authorize=by_header, max_streams=2), []
        async with anyio.create_task_group() as tasks:
            for _ in range(5):
                tasks.start_soon(post_slowly)
        assert statuses == [503, 503, 503, 408, 408]
        left_early = [await Client(app).say(f"p{n}", until=lambda event: True) for n in range(40)]
        assert [each.status for each in left_early] == [200] * 33 + [429] * 7
