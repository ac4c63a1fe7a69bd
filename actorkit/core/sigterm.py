"""Stopping the open systems in order when the process receives SIGTERM.

A signal handler belongs to the whole process, so this module keeps the list of the systems that
are open in the main thread.
"""

from __future__ import annotations

import asyncio
import math
import os
import signal
import threading
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from types import FrameType

import anyio

from ..base import Loop
from .process_exit import (
    Terminated,
    end_process_now,
    end_process_unless_cancelled,
    hide_tracebacks_of_terminated,
)

# Docker kills after 10 s. This leaves time for the children's clean-up and for plug-ins to close.
_DRAIN_SECONDS = 3.0
# `timeout` and some launchers send one request twice: to the process, and to its whole group.
_DUPLICATE_SECONDS = 1.0


class StopRequest:
    """Tells one system that the process has received SIGTERM."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.task = loop, loop.current_task()
        self.scope = anyio.CancelScope()
        """Surrounds the body of the `open_system` block. The signal cancels it."""
        self.system_closed = anyio.Event()
        self.received_at: float | None = None

    def drain_seconds_left(self) -> float:
        assert self.received_at is not None
        return max(self.received_at + _DRAIN_SECONDS - time.monotonic(), 0)

    def receive(self, now: float) -> None:
        """Called by the signal handler, which may have interrupted the event loop anywhere."""
        self.received_at = now
        timer = end_process_unless_cancelled("the event loop is still blocked")

        def cancel_the_block() -> None:
            timer.cancel()
            self.scope.cancel()

        native = self.loop.token.native_token
        with suppress(RuntimeError):  # The event loop has closed, so the timer ends the process.
            if isinstance(native, asyncio.AbstractEventLoop):
                native.call_soon_threadsafe(cancel_the_block)
            else:
                native.run_sync_soon(cancel_the_block)  # type: ignore[attr-defined]


_requests: list[StopRequest] = []
_last_signal_at = -math.inf
_before_fork = threading.local()


@asynccontextmanager
async def stop_on_sigterm(loop: Loop, *, is_supervised: bool) -> AsyncIterator[StopRequest]:
    """Handle SIGTERM for one system, and raise `Terminated` once that system has closed.

    The request is never received if the program has its own handler, if the caller is not in the
    main thread or in real time, or if the system `is_supervised` by another, which will stop it.
    """
    request = StopRequest(loop)
    if is_supervised or not loop.is_real or not _can_install_handler():
        yield request
        return
    _requests.append(request)
    signal.signal(signal.SIGTERM, _stop_systems)
    try:
        try:
            yield request
        finally:
            _unregister(request)
            if request.received_at is not None:
                hide_tracebacks_of_terminated(loop.token.native_token)
    except anyio.get_cancelled_exc_class():
        if request.received_at is None:
            raise
    except BaseException as error:
        if request.received_at is None or not isinstance(error, Exception):
            raise
        # Keep the error, but do not let an `except Exception` make the program miss the signal.
        raise BaseExceptionGroup("an error during SIGTERM", [error, Terminated()]) from None
    if request.received_at is not None:
        await _wait_for_other_systems(request)
        raise Terminated


def leave_sigterm_to_parent() -> None:
    """In a worker process: survive a SIGTERM that is sent to the whole process group."""
    if _can_install_handler():
        signal.signal(signal.SIGTERM, _do_nothing)  # Subprocesses would inherit SIG_IGN.


def _can_install_handler() -> bool:
    in_main_thread = threading.current_thread() is threading.main_thread()
    return in_main_thread and signal.getsignal(signal.SIGTERM) in (signal.SIG_DFL, _stop_systems)


def _unregister(request: StopRequest) -> None:
    if request in _requests:  # A forked child starts with an empty list.
        _requests.remove(request)
    request.system_closed.set()
    # After a signal the handler stays, so that a duplicate cannot cut the program's clean-up short.
    if request.received_at is None and not _requests and _can_install_handler():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


async def _wait_for_other_systems(request: StopRequest) -> None:
    """On asyncio a `SystemExit` ends the event loop, which would cut their clean-up short."""
    for other in list(_requests):
        is_concurrent = other.loop is request.loop and other.task is not request.task
        if is_concurrent and other.received_at is not None:
            await other.system_closed.wait()


def _stop_systems(number: int, frame: FrameType | None) -> None:
    global _last_signal_at
    now = time.monotonic()
    is_stopping = not _requests or any(each.received_at is not None for each in _requests)
    if not is_stopping:
        _last_signal_at = now
        for request in _requests:
            request.receive(now)
    elif now - _last_signal_at > _DUPLICATE_SECONDS:
        end_process_now()


def _do_nothing(number: int, frame: FrameType | None) -> None:
    pass


def _block_before_fork() -> None:
    """A forked child must not inherit our handlers, or `Process.terminate()` would not end it.

    The signal is blocked until the child has removed the handler, so that none is lost.
    """
    _before_fork.mask = None
    if signal.getsignal(signal.SIGTERM) in (_stop_systems, _do_nothing):
        _before_fork.mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])


def _unblock_after_fork() -> None:
    if _before_fork.mask is not None:
        signal.pthread_sigmask(signal.SIG_SETMASK, _before_fork.mask)


def _reset_in_child() -> None:
    _requests.clear()
    if _before_fork.mask is not None:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
    _unblock_after_fork()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_block_before_fork,
        after_in_parent=_unblock_after_fork,
        after_in_child=_reset_in_child,
    )
