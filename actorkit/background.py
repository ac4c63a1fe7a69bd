"""`BackgroundSystem`, which keeps a system open in a thread for synchronous code."""

import atexit
import os
import threading
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, suppress
from contextvars import Context
from functools import partial
from typing import Any, Generic, Self, TypeVar, overload

import anyio
from anyio.from_thread import BlockingPortal

T = TypeVar("T")
R = TypeVar("R")


class BackgroundSystem(Generic[T]):
    """A system that runs in a background thread, and that any other thread can call.

    The system opens at its first use, in an empty `contextvars` context. If that fails, the use
    raises the error, and the next use tries again. A `with` block opens the system at once, and
    closes it at the end. An error in the block, or the interpreter's exit, closes the system
    without draining.

    The first use of `value`, `call` or `portal` opens the system, once for all threads. If an error
    such as `GaveUp` ends the system later, each use raises `RuntimeError`, and `close` raises the
    original error.

    When the system closes without draining, the lifespans still clean up. A durable turn is
    cancelled, and resumes at the next start. A plain actor's waiting messages are lost.

    Any thread can make a ref with `system.lookup`, `ref.options` or `family[key]`. Everything else
    must go through `call` or `portal`, including plain methods such as `system.tree`.

    Args:
        open: A function that returns an async context manager, such as `open_system`.
        backend: The event loop to run, `"asyncio"` or `"trio"`.

    Raises:
        TypeError: `open` is not a function.
    """

    def __init__(
        self, open: Callable[[], AbstractAsyncContextManager[T]], *, backend: str = "asyncio"
    ) -> None:
        if isinstance(open, AbstractAsyncContextManager) or not callable(open):
            raise TypeError(
                f"open must be a function, such as `lambda: open_system(...)`, not {open!r}"
            )
        self._new_thread = partial(_LoopThread, open, backend)
        self._thread: _LoopThread[T] | None = None
        self._lock = threading.Lock()
        self._is_closed = False

    @property
    def value(self) -> T:
        """What the context manager of `open` gave. The first use opens the system.

        Raises:
            RuntimeError: The system has ended, or this process was forked after it was opened.
        """
        return self._open().value.result()

    @property
    def portal(self) -> BlockingPortal:
        """The loop's anyio portal, for streams and timeouts. It opens and raises like `value`."""
        return self._open().portal.result()

    @overload
    def call(self, function: Callable[..., Awaitable[R]], /, *args: Any, **kwargs: Any) -> R: ...
    @overload
    def call(self, function: Callable[..., R], /, *args: Any, **kwargs: Any) -> R: ...
    def call(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Run a function on the system's event loop, and wait for it. Ctrl-C cancels the call.

        Args:
            function: An async or plain function, such as `ref.ask` or `system.tree`.
            *args: The function's arguments.
            **kwargs: The function's keyword arguments.

        Returns:
            The function's result. If the function raises an error, the call raises it too.

        Raises:
            RuntimeError: The caller is on the system's own event loop, the system has ended, or
                this process was forked after the system was opened.
            concurrent.futures.CancelledError: The system was closed before the function ended.

        Cancelling a call of `ref.ask` interrupts its turn. A durable actor finishes the turn
        anyway.
        """
        self._refuse_own_thread()
        reply = self.portal.start_task_soon(partial(function, *args, **kwargs))
        try:
            return reply.result()
        finally:
            reply.cancel()

    def close(self) -> None:
        """Handle the accepted messages, close the system permanently, and end its thread.

        Ctrl-C cuts the draining short. A second call, or a call in a forked process, does nothing.

        Do not call this from `atexit`. Python has shut down its thread pools by then, so asyncio
        cannot resolve a host name. A turn that opened a connection would crash, and its message
        would become a dead letter.

        Raises:
            RuntimeError: The caller is on the system's own event loop.
            Exception: The error that ended the system, such as `GaveUp`, or that closing it raised.
        """
        self._close(drain=True)

    def __enter__(self) -> Self:
        self._open()
        return self

    def __exit__(self, error_type: type[BaseException] | None, *_: object) -> None:
        self._close(drain=error_type is None)

    def _open(self) -> "_LoopThread[T]":
        if self._is_forked():
            raise RuntimeError(
                "this BackgroundSystem was opened before the process forked, and a fork does not "
                "copy its thread: with gunicorn --preload, do not use it during an import"
            )
        with self._lock:
            thread = self._thread
            if thread is None or thread.has_failed_to_open():
                if self._is_closed:
                    raise RuntimeError("this BackgroundSystem is closed")
                thread = self._new_thread()
                thread.start()
                self._thread = thread
                atexit.unregister(self._close)
                atexit.register(self._close)
        if not thread.value.done():
            self._refuse_own_thread()
        thread.value.result()
        if thread.ended.done():
            error = thread.ended.exception()
            reason = "is closed" if self._is_closed else f"has ended with {error!r}"
            raise RuntimeError(f"this BackgroundSystem {reason}") from error
        return thread

    def _close(self, *, drain: bool = False) -> None:
        """At exit, a drain would crash turns, because Python has shut down its thread pools."""
        if self._is_forked():
            return
        self._refuse_own_thread()
        with self._lock:
            was_closed, self._is_closed = self._is_closed, True
        if not was_closed and self._thread is not None:
            try:
                self._thread.stop(drain=drain)
            finally:
                atexit.unregister(self._close)

    def _is_forked(self) -> bool:
        thread = self._thread
        return thread is not None and thread.pid != os.getpid() and not thread.has_failed_to_open()

    def _refuse_own_thread(self) -> None:
        if threading.current_thread() is self._thread:
            raise RuntimeError(
                "a BackgroundSystem cannot be called from its own event loop, which would wait for "
                "itself: use `await` there"
            )


class _LoopThread(threading.Thread, Generic[T]):
    """One attempt to open the system and keep it open.

    `start_blocking_portal` is not used, because its clean-up would also run when a forked child
    exits, and would wait there for a thread that does not exist.
    """

    def __init__(self, open: Callable[[], AbstractAsyncContextManager[T]], backend: str) -> None:
        # Python waits for the threads that are not daemons before it runs the atexit functions.
        super().__init__(name="actorkit-background", daemon=True)
        self.open, self.backend, self.pid = open, backend, os.getpid()
        self.portal: Future[BlockingPortal] = Future()
        self.value: Future[T] = Future()
        self.ended: Future[None] = Future()

    def has_failed_to_open(self) -> bool:
        return self.value.done() and self.value.exception() is not None

    def run(self) -> None:
        try:
            Context().run(lambda: anyio.run(self._serve, backend=self.backend))
        except BaseException as error:
            self._finish(error)
        else:
            self._finish(None)

    async def _serve(self) -> None:
        self.closing, failure = anyio.Event(), None
        async with BlockingPortal() as portal:
            self.portal.set_result(portal)
            try:
                async with self.open() as value:
                    self.value.set_result(value)
                    await self.closing.wait()
            except Exception as error:
                failure = error  # The portal's task group would wrap it in an exception group.
            await portal.stop(cancel_remaining=True)
        self._finish(failure)

    def _finish(self, error: BaseException | None) -> None:
        for future in (self.portal, self.value):
            if not future.done():
                future.set_exception(error or RuntimeError("this BackgroundSystem is closed"))
        if self.ended.done():
            return
        if error is None or self.has_failed_to_open():  # The opener is given that error.
            self.ended.set_result(None)
        else:
            self.ended.set_exception(error)

    def stop(self, *, drain: bool) -> None:
        if self.portal.exception() is not None:
            return
        portal = self.portal.result()
        try:
            if drain:
                with suppress(RuntimeError):  # The portal has already stopped.
                    portal.call(self.closing.set)
                self.ended.exception()
        finally:
            with suppress(RuntimeError):
                portal.call(portal.stop, True)
            self.join()
        self.ended.result()
