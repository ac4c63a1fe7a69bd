"""The points at which a run could be struck, and striking at one of them."""

from __future__ import annotations

from collections.abc import Callable

import attrs


@attrs.define(eq=False)
class Fault:
    text: str
    is_possible: Callable[[], bool]
    strike: Callable[[], None]


class Faults:
    """Counts the points of a run from 1, over all its blocks. A run is struck at most once."""

    def __init__(self, target: int, on_strike: Callable[[str], None]) -> None:
        self.armed: list[Fault] = []
        self.points = 0
        self.struck = False
        self._target = target
        self._on_strike = on_strike

    def pass_a_point(self, fault: Fault) -> None:
        if self.struck or not fault.is_possible():
            return
        self.points += 1
        if self.points == self._target:
            self.struck = True
            self._on_strike(fault.text)
            fault.strike()
