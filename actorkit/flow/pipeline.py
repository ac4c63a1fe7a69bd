"""The definition of a pipeline. `pipeline_run.py` executes it."""

from __future__ import annotations

import copy
import inspect
import warnings
from collections.abc import AsyncIterable, Awaitable, Callable, Hashable, Iterable
from contextlib import AbstractAsyncContextManager
from typing import Any, Generic, Literal, overload

from typing_extensions import TypeVar

from supervisors.lowlevel import name_of
from supervisors.utils import check_count, check_seconds

from ..actors import Parent
from ..codec import plain_function
from .pipeline_run import PipelineOptions, Results, run_pipeline
from .stage import Stage

Item = TypeVar("Item")
Value = TypeVar("Value")
Source = TypeVar("Source", default=Item)
"""The type of a result's `item`. After `batch` it is a list of inputs."""
Next = TypeVar("Next")

# A worker can skip a busy key only if the buffer reaches past that key's items.
_MIN_CAPACITY_WITH_A_KEY = 100


class Pipeline(Generic[Item, Value, Source]):
    """A sequence of stages through which items flow. Each stage has its own supervised workers.

    A pipeline is only a definition, so it can be run many times. Items and values are passed by
    reference. If a stage raises an error, that value becomes a `Failed` result and skips the later
    stages. Other values are not affected.

    Args:
        stage: The first stage: a tool or an async function of one argument. A plain function runs
            on the event loop, so it must be quick.
        workers: The number of items that the stage processes at once.
        capacity: The size of the buffer before the stage. The default is twice `workers`, and
            at least 100 if the stage has a `key`.
        name: The stage's name in paths and failures. The default is the function's name.
        key: A quick function that gives a value's key, such as the host of a URL.
        per_key: How many values of one key the stage processes at once. The default is 1, which
            also keeps those values in order. A worker skips the values of a key that is busy.

    Raises:
        TypeError: `stage` or `key` is not a suitable function, or `per_key` has no `key`.
        ValueError: `workers`, `capacity` or `per_key` is not a whole number of at least 1.
    """

    @overload
    def __init__(
        self,
        stage: Callable[[Item], Awaitable[Value]],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Item], Hashable] | None = None,
        per_key: int | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        stage: Callable[[Item], Value],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Item], Hashable] | None = None,
        per_key: int | None = None,
    ) -> None: ...
    def __init__(
        self,
        stage: Callable[[Item], object],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Item], Hashable] | None = None,
        per_key: int | None = None,
    ) -> None:
        self._stages: tuple[Stage, ...] = (
            _stage("then", stage, workers, capacity, name, key, per_key),
        )

    @overload
    def then(
        self,
        stage: Callable[[Value], Awaitable[Next]],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Value], Hashable] | None = None,
        per_key: int | None = None,
    ) -> Pipeline[Item, Next, Source]: ...
    @overload
    def then(
        self,
        stage: Callable[[Value], Next],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Value], Hashable] | None = None,
        per_key: int | None = None,
    ) -> Pipeline[Item, Next, Source]: ...
    def then(
        self,
        stage: Callable[[Value], object],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Value], Hashable] | None = None,
        per_key: int | None = None,
    ) -> Pipeline[Item, Any, Source]:
        """Add a stage that replaces each value by the result of a function.

        Args:
            stage: A tool or a function that takes the previous stage's value. A plain function runs
                on the event loop, so it must be quick.
            workers: The number of values that the stage processes at once.
            capacity: The size of the buffer before the stage, as for `Pipeline`.
            name: The stage's name in paths and failures. The default is the function's name.
            key: A quick function that gives a value's key, such as the host of a URL.
            per_key: How many values of one key the stage processes at once. The default is 1.

        Returns:
            A new, longer pipeline. This pipeline is unchanged.

        Raises:
            TypeError: `stage` or `key` is not a suitable function, or `per_key` has no `key`.
            ValueError: `workers`, `capacity` or `per_key` is not a whole number of at least 1.
        """
        return self._with(_stage("then", stage, workers, capacity, name, key, per_key))

    def flat_map(
        self,
        stage: Callable[[Value], Iterable[Next] | AsyncIterable[Next] | Awaitable[Iterable[Next]]],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Value], Hashable] | None = None,
        per_key: int | None = None,
    ) -> Pipeline[Item, Next, Source]:
        """Add a stage that turns each value into any number of values.

        A generator is read only as fast as the next stage takes its values. If the generator fails,
        the values that it has yielded continue through the pipeline, and one `Failed` follows.

        Args:
            stage: A tool or a function that returns an iterable, or a plain or async generator.
            workers: The number of values that the stage processes at once.
            capacity: The size of the buffer before the stage, as for `Pipeline`.
            name: The stage's name in paths and failures. The default is the function's name.
            key: A quick function that gives a value's key, such as the host of a URL.
            per_key: How many values of one key the stage processes at once. The default is 1.

        Returns:
            A new, longer pipeline. This pipeline is unchanged.

        Raises:
            TypeError: `stage` or `key` is not a suitable function, or `per_key` has no `key`.
            ValueError: `workers`, `capacity` or `per_key` is not a whole number of at least 1.
        """
        return self._with(_stage("flat_map", stage, workers, capacity, name, key, per_key))

    def filter(
        self,
        stage: Callable[[Value], object],
        *,
        workers: int = 1,
        capacity: int | None = None,
        name: str | None = None,
        key: Callable[[Value], Hashable] | None = None,
        per_key: int | None = None,
    ) -> Pipeline[Item, Value, Source]:
        """Add a stage that keeps only some of the values.

        Args:
            stage: A tool or a plain or async function. A value is kept if its result is true.
            workers: The number of values that the stage processes at once.
            capacity: The size of the buffer before the stage, as for `Pipeline`.
            name: The stage's name in paths and failures. The default is the function's name.
            key: A quick function that gives a value's key, such as the host of a URL.
            per_key: How many values of one key the stage processes at once. The default is 1.

        Returns:
            A new, longer pipeline. This pipeline is unchanged.

        Raises:
            TypeError: `stage` or `key` is not a suitable function, or `per_key` has no `key`.
            ValueError: `workers`, `capacity` or `per_key` is not a whole number of at least 1.
        """
        return self._with(_stage("filter", stage, workers, capacity, name, key, per_key))

    def batch(
        self, size: int, *, within: float | None = None, name: str = "batch"
    ) -> Pipeline[Item, list[Value], list[Item]]:
        """Add a stage that collects the values into lists.

        A list is passed on when it is full, when `within` has passed, or when no more values can
        arrive. After this stage, a result's `item` is a list that has the input of each value.

        Args:
            size: The largest number of values in a list.
            within: How many seconds a list may wait after its first value, or None for no limit.
            name: The stage's name in paths.

        Returns:
            A new, longer pipeline. This pipeline is unchanged.

        Raises:
            ValueError: `size` is not a whole number of at least 1, or `within` is negative.
        """
        check_count("batch: size", size)
        if within is not None:
            check_seconds("batch: within", within, zero=True)
        return self._with(Stage("batch", list, name, 1, min(size, 16), size=size, within=within))

    def _with(self, stage: Stage) -> Pipeline[Item, Any, Any]:
        longer = copy.copy(self)
        longer._stages = (*self._stages, stage)
        return longer

    def run(
        self,
        parent: Parent,
        items: Iterable[Item] | AsyncIterable[Item],
        *,
        ordered: bool = False,
        name: str | None = None,
        durable: bool = False,
        retry_failed: bool = False,
    ) -> AbstractAsyncContextManager[Results[Item, Value, Source]]:
        """Run the pipeline in an `async with` block. Leaving the block cancels the workers.

        Args:
            parent: The system, supervisor or actor that supervises the workers.
            items: The input. It is read only as fast as the results are read. A plain iterable is
                read on the event loop, so it must be quick.
            ordered: Deliver results in the order of the input, instead of as they finish. Batches
                are then filled in that order too, and only one task may read at a time.
            name: The last part of the run's path. By default a name is generated.
            durable: Store each stage's results under `name`. A later run with the same name
                delivers the stored results, and repeats only the stages that had not finished.
            retry_failed: In a durable run, run the stages that have failed in earlier runs again.

        Returns:
            An async context manager that gives the `Results`. That object is an async iterator of
                `Done` and `Failed` results, and also has `add` and `progress`.

        Raises:
            TypeError: `parent` or `items` has the wrong type.
            ValueError: A durable run has no name or no store, a run that is not durable has
                `retry_failed`, or the name is in use.
            ActorStopped: The parent stopped before the end of the run. The iterator raises this.

        If the block is cancelled, the workers stop before it ends. A durable run keeps the results
        that it has stored.
        """
        if not isinstance(parent, Parent):
            raise TypeError(
                "a pipeline runs under a system, supervisor or actor: run(system, items)"
            )
        if not isinstance(items, Iterable | AsyncIterable):
            raise TypeError(f"a pipeline's input must be iterable, not {items!r}")
        if durable and name is None:
            raise ValueError("a durable run needs a name, to find its results by")
        if retry_failed and not durable:
            raise ValueError("retry_failed is for a durable run, which has stored failures")
        options = PipelineOptions(ordered, name, durable, retry_failed)
        return run_pipeline(parent, self._stages, items, options)


