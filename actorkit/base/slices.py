"""Divides long work into slices, so that other tasks can run in between.

Work that grows with an actor's state or history is a generator, which yields after each slice.
`run_in_slices` drives it, and never suspends its caller for work that fits into one slice.
"""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Generator
from typing import TypeAlias, TypeVar

T = TypeVar("T")

Sliced: TypeAlias = Generator[None, None, T]

# A slice has 100 small items or 50,000 characters, and takes a few milliseconds.
_CHARACTERS_IN_A_SLICE = 50_000
_CHARACTERS_FOR_AN_ITEM = 500


class SliceMeter:
    """Counts work instead of timing it, so that a simulation always pauses at the same places."""

    __slots__ = ("_done",)

    def __init__(self) -> None:
        self._done = 0

    def is_full_after(self, characters: int = 0) -> bool:
        """Count one item that has this much JSON. If that fills the slice, begin a new slice."""
        self._done += characters + _CHARACTERS_FOR_AN_ITEM
        if self._done < _CHARACTERS_IN_A_SLICE:
            return False
        self._done = 0
        return True


async def run_in_slices(
    work: Sliced[T], pause: Callable[[], Awaitable[None]], *, must_finish: bool = False
) -> T:
    """A cancellation drops the rest of the work. With `must_finish`, it is done in one piece."""
    try:
        while True:
            next(work)
            await let_others_run(pause)
    except StopIteration as end:
        result: T = end.value
        return result
    finally:
        if must_finish:
            run_at_once(work)
        work.close()  # The garbage collector could close nested generators in the wrong order.


async def let_others_run(pause: Callable[[], Awaitable[None]]) -> None:
    """A task whose timer or socket is ready needs up to three rounds of the event loop to resume.

    With a single `pause`, that task would wait for three slices.
    """
    for _ in range(3):
        await pause()


def run_one_slice(work: Sliced[None]) -> bool:
    """Return whether the work has ended."""
    try:
        next(work)
    except StopIteration:
        return True
    return False


def run_at_once(work: Sliced[T]) -> T:
    """Return the result of the work without any pause, for a caller that cannot await."""
    try:
        while True:
            next(work)
    except StopIteration as end:
        result: T = end.value
        return result
