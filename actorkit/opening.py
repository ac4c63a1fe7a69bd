"""`open_system`, which wires the folders below it together."""

from collections.abc import AsyncIterator, Iterable
from contextlib import AbstractAsyncContextManager, asynccontextmanager

from supervisors.policy import Backoff, Exhausted, Policy, RestartBudget, Strategy, check_seconds

from .core.events import Sink
from .core.runtime import Runtime
from .core.strand import current_runtime
from .core.system import System


def open_system(
    *,
    strategy: Strategy = "one_for_one",
    budget: RestartBudget = RestartBudget(),
    backoff: Backoff | None = Backoff(),
    exhausted: Exhausted = "stop",
    shutdown: float = 5,
    startup: float = 30,
    drain: float = 30,
    sinks: Iterable[Sink] = (),
) -> AbstractAsyncContextManager[System]:
    """Open a system of actors. All options but the last two are its root supervisor's.

    Leaving the block normally handles the messages already accepted, for at most `drain` seconds,
    and then stops the children in reverse order. An error or a cancellation skips the draining.
    Each of the `sinks` is an async function that is given every `Event`.
    """
    check_seconds("drain", drain, zero=True)
    return _open(Policy(strategy, budget, backoff, exhausted, shutdown, startup), drain, sinks)


@asynccontextmanager
async def _open(policy: Policy, drain: float, sinks: Iterable[Sink]) -> AsyncIterator[System]:
    outer = current_runtime.get()
    runtime = Runtime(policy, sinks)
    current_runtime.set(runtime)
    try:
        async with runtime.open():
            runtime.start_services()
            yield System(runtime)
            await runtime.drain(drain)
    finally:
        current_runtime.set(outer)
