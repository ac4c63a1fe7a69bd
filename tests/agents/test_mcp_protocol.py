"""The MCP client against servers over HTTP. `tests/servers/test_mcp.py` has those in processes."""

import json
import sys
from base64 import b64encode
from contextlib import asynccontextmanager
from functools import partial
from types import SimpleNamespace

import anyio
import pytest
from mcp.client.oauth import BearerAuth, ClientCredentialsAuth
from mcp.types import CallToolResult
from starlette.responses import JSONResponse, Response

from actorkit import MemoryStore, Retry, classify, open_system
from actorkit.agents import Agent, Attachment, ScriptedModel, start_mcp_server
from actorkit.memory import Prefetch
from actorkit.testing import Probe
from actorkit.trace import open_trace, replay
from agent_kit import by_step, call, results
from mcp_on_loopback import TOKEN, Shop, break_off, never_answer

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]
both_versions = pytest.mark.parametrize("is_legacy", [False, True], ids=["2026", "2025"])

PNG = b"a picture that is long enough to be recognised"
IMAGE = {"type": "image", "data": b64encode(PNG).decode(), "mimeType": "image/png"}


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")


@asynccontextmanager
async def connected(shop=None, store=None, **options):
    async with (shop or Shop()).serving() as shop, open_system(store=store) as system:
        yield system, shop, await start_mcp_server(system, shop.url, name="shop", **options)


async def run(system, server, *replies, **options):
    model = ScriptedModel(by_step(*replies, "done"))
    agent = await system.spawn(partial(Agent, model, **{"tools": [server]} | options))
    await agent.ask(Agent.run, "go")
    return model.requests


async def use(system, server, *calls):
    return results((await run(system, server, *calls))[-1].messages)


async def shown(system, shop, server, *content, **fields):
    shop.result = CallToolResult.model_validate({"content": content, **fields})
    return (await run(system, server, call("shop_show")))[-1].messages[-1]


def text(value):
    return {"type": "text", "text": value}


def blob(uri, media_type, data):
    resource = {"uri": uri, "mimeType": media_type, "blob": b64encode(data).decode()}
    return {"type": "resource", "resource": resource}


def names(request):
    return [each.name.removeprefix("shop_") for each in request.tools]


def reply_with(result):
    async def app(scope, receive, send):
        id = json.loads((await receive())["body"])["id"]
        await JSONResponse({"jsonrpc": "2.0", "id": id, "result": result})(scope, receive, send)

    return app


class Failures(list):
    """A guard that keeps the error of each failed call."""

    async def __aenter__(self):
        pass

    async def __aexit__(self, kind, error, traceback):
        if error is not None:
            self.append(error)


@pytest.mark.slow
async def test_structured_content_is_shown_once():
    cases = [
        ([text("One order.")], {"id": 7}, 'One order.\n{"id":7}'),
        ([], {"id": 7}, '{"id":7}'),
        ([text('{\n  "id": 7\n}')], {"id": 7}, '{\n  "id": 7\n}'),
        ([text("7")], {"result": "7"}, "7"),
        ([text("7")], {"id": 7}, '7\n{"id":7}'),
        ([], {"result": []}, '{"result":[]}'),
        ([text("Count:")], 0, "Count:\n0"),
        ([], None, "(nothing)"),
    ]
    async with connected() as (system, shop, server):
        for content, data, expected in cases:
            message = await shown(system, shop, server, *content, structuredContent=data)
            assert message.text == expected
        assert await use(system, server, call("shop_stock")) == ["1\n2"]
        fields = {"structuredContent": {"code": 3}, "isError": True}
        error = await shown(system, shop, server, text("No."), IMAGE, **fields)
    assert (error.status, error.attachments) == ("error", ())
    assert error.text == 'No.\n[not shown: image/png, 46 bytes]\n{"code":3}'


