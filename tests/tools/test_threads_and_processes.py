import os
import threading
import traceback
from functools import partial

import anyio
import pytest

import process_tools
from actorkit import Deadlock, Retry, Semaphore, gather, open_system, report_progress, tool
from cast import outcome

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


async def until(condition):
    while not condition():  # noqa: ASYNC110 (a thread or a process makes it true)
        await anyio.sleep(0.005)


async def test_a_plain_function_runs_in_a_thread_with_its_lent_value_and_progress():
    keys, heard = Semaphore.of(["k"]), []

    @tool(guards=[keys, anyio.Lock()])
    def work(fail):
        anyio.from_thread.run(report_progress, "halfway")
        if fail:
            raise KeyError("no")
        return threading.get_ident(), keys.current

    thread, key = await work.options(on_progress=heard.append)(False)
    assert (key, heard) == ("k", ["halfway"])
    assert thread != threading.get_ident()
    with pytest.raises(KeyError):
        await work(True)
    assert keys.statistics().free == 1


@pytest.mark.parametrize("how", ["timeout", "cancellation"])
async def test_a_leftover_thread_is_visible_and_keeps_its_slot(how):
    lock, release = Semaphore(1), threading.Event()

    @tool(guards=[lock])
    def block():
        if how == "cancellation":
            anyio.from_thread.run_sync(scope.cancel)
        release.wait(30)

    async with open_system() as system:
        with anyio.CancelScope() as scope:
            error = await outcome(block.options(timeout=0.05 if how == "timeout" else None)())
            assert isinstance(error, TimeoutError)
        assert lock.statistics().holders == ("block (leftover thread)",)
        assert [node.kind for node in system.tree().children] == ["thread"]
        release.set()
        async with lock:
            await until(lambda: not system.tree().children)


async def test_a_thread_is_not_retried_until_it_ends():
    release, log = threading.Event(), []

    @tool(timeout=0.05, retry=Retry(attempts=2, on=TimeoutError, backoff=None))
    def block():
        log.append("began")
        release.wait(30)
        log.append("ended")

    async def release_later():
        await anyio.sleep(0.2)
        release.set()

    await gather(lambda: outcome(block()), release_later)
    await until(lambda: len(log) == 4)
    assert log == ["began", "ended"] * 2


async def test_a_call_that_is_cancelled_before_it_gets_its_guard_never_runs():
    lock, ran = Semaphore(1), []
    work = tool(guards=[lock])(ran.append)
    async with lock, anyio.create_task_group() as tasks:
        tasks.start_soon(work, "cancelled")
        await until(lambda: lock.statistics().waiters)
        tasks.cancel_scope.cancel()
    await work("next")
    assert ran == ["next"]


async def test_capacity_returns_after_many_timeouts():
    pool, running, most = Semaphore(2), [], []

    @tool(guards=[pool], timeout=0.01)
    def block(seconds):
        running.append(1)
        most.append(len(running))
        threading.Event().wait(seconds)
        running.pop()

    await gather(*(lambda n=n: outcome(block(0.008 + n / 2000)) for n in range(20)))
    await gather(*[lambda: block.options(timeout=30)(0)] * 2)
    await until(lambda: pool.statistics().free == 2)
    assert (len(most), max(most), running) == (22, 2, [])


async def test_a_deadlock_is_found_through_a_thread_tools_guard():
    lock = Semaphore(1, name="lock")
    async with lock:
        with pytest.raises(Deadlock, match="lock"):
            await tool(guards=[lock])(print)()


async def test_a_process_tool_its_lent_value_and_its_errors():
    pid, args, kwargs = await process_tools.whoami(1, b=2)
    assert (args, kwargs) == ((1,), {"b": 2})
    assert pid != os.getpid()
    assert await process_tools.use_key(False) == "SECRET-KEY-1"
    with pytest.raises(PermissionError) as caught:
        await process_tools.use_key(True)
    text = "".join(traceback.format_exception(caught.value))
    assert "in use_key" in text
    assert "secret-key-1" not in text
    with pytest.raises(anyio.BrokenWorkerProcess):
        await process_tools.die()


@pytest.mark.slow
async def test_a_process_is_killed_at_its_timeout(tmp_path):
    with pytest.raises(TimeoutError):
        await process_tools.hang.options(timeout=0.5)(tmp_path / "pid")
    with pytest.raises(ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), 0)


async def test_a_process_tool_may_run_programs_exit_or_raise_anything():
    assert await process_tools.run_a_program() == 0
    with pytest.raises(RuntimeError, match=r"sys.exit\(2\)"):
        await process_tools.leave()
    with pytest.raises(process_tools.HttpError, match="503: busy") as caught:
        await process_tools.refuse()
    assert caught.value.code == 503


async def test_wrapped_callables():
    async def answer(value):
        return value

    class Client:
        def search(self, text):
            anyio.from_thread.check_cancelled()
            return text

    class Owner:
        search = tool(Client().search)

    assert await tool(partial(tool(answer), 1))() == 1
    assert await Owner().search("text") == "text"
    with pytest.raises(TypeError, match="plain wrapper"):
        await tool(lambda: answer(1))()
