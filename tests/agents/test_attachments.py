"""Attachments in prompts and results: their limits, their storage and their masking."""

from base64 import b64encode
from functools import partial
from random import Random

import anyio
import attrs
import pytest

from actorkit import ActorCrashed, MemoryStore, open_system, tool
from actorkit.agents import (
    Agent,
    Attachment,
    Budget,
    ContextPolicy,
    Handoff,
    Message,
    Request,
    ScriptedModel,
    Team,
    UnsupportedAttachment,
    Worker,
)
from actorkit.trace import open_trace, replay
from agent_kit import by_step, call, endless, nap, running
from stored import sql

pytestmark = pytest.mark.anyio


def photo(seed=0, size=30_000):
    return Attachment(Random(seed).randbytes(size), "image/png", name=f"{seed}.png")


def shown(request):
    return [each for message in request.messages for each in message.attachments]


def copies(path, attachment):
    """The kind of each record that holds the content."""
    start = b64encode(attachment.data[:60]).decode()
    return [kind for (kind,) in sql(path, "SELECT kind FROM records WHERE instr(data, ?)", start)]


class TextOnly(ScriptedModel):
    def accepts(self, attachment):
        return False


@pytest.mark.parametrize(
    ("name", "media_type"),
    [
        ("a.PNG", "image/png"),
        ("a.Jpg", "image/jpeg"),
        ("a.webp", "image/webp"),
        ("a b.pdf", "application/pdf"),
        ("a.wav", "audio/wav"),
        ("a.MP3", "audio/mpeg"),
    ],
)
def test_the_type_comes_from_the_name(tmp_path, name, media_type):
    (tmp_path / name).write_bytes(b"content")
    assert Attachment.from_path(tmp_path / name) == Attachment(b"content", media_type.upper())
    assert Attachment.from_url(f"https://example.com/{name}?v=1.2").media_type == media_type


@pytest.mark.parametrize(
    ("make", "error", "text"),
    [
        (lambda: Attachment("a.png", "image/png"), TypeError, "from_path"),
        (lambda: Attachment(b"", "image/png"), ValueError, "not empty"),
        (lambda: Attachment(b"a", "png"), ValueError, "image/png"),
        (lambda: Attachment(b"a", "text/plain"), ValueError, "in the prompt"),
        (lambda: Attachment(bytes(20_000_001), "image/png"), ValueError, "20 MB"),
        (lambda: Attachment.from_url("file:///etc/a.png"), ValueError, "https://"),
        (lambda: Attachment.from_url("https://example.com/a"), ValueError, "media_type="),
    ],
)
def test_an_invalid_attachment_is_explained(make, error, text):
    with pytest.raises(error, match=text):
        make()


@pytest.mark.parametrize(
    ("attachments", "text"),
    [
        ([b"a"], "list of Attachments"),
        ([photo(size=11_000_000)] * 2, "20 MB"),
        ([photo(size=9)] * 101, "100 attachments"),
    ],
)
async def test_invalid_attachments_do_not_crash_the_agent(attachments, text):
    async with running(["hi"]) as (ann, _):
        with pytest.raises(ValueError, match=text):
            await ann.ask(Agent.run, "go", attachments=attachments)
        assert (await ann.ask(Agent.run, "go")).output == "hi"


def test_attachments_count_in_the_size_of_a_request():
    def tokens(attachment):
        return Request([Message("user", "", attachments=[attachment])]).tokens - 4

    pdf = Attachment(b"%PDF /Type /Pages /Type /Page /Type/Page", "application/pdf")
    exact = Attachment(b"a", "image/png", tokens=85)
    assert list(map(tokens, (photo(), pdf, exact))) == [1000, 3000, 85]


@attrs.frozen
class Page:
    title: str
    picture: Attachment


@pytest.mark.parametrize(
    ("result", "text"),
    [
        (photo(), "[attachment: 0.png"),
        (["Done.", photo()], "Done.\n[attachment"),
        ({"page": Page("Home", photo())}, '"title":"Home"'),
    ],
)
async def test_a_tool_may_return_attachments_anywhere_in_its_result(result, text):
    async def look():
        return result

    async with running([call("look"), "ok"], tools=[look]) as (ann, model):
        await ann.ask(Agent.run, "go")
    message = model.requests[-1].messages[-1]
    assert (message.attachments, text in message.text, len(message.text) < 200) == (
        (photo(),),
        True,
        True,
    )


async def test_a_text_model_refuses_a_prompt_and_is_told_of_a_result():
    async def look():
        return photo()

    async with running(TextOnly([call("look"), "ok"]), tools=[look]) as (ann, model):
        with pytest.raises(UnsupportedAttachment, match=r"0\.png, image/png"):
            await ann.ask(Agent.run, "go", attachments=[photo()])
        assert (list(model.requests), await ann.ask(Agent.conversation)) == ([], [])
        await ann.ask(Agent.run, "go")
    assert shown(model.requests[-1]) == []
    assert "cannot read it" in model.requests[-1].messages[-1].text


