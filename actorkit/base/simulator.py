"""What a simulation may take over. `actorkit.testing` implements it."""

from __future__ import annotations

from collections.abc import Callable
from random import Random
from typing import TYPE_CHECKING, Any, Protocol

if TYPE_CHECKING:
    from supervisors.lowlevel import Node, Tree


class Simulator(Protocol):
    stubs: dict[object, Callable[..., Any]]
    """The bodies that replace those of tools."""
    leak_checks: list[Callable[[], list[str]]]
    """Each describes what is still held at the end of the run."""

    def new_random(self) -> Random: ...
    def system_opened(self, system: Tree) -> None: ...
    def check_alive(self) -> None:
        """Raises if the caller belongs to a program that the simulation has killed."""

    def child_crashed(self, node: Node, error: BaseException) -> None: ...
    def system_drained(self, system: Tree, last_serial: int) -> None:
        """The block was left normally, and the draining is over or has run out of time."""
