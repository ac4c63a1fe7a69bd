"""`open_system`, which wires the folders below it together."""

import os
import sys
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

import anyio

from supervisors import Backoff, RestartBudget
from supervisors.lowlevel import Exhausted, Policy, Strategy, current_incarnation
from supervisors.utils import check_seconds

from .actors import System
from .cluster import Cluster, join_cluster
from .core import Runtime, Sink, current_runtime, noted, stop_on_sigterm
from .durable import Purger, open_storage
from .store import Retention, Store, store_at
from .tools import Classifier
from .tracing import Tracing
from .waitgraph import default_reporter

if TYPE_CHECKING:
    from .cluster import LocalNode
    from .durable import Storage, Subject

# After SIGTERM, how much longer than the draining a cluster node may take to hand over its actors.
_HANDOVER_SECONDS = 1.0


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
    store: str | os.PathLike[str] | Store | None = None,
    cluster: str | Cluster | None = None,
    retention: Retention = Retention(),
    classifiers: Sequence[Classifier] = (),
    trace: Tracing | None = Tracing(),
) -> AbstractAsyncContextManager[System]:
    """Open a system of actors, for use in an `async with` block.

    Leaving the block normally handles the messages that were already accepted, and then stops the
    children in reverse order. An error or a cancellation skips the draining.

    SIGTERM cancels the block, drains for at most three seconds, and stops the children in the same
    order. This applies in the main thread, unless the program handles or ignores SIGTERM itself.
    The block then raises `SystemExit`, and the process ends by SIGTERM. Process 1 of a container
    cannot end by that signal, so it exits with the code 143. If you catch the `SystemExit`, you
    choose the exit status. If your code raises an error during the stop, the block raises an
    exception group that contains both that error and the `SystemExit`.

    After SIGTERM, the process ends without further clean-up in three cases. The last two cases log
    an error, and exit with the code 143.

    - Another SIGTERM arrives more than one second after the first. An earlier duplicate is
      ignored, because some launchers send the signal twice.
    - The event loop is still blocked five seconds after the signal, for example by `input()`.
    - A non-daemon thread or an `atexit` function still runs five seconds after the main program
      has ended.

    SIGTERM stops all the systems in the main thread. An inner system stops before the system
    around it, and systems in separate tasks stop concurrently. A system that an actor has opened
    is cancelled when that actor stops, without time to drain. If a server such as uvicorn runs
    inside the block, the server stops first. Systems in virtual time and `open_supervisor` do not
    handle the signal. Its default action is restored when the last system closes, and in a forked
    child process.

    Args:
        strategy: Which children the root supervisor restarts when one of them crashes:
            `"one_for_one"`, `"one_for_all"` or `"rest_for_one"`.
        budget: How many restarts the root supervisor allows within a period.
        backoff: The pauses between restarts, or None to restart at once.
        exhausted: What a spent budget does: `"stop"` stops that child, and `"escalate"` ends the
            system.
        shutdown: How many seconds each child has for its clean-up.
        startup: How many seconds each child has to become ready.
        drain: How many seconds the accepted messages may take when the block is left.
        sinks: Async functions that are each given every `Event`.
        store: Where durable actors and the trace are kept: the path of a SQLite file, a PostgreSQL
            URL, or a `Store`. Without a store, nothing survives the process.
        cluster: The URL of a NATS server, or a `Cluster`, to make this system one node of several.
            A cluster needs a PostgreSQL store.
        retention: How long the store keeps each kind of record.
        classifiers: Functions that are asked first what kind of failure an error is.
        trace: The options of the trace that a store keeps, or None for no trace.

    Returns:
        An async context manager that gives the `System`.

    Raises:
        TypeError: An option has the wrong type.
        ValueError: An option is out of range, or needs a store and there is none.
        ImportError: The store or the cluster needs an extra that is not installed.
        StoreError: The store cannot be opened, or another system has it open.
        ClusterError: NATS cannot be reached, or refuses the credentials.
        RuntimeError: The caller is in a `replay`.
        GaveUp: A child has spent its restart budget, and `exhausted` is `"escalate"`.
        SystemExit: The process received SIGTERM, and the system has stopped. The code is 143.
    """
    check_seconds("drain", drain, zero=True)
    store = None if store is None else store_at(store)
    cluster = cluster if isinstance(cluster, Cluster | None) else Cluster(cluster)
    if cluster is not None and store is None:
        raise ValueError('a cluster keeps its truth in PostgreSQL: pass store="postgresql://..."')
    if not isinstance(retention, Retention):
        raise TypeError(f"retention must be a Retention, not {retention!r}")
    if not isinstance(trace, Tracing | None):
        raise TypeError(f"trace takes a Tracing(...), or None for no trace, not {trace!r}")
    if store is None and trace not in (None, Tracing()):
        raise ValueError('a trace needs a store: write open_system(store="agents.db")')
    policy = Policy(strategy, budget, backoff, exhausted, shutdown, startup)
    if not (isinstance(classifiers, list | tuple) and all(map(callable, classifiers))):
        raise TypeError(f"classifiers takes a list of functions, not {classifiers!r}")
    return _open(policy, drain, sinks, store, cluster, retention, tuple(classifiers), trace)


