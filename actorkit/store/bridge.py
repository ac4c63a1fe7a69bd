"""Lets code on asyncio or trio call the libraries that run only on asyncio."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine
from contextlib import asynccontextmanager
from contextvars import Context
from functools import partial
from typing import Any, Protocol, TypeVar

import anyio
from anyio.from_thread import start_blocking_portal
from anyio.lowlevel import current_token

from supervisors.lowlevel import first_ctrl_c_goes_to_the_main_task

T = TypeVar("T")


class Bridge(Protocol):
    def __call__(self, work: Coroutine[Any, Any, T], /) -> Awaitable[T]: ...


@asynccontextmanager
async def open_bridge() -> AsyncIterator[Bridge]:
    """On asyncio the work is simply awaited. On trio it runs on asyncio in a private thread."""
    if isinstance(current_token().native_token, asyncio.AbstractEventLoop):
        yield lambda work: work
        return
    # Ctrl-C in the middle of starting or stopping the portal would leave its thread unjoinable.
    with first_ctrl_c_goes_to_the_main_task(), start_blocking_portal(name="store") as portal:
        yield partial(_run_in_loop, portal.call(asyncio.get_running_loop))


async def _run_in_loop(loop: asyncio.AbstractEventLoop, work: Coroutine[Any, Any, T]) -> T:
    """A cancellation ends the wait but not the work, whose clean-up must not be interrupted."""
    import trio

    done = anyio.Event()
    wake: Callable[..., None] = trio.lowlevel.current_trio_token().run_sync_soon
    # The context is empty, because the caller's context would tell the work that it is on trio.
    future = Context().run(asyncio.run_coroutine_threadsafe, work, loop)
    future.add_done_callback(lambda _: wake(done.set))
    await done.wait()
    return future.result()
