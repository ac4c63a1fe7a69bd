"""Long transcripts, editing a conversation, and one conversation for each session."""

from functools import partial

import anyio
import pytest

from actorkit import MemoryStore, Retention, open_system
from actorkit.agents import (
    Agent,
    Attachment,
    Message,
    ScriptedModel,
    Team,
    ToolCall,
    Worker,
    follow,
)
from agent_kit import by_step, call, is_paired, nap, running

pytestmark = pytest.mark.anyio

PDF = Attachment(b"%PDF-1.4 a receipt", "application/pdf")


@pytest.fixture(params=["plain", "durable"])
def store(request):
    return MemoryStore() if request.param == "durable" else None


def texts(messages):
    return [each.text for each in messages]


def echo(request):
    return f"about {request.messages[-1].text[:9]}" if request.tools else "a summary"


async def shown(ref, **options):
    return (await ref.ask(Agent.transcript, **options)).messages


PROMPTS = [f"prompt {number:02} " + "x" * 400 for number in range(40)]


async def long_chat(ann):
    for prompt in PROMPTS:
        await ann.ask(Agent.run, prompt, attachments=[PDF] * (prompt == PROMPTS[0]))
    assert PROMPTS[0] not in texts(await ann.ask(Agent.conversation))


async def test_a_long_chat_keeps_its_beginning_and_is_read_in_pages(store):
    async with running(ScriptedModel(echo, window=4000), store=store) as (ann, _):
        await long_chat(ann)
        messages = await shown(ann, limit=7)
        while page := await shown(ann, limit=7, before=messages[0].id):
            messages = page + messages
        assert messages == await shown(ann)
        for options in ({"limit": -1}, {"limit": 10**6}, {"before": "x"}, {"before": 3}):
            with pytest.raises(ValueError, match=r"limit is a count|not the id"):
                await shown(ann, **options)
    assert texts(messages) == [text for it in PROMPTS for text in (it, f"about {it[:9]}")]
    assert len({each.id for each in messages}) == 80
    assert messages[0].attachments[0].data == PDF.data


@pytest.mark.slow
@pytest.mark.parametrize("kept", [0, 3, 39])
async def test_truncate_forgets_all_after_a_message_even_if_it_was_summarised(store, kept):
    async with running(ScriptedModel(echo, window=4000), store=store) as (ann, model):
        await long_chat(ann)
        before = await shown(ann)
        await ann.ask(Agent.truncate, before[2 * kept].id)
        assert await shown(ann) == before[: 2 * kept]
        await ann.ask(Agent.run, "edited")
        *earlier, prompt, _ = await shown(ann)
        assert earlier == before[: 2 * kept]
        assert prompt.id not in [each.id for each in before]
        with pytest.raises(ValueError, match="has no message"):
            await ann.ask(Agent.truncate, before[-1].id)
    sent = texts(model.requests[-1].messages)
    assert sent[-3:] == texts([*earlier[-2:], prompt])
    assert ("a summary" in sent[0]) == (kept == 39)


async def test_truncate_leaves_no_call_without_its_result_and_tells_the_followers(store):
    script = by_step([call("add", a=1, b=1), call("add", a=2, b=2)], "done")
    async with running(script, store=store) as (ann, _):
        await ann.ask(Agent.run, "go")
        async with follow(ann) as updates:
            await ann.ask(Agent.truncate, (await anext(updates)).messages[3].id)
            assert texts((await anext(updates)).messages) == ["go"]
        assert texts(await ann.ask(Agent.conversation)) == ["go"]


IMPORTED = [
    Message("user", "Add.", time=5.0, attachments=[PDF]),
    Message("assistant", "", [ToolCall("add", "{}", "c1")]),
    Message("tool", "2", call_id="c1"),
    Message("assistant", "Two."),
]


async def test_load_replaces_the_conversation(store):
    async with running(echo, store=store) as (ann, model):
        await ann.ask(Agent.run, "old")
        await ann.ask(Agent.load, IMPORTED)
        messages = await shown(ann)
        await ann.ask(Agent.run, "new")
    assert (messages, messages[0].time) == (IMPORTED, 5.0)
    assert model.requests[-1].messages == (*IMPORTED, Message("user", "new"))
    assert is_paired(model.requests[-1].messages)


