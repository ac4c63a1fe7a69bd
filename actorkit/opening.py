"""`open_system`, which wires the folders below it together."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager
from typing import TYPE_CHECKING

from supervisors.policy import Backoff, Exhausted, Policy, RestartBudget, Strategy, check_seconds

from .cluster.settings import Cluster
from .core.events import Sink
from .core.extras import needs_extra
from .core.runtime import Runtime
from .core.store import Retention, Store
from .core.strand import current_runtime
from .core.system import System
from .core.tap import Tracing
from .store.places import store_at
from .tools.classifier import Classifier

if TYPE_CHECKING:
    from .core.durable.storage import Storage
    from .core.durable.subject import Subject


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
    """Open a system of actors. The options up to `startup` are its root supervisor's.

    Leaving the block normally handles the messages already accepted, for at most `drain` seconds,
    and then stops the children in reverse order. An error or a cancellation skips the draining.
    Each of the `sinks` is an async function that is given every `Event`. Durable actors live in
    the `store`, for which the path of a SQLite file or a PostgreSQL URL will do. With a `cluster`,
    the URL of a NATS server, it is one node of several. `classifiers` are asked first what kind of
    failure an error is. A store keeps a trace, unless `trace` is None.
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
    if outer is not None and outer.tap is not None and outer.tap.is_a_replay:
        raise RuntimeError("a replay cannot open another system: its tools would really run")
    runtime, node = Runtime(policy, sinks), None
    runtime.classifiers = classifiers
    current_runtime.set(runtime)
    try:
        async with AsyncExitStack() as stack:
            if store is not None:
                from .core.durable.storage import Storage  # cattrs is slow to import.

                session = await stack.enter_async_context(
                    store._share() if cluster else store._own()
                )
                await (storage := Storage(runtime, session, retention)).open(
                    is_shared=bool(cluster)
                )
                storage.purger.steps.append(_purge_trace)
                if cluster is not None:
                    with needs_extra("cluster", "A cluster"):
                        from .cluster.node import join

                    await (node := await stack.enter_async_context(join(storage, cluster))).open()
                if trace is not None:
                    from .trace.recorder import start_recording

                    await start_recording(runtime, trace)
            async with runtime.open():
                runtime.start_services()
                if node is not None:
                    node.start()
                try:
                    yield System(runtime)
                finally:
                    if runtime.storage is not None:
                        runtime.storage.session.hurry(policy.shutdown)
                if node is not None:
                    await node.leave(drain, policy.shutdown)
                await runtime.drain(drain)
    finally:
        current_runtime.set(outer)


async def _purge_trace(storage: "Storage", subject: "Subject") -> None:
    """It runs with `trace=None` too, because an earlier system may have kept a trace."""
    from .trace.purging import purge_trace

    await purge_trace(storage, subject)
