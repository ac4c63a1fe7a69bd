"""A tool that calls `sys.exit` fails its own call, and nothing else."""

import argparse
import signal
import sys

import anyio
import pytest

import process_tools
from actorkit import MemoryStore, open_system, tool
from actorkit.testing import explore
from agent_kit import call, results, running, streamed
from cast import outcome
from stored import Clerk, deploy

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@tool
def in_a_thread(count: str) -> int:
    parser = argparse.ArgumentParser()
    parser.add_argument("count", type=int)
    return parser.parse_args([count]).count


@tool
async def in_the_loop(count: str) -> int:
    sys.exit(2)


@tool(timeout=60)
async def in_a_task_group(count: str) -> int:
    async with anyio.create_task_group():
        sys.exit(2)


@tool
def around_an_event_loop(count: str) -> int:
    async def leave():
        async with anyio.create_task_group():
            sys.exit(2)

    anyio.run(leave)


@pytest.mark.parametrize("leave", [in_a_thread, in_the_loop, in_a_task_group, around_an_event_loop])
async def test_the_caller_can_catch_it(leave):
    async with open_system():
        with pytest.raises(RuntimeError, match=rf"the tool {leave.__name__} called sys.exit\(2\)"):
            await leave("many")


async def test_the_model_is_told_the_reason_and_corrects_itself():
    script = [call("in_a_thread", count="many"), call("in_a_thread", count="3"), "done"]
    async with running(script, tools=[in_a_thread]) as (ann, model):
        assert (await streamed(ann))[-1].output == "done"
    refused, accepted = results(model.requests[-1].messages)
    assert refused.endswith("called sys.exit(2): argument count: invalid int value: 'many'")
    assert accepted == "3"


async def test_a_durable_turn_records_it():
    calls, errors, store, recorded = [], [], MemoryStore(), anyio.Event()

    @tool
    def leave() -> None:
        calls.append("leave")
        sys.exit("no such option")

    @tool
    async def pause() -> None:
        if not recorded.is_set():
            recorded.set()
            await anyio.sleep_forever()

    async def script(self):
        errors.append(repr(await outcome(leave())))
        await pause()

    async with deploy(store, script) as (_, ref):
        await ref.tell(Clerk.work)
        await recorded.wait()
    async with deploy(store, script) as (_, ref):
        await ref.ask(Clerk.add, 1)
    assert calls == ["leave"]
    assert errors == [repr(RuntimeError("the tool leave called sys.exit('no such option')"))] * 2


async def test_other_errors_in_the_same_group_are_kept():
    @tool
    async def leave():
        raise BaseExceptionGroup("both", [SystemExit(2), KeyError()])

    with pytest.RaisesGroup(RuntimeError, KeyError):
        await leave()


async def test_an_exit_from_a_signal_handler_that_has_uninstalled_itself_passes():
    def on_signal(number, frame):
        signal.signal(number, previous)
        sys.exit(0)

    @tool
    async def interrupted():
        signal.raise_signal(signal.SIGUSR1)

    previous = signal.signal(signal.SIGUSR1, on_signal)
    with pytest.raises(SystemExit):
        await interrupted()


def test_in_the_simulator():
    async def scenario(sim):
        for work in (in_a_thread("many"), in_the_loop("many"), process_tools.leave()):
            assert "called sys.exit(2)" in str(await outcome(work))

    explore(scenario, runs=2)
