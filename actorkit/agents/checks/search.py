"""Tries several strategies at once and keeps the best. This needs neither a model nor an actor."""

from __future__ import annotations

import copy
import inspect
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Generic, TypeVar

import anyio
import attrs

from supervisors.utils import as_one_error, check_count, check_seconds

from ...base import stored_as
from ...flow import gather, race
from ...journal import current_journal

S = TypeVar("S")
T = TypeVar("T")

Scorer = Callable[[T], float | Awaitable[float]]


@attrs.frozen
class Candidate(Generic[S, T]):
    """The outcome of one strategy of `best_of`.

    Attributes:
        value: What the strategy returned.
        state: The strategy's copy of the state, with the changes that the strategy made.
        score: The score of the value.
        index: The position of the strategy in the list.
    """

    value: T
    state: S
    score: float
    index: int


class _NotEnough(Exception):
    pass


async def best_of(
    strategies: Callable[[S], Awaitable[T]] | Sequence[Callable[[S], Awaitable[T]]],
    state: S,
    score: Scorer[T],
    *,
    limit: int = 3,
    enough: float | None = None,
    timeout: float | None = None,
) -> Candidate[S, T]:
    """Run each strategy on its own deep copy of the state, and return the best candidate.

    Args:
        strategies: Async functions that take the state. A single function is tried `limit` times.
        state: The starting state, which is not changed.
        score: A plain or async function that scores a strategy's value. Higher is better.
        limit: How many strategies run at once.
        enough: As soon as a value reaches this score, the other strategies are cancelled.
        timeout: After this many seconds, the unfinished strategies are cancelled.

    Returns:
        The candidate with the highest score. A strategy that fails is left out.

    Raises:
        TimeoutError: No strategy finished in time.
        Exception: Every strategy failed. Several errors are raised as an exception group.
        ValueError: There is no strategy, or `limit` or `timeout` is invalid.

    If the call is cancelled, all the strategies are cancelled. Their effects outside the state are
    not undone.
    """
    check_count("best_of: limit", limit)
    if timeout is not None:
        check_seconds("best_of: timeout", timeout)
    attempts = [strategies] * limit if callable(strategies) else list(strategies)
    if not attempts:
        raise ValueError("best_of needs at least one strategy")
    finished: list[Candidate[S, T]] = []
    errors: list[BaseException] = []
    slots, journal = anyio.Semaphore(limit), current_journal()
    # A turn that runs again is faster, so more strategies could finish in time. It therefore uses
    # the recorded choice of the first run.
    choice = None if journal is None else journal.match("best_of")
    chosen = choice.value if choice is not None and choice.finished else None

    @stored_as("attempt")
    async def attempt(index: int) -> Candidate[S, T]:
        if chosen not in (None, index):
            raise _NotEnough
        async with slots:
            try:
                value = await attempts[index](state_copy := copy.deepcopy(state))
                candidate = Candidate(value, state_copy, await _score_of(score, value), index)
            except Exception as error:
                errors.append(error)
                raise _NotEnough from None
            finished.append(candidate)
            if chosen is None and (enough is None or candidate.score < enough):
                raise _NotEnough
            return candidate

    with anyio.move_on_after(timeout if chosen is None else None) as scope:
        with suppress(Exception):  # No score was enough. Real errors are collected in `errors`.
            return await race(*(partial(attempt, index) for index in range(len(attempts))))
    if finished:
        best = max(finished, key=lambda each: (each.score, -each.index))
        if choice is not None:
            choice.journal.record_note(choice, best.index)
        return best
    if scope.cancelled_caught:
        raise TimeoutError(f"no strategy finished within {timeout:g} s")
    raise as_one_error(errors, "every strategy failed")


async def beam_search(
    start: S,
    expand: Callable[[S], Awaitable[Iterable[S]]],
    score: Scorer[S],
    *,
    depth: int,
    width: int = 3,
    is_done: Callable[[S], bool] | None = None,
) -> list[S]:
    """Search step by step for the best path of states, keeping only the best few paths.

    Args:
        start: The first state.
        expand: An async function that takes a deep copy of a state, and returns the next states.
        score: A plain or async function that scores the last state of a path. Higher is better.
        depth: The largest number of steps.
        width: How many paths are kept after each step.
        is_done: Says whether a state is a goal. The search ends with the best path to a goal.

    Returns:
        The states of the best path, beginning with `start`. The search also ends early if no path
        can be extended.

    Raises:
        ValueError: `depth` or `width` is invalid.
        TypeError: A score is not a number.

    If the call is cancelled, the running calls of `expand` and `score` are cancelled too, and no
    path is returned.
    """
    check_count("beam_search: depth", depth)
    check_count("beam_search: width", width)
    beam = [[start]]
    for _ in range(depth):
        if is_done is not None and any(is_done(path[-1]) for path in beam):
            break
        successors = await gather(*(partial(expand, copy.deepcopy(path[-1])) for path in beam))
        paths = [
            [*path, each] for path, states in zip(beam, successors, strict=True) for each in states
        ]
        if not paths:
            break
        scores = await gather(*(partial(_score_of, score, path[-1]) for path in paths), limit=16)
        ranked = [paths[index] for index in sorted(range(len(paths)), key=lambda it: -scores[it])]
        beam = ([path for path in ranked if is_done and is_done(path[-1])] or ranked)[:width]
    return beam[0]


@stored_as("_scored")
async def _score_of(score: Scorer[T], value: T) -> float:
    given = score(value)
    number = await given if inspect.isawaitable(given) else given
    with suppress(TypeError):
        if number == number and not isinstance(number, str):
            return float(number)
    raise TypeError(f"a score is a number, not {number!r:.100}")
