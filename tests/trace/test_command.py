"""The command line, on real files."""

import json
import os
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import anyio
import pytest
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

import traced_agents
from actorkit import open_system
from actorkit.agents import Agent, Budget, ScriptedModel
from actorkit.trace import OpenTelemetry, Recording, Tracing
from agent_kit import call, endless, running
from stored import sql, until
from traced import Order, beside, command, report, shop

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]

NASTY = "\x1b[2J\x9b\r\u202e\ud800<b>"
HANGS = """
import anyio
from actorkit import Actor, Semaphore, handler, open_system, tool

@tool(guards=[Semaphore(1, name="door")])
async def fetch(url: str) -> None:
    await anyio.sleep_forever()

class Scout(Actor):
    @handler
    async def look(self) -> None:
        await fetch("a")

async def main():
    async with open_system(store="a.db") as system:
        for name in ("first", "second"):
            await (await system.spawn(Scout, name=name)).tell(Scout.look)
        await anyio.sleep_forever()

anyio.run(main)
"""


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    """The demo runs in another process, so the commands cannot depend on its classes."""
    file = tmp_path_factory.mktemp("demo") / "demo.db"
    words = [sys.executable, "-m", "actorkit", "demo", "--store", file, "--seconds", "1.1"]
    done = subprocess.run(words, capture_output=True, text=True, check=True)
    assert "Now try" in done.stdout
    return file


@pytest.fixture(scope="module")
def agents(tmp_path_factory):
    anyio.run(traced_agents.fill, file := tmp_path_factory.mktemp("agents") / "agents.db")
    return file


@pytest.mark.slow
def test_each_view_of_the_demo_says_what_went_wrong(demo):
    before = sql(demo, "SELECT * FROM records")
    [failed] = report("runs", demo, "--failed", "--actor", "orders/bob")["runs"]
    expected = {
        ("tree",): ["has ended", "last error: KeyError", "orders/ann  approval", "Release scanner"],
        ("runs", "--limit", 2): ["For more: --before"],
        ("trace", failed["id"]): ["stock.take crashed", "return PRICES[item]"],
        ("replay", failed["id"]): ["1 of 5: orders/bob.place", '"item": "unicorn"'],
        ("stats",): ["orders/*", "p99", "KeyError"],
        ("checkpoints", "orders/ann"): ['+ scratchpad.steps[0] = "paid for a kettle"'],
        ("dead-letters",): ["orders/bob.place", "unicorn"],
        ("receipts",): ["stocktaking"],
        ("receipts", "stocktaking"): ["done"],
    }
    for (verb, *rest), texts in expected.items():
        shown = command(verb, demo, *rest).stdout
        assert [text for text in texts if text not in shown] == [], shown
        assert report(verb, demo, *rest)
    assert sql(demo, "SELECT * FROM records") == before


@pytest.mark.parametrize(
    ("words", "code", "text"),
    [
        (["trace", "9zzz-1"], 1, "no run"),
        (["checkpoints", "office/clerk"], 1, "is it durable"),
        (["checkpoints", "stock", "--diff", 998, 999], 1, "no checkpoint 998"),
        (["receipts", "nobody"], 1, "no job"),
        (["retry", "1"], 1, "no dead letter"),
        (["signal", "orders/ann", "aproval", "true"], 1, "but for: approval"),
        (["signal", "orders/ann", "approval", "yes"], 2, "true or false"),
        (["signal", "office/clerk", "a", "1", "--early"], 1, "no durable actor"),
        (["export", "--since", "01/02/2026"], 2, "2026-01-31"),
        (["export", "--format", "recording"], 2, "--run"),
        (["runs", "--limit", 0], 2, "--limit"),
        (["dashboard", "--host", "0.0.0.0"], 2, "ACTORKIT_TOKEN"),
    ],
)
def test_a_failure_has_its_exit_code_and_its_reason(demo, words, code, text):
    done = command(words[0], demo, *words[1:])
    assert (done.exit_code, text in done.stderr, done.stdout) == (code, True, ""), done.stderr
    assert sql(demo, "SELECT * FROM inbox") == []


