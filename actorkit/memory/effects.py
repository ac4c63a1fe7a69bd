"""Reading and writing memory as a tool call would: traced, replayed, and not repeated."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from ..base import StoreError
from ..core import Effect, annotate, intercept
from ..durable import records_of
from ..journal import Step, current_journal
from ..store import ABSENT, Change
from .scopes import Caller, calling_actor

T = TypeVar("T")

Commit = Callable[[Sequence[Change], Any], Awaitable[None]]
"""Takes the changes, and what the work will return. Only one call may succeed."""


async def once(
    caller: Caller,
    name: str,
    arguments: dict[str, Any],
    returns: Any,
    work: Callable[[Commit], Awaitable[T]],
) -> T:
    """In a durable turn, the record of a write is in the write's own transaction."""
    runtime = caller.runtime

    async def call() -> Any:
        if calling_actor() is None:  # Without these, a purge could not tell whose span it is.
            owners = {"actor": caller.actor, "session": caller.session}
            annotate(**{field: owner for field, owner in owners.items() if owner is not None})
        journal = current_journal()
        if journal is None or journal.turn_loop.runtime is not runtime:
            return await work(lambda changes, _: records_of(runtime).commit(changes))
        step = await journal.match_call(name, arguments)
        return await journal.run(step, partial(work, partial(_commit, step, returns)), returns)

    result: T = await intercept(Effect("tool", name, None, (), arguments, returns=returns), call)
    return result


async def _commit(step: Step, kind: Any, changes: Sequence[Change], value: object) -> None:
    journal = step.journal
    step.value = journal.codec.encode(value, kind, journal.title_of(step))
    try:
        await journal.write(changes, begun=step).wait()
    except StoreError:
        step.value = ABSENT
        raise