def _stage(
    kind: Literal["then", "filter", "flat_map"],
    function: Callable[[Any], object],
    workers: int,
    capacity: int | None,
    name: str | None,
    key: Callable[[Any], Hashable] | None,
    per_key: int | None,
) -> Stage:
    if not callable(function):
        raise TypeError(f"a pipeline's stage is a function of one item, not {function!r}")
    name = name or name_of(function)
    check_count(f"the stage {name}: workers", workers)
    if capacity is None:
        capacity = max(2 * workers, 0 if key is None else _MIN_CAPACITY_WITH_A_KEY)
    check_count(f"the stage {name}: capacity", capacity)
    if key is None and per_key is not None:
        raise TypeError(f"the stage {name}: per_key needs a key, as in key=host_of")
    if key is not None and (not callable(key) or inspect.iscoroutinefunction(key)):
        raise TypeError(f"the stage {name}: key is a plain function of one value, not {key!r}")
    check_count(f"the stage {name}: per_key", per_key := 1 if per_key is None else per_key)
    if kind != "flat_map" and inspect.isasyncgenfunction(plain_function(function)):
        text = f"the stage {name} is an async generator, which is never run here: use flat_map"
        warnings.warn(text, RuntimeWarning, stacklevel=3)
    return Stage(kind, function, name, workers, capacity, key, per_key)
