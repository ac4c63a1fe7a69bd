"""Canaries for what actorkit assumes about the insides of CPython, anyio and trio.

Other tests fail too if an assumption breaks, but these say which assumption it was.
"""

import asyncio
import gc
import sys
import threading
import types

import anyio
import pytest
import trio
from anyio.lowlevel import current_token

from actorkit.base import anyio_internals, asyncio_internals, current_loop, trio_internals
from actorkit.base.anyio_internals import as_worker_thread


def test_the_collector_shows_the_error_that_a_suspended_finally_holds():
    """supervisors/failure_time.py depends on this."""
    error = ValueError()

    @types.coroutine
    def suspend():
        yield

    async def fail():
        try:
            raise error
        finally:
            await suspend()

    coroutine = fail()
    coroutine.send(None)
    assert error in gc.get_referents(coroutine)
    coroutine.close()


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.anyio
@pytest.mark.real_time
async def test_anyio_takes_a_thread_of_ours_for_one_of_its_workers(anyio_backend):
    token, threads, done = current_token(), [], anyio.Event()

    async def report():
        threads.append(threading.current_thread())
        done.set()

    def work():
        with as_worker_thread(token):
            anyio.from_thread.check_cancelled()
            anyio.from_thread.run(report)

    thread = threading.Thread(target=work)
    thread.start()
    await done.wait()
    await anyio.to_thread.run_sync(thread.join)
    assert threads == [threading.current_thread()]


@pytest.mark.anyio
@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize("shield", [False, True])
async def test_our_check_for_a_pending_cancellation_agrees_with_anyios(is_cancelled, shield):
    loop = current_loop()
    outer, inner = anyio.CancelScope(), anyio.CancelScope()
    middle = anyio.CancelScope(shield=shield)
    with outer, middle, inner:
        if is_cancelled:
            outer.cancel()
        theirs = anyio.get_current_task().has_pending_cancellation()
        assert loop.is_cancelled(loop.current_task()) == theirs == (is_cancelled and not shield)


def test_the_canary_for_trios_private_names():
    """If trio removes one of these names, the other tests fail too, but this test says why."""

    async def main():
        from trio._core._run import GLOBAL_RUN_CONTEXT

        runner, task = GLOBAL_RUN_CONTEXT.runner, trio.lowlevel.current_task()
        assert (runner.main_task, task._abort_func, task._next_send_fn) == (task, None, None)
        assert {task, runner.init_task} <= runner.tasks
        assert isinstance(task._cancel_status._scope, trio.CancelScope)
        with trio.move_on_after(1) as scope:  # noqa: ASYNC100
            assert runner.deadlines.next_deadline() == task._cancel_status.effective_deadline()
            runner.deadlines.expire(scope.deadline)
            assert scope.cancel_called
        assert trio_internals.is_real_clock(trio.lowlevel.current_clock())
        assert sys._getframe(1).f_globals["__name__"] == trio_internals.RUN_LOOP_MODULE
        assert (runner.entry_queue.size(), len(runner.waiting_for_idle)) == (0, 0)
        assert len(runner.runq) == trio.lowlevel.current_statistics().tasks_runnable

    trio.run(main)


def test_the_canary_for_the_private_names_of_asyncio_and_its_anyio_backend():
    class Loop(asyncio_internals.SelectorLoop):
        iterations = 0

        def queue_due_timers(self):
            self.iterations += 1

    async def fail(future):
        await future
        raise LookupError

    async def main():
        loop = asyncio.get_running_loop()
        task = asyncio.create_task(fail(future := loop.create_future()))
        await asyncio.sleep(0)
        assert asyncio_internals.awaited_future(task) is future
        future.set_result(None)
        await asyncio.wait([task])
        errors = [asyncio_internals.take_unretrieved_error(task) for _ in range(2)]
        assert (list(map(type, errors)), loop.iterations > 1) == ([LookupError, type(None)], True)

        seen = []
        loop.call_soon(asyncio_internals.call_as_task, future, lambda: seen.append(current_token()))
        await asyncio.sleep(0)
        assert seen == [current_token()]

        scope = anyio.CancelScope()
        assert (scope._tasks, scope._child_scopes) == (set(), set())
        anyio_internals.cancel_in_order_of_entry(scope)
        with scope:
            assert anyio_internals.innermost_cancel_scope(asyncio.current_task()) is scope
            scope.cancel()
            raise anyio_internals.cancellation_of(scope)
        assert scope.cancelled_caught
        assert type(anyio.Lock()) is anyio_internals.asyncio_backend().Lock

    with asyncio.Runner(loop_factory=Loop) as runner:
        runner.run(main())
