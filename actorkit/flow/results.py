"""The results of a pipeline, and its progress."""

from typing import Any, Generic, TypeVar

import attrs

Item = TypeVar("Item")
Value = TypeVar("Value")


@attrs.frozen
class Done(Generic[Item, Value]):
    """A successful result of a pipeline.

    Attributes:
        item: The original input. After `batch`, it is a list that has the input of each value.
        value: What the last stage gave.
    """

    item: Item
    value: Value


@attrs.frozen
class Failed(Generic[Item]):
    """A failed result of a pipeline. No later stage ran for the value.

    Attributes:
        item: The original input. After `batch`, it is a list that has the input of each value.
        stage: The name of the stage that failed.
        error: The error that the stage raised.
    """

    item: Item
    stage: str
    error: Exception


@attrs.frozen
class Progress:
    """How many inputs have had all their results read.

    Attributes:
        done: The inputs without a failure, including those that gave no result.
        failed: The inputs with at least one `Failed` result.
        total: The number of inputs, with those from `add`. It is None until that is known.
    """

    done: int
    failed: int
    total: int | None

    def __str__(self) -> str:
        of_total = "" if self.total is None else f" of {self.total}"
        return f"{self.done + self.failed}{of_total} ({self.failed} failed)"


Result = Done[Any, Any] | Failed[Any]
