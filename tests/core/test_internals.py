"""Canaries for what actorkit assumes about the insides of CPython and anyio.

Other tests fail too if an assumption breaks, but these say which one. The canary for trio is in
tests/testing/test_explore.py.
"""

import gc
import threading
import types

import anyio
import pytest
from anyio.lowlevel import current_token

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
