"""`why` for runs that are hanging, suspended or killed."""

import os
import subprocess
import sys
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

import hanging
from actorkit import Actor, MemoryStore, gather, handler, open_system, tool
from actorkit.flow import Pool
from actorkit.memory import why
from actorkit.trace import open_trace
from cast import outcome
from hanging import Planner, Scout
from stored import Clerk, approval, deploy, until
from traced import beside, command, newest, report

pytestmark = pytest.mark.anyio

LINE = f"hanging.py:{hanging.LINE_THAT_HANGS}"


@tool
async def stall(name: str) -> None:
    await anyio.sleep_forever()


class Doer(Actor):
    def __init__(self, script):
        self.script = script

    @handler
    async def do(self) -> None:
        await self.script(self)


@asynccontextmanager
async def busy_scout(**options):
    async with open_system(store=MemoryStore(), drain=0) as system:
        scout = await system.spawn(Scout, name="scout", **options)
        await scout.tell(Scout.look, "a.test")
        await anyio.sleep(1)
        yield system, scout


async def why_after(seconds, system):
    await anyio.sleep(seconds)
    return await why(system, (await newest(system, "run")).id)


def outline(found):
    return [(link.span.path, link.span.name, link.how) for link in found.chain]


async def test_a_hang_is_followed_through_a_busy_actor_into_another_run():
    async with busy_scout() as (system, _):
        await (await system.spawn(Planner, name="planner")).tell(Planner.plan, "b.test")
        found = await why_after(20, system)
    assert (found.state, found.kind) == ("hanging", "hanging")
    assert outline(found) == [
        ("planner", "plan", "has not ended"),
        ("planner", "look", "is in progress"),
        ("scout", "look", "keeps the actor busy"),
        ("scout", "fetch", "is in progress"),
    ]
    assert found.cause.run != found.run
    assert 'fetch {"url": "a.test"} has been in progress for 21.0 seconds.' in found.details
    assert "Give fetch a timeout" in found.remedies[0]


async def test_a_hang_is_followed_to_the_holder_of_a_semaphore():
    async with busy_scout() as (system, _):
        await (await system.spawn(Scout, name="rival")).tell(Scout.look, "b.test")
        found = await why_after(5, system)
    assert outline(found)[2:] == [
        ("scout", "look", "holds the semaphore door"),
        ("scout", "fetch", "is in progress"),
    ]
    assert "rival waits for the semaphore door, which is held by scout" in " ".join(found.details)


async def test_a_told_message_behind_a_hanging_turn_is_explained():
    async with busy_scout() as (system, scout):
        doer = await system.spawn(lambda: Doer(lambda _: scout.tell(Scout.look, "b.test")))
        await doer.ask(Doer.do)
        found = await why_after(5, system)
    assert (found.state, found.chain[0].how) == ("hanging", "has not been handled")
    assert found.cause.input == {"url": "a.test"}


async def test_every_call_in_progress_is_named():
    calls = partial(stall, "a"), partial(stall, "b")
    async with deploy(MemoryStore(), lambda _: gather(*calls)) as (system, ref):
        await ref.tell(Clerk.work)
        found = await why_after(5, system)
    [other] = {"a", "b"} - {found.cause.input["name"]}
    assert found.details[-1] == f'Also in progress: stall {{"name": "{other}"}}.'


async def test_a_failed_run_also_says_what_is_still_in_progress():
    async def script(self):
        await self.system.lookup(Scout, "scout").tell(Scout.look, "a.test")
        raise ValueError("no")

    async with open_system(store=MemoryStore(), drain=0) as system:
        await system.spawn(Scout, name="scout")
        await outcome((await system.spawn(lambda: Doer(script))).ask(Doer.do))
        found = await why_after(5, system)
    assert (found.state, found.cause.error) == ("failed", "ValueError: no")
    assert "scout.look has been in progress" in found.details[0]


async def test_a_crash_is_found_early_in_a_very_long_run():
    @tool
    async def step() -> None:
        pass

    async def crash(self):
        raise ValueError("early")

    async def script(self):
        await (await self.spawn(lambda: Doer(crash))).tell(Doer.do)
        for _ in range(16_000):
            await step()

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(lambda: Doer(script))).ask(Doer.do)
        found = await why_after(0, system)
    assert found.cause.error == "ValueError: early"
    assert found.details == ("This is based on about the last 10,000 spans of a longer run.",)


