"""`open_system`, which wires the folders below it together."""

import os
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager

from supervisors.policy import Backoff, Exhausted, Policy, RestartBudget, Strategy, check_seconds

from .core.events import Sink
from .core.runtime import Runtime
from .core.store import Retention, Store
from .core.strand import current_runtime
from .core.system import System
from .core.tap import Tracing
from .store.sqlite import SQLiteStore
from .tools.classifier import Classifier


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
    retention: Retention = Retention(),
    classifiers: Sequence[Classifier] = (),
    trace: Tracing | None = Tracing(),
) -> AbstractAsyncContextManager[System]:
    """Open a system of actors. The options up to `startup` are its root supervisor's.

    Leaving the block normally handles the messages already accepted, for at most `drain` seconds,
    and then stops the children in reverse order. An error or a cancellation skips the draining.
    Each of the `sinks` is an async function that is given every `Event`. Durable actors live in
    the `store`, for which the path of a SQLite file will do. `classifiers` are asked first what
    kind of failure an error is. A store keeps a trace, unless `trace` is None.
    """
    check_seconds("drain", drain, zero=True)
    if isinstance(store, str | os.PathLike):
        store = SQLiteStore(store)
    if not isinstance(store, Store | None):
        raise TypeError(f"store takes a path, a SQLiteStore(...) or a MemoryStore(), not {store!r}")
    if not isinstance(retention, Retention):
        raise TypeError(f"retention must be a Retention, not {retention!r}")
    if not isinstance(trace, Tracing | None):
        raise TypeError(f"trace takes a Tracing(...), or None for no trace, not {trace!r}")
    if store is None and trace not in (None, Tracing()):
        raise ValueError('a trace needs a store: write open_system(store="agents.db")')
    policy = Policy(strategy, budget, backoff, exhausted, shutdown, startup)
    if not (isinstance(classifiers, list | tuple) and all(map(callable, classifiers))):
        raise TypeError(f"classifiers takes a list of functions, not {classifiers!r}")
    return _open(policy, drain, sinks, store, retention, tuple(classifiers), trace)


@asynccontextmanager
async def _open(
    policy: Policy,
    drain: float,
    sinks: Iterable[Sink],
    store: Store | None,
    retention: Retention,
    classifiers: tuple[Classifier, ...],
    trace: Tracing | None,
) -> AsyncIterator[System]:
    outer = current_runtime.get()
    if outer is not None and outer.tap is not None and outer.tap.is_a_replay:
        raise RuntimeError("a replay cannot open another system: its tools would really run")
    runtime = Runtime(policy, sinks)
    runtime.classifiers = classifiers
    current_runtime.set(runtime)
    try:
        async with AsyncExitStack() as stack:
            if store is not None:
                from .core.durable.storage import Storage  # cattrs is slow to import.

                session = await stack.enter_async_context(store._own())
                await Storage(runtime, session, retention).open()
                if trace is not None:
                    from .trace.recorder import start_recording

                    await start_recording(runtime, trace)
            async with runtime.open():
                runtime.start_services()
                yield System(runtime)
                await runtime.drain(drain)
    finally:
        current_runtime.set(outer)