@pytest.mark.slow
async def test_images_audio_and_pdfs_become_attachments_and_a_link_is_not_followed():
    async with connected() as (system, shop, server):
        message = await shown(
            system,
            shop,
            server,
            IMAGE,
            {"type": "audio", "data": "c291bmQ=", "mimeType": "audio/wav"},
            blob("file:///bills/1.pdf", "application/pdf", b"%PDF"),
            blob("file:///a.csv", "text/csv", b"a,b"),
            blob("file:///a.zip", "application/zip", b"PK"),
            IMAGE | {"data": "not base64!"},
            {"type": "resource_link", "uri": shop.url, "name": "logo", "mimeType": "image/png"},
            structuredContent={"copy": IMAGE["data"]},
        )
    assert message.attachments == (
        Attachment(PNG, "image/png"),
        Attachment(b"sound", "audio/wav"),
        Attachment(b"%PDF", "application/pdf"),
    )
    *_, pdf, table, archive, broken, link, data = message.text.splitlines()
    assert ("1.pdf" in pdf, table) == (True, "a,b")
    assert ("not shown" in archive, "not shown" in broken) == (True, True)
    assert link == f"[link: {shop.url}, logo, image/png]"
    assert data == '{"copy":"(the data of an attachment)"}'
    assert not {"GET", "resources/read"} & set(shop.methods)


@pytest.mark.slow
async def test_a_large_image_arrives_and_a_huge_text_is_cut():
    image = IMAGE | {"data": b64encode(data := bytes(2_000_000)).decode()}
    async with connected(Shop(is_legacy=True)) as (system, shop, server):
        message = await shown(system, shop, server, text("x " * 3_000_000), image)
    assert message.attachments[0].data == data
    assert message.text.startswith("[The start of 50000")


async def test_a_result_that_breaks_its_schema_says_that_the_tool_has_run():
    async with connected(Shop(is_legacy=True)) as (system, shop, server):
        shop.answers["tools/call"] = reply_with({"content": [], "structuredContent": {"result": 1}})
        [result] = await use(system, server, call("shop_buy"))
    assert result.startswith("The tool has run, but its result is invalid.")


@pytest.mark.slow
@both_versions
async def test_the_servers_instructions_follow_the_agents(is_legacy):
    async with connected(Shop(is_legacy, "Ask first. " * 5000)) as (system, shop, server):
        [request] = await run(system, server, instructions="Be brief.")
        silent = await start_mcp_server(system, shop.url, name="other", instructions=False)
        [plain] = await run(system, silent, instructions="Be brief.")
    assert request.instructions.startswith("Be brief.\n\nThe MCP server shop says")
    assert "Ask first." in request.instructions
    assert 2500 < request.tokens - plain.tokens < 2600
    assert plain.instructions == "Be brief."


async def until_listed(system, server, name):
    """A notification travels apart from the results, so it may come a few requests later."""
    while name not in names(request := (await run(system, server, call("shop_show")))[-1]):
        pass
    return request


@pytest.mark.slow
@both_versions
async def test_an_announced_change_of_the_list_is_followed(is_legacy):
    async with connected(Shop(is_legacy), approval=["buy"]) as (system, shop, server):
        while not {"GET", "subscriptions/listen"} & set(shop.methods):
            await use(system, server, call("shop_show"))
        await use(system, server, call("shop_show"), call("shop_swap", old="buy", new="sell"))
        assert names(await until_listed(system, server, "sell")) == [
            "sell",
            "show",
            "stock",
            "swap",
        ]
        listings = shop.methods.count("tools/list")
        sold, gone = await use(system, server, call("shop_sell"), call("shop_buy"))
    assert (sold, "There is no tool shop_buy" in gone) == ("this is sell", True)
    assert shop.methods.count("tools/list") <= listings + 1


async def test_a_server_that_announces_nothing_is_asked_before_each_step():
    async with connected(Shop(subscriptions=False)) as (system, shop, server):

        async def shop_own() -> str:
            shop.add("own")
            shop.add("new")
            return "the agent's own"

        steps = call("shop_own"), call("shop_new"), call("shop_own")
        first, second, _, last = await run(system, server, *steps, tools=[server, shop_own])
    assert ("new" in names(first), "new" in names(second)) == (False, True)
    assert results(last.messages) == ["the agent's own", "this is new", "the agent's own"]


@pytest.mark.slow
async def test_prefetch_sees_an_announced_change():
    async with connected() as (system, shop, server):
        script = by_step(call("use_tool", name="shop_sell", arguments={}), "done")
        agent = Agent(model := ScriptedModel(script), memory=[Prefetch(server)])
        await agent.run("go")
        while "subscriptions/listen" not in shop.methods:
            await use(system, server, call("shop_show"))
        await use(system, server, call("shop_show"), call("shop_swap", old="buy", new="sell"))
        while results(model.requests[-1].messages)[-1] != "this is sell":
            await agent.run("go")