async def test_old_results_are_masked_but_not_the_prompt_of_the_run():
    async def look(seed: int):
        return photo(seed)

    script = endless(lambda step: call("look", seed=step + 1))
    options = {"context": ContextPolicy(mask_after=2, mask_batch=2), "budget": Budget(steps=9)}
    async with running(script, tools=[look], **options) as (ann, model):
        await ann.ask(Agent.run, "go", attachments=[photo()])
    assert shown(model.requests[-1]) == [photo(0), photo(7), photo(8)]
    assert "old attachment dropped: 1.png" in model.requests[-1].messages[2].text


async def test_a_request_holds_no_more_than_the_limit():
    async with running(lambda request: "ok") as (ann, model):
        for seed in range(5):
            await ann.ask(Agent.run, "go", attachments=[photo(seed, 6_000_000)])
    assert [each.name for each in shown(model.requests[-1])] == ["2.png", "3.png", "4.png"]


@pytest.mark.real_time
async def test_the_content_is_stored_once_for_as_long_as_the_history(tmp_path):
    async def look():
        return photo()

    store, policy = tmp_path / "db", ContextPolicy(mask_after=3, mask_batch=3)
    start = partial(running, by_step(call("look"), "ok"), store=store, tools=[look], context=policy)
    async with start() as (ann, _):
        for _ in range(2):
            await ann.ask(Agent.run, "go", attachments=[photo()])
    assert copies(store, photo()) == ["entry"]
    async with running(lambda request: "ok", store=store, context=policy) as (ann, model):
        assert (await ann.ask(Agent.conversation))[0].attachments[0].data == photo().data
        for _ in range(14):
            await ann.ask(Agent.run, "Something else.")
        assert [each.data for each in shown(model.requests[0])] == [photo().data] * 4
        assert shown(model.requests[-1]) == []
        assert (await ann.ask(Agent.history))[0].attachments[0].data == photo().data
    assert copies(store, photo()) == ["attachment"]
    async with open_system(store=store) as system:
        await system.erase("ann")
    assert copies(store, photo()) == []


@pytest.mark.real_time
@pytest.mark.parametrize("end", ["reset", "session", "crash"])
async def test_the_history_keeps_an_attachment_when_the_conversation_loses_it(tmp_path, end):
    class Fragile(Agent):
        def allowed_tools(self):
            if end == "crash":
                raise ZeroDivisionError

    async with running(lambda request: "ok", Fragile, store=tmp_path / "db") as (ann, _):
        if end == "crash":
            with pytest.raises(ActorCrashed):
                await ann.ask(Agent.run, "go", attachments=[photo()])
        else:
            await ann.ask(Agent.run, "go", attachments=[photo()])
            await (
                ann.ask(Agent.reset)
                if end == "reset"
                else ann.options(session="b").ask(Agent.run, "hi")
            )
        assert (await ann.ask(Agent.history))[0].attachments[0].data == photo().data


async def test_a_run_that_is_cut_off_resumes_with_its_attachments():
    looks = []

    @tool
    async def look() -> Attachment:
        looks.append(1)
        return photo(1)

    script = by_step(call("look"), call("nap", seconds=10), "ok")
    start = partial(running, script, store=MemoryStore(), tools=[look, nap])
    async with start() as (ann, _):
        await ann.tell(Agent.run, "go", attachments=[photo()])
        await anyio.sleep(5)
    async with start() as (ann, model):
        await anyio.sleep(20)
    [request] = model.requests
    assert (looks, [each.data for each in shown(request)]) == ([1], [photo(0).data, photo(1).data])


@pytest.mark.slow
@pytest.mark.real_time
@pytest.mark.parametrize("durable", [True, False])
async def test_a_trace_names_an_attachment_and_replays_without_its_content(tmp_path, durable):
    async def look():
        return photo(1, 3_000_000)

    store = tmp_path / "db"
    factory = partial(Agent, ScriptedModel(by_step(call("look"), "ok")), tools=[look])
    async with open_system(store=store) as system:
        ann = await system.spawn(factory, name="ann", durable=durable)
        for _ in range(2):
            result = await ann.ask(Agent.run, "go", attachments=[photo(0, 3_000_000)])
    assert sql(store, "SELECT sum(length(data)) FROM records WHERE owner = '/trace'")[0][0] < 50_000
    async with open_trace(store) as trace:
        recording = await trace.recording(result.run)
    assert (await replay(recording, {"ann": factory})).difference is None


async def test_members_and_workers_that_see_all_get_the_attachments():
    models = {name: ScriptedModel(["ok"]) for name in ("all", "task")}
    workers = [
        Worker(partial(Agent, model), name=name, sees=name) for name, model in models.items()
    ]
    second = ScriptedModel([[call("all", task="go"), call("task", task="go")], "ok"])
    members = [
        Worker(
            partial(Agent, ScriptedModel([call("transfer_to_b")]), tools=[Handoff("b")]), name="a"
        ),
        Worker(partial(Agent, second, tools=workers), name="b"),
    ]
    async with open_system() as system:
        team = await system.spawn(partial(Team, members=members))
        async with team.stream(Team.run_stream, "go", attachments=[photo()]) as updates:
            assert [update async for update in updates][-1].output == "ok"
    assert [shown(it.requests[0]) for it in (second, *models.values())] == [
        [photo()],
        [photo()],
        [],
    ]
