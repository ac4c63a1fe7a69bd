from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar, overload

from supervisors.lowlevel import name_of
from supervisors.utils import check_count

from ..actors import Parent
from .running import Results, Stage, running

Item = TypeVar("Item")
Value = TypeVar("Value")
Next = TypeVar("Next")


class Pipeline(Generic[Item, Value]):
    """Stages through which items flow, each with its own supervised workers.

    A stage is a tool or an async function of one argument. A plain function runs on the event
    loop, so it must be quick. `capacity` bounds the buffer before the stage, by default to twice
    its `workers`. A pipeline is only a plan: it can be run many times.
    """

    @overload
    def __init__(
        self,
        stage: Callable[[Item], Awaitable[Value]],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        stage: Callable[[Item], Value],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> None: ...
    def __init__(
        self,
        stage: Callable[[Any], Any],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(stage):
            raise TypeError(f"a pipeline's stage is a function of one item, not {stage!r}")
        name = name or name_of(stage)
        check_count(f"the stage {name}: workers", workers)
        capacity = 2 * workers if capacity is None else capacity
        check_count(f"the stage {name}: capacity", capacity)
        self._stages: tuple[Stage, ...] = (Stage(stage, name, workers, capacity),)

    @overload
    def then(
        self,
        stage: Callable[[Value], Awaitable[Next]],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> Pipeline[Item, Next]: ...
    @overload
    def then(
        self,
        stage: Callable[[Value], Next],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> Pipeline[Item, Next]: ...
    def then(
        self,
        stage: Callable[[Any], Any],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> Pipeline[Item, Any]:
        """A longer pipeline, whose last stage takes what this one's returns."""
        longer: Pipeline[Item, Any] = Pipeline(stage, workers=workers, capacity=capacity, name=name)
        longer._stages = self._stages + longer._stages
        return longer

    def run(
        self,
        parent: Parent,
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = False,
        name: str | None = None,
        durable: bool = False,
    ) -> AbstractAsyncContextManager[Results[Item, Value]]:
        """Start the workers under `parent`, and read `items` as fast as results are taken.

        Results come as they finish, or with `ordered` in the order of the input. Leaving the
        block early cancels the workers. A `durable` run stores each result under its `name`, and
        a later run of that name delivers those without doing their items again.
        """
        if not isinstance(parent, Parent):
            raise TypeError(
                "a pipeline runs under a system, supervisor or actor: run(system, items)"
            )
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"a pipeline's input must be iterable, not {items!r}")
        if durable and name is None:
            raise ValueError("a durable run needs a name, to find its results by")
        return running(parent, self._stages, items, ordered, name, durable)
