"""Making Ctrl-C on trio as orderly as it is on asyncio."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType


@contextmanager
def first_ctrl_c_goes_to_the_main_task() -> Iterator[None]:
    """Deliver the first Ctrl-C at the main task's next `await`, as `asyncio.run` does.

    By default, trio raises `KeyboardInterrupt` in whichever task is running, where a library may
    swallow it. A second Ctrl-C is still raised at once, so that it stops code that blocks the loop.
    """
    trio_handler = signal.getsignal(signal.SIGINT)
    is_on_trio = getattr(trio_handler, "__module__", "").startswith("trio.")
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not (callable(trio_handler) and is_on_trio and is_main_thread):
        yield
        return
    presses = 0

    def handle(number: int, frame: FrameType | None) -> None:
        nonlocal presses
        presses += 1
        # Without a frame, trio defers the interrupt to the main task.
        trio_handler(number, None if presses == 1 else frame)

    signal.signal(signal.SIGINT, handle)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGINT) is handle:
            signal.signal(signal.SIGINT, trio_handler)
