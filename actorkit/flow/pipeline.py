"""The definition of a pipeline. `pipeline_run.py` executes it."""

from __future__ import annotations

from collections.abc import AsyncIterable, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, TypeVar, overload

from supervisors.lowlevel import name_of
from supervisors.utils import check_count

from ..actors import Parent
from .pipeline_run import Results, Stage, run_pipeline

Item = TypeVar("Item")
Value = TypeVar("Value")
Next = TypeVar("Next")


class Pipeline(Generic[Item, Value]):
    """A sequence of stages through which items flow. Each stage has its own supervised workers.

    A pipeline is only a definition, so it can be run many times.

    Args:
        stage: The first stage: a tool or an async function of one argument. A plain function runs
            on the event loop, so it must be quick.
        workers: The number of items that the stage processes at once.
        capacity: The size of the buffer before the stage. The default is twice `workers`.
        name: The stage's name in paths and failures. The default is the function's name.

    Raises:
        TypeError, ValueError: An argument is invalid.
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
        stage: Callable[[Item], object],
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
        stage: Callable[[Any], object],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
    ) -> Pipeline[Item, Any]:
        """Return a new pipeline with one more stage, which takes the previous stage's value.

        The arguments and the errors are the same as for `Pipeline`.
        """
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
        """Run the pipeline in an `async with` block. Leaving the block cancels the workers.

        Args:
            parent: The system, supervisor or actor that supervises the workers.
            items: The input. It is read only as fast as the results are read.
            ordered: Deliver results in the order of the input, instead of as they finish.
            name: The last part of the run's path. By default a name is generated.
            durable: Store each result under `name`. A later run with the same name delivers the
                stored results without processing their items again.

        Returns:
            A context manager that gives an async iterator of `Done` and `Failed` results.

        Raises:
            TypeError: `parent` or `items` has the wrong type.
            ValueError: The run is durable, but has no name.
        """
        if not isinstance(parent, Parent):
            raise TypeError(
                "a pipeline runs under a system, supervisor or actor: run(system, items)"
            )
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"a pipeline's input must be iterable, not {items!r}")
        if durable and name is None:
            raise ValueError("a durable run needs a name, to find its results by")
        return run_pipeline(parent, self._stages, items, ordered, name, durable)
