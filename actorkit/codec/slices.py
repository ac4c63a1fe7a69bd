"""Decodes large `Log`s and `Table`s in slices, so that the event loop can run between them.

A record's constructor must see its collections complete, but only the decoder knows their types.
So the decoder raises `Postponed` when it reaches a large collection. `in_slices` then builds that
collection, a slice at a time, and starts the decoder again, which now finds it ready.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

from .context import CodecContext, codec_context
from .mismatch import TypeMismatch

T = TypeVar("T")

Slices = Generator[None, None, T]
"""A computation that yields wherever it may be paused, and returns its result."""

SLICE_SIZE = 64


class Postponed(BaseException):
    """Some collections must be built first. No `except Exception` may catch this."""

    def __init__(self, key: object, build: Slices[object]) -> None:
        self.builds = {key: build}

    def include(self, read: Callable[[T], object], later_items: Iterable[T]) -> None:
        """Add the collections in the rest of a list or dict, so that each needs no new start."""
        for item in later_items:
            try:
                read(item)
            except Postponed as other:
                self.builds |= other.builds
            except TypeMismatch:  # The next start reports it, with its place.
                return


def in_slices(context: CodecContext, read: Callable[[], T]) -> Slices[T]:
    while True:
        token = codec_context.set(context)
        try:
            return read()
        except Postponed as postponed:
            builds = postponed.builds
        finally:
            codec_context.reset(token)
        assert context.built is not None
        for key, build in builds.items():
            try:
                context.built[key] = yield from build
            except TypeMismatch as mismatch:  # The decoder adds the place, or tries another type.
                context.built[key] = mismatch