@pytest.mark.slow
@pytest.mark.parametrize(
    "answer",
    [
        Response(status_code=503),
        reply_with(
            {"resultType": "complete", "tools": [], "nextCursor": "more"}
            | {"ttlMs": 0, "cacheScope": "private"}
        ),
    ],
    ids=["refused", "endless"],
)
async def test_a_list_that_cannot_be_read_leaves_the_old_one(answer, caplog):
    async with connected(Shop(subscriptions=False)) as (system, shop, server):
        shop.answers["tools/list"] = answer
        assert await use(system, server, call("shop_buy")) == ["bought tea"]
    assert caplog.text.count("the old list is used") == 1


@pytest.mark.slow
async def test_a_rerun_sees_the_tools_and_instructions_of_the_first_run():
    store, is_asked = MemoryStore(), anyio.Event()

    async def hang(request):
        is_asked.set()
        await anyio.sleep_forever()

    async with Shop(subscriptions=False).serving() as shop:
        async with open_system(store=store, drain=0) as system:
            server = await start_mcp_server(system, shop.url, name="shop")

            async def restock() -> None:
                shop.add("sell")

            model = ScriptedModel(by_step([call("shop_show"), call("restock")], hang))
            shop.result = CallToolResult.model_validate({"content": [IMAGE]})
            factory = partial(Agent, model, tools=[server, restock])
            ann = await system.spawn(factory, name="ann", durable=True)
            await ann.options(message_id="1").tell(Agent.run, "go")
            await is_asked.wait()
        first = model.requests[-1]
    changed = Shop(instructions="Buy at once.")
    changed.server.remove_tool("show")
    async with connected(changed, store) as (system, _, server):
        model = ScriptedModel([call("shop_buy"), "done"])
        factory = partial(Agent, model, tools=[server, restock])
        ann = await system.spawn(factory, name="ann", durable=True)
        await ann.options(message_id="1").ask(Agent.run, "go")
    again, later = model.requests
    assert (again.tools, again.instructions) == (first.tools, first.instructions)
    assert again.messages == first.messages
    assert ("sell" in names(again), again.messages[-2].attachments[0].data) == (True, PNG)
    assert ("show" in names(later), "Buy at once." in later.instructions) == (False, True)


@pytest.mark.slow
async def test_a_replay_has_the_tools_and_instructions_of_each_step(tmp_path):
    class Buyer(Agent):
        @asynccontextmanager
        async def lifespan(self):
            self.tools = [await start_mcp_server(self.system, shop.url, name="shop")]
            yield

    def add_and_show(request):
        shop.add("price.of")
        return call("shop_show")

    def refused(request):
        shop.answers["tools/call"] = Response("Slow down.", 429)
        return call("shop_buy")

    async with Shop(subscriptions=False).serving() as shop:
        shop.result = CallToolResult.model_validate({"content": [IMAGE]})
        model = ScriptedModel(by_step(add_and_show, call("shop_price_of"), refused, "done"))
        async with open_system(store=tmp_path / "db") as system:
            await (await system.spawn(partial(Buyer, model), name="ann")).ask(Buyer.run, "go")
    assert results(model.requests[-1].messages)[1] == "this is price.of"
    async with open_trace(tmp_path / "db") as trace:
        [recorded] = await trace.runs()
        recording = await trace.recording(recorded.id)
    replayed = await replay(recording, {"ann": partial(Buyer, ScriptedModel([]))})
    assert (replayed.difference, replayed.result().output) == (None, "done")


