"""Making Ctrl-C on trio as orderly as it is on asyncio."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def first_ctrl_c_goes_to_the_main_task() -> Iterator[None]:
    """trio raises KeyboardInterrupt in whichever task is running, and a library may swallow it.

    As under `asyncio.run`, a second Ctrl-C is raised on the spot, for code that blocks the loop.
    """
    trios = signal.getsignal(signal.SIGINT)
    is_trios = getattr(trios, "__module__", "").startswith("trio.")
    if not (callable(trios) and is_trios and threading.current_thread() is threading.main_thread()):
        yield
        return
    presses = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal presses
        presses += 1
        trios(number, None if presses == 1 else frame)  # Without a frame, trio defers it.

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, trios)
