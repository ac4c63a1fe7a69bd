"""Recovery after a process is killed, both in real processes and in the simulator."""

import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial

import anyio
import pytest

import dying
from actorkit import OutcomeUnknown, Pipeline, handler, open_system, tool
from actorkit.testing import ScheduleFailure, explore
from cast import Counter
from stored import Clerk, approval, clerk


def run(name, folder, backend="asyncio"):
    command = [sys.executable, dying.__file__, name, folder / "a.db", backend]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert done.returncode in (0, -9), done.stderr
    return done.stdout.strip()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["poison", "poison_behind_a_held_message"])
def test_a_message_that_kills_the_process_five_times_becomes_a_dead_letter(tmp_path, name):
    assert [run(name, tmp_path) for _ in range(5)] == ["dies"] * 5
    assert "the process died 5 times in a row" in run(name, tmp_path, "trio")


@pytest.mark.slow
@pytest.mark.parametrize("name", ["innocent_first", "guilty_first"])
def test_a_slow_message_beside_the_killer_is_not_a_dead_letter(tmp_path, name):
    assert [run(name, tmp_path) for _ in range(6)] == ["dies"] * 5 + ["['guilty']"]


@pytest.mark.slow
@pytest.mark.parametrize("way", ["ask", "stream", "overtaken", "starting"])
def test_a_message_with_an_id_that_has_to_wait_survives_a_kill(way):
    class Chat(Clerk):
        @asynccontextmanager
        async def lifespan(self):
            await anyio.sleep(5 if way == "starting" else 0)
            yield

        @handler
        async def say(self, text: str) -> AsyncIterator[str]:
            self.scratchpad.seen.append(text)
            yield text

    async def send(ref):
        if way != "stream":
            return await ref.ask(Chat.note, "second")
        async with ref.stream(Chat.say, "second") as chunks:
            return [chunk async for chunk in chunks]

    async def scenario(sim):
        with sim.kill_anywhere() as kill:
            async with open_system(store=sim.store) as system, anyio.create_task_group() as tasks:
                ref = (await system.family(Chat, name="chats"))["ann"]
                if way != "starting":
                    await ref.ask(Chat.add, 1)
                    slow = ref.options(priority=1 if way == "overtaken" else 0).ask
                    tasks.start_soon(slow, Chat.note, "first", 5)
                    await anyio.sleep(0 if way == "overtaken" else 0.5)
                tasks.start_soon(send, ref.options(message_id="2"))
                await anyio.sleep(1)
                has_waited.append(not kill.cancel_called)
                await anyio.sleep(10)
        async with open_system(store=sim.store) as system:
            ref = (await system.family(Chat, name="chats"))["ann"]
            await anyio.sleep(20)
            if has_waited and has_waited.pop():
                checked.append(kill.cancel_called)
                assert (await ref.ask(Chat.seen)).count("second") == 1

    has_waited, checked = [], []
    explore(scenario, runs=80, jumps=0)
    assert any(checked)


@pytest.mark.slow
def test_a_killed_turn_that_makes_progress_is_not_a_dead_letter(tmp_path):
    assert [run("progressing", tmp_path) for _ in range(7)] == ["dies"] * 6 + ["[]"]


@pytest.mark.slow
def test_a_killed_turn_that_waits_for_a_signal_is_not_a_dead_letter(tmp_path):
    async def approve():
        async with open_system(store=tmp_path / "a.db") as system:
            ref = await clerk(system, lambda self: self.wait_for(approval))
            await ref.signal(approval, True)
            return await ref.options(message_id="x").ask(Clerk.work)

    assert [run("waiting", tmp_path) for _ in range(6)] == ["dies"] * 6
    assert anyio.run(approve) is True


@pytest.mark.parametrize("backend", ["asyncio", "trio"])
def test_a_full_disk_fails_turns_acknowledges_nothing_and_recovers(tmp_path, backend):
    assert run("full_disk", tmp_path, backend) == "101 1 ['once'] []"


def test_kill_anywhere_finds_an_effect_outside_any_tool():
    async def scenario(sim):
        effects = []

        async def script(self):
            effects.append("sent")
            await anyio.sleep(1)

        with sim.kill_anywhere():
            async with open_system(store=sim.store) as system:
                await (await clerk(system, script)).tell(Clerk.work)
        async with open_system(store=sim.store) as system:
            await clerk(system, script)
        assert len(effects) <= 1

    with pytest.raises(ScheduleFailure, match="the program is killed"):
        explore(scenario)


@pytest.mark.slow
def test_at_every_point_a_tool_that_must_not_repeat_runs_at_most_once():
    outcomes = set()

    async def scenario(sim):
        effects = []

        @tool(on_unknown="fail")
        async def pay():
            effects.append("paid")
            await anyio.sleep(1)

        async def child(self):
            try:
                await pay()
            except OutcomeUnknown:
                return "unknown"
            return await self.wait_for(approval)

        async def parent(self):
            kid = await clerk(self, child, "child")
            await kid.signal(approval, True)
            return await kid.ask(Clerk.work)

        async def ask():
            async with open_system(store=sim.store) as system:
                ref = await clerk(system, parent)
                return await ref.options(message_id="x").ask(Clerk.work), await ref.ask(Clerk.seen)

        with sim.kill_anywhere():
            await ask()
        reply, seen = await ask()
        assert seen == [reply]
        outcomes.add((reply, len(effects)))

    assert explore(scenario, runs=150).points_missed == 0
    assert outcomes == {(True, 1), ("unknown", 0), ("unknown", 1)}


def test_at_every_point_a_pipeline_redoes_no_item_that_it_has_delivered():
    async def scenario(sim):
        delivered = []

        async def square(number: int) -> int:
            assert number not in delivered
            return number * number

        async def crawl():
            async with open_system(store=sim.store) as system:
                run = Pipeline(square, workers=2).run(system, range(3), name="run", durable=True)
                async with run as results:
                    return [(delivered.append(each.item), each.value)[1] async for each in results]

        with sim.kill_anywhere():
            await crawl()
        assert sorted(await crawl()) == [0, 1, 4]

    assert explore(scenario, runs=100).points_missed == 0


def test_after_a_simulated_kill_tools_and_sends_have_no_effect():
    async def scenario(sim):
        late = []

        @tool
        async def tidy():
            late.append(kill.cancel_called)

        class Tidy(Clerk):
            @asynccontextmanager
            async def lifespan(self):
                try:
                    yield
                finally:
                    with anyio.CancelScope(shield=True):
                        for call in (tidy, partial(survivor.tell, Counter.note, "sent")):
                            if kill.cancel_called:
                                with pytest.raises(Exception, match="killed"):
                                    await call()

        async with open_system() as outside:
            survivor = await outside.spawn(Counter)
            with sim.kill_anywhere() as kill:
                async with open_system(store=sim.store) as system:
                    await (await system.spawn(Tidy, name="a", durable=True)).ask(Clerk.add, 1)
            await survivor.ask(Counter.add, 0)
            assert (late, await survivor.ask(Counter.seen)) == ([], [])

    assert explore(scenario, runs=60).points > 10