def test_a_missing_foreign_damaged_or_empty_store(tmp_path):
    async def touch():
        async with shop(tmp_path / "a.db"):
            pass

    (tmp_path / "text").write_text("not a database, and long enough to be read as none")
    assert [command("runs", tmp_path / it).exit_code for it in ("missing", "text", ".")] == [
        1,
        1,
        1,
    ]
    assert [it.name for it in tmp_path.iterdir()] == ["text"]
    anyio.run(touch)
    for verb in ("tree", "runs", "stats", "dead-letters", "receipts", "export"):
        assert command(verb, tmp_path / "a.db").exit_code == 0
    sql(
        tmp_path / "a.db",
        "INSERT INTO records VALUES ('/trace', 'roots', 'a/b', '[{}]', NULL, NULL)",
    )
    assert "corrupt" in command("runs", tmp_path / "a.db").stderr


@pytest.mark.skipif(os.name != "posix", reason="it sends SIGKILL")
def test_a_hang_is_seen_from_outside_and_still_after_a_kill(tmp_path):
    def is_pictured():
        return '"at": "hangs.py' in command("tree", file, "--json").stdout

    (tmp_path / "hangs.py").write_text(HANGS)
    file = tmp_path / "a.db"
    with subprocess.Popen([sys.executable, "hangs.py"], cwd=tmp_path) as program:
        try:
            anyio.run(until, lambda: beside(is_pictured))
            shown = command("tree", file).stdout
            assert {run["outcome"] for run in report("runs", file)["runs"]} == {"running"}
        finally:
            program.send_signal(signal.SIGKILL)
    for text in (
        "is running",
        "in look for",
        "hangs.py:7",
        "calling fetch",
        "waits for door",
        "1 of 1",
    ):
        assert text in shown
    assert "was killed" in command("tree", file).stdout
    spans = report("trace", file)["spans"]
    assert [(it["name"], it["outcome"]) for it in spans] == [
        ("look", "killed"),
        ("fetch", "killed"),
    ]


async def test_a_running_program_picks_up_a_signal_and_a_retry(tmp_path):
    async def is_waiting():
        return (await beside(report, "tree", file))["waiting"]

    async def has_no_letters():
        return not system.dead_letters

    async with shop(file := tmp_path / "a.db") as (system, order):
        await order.tell(Order.average)
        await order.ask(Order.add, "a")
        await order.options(message_id="1").tell(Order.refund, 17)
        await until(is_waiting)
        done = await beside(command, "signal", file, "order", "approval", "True", "--id", 17)
        assert "for the running program" in done.stdout
        assert await order.options(message_id="1").ask(Order.refund, 17) is True
        [letter] = (await beside(report, "dead-letters", file))["letters"]
        await beside(report, "retry", file, letter["id"])
        await until(has_no_letters)
        await order.ask(Order.add, "b")
    assert not await is_waiting()
    runs = (await beside(report, "runs", file, "--failed"))["runs"]
    assert [(it["name"], it["outcome"]) for it in runs] == [("average", "returned")]


async def test_stored_text_cannot_steer_the_terminal(tmp_path):
    async with shop(file := tmp_path / "a.db") as (system, order):
        await order.ask(Order.add, NASTY)
        members = await system.family(Order, name="users")
        await members[NASTY].tell(Order.average)
        await members[NASTY].ask(Order.add, NASTY)
    await beside(sql, file, "UPDATE records SET data = replace(data, 'division', '\\u001b]0;')")
    for verb, *rest in (
        ["tree"],
        ["runs"],
        ["trace"],
        ["replay"],
        ["stats"],
        ["checkpoints", "order"],
        ["dead-letters"],
    ):
        for more in ([], ["--json"]):
            words = [verb, str(file), *rest, *more]
            done = await beside(lambda words=words: command(*words, color=True))
            text = done.stdout.replace("\n", "")
            for own in ("\x1b[0m", "\x1b[1m", "\x1b[31m", "\x1b[32m"):
                text = text.replace(own, "")
            assert text.isprintable(), words
            assert done.exit_code == 0


def test_stats_and_budgets_of_agents(agents):
    stats, tree = report("stats", agents), report("tree", agents)
    tools, actors = ({it["name"]: it for it in stats[part]} for part in ("tools", "actors"))
    assert (tools["search"]["count"], tools["search"]["errors"]) == (4, 2)
    assert 0.08 <= tools["chat scripted"]["p50"] <= tools["chat scripted"]["p99"]
    assert (actors["lead"]["input_tokens"], actors["lead"]["cache_hits"]) == (2700, 700 / 2700)
    assert {"actor": "lead/reader~*", "tool": "search", "count": 4} in stats["flows"]
    assert tree["nodes"][0]["budget"]["steps"] == [6, 30]
    assert [it["reason"] for it in tree["waiting"]] == ['publish {"title":"On tides"}']


