"""A secret field anywhere in a large value is masked in everything that is recorded after it."""

from contextlib import suppress

import anyio
import attrs
import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from actorkit import Actor, ActorCrashed, Log, MemoryStore, Ref, handler, open_system, tool
from actorkit.agents import Agent, ScriptedModel, ToolCall
from actorkit.store import kinds
from actorkit.trace import OpenTelemetry, Tracing, open_trace, work_queue

pytestmark = pytest.mark.anyio

SECRET = "hunter-ocarina-22"


def rows():
    return [*(f"row {number}" for number in range(2500)), {"password": SECRET}]


@attrs.define
class Rows:
    rows: Log[object] = attrs.Factory(lambda: Log(rows()))


@tool
async def echo(text: str) -> str:
    """Return the text."""
    return text


@tool
async def refuse(text: str) -> None:
    raise ValueError(text)


@tool
async def hang(text: str) -> None:
    await anyio.sleep_forever()


@tool
async def fetch() -> list[object]:
    return rows()


class Other(Actor):
    @handler
    async def take(self, text: str) -> None:
        raise RuntimeError(text)


class Vault(Actor[Rows]):
    @handler
    async def reply(self, other: Ref[Other]) -> str:
        return f"it is {SECRET}"

    @handler
    async def call(self, other: Ref[Other]) -> None:
        await echo(f"it is {SECRET}")
        with suppress(ValueError):
            await refuse(f"it is {SECRET}")

    @handler
    async def crash(self, other: Ref[Other]) -> None:
        raise RuntimeError(f"it is {SECRET}")

    @handler
    async def pass_on(self, other: Ref[Other]) -> None:
        await other.tell(Other.take, f"it is {SECRET}")

    @handler
    async def run_agent(self, other: Ref[Other]) -> None:
        model = ScriptedModel([ToolCall("echo", {"text": f"it is {SECRET}"}), f"it is {SECRET}"])
        await Agent(model, tools=[echo]).run(f"it is {SECRET}")

    @handler
    async def wait(self, other: Ref[Other]) -> None:
        await hang(f"it is {SECRET}")


class Latecomer(Actor[list]):
    @handler
    async def fill(self) -> None:
        self.scratchpad = rows()

    @handler
    async def crash(self) -> None:
        raise RuntimeError(f"it is {SECRET}")

    @handler
    async def quote_a_result(self) -> str:
        await fetch()
        return f"it is {SECRET}"


class Outputs:
    """Everything that a system's trace gives out: to its store, to a sink and to OpenTelemetry."""

    def __init__(self):
        self.store, self._spans, self._exporter = MemoryStore(), [], InMemorySpanExporter()
        self.provider = TracerProvider(shutdown_on_exit=False)
        self.provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        self._tracing = Tracing(sinks=[self._sink, OpenTelemetry(content=True)])

    def open_system(self, **options):
        return open_system(store=self.store, trace=self._tracing, **options)

    async def _sink(self, spans):
        self._spans += spans

    async def stored(self):
        names = [it for name, it in vars(kinds).items() if name.startswith("TRACE_")]
        async with self.store._read() as reader:
            return str(await reader.read(kinds.TRACE, names))

    async def check(self):
        exported = [span.to_json() for span in self._exporter.get_finished_spans()]
        given = [attrs.asdict(span) for span in self._spans]
        for text in (await self.stored(), str(given), str(exported)):
            assert ("ocarina" in text, "it is ***" in text) == (False, True)


@pytest.fixture
def outputs(monkeypatch):
    # The application's provider takes the spans, so the default exporter is never used.
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", "http://127.0.0.1:9")
    outputs = Outputs()
    monkeypatch.setattr("opentelemetry.trace.get_tracer_provider", lambda: outputs.provider)
    return outputs


@pytest.mark.parametrize("name", ["reply", "call", "crash", "pass_on", "run_agent"])
async def test_a_secret_at_the_end_of_a_large_scratchpad(outputs, name):
    async with outputs.open_system() as system:
        vault, other = await system.spawn(Vault), await system.spawn(Other)
        with suppress(ActorCrashed):
            await vault.ask(getattr(Vault, name), other)
    await outputs.check()


async def test_a_system_that_closes_without_draining(outputs):
    async with outputs.open_system(drain=0) as system:
        await (await system.spawn(Vault)).ask(Vault.call, await system.spawn(Other))
    stored = await outputs.stored()
    assert ("ocarina" in stored, "it is ***" in stored) == (False, True)


async def test_a_full_queue_keeps_its_order(outputs, monkeypatch):
    monkeypatch.setattr(work_queue, "_MAX_WEIGHT", 30)
    async with outputs.open_system() as system:
        await (await system.spawn(Vault)).ask(Vault.call, await system.spawn(Other))
    await outputs.check()


async def test_a_call_that_has_not_ended(outputs):
    async with outputs.open_system() as system:
        await (vault := await system.spawn(Vault)).tell(Vault.wait, await system.spawn(Other))
        for _ in range(5):
            await anyio.lowlevel.checkpoint()
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            assert (await trace.spans(run.id))[-1].input == {"text": "it is ***"}
        await vault.interrupt()
    await outputs.check()


async def test_a_scratchpad_that_is_first_stored_by_a_crash(outputs):
    async with outputs.open_system() as system:
        latecomer = await system.spawn(Latecomer)
        await latecomer.ask(Latecomer.fill)
        with suppress(ActorCrashed):
            await latecomer.ask(Latecomer.crash)
    await outputs.check()


async def test_a_secret_at_the_end_of_a_large_result(outputs):
    async with outputs.open_system() as system:
        await (await system.spawn(Latecomer)).ask(Latecomer.quote_a_result)
    await outputs.check()
