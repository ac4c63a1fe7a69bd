"""Virtual time for asyncio, as trio's autojump clock gives it, and two helpers that rely on it."""

import asyncio
import selectors
from contextlib import contextmanager

import anyio
import pytest


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        ready = super().select(0 if timeout is not None else None)
        if not ready and timeout:
            self.now += timeout
        return ready


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumper = _JumpingSelector()
        super().__init__(self._jumper)

    def time(self):
        return self._jumper.now


async def settle():
    """Let every task run until it waits. The clock moves only then."""
    await anyio.sleep(1e-6)


@contextmanager
def takes(seconds, tolerance=1e-3):
    began = anyio.current_time()
    yield
    assert anyio.current_time() - began == pytest.approx(seconds, abs=tolerance)