async def test_a_hang_behind_a_pool_is_followed_to_a_member():
    async with open_system(store=MemoryStore(), drain=0) as system:
        pool = await Pool(lambda: Doer(lambda _: stall("a")), workers=2).start(system, name="pool")
        for _ in range(2):
            await pool.tell(Doer.do)
        await (await system.spawn(lambda: Doer(lambda _: pool.ask(Doer.do)))).tell(Doer.do)
        found = await why_after(5, system)
    assert [link.how for link in found.chain[2:]] == ["keeps the actor busy", "is in progress"]


async def test_a_suspended_turn_is_explained_until_it_has_ended():
    store, script = MemoryStore(), lambda self: self.wait_for(approval)
    async with deploy(store, script) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
    found = await why(store, run := (await newest(store, "run")).id)
    assert (found.state, found.cause.name) == ("hanging", "approval")
    assert "clerk.work was suspended" in found.details[0]
    await store.signal("clerk", approval, True)
    async with deploy(store, script):
        await anyio.sleep(5)
    assert await why(store, run) is None


@pytest.mark.slow
@pytest.mark.real_time
@pytest.mark.skipif(os.name != "posix", reason="Only there can a reader tell that a process died.")
async def test_a_real_process_hangs_is_killed_and_resumes(tmp_path, anyio_backend):
    def has_both_lines():
        tree = command("tree", file, "--json").stdout
        return tree.count('"at": "hanging.py') >= 5

    file = tmp_path / "a.db"
    words = [sys.executable, hanging.__file__, file, anyio_backend]
    with await beside(subprocess.Popen, words) as program:
        try:
            await until(lambda: beside(has_both_lines))
            async with open_trace(file) as trace:
                plain, durable = (run.id for run in await trace.runs())
            shown = (await beside(command, "why", file)).stdout
            assert "The run is waiting: fetch, in scout" in shown
            assert f"is now at {LINE}" in shown
        finally:
            program.kill()

    found = await why(file, durable)
    assert (found.state, found.kind, found.cause.input) == ("killed", "killed", {"url": "a.test"})
    assert [link.span.name for link in found.chain] == ["plan", "look", "look", "fetch"]
    for text in (f"process {program.pid}", "planner.plan is durable", f"seen at {LINE}"):
        assert text in " ".join(found.details)
    shown = (await beside(command, "why", file)).stdout
    for text in ("The run was killed", plain, "will not resume", "holds the semaphore door"):
        assert text in shown

    await anyio.run_process([*words, "finish"])
    assert await why(file, durable) is None
    resumed = await beside(report, "why", file, durable)
    assert (resumed["state"], resumed["chain"][-1]["name"]) == ("resumed", "fetch")
    assert "Its outcome was: returned" in resumed["details"][0]
    lost = await why(file, plain)
    assert (lost.state, lost.cause.input) == ("killed", {"url": "b.test"})
    assert "process" not in lost.details[0]  # The store now describes the second process.


KILLED_PIPELINE = """
import os, sys, anyio
from actorkit import Pipeline, open_system, tool
from actorkit.trace import open_trace

@tool
async def fetch(page: str) -> str:
    async with open_trace(system):  # This writes the unfinished call.
        os._exit(9)

async def main():
    global system
    async with open_system(store=sys.argv[1]) as system:
        async with Pipeline(fetch).run(system, ["a"], name="crawl", durable=True) as results:
            await anext(results)

anyio.run(main)
"""


@pytest.mark.real_time
async def test_a_killed_stage_of_a_durable_pipeline_is_not_said_to_be_lost(tmp_path):
    command = [sys.executable, "-c", KILLED_PIPELINE, file := tmp_path / "a.db"]
    assert (await anyio.run_process(command, check=False)).returncode == 9
    async with open_trace(file) as trace:
        [run] = await trace.runs()
    found = await why(file, run.id)
    assert (found.state, found.cause.name) == ("killed", "fetch")
    assert "will not resume" not in " ".join(found.details)
    assert "run the pipeline again" in found.remedies[-1]