async def test_a_replay_has_each_version_of_a_tool_that_changed(tmp_path):
    class Buyer(Agent):
        @asynccontextmanager
        async def lifespan(self):
            self.tools = [await start_mcp_server(self.system, shop.url, name="shop")]
            yield

    def replace_buy(function, description):
        def reply(request):
            shop.server.remove_tool("buy")
            shop.server.add_tool(function, name="buy", description=description)
            return call("shop_stock")

        return reply

    changes = replace_buy(lambda item: "", "Buy."), replace_buy(lambda count: "", "Buy.")
    async with Shop(subscriptions=False).serving() as shop:
        model = ScriptedModel(by_step(*changes, replace_buy(lambda count: "", "Pay."), "done"))
        async with open_system(store=tmp_path / "db") as system:
            await (await system.spawn(partial(Buyer, model), name="ann")).ask(Buyer.run, "go")
    assert len({str(request.tools) for request in model.requests}) == 4
    async with open_trace(tmp_path / "db") as trace:
        [recorded] = await trace.runs()
        recording = await trace.recording(recorded.id)
    replayed = await replay(recording, {"ann": partial(Buyer, ScriptedModel([]))})
    assert (replayed.difference, replayed.result().output) == (None, "done")


@pytest.mark.slow
async def test_calls_in_an_expired_session_are_made_once_in_a_new_session():
    async with connected(Shop(is_legacy=True)) as (system, shop, server):
        probe = Probe(system)
        for round in range(5):
            shop.expired |= shop.sessions
            calls = [call("shop_buy", item=f"{round}{each}") for each in "abc"]
            assert await use(system, server, calls) == [f"bought {round}{each}" for each in "abc"]
    assert (len(shop.bought), len(shop.sessions)) == (15, 6)
    assert not [each for each in probe.events if each.kind == "restart"]


@pytest.mark.slow
@both_versions
async def test_a_call_whose_reply_breaks_off_is_not_repeated(is_legacy):
    async with connected(Shop(is_legacy)) as (system, shop, server):
        shop.answers["tools/call"] = break_off
        [lost] = await use(system, server, call("shop_buy"))
        assert ("may or may not" in lost, shop.methods.count("tools/call")) == (True, 1)
        shop.answers.clear()
        assert await use(system, server, call("shop_buy")) == ["bought tea"]
    assert len(shop.sessions) == is_legacy


@pytest.mark.slow
@both_versions
async def test_a_call_waits_for_a_server_that_is_being_replaced(is_legacy, caplog):
    async with open_system() as system:
        async with Shop(is_legacy).serving() as old:
            server = await start_mcp_server(system, old.url, name="shop")
        model = ScriptedModel([call("shop_buy"), "done"])
        ann = await system.spawn(partial(Agent, model, tools=[server]))
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ann.ask, Agent.run, "go")
            while "connecting again" not in caplog.text:
                await anyio.lowlevel.checkpoint()
            async with Shop(is_legacy, "We have moved.").serving(old.port) as new:
                assert await use(system, server, call("shop_stock")) == ["1\n2"]
                await ann.ask(Agent.reset)
                await server.stop()
    assert (new.bought, "We have moved." in model.requests[-1].instructions) == (["tea"], True)


@pytest.mark.slow
@both_versions
async def test_one_slow_call_does_not_end_the_session(is_legacy, caplog):
    async with connected(Shop(is_legacy), timeout=0.5) as (system, shop, server):
        shop.answers["tools/call"] = never_answer
        assert "TimeoutError" in (await use(system, server, call("shop_buy")))[0]
        shop.answers.clear()
        assert await use(system, server, call("shop_buy")) == ["bought tea"]
    assert "connecting again" not in caplog.text


@pytest.mark.slow
@both_versions
async def test_a_refusal_is_classified_by_its_status_and_shows_no_secret(is_legacy):
    kinds = {401: "permission", 403: "permission", 429: "rate_limit", 503: "service"}
    headers = {"x-key": "made-up-key-1"}
    options = {"headers": headers, "guards": [failures := Failures()]}
    async with connected(Shop(is_legacy), **options) as (system, shop, server):
        for status, kind in kinds.items():
            wait = {"retry-after": "7"} if status > 403 else {}
            shop.answers["*"] = Response("no entry for made-up-key-1", status, wait)
            [result] = await use(system, server, call("shop_buy"))
            assert result.endswith(f"HTTP status {status}: no entry for ***")
            with pytest.raises(ConnectionError, match=f"status {status}") as at_start:
                await start_mcp_server(system, shop.url, name="other", headers=headers)
            for error in (failures[-1], at_start.value):
                diagnosis = classify(error)
                assert (diagnosis.kind, diagnosis.retry_after) == (kind, 7 if wait else None)
                assert "made-up-key-1" not in f"{error!r} {error.__cause__!r} {vars(error)}"
        assert shop.methods.count("tools/call") == len(kinds)
        shop.answers.clear()
        assert await use(system, server, call("shop_buy")) == ["bought tea"]