def test_json_lines_a_recording_and_a_fork(demo, tmp_path):
    lines = [json.loads(line) for line in command("export", demo).stdout.splitlines()]
    assert len({it["id"] for it in lines}) == len(lines)
    assert {"turn", "tool", "crash", "job", "deadlock"} <= {it["kind"] for it in lines}
    assert {type(it["output"]) for it in lines if "output" in it} == {str}
    assert command("export", demo, "--since", "2999-01-01").stdout == ""
    assert command("export", demo, "--since", "1H").stdout.count("\n") == len(lines)
    text = command("export", demo, "--format", "recording", "--run", lines[0]["run"]).stdout
    (tmp_path / "run.json").write_text(text)
    assert Recording.load(tmp_path / "run.json").spans[0].id == lines[0]["id"]
    assert (
        report("fork", demo, "orders/ann", tmp_path / "b.db", "--checkpoint", 1)["checkpoint"] == 1
    )
    [kept] = report("checkpoints", tmp_path / "b.db", "orders/ann")["checkpoints"]
    assert kept["scratchpad"]["steps"] == ["paid for a kettle"]


async def test_a_trajectory_is_whole_though_its_context_was_summarised(tmp_path):
    model = ScriptedModel(endless(lambda step: call("page", number=step)), window=5000)
    options = {"store": tmp_path / "a.db", "budget": Budget(steps=25), "instructions": "Read."}
    async with running(model, **options) as (ann, _):
        await ann.ask(Agent.run, "go")
    lines = (await beside(command, "export", tmp_path / "a.db", "--format", "chat")).stdout
    own, *summaries = map(json.loads, lines.splitlines())
    system, prompt, *rounds, _, answer = own["messages"]
    assert [it["content"] for it in (system, prompt, answer)] == ["Read.", "go", "the end"]
    assert [len(it["content"]) for it in rounds[1::2]] == [2000] * 24
    assert [it["tool_calls"][0]["id"] for it in rounds[::2]] == [
        it["tool_call_id"] for it in rounds[1::2]
    ]
    assert (own["tools"][0]["function"]["name"], len(summaries) > 1) == ("add", True)


@contextmanager
def receiver(status=200):
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = ExportTraceServiceRequest.FromString(
                self.rfile.read(int(self.headers["Content-Length"]))
            )
            spans.extend(
                span
                for it in request.resource_spans
                for scope in it.scope_spans
                for span in scope.spans
            )
            self.send_response(status)
            self.end_headers()

        def log_message(self, *args):
            pass

    spans = []
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1/traces", spans
        finally:
            server.shutdown()


def attributes(span):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in span.attributes}


def test_otlp_by_the_conventions_for_generative_ai(agents):
    with receiver() as (url, spans):
        assert report("export", agents, "--format", "otlp", "--endpoint", url)["exported"] == len(
            spans
        )
    by_name = {span.name: span for span in reversed(spans)}
    lead, chat, search = (
        by_name[it] for it in ("invoke_agent lead", "chat scripted", "execute_tool search")
    )
    assert {span.trace_id for span in spans} == {lead.trace_id}
    assert {it.parent_span_id for it in spans} - {it.span_id for it in spans} == {b""}
    assert (chat.parent_span_id, chat.kind) == (lead.span_id, chat.SPAN_KIND_CLIENT)
    assert chat.end_time_unix_nano - chat.start_time_unix_nano >= 0.12e9
    facts = attributes(chat)
    assert (facts["gen_ai.operation.name"], facts["gen_ai.usage.input_tokens"]) == ("chat", 900)
    assert (attributes(search)["error.type"], search.status.code) == ("ConnectionError", 2)
    assert "tides" not in str(spans)
    with receiver(400) as (url, spans):
        assert (
            command("export", agents, "--format", "otlp", "--endpoint", url, "--content").exit_code
            == 1
        )
    assert "tides" in str(spans)


async def test_otlp_from_a_running_system(tmp_path):
    with receiver() as (url, spans):
        tracing = Tracing(sinks=[OpenTelemetry(OTLPSpanExporter(url))])
        async with open_system(store=tmp_path / "a.db", trace=tracing):
            await traced_agents.publish("a")
    assert [span.name for span in spans] == ["execute_tool publish"]
