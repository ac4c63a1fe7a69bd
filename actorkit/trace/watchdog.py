"""A thread that finds and logs the code that blocks the event loop.

The trace cannot report this by itself, because nothing is written while the loop is blocked.
"""

from __future__ import annotations

import sys
import threading
import traceback
from typing import Self

from supervisors.utils import MULTILINE

from ..core import logger

_CHECK_EVERY = 1.0
_MISSED_BEATS = 5
_FRAMES = 6


class Watchdog:
    def __init__(self) -> None:
        self._watched, self._missed = threading.get_ident(), 0
        self._stopped = threading.Event()
        self._stack: str | None = None

    def __enter__(self) -> Self:
        self._thread = threading.Thread(target=self._watch, name="actorkit watchdog", daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._stopped.set()
        self._thread.join()

    def beat(self) -> str | None:
        """Note that the loop runs. If it was blocked since the last call, return the stack."""
        stack, self._stack, self._missed = self._stack, None, 0
        return stack

    def _watch(self) -> None:
        while not self._stopped.wait(_CHECK_EVERY):
            self._missed += 1
            if self._missed == _MISSED_BEATS and (
                frame := sys._current_frames().get(self._watched)
            ):
                self._stack = stack = "".join(traceback.format_stack(frame, _FRAMES))
                logger.warning(
                    "the event loop has been blocked for seconds, at:\n%s", stack, extra=MULTILINE
                )
                del frame
