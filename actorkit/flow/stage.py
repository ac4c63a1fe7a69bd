"""The definition of one stage of a pipeline, and what flows through the stages."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, Literal, NamedTuple

import attrs

from supervisors.utils import as_crash, is_cancellation_by_scope

from .results import Done, Failed, Result


@attrs.frozen
class Stage:
    kind: Literal["then", "filter", "flat_map", "batch"]
    function: Callable[[Any], object]
    name: str
    workers: int
    capacity: int
    key: Callable[[Any], Hashable] | None = None
    per_key: int = 1
    size: int = 0
    within: float | None = None

    @property
    def renumbers(self) -> bool:
        """Whether the stage may emit more or fewer packets than it takes."""
        return self.kind in ("flat_map", "batch")

    def failure(self, item: object, error: BaseException) -> Failed[object]:
        return Failed(item, self.name, as_failure(error, f"the stage {self.name}"))


def as_failure(error: BaseException, who: str) -> Exception:
    """Return the error of the user's code. Raise a cancellation, an exit or Ctrl-C instead."""
    failure = error if is_cancellation_by_scope(error) else as_crash(error, who)
    if not isinstance(failure, Exception):
        raise failure
    return failure


@attrs.define(eq=False)
class InputState:
    """How many packets that came from one input are left, and whether any has failed."""

    packets: int = 1
    has_failed: bool = False


class Lineage(NamedTuple):
    """Identifies a packet of a durable run, by its input and the stages that it has passed."""

    root: str
    key: str
    is_new: bool
    """Whether it began in this run, so that nothing can be stored for it yet."""
    defaults: dict[str, str]
    expires: float | None = None
    """When the root's earlier records expire. The records that follow from them expire too."""

    def below(self, name: str) -> Lineage:
        return self._replace(key=f"{self.key}/{name}")


@attrs.define(eq=False, weakref_slot=False)
class Packet:
    """One value on its way. The stages change it in place, and only the reader makes a `Done`."""

    item: Any
    value: Any
    lineage: Lineage | None = None
    inputs: tuple[InputState, ...] = ()
    """Empty while the packet is the only one of a single input. See `shared_inputs`."""
    is_batched: bool = False
    """Whether the item is a list of inputs."""
    has_value: bool = True
    """False if a stage has failed, or a filter has dropped the value."""
    failure: Failed[Any] | None = None
    number: int = 0
    """The position in an ordered run, counted from the last stage that renumbers."""
    key: Hashable = None

    def result(self) -> Result | None:
        """The result of the stages so far. It is None if a filter has dropped the value."""
        return Done(self.item, self.value) if self.has_value else self.failure

    def set_result(self, result: Result | None) -> None:
        if isinstance(result, Done):
            self.value = result.value
        else:
            self.value, self.has_value, self.failure = None, False, result

    def shared_inputs(self) -> tuple[InputState, ...]:
        """Return the inputs, for the packets that a stage makes from this one."""
        self.inputs = self.inputs or (InputState(),)
        return self.inputs
