"""A long conversation is handled in slices, so that other tasks can run in between."""

from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest
from anyio.lowlevel import checkpoint

from actorkit import MemoryStore, Table, handler, open_system
from actorkit.agents import Agent, Message, ScriptedModel
from actorkit.agents.archive import Archive
from actorkit.agents.context import Context
from actorkit.codec import Codec
from actorkit.store import DAY

pytestmark = pytest.mark.anyio

COUNT = 600
SLICE = 100


def chat(count):
    return [Message("assistant" if n % 2 else "user", f"message {n}") for n in range(count)]


@asynccontextmanager
async def counting(monkeypatch, cls, method):
    """Count the calls of a method, separately for each step of a bystander task."""
    counts, original = [0], getattr(cls, method)

    def counted(*args, **kwargs):
        counts[-1] += 1
        return original(*args, **kwargs)

    async def bystander():
        while True:
            await checkpoint()
            if counts[-1]:
                counts.append(0)

    with monkeypatch.context() as patch:
        patch.setattr(cls, method, counted)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(bystander)
            yield counts
            tasks.cancel_scope.cancel()


@asynccontextmanager
async def agent_with(messages, window=128_000):
    model = ScriptedModel(lambda request: "done", window=window)
    async with open_system(store=MemoryStore(), trace=None) as system:
        ann = await system.spawn(partial(Agent, model), name="ann", durable=True)
        await ann.ask(Agent.load, messages)
        yield ann, model


async def test_a_run_reads_the_conversation_in_slices(monkeypatch):
    async with agent_with(chat(COUNT)) as (ann, model):
        async with counting(monkeypatch, Context, "hold") as counts:
            await ann.ask(Agent.run, "go")
    assert list(model.requests[0].messages) == [*chat(COUNT), Message("user", "go")]
    assert sum(counts) >= COUNT
    assert max(counts) <= SLICE + 2


async def test_the_messages_that_a_summary_replaces_are_stored_in_slices(monkeypatch):
    async with agent_with(chat(COUNT), window=4000) as (ann, _):
        async with counting(monkeypatch, Archive, "_write") as counts:
            await ann.ask(Agent.run, "go")
        for _ in range(3):  # The marks keep the old messages for three runs.
            async with counting(monkeypatch, Archive, "_write") as more:
                await ann.ask(Agent.run, "go")
            counts += more
        transcript = await ann.ask(Agent.transcript, limit=1000)
    assert transcript.messages[:COUNT] == chat(COUNT)
    assert sum(counts) >= COUNT - 20
    assert max(counts) <= SLICE + 3


async def test_the_transcript_has_no_gap_while_old_messages_leave_the_conversation(monkeypatch):
    async def run_four_times():
        for _ in range(4):
            await ann.ask(Agent.run, "go")
        has_ended.set()

    has_ended = anyio.Event()
    async with agent_with(chat(COUNT), window=4000) as (ann, _):
        async with counting(monkeypatch, Table, "__delitem__") as counts:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(run_four_times)
                while not has_ended.is_set():
                    page = await ann.ask(Agent.transcript, limit=2, before="2")
                    assert page.messages == chat(2)
                    await checkpoint()
    assert sum(counts) >= COUNT - 20
    assert max(counts) <= SLICE


async def test_the_history_is_written_and_read_in_slices(monkeypatch):
    async with agent_with([]) as (ann, _):
        async with counting(monkeypatch, Archive, "_write") as written:
            await ann.ask(Agent.load, chat(COUNT))
        async with counting(monkeypatch, Codec, "decode") as read:
            assert await ann.ask(Agent.history) == chat(COUNT)
    assert min(sum(written), sum(read)) >= COUNT
    assert max(written + read) <= SLICE + 2


async def test_a_transcript_reads_only_its_page(monkeypatch):
    async with agent_with(chat(COUNT)) as (ann, _):
        async with counting(monkeypatch, Table, "__getitem__") as counts:
            page = await ann.ask(Agent.transcript, limit=10, before="300")
    assert page.messages == chat(COUNT)[290:300]
    assert 10 <= sum(counts) <= 11


class Counted(Agent):
    @handler
    async def run_and_count(self) -> int:
        await self.run("go")
        return len(self.scratchpad.messages)


async def test_a_turn_deletes_a_limited_part_of_the_expired_sessions():
    model = ScriptedModel(lambda request: "done")
    async with open_system() as system:
        ann = await system.spawn(partial(Counted, model))
        for session in "abcde":
            await ann.options(session=session).ask(Agent.load, chat(1000))
        await anyio.sleep(31 * DAY)
        counts = [await ann.options(session="d").ask(Counted.run_and_count) for _ in range(2)]
        assert await ann.options(session="c").ask(Agent.conversation) == []
    assert model.requests[0].messages == (Message("user", "go"),)
    assert counts == [2002, 4]
