"""Spans that wait behind a large value reach the trace complete and unchanged."""

import weakref
from contextlib import suppress

import anyio
import attrs
import pytest
from anyio.lowlevel import checkpoint
from opentelemetry.sdk.trace import SynchronousMultiSpanProcessor, TracerProvider

from actorkit import Actor, Log, MemoryStore, handler, open_system, tool
from actorkit.agents import Message, Request, ScriptedModel, ToolSpec
from actorkit.trace import OpenTelemetry, Tracing, open_trace, replay

pytestmark = pytest.mark.anyio

ROWS = [f"row {number}" for number in range(3000)]


@attrs.define
class Rows:
    log: Log[str] = attrs.Factory(lambda: Log(ROWS))
    tags: list[str] = attrs.Factory(lambda: ["old"])


@tool
async def same(items: list[str], extra: dict[str, object]) -> list[str]:
    return items


@tool
async def refuse(items: list[str]) -> None:
    raise ValueError(items)


class Archive(Actor[Rows]):
    """Its first turn puts a large scratchpad into the queue."""

    @handler
    async def ping(self) -> str:
        return "pong"

    @handler
    async def look_at(self, thing: object) -> None:
        pass

    @handler
    async def change_everything(self, items: list[str]) -> list[str]:
        before = [*self.scratchpad.tags, self.scratchpad.log[-1]]
        extra = {"inner": ["old"]}
        await same(items, extra)
        with suppress(ValueError):
            await refuse(items)
        for each in (items, extra["inner"], self.scratchpad.tags, self.scratchpad.log):
            each.append("new")
        return before


@pytest.mark.parametrize("durable", [False, True])
async def test_a_queued_value_is_stored_as_it_was(durable):
    async with open_system(store=MemoryStore()) as system:
        archive = await system.spawn(Archive, name="archive", durable=durable)
        (await archive.ask(Archive.change_everything, ["old"])).append("new")
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            turn, returned, raised = await trace.spans(run.id)
            recording = await trace.recording(run.id)
    assert (turn.input, turn.output) == ({"items": ["old"]}, ["old", ROWS[-1]])
    assert returned.input == {"items": ["old"], "extra": {"inner": ["old"]}}
    assert (returned.output, raised.error) == (["old"], "ValueError: ['old']")
    replayed = await replay(recording, {"archive": Archive})
    assert (replayed.difference, replayed.result()) == (None, ["old", ROWS[-1]])


async def test_a_long_request_is_stored_with_the_tools_that_it_had():
    class Chat(Actor):
        @handler
        async def talk(self) -> None:
            spec = ToolSpec("look", "Look around.", {"type": "object"})
            await ScriptedModel(["hello"])(Request([Message("user", "hi")] * 60, tools=(spec,)))
            spec.parameters["type"] = "changed"

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(Chat)).ask(Chat.talk)
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            _, call = (await trace.recording(run.id)).spans
    assert call.input["tools"][0]["parameters"] == {"type": "object"}


async def test_a_queued_span_does_not_keep_the_arguments_of_its_turn_alive():
    class Video:
        """The queue cannot tell how much memory such an object takes."""

    async with open_system(store=MemoryStore()) as system:
        archive, video = await system.spawn(Archive), Video()
        await archive.ask(Archive.look_at, video)
        remains = weakref.ref(video)
        del video
        await archive.ask(Archive.ping)
        assert remains() is None


async def test_a_reader_sees_a_turn_that_ends_while_its_large_input_is_stored():
    began, is_reading = anyio.Event(), anyio.Event()

    class Importer(Actor):
        @handler
        async def load(self, rows: list[str]) -> None:
            began.set()
            await is_reading.wait()
            for _ in range(3):
                await checkpoint()

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(Importer)).tell(Importer.load, ROWS * 3)
        await began.wait()
        is_reading.set()
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            [turn] = await trace.spans(run.id)
    assert (turn.name, turn.outcome) in [("load", "running"), ("load", "returned")]


class BrokenProcessor(SynchronousMultiSpanProcessor):
    def on_end(self, span):
        raise RuntimeError("the exporter is broken")


class Small(Actor):
    @handler
    async def ping(self) -> str:
        return "pong"


@pytest.mark.parametrize("actor_class", [Archive, Small])
@pytest.mark.parametrize("drain", [0, 10])
async def test_an_error_in_the_trace_harms_no_actor_and_no_later_span(
    actor_class, drain, monkeypatch, caplog
):
    # The application's provider takes the spans, so the default exporter is never used.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    provider = TracerProvider(shutdown_on_exit=False, active_span_processor=BrokenProcessor())
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: provider)
    store, tracing = MemoryStore(), Tracing(sinks=[OpenTelemetry()])
    async with open_system(store=store, trace=tracing, drain=drain) as system:
        actor = await system.spawn(actor_class)
        assert [await actor.ask(actor_class.ping) for _ in range(3)] == ["pong"] * 3
    async with open_trace(store) as trace:
        assert [run.outcome for run in await trace.runs()] == ["returned"] * 3
    assert caplog.text.count("RuntimeError: the exporter is broken") == 1
