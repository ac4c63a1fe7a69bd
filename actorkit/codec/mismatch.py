"""The error of a value that does not fit its type, and helpers that record where it is."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TypeVar

from ..values import CONVERSION_COST, paced

T = TypeVar("T")
R = TypeVar("R")


class TypeMismatch(Exception):
    """A value, or stored data, does not fit its declared type.

    `place` is the path from the whole value to the part that does not fit, such as `.items[3]`.
    Each enclosing codec adds its own step to the front of the path.
    """

    def __init__(self, text: str, place: str = "") -> None:
        super().__init__(text)
        self.place = place


def convert_at(place: str, convert: Callable[[T], R], value: T) -> R:
    try:
        return convert(value)
    except TypeMismatch as mismatch:
        mismatch.place = place + mismatch.place
        raise


def convert_each(convert: Callable[[T], R], items: Iterable[T]) -> list[R]:
    converted: list[R] = []
    try:
        for item in paced(items, CONVERSION_COST):
            converted.append(convert(item))
    except TypeMismatch as mismatch:
        mismatch.place = f"[{len(converted)}]{mismatch.place}"
        raise
    return converted
