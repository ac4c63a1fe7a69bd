"""`ActorkitSaver` on any store. A test module imports all this, and gives the fixture `store`."""

import json
import signal
import subprocess
import sys

import pytest
from langgraph.checkpoint.conformance import checkpointer_test, validate
from langgraph.checkpoint.conformance.test_utils import generate_checkpoint

import graphs
from actorkit import open_system
from actorkit.integrations.langgraph import ActorkitSaver
from graphs import Runner, in_stages, logs, member, no_tracing, thread  # noqa: F401
from stored import long_text

NAMES = ["", "a", "a/", "a/b", "b", "\0", "a\0", "\\0", "%", "\U0010ffff", "😀", "\ud83d\ude00"]
NAMES += [long_text(3000), long_text(3000) + "x"]


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def system(store):
    async with open_system(store=store, trace=None) as system:
        yield system


@pytest.mark.anyio
async def test_the_conformance_suite_passes_with_every_capability(system):
    @checkpointer_test(name="ActorkitSaver")
    async def saver():
        yield ActorkitSaver(system, path=system.new_id())

    results = (await validate(saver)).results.values()
    assert [failure for it in results for failure in it.failures] == []
    assert all(it.passed for it in results)
    assert sum(it.tests_passed for it in results) >= 81


@pytest.mark.anyio
@pytest.mark.parametrize("field", ["thread_id", "checkpoint_ns"])
async def test_any_text_is_a_thread_id_or_a_namespace(system, field):
    saver = ActorkitSaver(system)
    configs = [thread(**{"checkpoint_ns": "", field: name}) for name in NAMES]
    for number, config in enumerate(configs):
        checkpoint = generate_checkpoint(
            checkpoint_id="same", channel_values={"n": number}, channel_versions={"n": 1}
        )
        await saver.aput_writes(
            await saver.aput(config, checkpoint, {}, {"n": 1}), [("n", number)], "t"
        )
    await saver.adelete_thread("a/b/c")
    for number, config in enumerate(configs):
        [found] = [it async for it in saver.alist(config)]
        assert found == await saver.aget_tuple(config)
        assert found.config["configurable"][field] == NAMES[number]
        assert found.checkpoint["channel_values"] == {"n": number}
        assert found.pending_writes == [("t", "n", number)]


@pytest.mark.anyio
async def test_any_text_is_a_task_id_or_a_channel(system):
    saver, names = ActorkitSaver(system), [it for it in NAMES if it != "\ud83d\ude00"]
    values, versions = {name: name for name in names}, dict.fromkeys(names, 1)
    checkpoint = generate_checkpoint(channel_values=values, channel_versions=versions)
    config = await saver.aput(thread(), checkpoint, {}, versions)
    for name in names:
        await saver.aput_writes(config, [(name, name)], name, name)
    found = await saver.aget_tuple(thread())
    assert found.checkpoint["channel_values"] == values
    assert found.pending_writes == [(name, name, name) for name in sorted(names)]


@pytest.mark.anyio
@pytest.mark.parametrize("verb", ["erase", "purge"])
async def test_erasing_a_member_deletes_its_threads(store, verb):
    async with member(store, in_stages({"a": logs("a")})) as (system, ann):
        anna = system.lookup(Runner, "users/anna")
        for ref in (ann, anna):
            await ref.ask(Runner.say, "one")
        await ann.stop()
        await getattr(system, verb)(ann.path)
        assert await system.records(ann.path).scan() == []
        assert await ann.ask(Runner.say, "two") == ["two", "a"]
        assert await anna.ask(Runner.say, "two") == ["one", "a", "two", "a"]


@pytest.mark.slow
def test_a_graph_in_a_member_resumes_after_each_real_kill(store):
    def run(text, kill_at=""):
        command = [sys.executable, graphs.__file__, str(store), text, kill_at]
        done = subprocess.run(command, capture_output=True, text=True, timeout=100)
        assert done.returncode == (-signal.SIGKILL if kill_at else 0), done.stderr
        return done.stdout.splitlines()

    flight, hotel = ([it, f"pay {it}", f"after {it}"] for it in ("flight", "hotel"))
    assert run("one", "after hotel") == flight + hotel
    assert run("one", "end") == ["hotel", "after hotel", "end"]
    # The member ends its first turn without running a node, and takes the second message.
    assert run("two", "pay flight") == ["end", "flight", "pay flight"]
    *reached, log = run("two")
    assert reached == ["flight", "after flight", *hotel, "end"]
    assert json.loads(log) == [
        *("one", "paid flight", "paid hotel"),
        *("two", "unknown flight", "paid hotel"),
    ]
