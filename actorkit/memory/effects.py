"""Runs each read and write of memory like a tool call: traced, replayable, and never repeated."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import TypeVar

from ..base import StoreError
from ..core import Effect, annotate, intercept
from ..durable import records_of
from ..journal import Step, current_journal
from ..store import ABSENT, Change
from .scopes import CallerIdentity, calling_actor

T = TypeVar("T")

Commit = Callable[[Sequence[Change], T], Awaitable[None]]
"""Takes the changes to store, and the result of the effect. An effect may commit only once."""


async def run_effect(
    caller: CallerIdentity,
    name: str,
    arguments: dict[str, object],
    returns: type[T],
    work: Callable[[Commit[T]], Awaitable[T]],
) -> T:
    """Await `work`, or return its recorded result if this turn has run before.

    In a durable turn, the journal step is written in the same transaction as the changes, so a
    crash cannot store the changes without the step.
    """
    runtime = caller.runtime

    async def call() -> T:
        if calling_actor() is None:  # A purge needs the owners to find this span.
            owners = {"actor": caller.actor, "session": caller.session}
            annotate(**{field: owner for field, owner in owners.items() if owner is not None})
        journal = current_journal()
        if journal is None or journal.turn_loop.runtime is not runtime:
            return await work(lambda changes, _: records_of(runtime).commit(changes))
        step = await journal.match_call(name, arguments)
        commit = partial(_commit_with_step, step, returns)
        return await journal.run(step, partial(work, commit), returns)

    return await intercept(Effect("tool", name, None, (), arguments, returns=returns), call)


async def _commit_with_step(
    step: Step, returns: type[T], changes: Sequence[Change], result: T
) -> None:
    journal = step.journal
    step.value = journal.codec.encode(result, returns, journal.title_of(step))
    try:
        await journal.write(changes, begun=step).wait()
    except StoreError:
        step.value = ABSENT
        raise