async def test_a_retry_can_name_the_kind_of_a_refusal():
    async def refuse_once(scope, receive, send):
        shop.answers.clear()
        await Response(status_code=429)(scope, receive, send)

    async with connected(retry=Retry(on="rate_limit", backoff=None)) as (system, shop, server):
        shop.answers["tools/call"] = refuse_once
        assert await use(system, server, call("shop_buy")) == ["bought tea"]


@pytest.mark.slow
async def test_a_call_learns_that_a_new_session_was_denied():
    failures = Failures()
    async with connected(Shop(is_legacy=True), guards=[failures]) as (system, shop, server):
        shop.expired |= shop.sessions
        shop.answers["initialize"] = Response(status_code=401)
        await use(system, server, call("shop_buy"))
        assert classify(failures[-1]).kind == "permission"
        shop.answers.clear()
        assert await use(system, server, call("shop_buy")) == ["bought tea"]


@pytest.mark.slow
@both_versions
async def test_an_oauth_provider_signs_in_and_its_token_stays_secret(is_legacy):
    store = MemoryStore()
    async with Shop(is_legacy).serving() as shop, open_system(store=store) as system:
        shop.needs_token = True
        auth = ClientCredentialsAuth(
            shop.url, issuer=shop.origin, client_id="ann", client_secret="made-up", scopes=[]
        )
        server = await start_mcp_server(system, shop.url, name="shop", auth=auth)
        error = await shown(system, shop, server, text(f"{TOKEN} may not"), isError=True)
        assert error.text == "*** may not"
        await shown(system, shop, server, text(f"You are {TOKEN}."))
    assert TOKEN not in "".join(each.data for each in store._tables._records.values())


async def test_a_rejected_token_is_a_failure_of_permission():
    async def token():
        return tokens[-1]

    tokens, failures = [TOKEN], Failures()
    async with connected(auth=BearerAuth(token), guards=[failures]) as (system, shop, server):
        shop.needs_token = True
        tokens.append("made-up-and-wrong")
        await use(system, server, call("shop_buy"))
        with pytest.raises(ConnectionError, match="not authorised") as at_start:
            await start_mcp_server(system, shop.url, name="other", auth=BearerAuth(token))
        assert classify(failures[-1]).kind == classify(at_start.value).kind == "permission"
        tokens.append(TOKEN)
        assert await use(system, server, call("shop_buy")) == ["bought tea"]
        for address, auth in ((shop.url, TOKEN), (["python"], BearerAuth(TOKEN))):
            with pytest.raises(TypeError, match="auth") as mistake:
                await start_mcp_server(system, address, name="other", auth=auth)
            assert TOKEN not in str(mistake.value)


async def test_an_array_gets_a_schema_for_its_items(monkeypatch):
    fields = {"type": {"type": "array"}, "tags": {"anyOf": [{"type": ["array", "null"]}]}}
    listed = {"name": "tag", "inputSchema": {"type": "object", "properties": fields}}
    shop = Shop(is_legacy=True)
    shop.answers["tools/list"] = reply_with({"tools": [listed]})
    async with connected(shop) as (system, _, server):
        [request] = await run(system, server)
        old_turn = SimpleNamespace(has_format_1_steps=True)
        monkeypatch.setattr("actorkit.agents.tooling.mcp.server.current_journal", lambda: old_turn)
        [old_request] = await run(system, server)
    assert old_request.tools[0].parameters["properties"] == fields
    assert request.tools[0].parameters["properties"] == {
        "type": {"type": "array", "items": {}},
        "tags": {"anyOf": [{"type": ["array", "null"], "items": {}}]},
    }


@pytest.mark.parametrize(
    ("words", "reason"), [(["nope.py"], r"no file .*nope\.py"), (["-c", "pass"], "standard error")]
)
async def test_a_command_that_ends_at_once_is_explained(words, reason):
    async with open_system() as system:
        with pytest.raises(ConnectionError, match=f"ended before it answered.*{reason}"):
            await start_mcp_server(system, [sys.executable, *words], name="shop")
