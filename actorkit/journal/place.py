"""Where in a durable turn a call is made: inside which tool, in which branch, by which task."""

from __future__ import annotations

import asyncio
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

from ..base import awaiting_frames
from .inspection import traits_of_task
from .traits import Traits

Lane = tuple[str, ...]
"""The calls and the branches that lead to a place, outermost first."""

NAMED = "="
"""Begins the part of a lane that `named_branch` adds."""


class UnnamedTask(NamedTuple):
    """A task that the handler started itself, outside `gather`, `race` and `named_branch`."""

    handle: object
    traits: Traits


class Place(NamedTuple):
    turn: str
    """A child actor that the turn starts inherits its context, but not its place."""
    owner: object
    """The task that runs this part of the turn in order. None stands for a tool's thread."""
    scope: str = ""
    """The id of the step of the tool that the call is made from."""
    lane: Lane = ()
    started_by: UnnamedTask | None = None
    """The unnamed task that opened this branch."""
    is_named: bool = False
    """The branch has a name, which replaces `started_by` in new records."""
    replay_only: bool = False
    """A call that has no finished record raises `NotRecorded` instead of being made."""
    flush_later: bool = False
    """The caller writes the result of a call, together with a record of its own."""

    def unnamed_task(self, task: object) -> UnnamedTask | None:
        """Call this from `task`. It is None if the task's calls are known by their order."""
        if self.owner is None or self.owner is task or _is_in_wait_for(self.owner, task):
            return self.started_by
        return UnnamedTask(task, traits_of_task(sys._getframe()))


current_place: ContextVar[Place | None] = ContextVar("actorkit.place_in_turn", default=None)


@contextmanager
def entered(place: Place) -> Iterator[None]:
    token = current_place.set(place)
    try:
        yield
    finally:
        current_place.reset(token)


def names_in(lane: Lane) -> Lane:
    return tuple(part for part in lane if part.startswith(NAMED))


def branches_in(lane: Lane) -> Lane:
    """The parts that `gather` and `race` add, which end in a colon and a number."""
    return tuple(part for part in lane if ":" in part)


def is_a_step(part: str) -> bool:
    """Whether this part of a lane is the id of a step."""
    return "." in part and ":" not in part


def _is_in_wait_for(owner: object, task: object) -> bool:
    """On Python 3.11, `asyncio.wait_for` runs its argument in a new task, but not concurrently."""
    if isinstance(owner, asyncio.Task):
        for frame in awaiting_frames(owner.get_coro()):
            if frame.f_code is asyncio.wait_for.__code__:
                inner = frame.f_locals.get("fut")
                return inner is task or _is_in_wait_for(inner, task)
    return False