@asynccontextmanager
async def _open(
    policy: Policy,
    drain: float,
    sinks: Iterable[Sink],
    store: Store | None,
    cluster: Cluster | None,
    retention: Retention,
    classifiers: tuple[Classifier, ...],
    trace: Tracing | None,
) -> AsyncIterator[System]:
    outer = current_runtime.get()
    if outer is not None and outer.interceptor is not None and outer.interceptor.is_a_replay:
        raise RuntimeError("a replay cannot open another system: its tools would really run")
    runtime, node = Runtime(policy, sinks, noted), None
    runtime.classifiers = classifiers
    if "opentelemetry.sdk.trace" in sys.modules:  # Libraries import only the API.
        from .trace import propagate_context

        propagate_context(runtime)
    is_supervised = outer is not None and current_incarnation.get() is not None
    current_runtime.set(runtime)
    default_reporter.set(runtime.report_deadlock)
    try:
        async with AsyncExitStack() as stack:
            sigterm = await stack.enter_async_context(
                stop_on_sigterm(runtime.loop, is_supervised=is_supervised)
            )
            if store is not None:
                session = await stack.enter_async_context(
                    store._share() if cluster else store._own()
                )
                storage = await open_storage(runtime, session, retention, is_shared=bool(cluster))
                runtime.service(Purger).steps.append(_purge_trace)
                if cluster is not None:
                    node = await stack.enter_async_context(join_cluster(storage, cluster))
                if trace is not None:
                    from .trace import start_recording

                    await start_recording(runtime, trace)
            async with runtime.open():
                runtime.start_services()
                if node is not None:
                    node.start()
                try:
                    with sigterm.scope:
                        try:
                            yield System(runtime)
                        finally:
                            if store is not None:
                                session.limit_outage_wait(policy.shutdown)
                        if node is not None:
                            await node.leave(drain, policy.shutdown)
                        await runtime.drain(drain)
                finally:
                    if sigterm.received_at is not None:
                        await _drain_briefly(
                            runtime, node, min(drain, sigterm.drain_seconds_left())
                        )
    finally:
        current_runtime.set(outer)
        default_reporter.set(None if outer is None else outer.report_deadlock)


async def _drain_briefly(runtime: Runtime, node: "LocalNode | None", seconds: float) -> None:
    """After SIGTERM, hand over and drain within one time limit."""
    deadline = anyio.current_time() + seconds
    # The same signal has cancelled the block of any system that surrounds this one.
    with anyio.CancelScope(shield=True):
        if node is not None:
            await node.leave(seconds, _HANDOVER_SECONDS)
        await runtime.drain(max(deadline - anyio.current_time(), 0))


async def _purge_trace(storage: "Storage", subject: "Subject") -> None:
    """This runs with `trace=None` too, because an earlier system may have kept a trace."""
    from .trace import purge_trace

    await purge_trace(storage, subject)
