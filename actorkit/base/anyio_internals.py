"""Every private name of anyio that actorkit uses.

pyproject.toml allows only the versions of anyio that tests/core/test_internals.py has passed on.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from anyio._core._eventloop import claim_worker_thread, set_current_async_library, threadlocals
from anyio.lowlevel import EventLoopToken


@contextmanager
def as_worker_thread(token: EventLoopToken) -> Iterator[None]:
    """Let a thread that anyio did not start use `anyio.from_thread`, as anyio's own threads can."""
    set_current_async_library(None)
    threadlocals.current_cancel_scope = None
    with claim_worker_thread(token.backend_class, token.native_token):
        yield
