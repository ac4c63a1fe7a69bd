"""Starting a member of a team, and giving it work."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, suppress
from typing import Any

import anyio

from supervisors.lowlevel import Restart

from ...actors import Parent
from ...base import ActorStopped, StreamRestarted
from ...core import Ref, TurnLoop, current_turn_loop
from ...journal import journal_of, will_run_again
from ..budget import Budget, tighter
from ..current import own_turn_loop
from ..messages import Delta
from ..participant import Participant
from ..result import Result
from ..subscribers import Subscribers

Factory = Callable[[], Participant[Any]]

_WINDING_DOWN = 5


async def hire(
    parent: Parent, factory: Factory, name: str | None, restart: Restart, stem: str = ""
) -> Ref[Any]:
    """One that a durable turn hires is durable too. Without a model, it uses its parent's."""
    turn_loop = own_turn_loop(parent)
    boss = parent if isinstance(parent, Participant) else None

    def make() -> Participant[Any]:
        member = sample(factory)
        member._actorkit_boss, member._actorkit_works_for_parent = boss, True
        member.model = member.model or (boss.model if boss else None)
        return member

    make.__name__ = stem  # A generated name begins with it.
    is_durable = journal_of(turn_loop) is not None
    return await parent.spawn(make, name=name, restart=restart, durable=is_durable)


def sample(factory: Factory) -> Participant[Any]:
    if not isinstance(member := factory(), Participant):
        raise TypeError(f"a member of a team is an Agent or a Team, not {member!r}")
    return member


def turn_loop_behind(ref: Ref[Any]) -> TurnLoop:
    return ref._runtime.find(ref.path).turn_loops[0]


def member_behind(ref: Ref[Any]) -> Any:
    return turn_loop_behind(ref).actor


async def consult(
    ref: Ref[Any], prompt: str, budget: Budget, subscribers: Subscribers | None = None
) -> Result[Any]:
    """If the caller is interrupted, so is the member, though a durable one would go on."""
    member = member_behind(ref)
    if member.budget is not Participant.budget:
        budget = tighter(budget, member.budget)
    try:
        if subscribers is None:
            result: Result[Any] = await ref.ask(type(member).run, prompt, budget=budget)
            return result
        return await _relay(ref.stream(type(member).run_stream, prompt, budget=budget), subscribers)
    except anyio.get_cancelled_exc_class():
        if not will_run_again(current_turn_loop()):
            with anyio.move_on_after(_WINDING_DOWN, shield=True), suppress(ActorStopped):
                await ref.interrupt()
        raise


async def _relay(stream: Any, subscribers: Subscribers) -> Result[Any]:
    results = []
    async with stream as updates:
        while True:
            try:
                async for update in updates:
                    if isinstance(update, Result):
                        results.append(update)
                    elif isinstance(update, Delta):
                        await subscribers.show(update)
                    else:
                        subscribers.tell(update)
                return results[-1]
            except StreamRestarted:
                await subscribers.show(Delta("", restarted=True))


def name_for_one_task(parent: Parent, factory: Factory, stem: str) -> str | None:
    """What a durable member stores under it, but for its history, goes when the turn ends."""
    if (turn_loop := own_turn_loop(parent)) is None or (journal := journal_of(turn_loop)) is None:
        return None
    if not (note := journal.match("a member's name")).finished:
        name = f"{stem}-{turn_loop.runtime.random.getrandbits(48):012x}"
        journal.record_note(note, name)
    name = str(note.value)
    journal.erase_when_the_turn_ends(note, [*_with_members(f"{turn_loop.path}/{name}", factory)])
    return name


def _with_members(path: str, factory: Factory) -> Iterator[str]:
    yield path
    for name, member in sample(factory)._actorkit_members().items():
        yield from _with_members(f"{path}/{name}", member)


@asynccontextmanager
async def for_one_task(
    parent: Parent, factory: Factory, name: str | None, *, stem: str
) -> AsyncIterator[Ref[Any]]:
    ref = await hire(parent, factory, name, "temporary", stem)
    try:
        yield ref
    finally:
        with anyio.move_on_after(_WINDING_DOWN, shield=True), suppress(ActorStopped):
            await ref.stop()