@pytest.mark.parametrize(
    ("messages", "problem"),
    [
        (IMPORTED[:2], "have no results"),
        (IMPORTED[2:], "not a call of the reply before it"),
        ([IMPORTED[1], IMPORTED[3]], "comes before the results"),
        ([Message("system", "Be kind.")], "the role"),
        ([{"role": "user"}], "a list of Messages"),
        ([IMPORTED[3]] * 10_001, "at most 10,000"),
    ],
)
async def test_an_invalid_import_changes_nothing(messages, problem):
    async with running(echo) as (ann, _):
        await ann.ask(Agent.run, "old")
        with pytest.raises(ValueError, match=problem):
            await ann.ask(Agent.load, messages)
        assert texts(await shown(ann)) == ["old", "about old"]


@pytest.mark.parametrize("cls", [Agent, Team])
async def test_each_session_has_its_own_conversation_until_it_expires(cls):
    model, store = ScriptedModel(lambda request: "ok"), MemoryStore()
    member = Worker(partial(Agent, model), name="clerk")
    factory = partial(Agent, model) if cls is Agent else partial(Team, members=[member])

    async def say(session, prompt):
        async with open_system(store=store, retention=Retention(sessions=100)) as system:
            ann = (await system.spawn(factory, name="ann", durable=True)).options(session=session)
            if prompt is None:
                return await ann.ask(cls.reset)
            await ann.ask(cls.run, prompt, attachments=[PDF])
            sent = model.requests[-1].messages
            assert texts(await shown(ann))[:-1] == texts(sent)
            assert sent[0].attachments[0].data == PDF.data
            return "".join(texts(sent[::2]))

    turns = [("a", "1"), ("b", "2"), (None, "3"), ("a", "4"), ("b", "5")]
    assert [await say(*turn) for turn in turns] == ["1", "2", "3", "14", "25"]
    await anyio.sleep(60)
    assert await say("a", "6") == "146"
    await anyio.sleep(60)
    assert [await say(session, "7") for session in ("b", "a", None)] == ["7", "1467", "37"]
    await say("a", None)
    assert [await say(session, "8") for session in "ab"] == ["8", "78"]
    await anyio.sleep(200)
    assert await say("b", "9") == "9"
    await say(None, None)
    assert [await say(session, "0") for session in ("b", None)] == ["0", "0"]


@pytest.mark.slow
async def test_the_number_of_sessions_is_bounded():
    async with running(lambda request: "ok", tools=[]) as (ann, _):
        for number in range(1010):
            await ann.options(session=str(number)).ask(Agent.run, "hi")
        assert [len(await shown(ann.options(session=it))) for it in ("0", "20")] == [0, 2]
        assert len((await ann.checkpoints())[-1].scratchpad.messages) == 2 * 1001


async def test_a_session_is_kept_from_the_end_of_its_last_run():
    factory = partial(Agent, ScriptedModel([call("nap", seconds=120), "done"]), tools=[nap])
    async with open_system(store=MemoryStore(), retention=Retention(sessions=100)) as system:
        ann = (await system.spawn(factory, name="ann", durable=True)).options(session="a")
        await ann.ask(Agent.run, "go")
        assert len(await shown(ann)) == 4


async def test_an_old_message_keeps_an_attachment_that_another_session_also_has(store):
    async with running(ScriptedModel(echo, window=4000), store=store) as (ann, _):
        await ann.options(session="other").ask(Agent.run, "look", attachments=[PDF])
        await long_chat(ann)
        assert (await shown(ann))[0].attachments[0].data == PDF.data


async def test_what_a_rollback_has_undone_does_not_appear_in_another_session(store):
    def script(request):
        if request.messages[0].text == "go":  # Recovery retires these calls.
            return "done" if request.tool_choice == "none" else call("fail", text="private")
        return echo(request)

    async with running(ScriptedModel(script, window=4000), store=store) as (ann, _):
        one, two = ann.options(session="one"), ann.options(session="two")
        await two.ask(Agent.run, "hi")
        before = (await ann.checkpoints())[-1].id
        await one.ask(Agent.run, "go")
        await ann.rollback(before)
        await two.ask(Agent.load, [Message("user", "A note.", status="note")] * 3)
        await long_chat(two)
        assert "private" not in str(await shown(two))
