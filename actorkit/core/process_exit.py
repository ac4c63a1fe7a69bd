"""Ending the process after SIGTERM, with the status that service managers expect.

systemd counts a process that was ended by SIGTERM as cleanly stopped, and one that exits with the
code 143 as failed. So the process first exits normally, and then sends itself the signal as its
last act. Python does the same with SIGINT after an uncaught `KeyboardInterrupt`.
"""

from __future__ import annotations

import asyncio
import os
import signal
import sys
import threading
from functools import partial
from types import TracebackType
from typing import NoReturn

from supervisors.utils import leaf_errors

from .events import logger

EXIT_CODE = 128 + signal.SIGTERM
PATIENCE = 5.0
"""How many seconds a blocked event loop, or a thread that keeps running, may delay the exit."""


class Terminated(SystemExit):
    """Leaves the `open_system` block of a system that SIGTERM has stopped."""

    def __init__(self) -> None:
        BaseException.__init__(self, EXIT_CODE)

    @property
    def code(self) -> int:  # type: ignore[override]
        # The interpreter reads this with no Python frame on the stack when nothing has caught the
        # exception. A program that catches it keeps control of its own exit status.
        if sys._getframe().f_back is None:
            # Python clears `sys` last: after atexit functions, and after the other modules' files.
            vars(sys)["_actorkit_last_act"] = _SignalWhenDeleted()
            end_process_unless_cancelled("a thread or an atexit function is still running")
        return EXIT_CODE


class _SignalWhenDeleted:
    def __init__(self) -> None:
        # The kernel ignores this signal for PID 1, which then exits with EXIT_CODE.
        self._send = partial(os.kill, os.getpid(), int(signal.SIGTERM))

    def __del__(self) -> None:
        self._send()


def hide_tracebacks_of_terminated(native_loop: object) -> None:
    """Python would report `Terminated` as a crash if it leaves a task group or an asyncio task."""
    previous_hook = sys.excepthook

    def excepthook(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        if _is_only_terminated(error):
            raise Terminated
        previous_hook(kind, error, traceback)

    sys.excepthook = excepthook
    if not isinstance(native_loop, asyncio.AbstractEventLoop):
        return
    previous_handler = native_loop.get_exception_handler()

    def handle_exception(loop: asyncio.AbstractEventLoop, context: dict[str, object]) -> None:
        if not _is_only_terminated(context.get("exception")):
            (previous_handler or type(loop).default_exception_handler)(loop, context)

    native_loop.set_exception_handler(handle_exception)


def _is_only_terminated(error: object) -> bool:
    return isinstance(error, BaseException) and all(
        isinstance(leaf, Terminated) for leaf in leaf_errors(error)
    )


def end_process_now() -> NoReturn:
    """End the process with no clean-up, as SIGTERM does by default."""
    if threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)
    # Only the main thread can remove a signal handler, and PID 1 survives the signal.
    os._exit(EXIT_CODE)


def end_process_unless_cancelled(reason: str) -> threading.Timer:
    """Start a timer that logs the reason and ends the process after `PATIENCE` seconds."""

    def end() -> None:
        logger.error("SIGTERM: %s after %g s, so the process ends now", reason, PATIENCE)
        os._exit(EXIT_CODE)

    timer = threading.Timer(PATIENCE, end)
    timer.daemon = True
    timer.start()
    return timer
