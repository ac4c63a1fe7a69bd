"""Spans that have begun. One that outlasts a batch is written as it is, so that a hang shows."""

from __future__ import annotations

from typing import Any

from ..codec import Json, dumps
from ..store import kinds
from . import layout
from .batches import Batches
from .spans import Fields
from .values import Lost, untagged


class Open:
    __slots__ = ("span", "began", "turn", "parent", "input", "summary", "notes", "is_written")

    def __init__(self, span: Fields, began: float, input: Json | Lost) -> None:
        self.span, self.began = span, began
        self.input = input
        """It is masked as late as may be: a value can be lent after it was passed."""
        self.summary: Json = None
        self.turn: Open | None = None
        self.parent: Open | None = None
        """The call that this one is made from."""
        self.notes: dict[str, list[Any]] | None = None
        self.is_written = False

    def keep_input(self, batches: Batches) -> None:
        if self.input:
            batches.keep(self.span, "input", self.input, self.summary)
        self.input = self.summary = None

    def write(self, batches: Batches) -> None:
        if batches.is_dropped(self.span):
            return
        self.keep_input(batches)
        span = self.span | {"outcome": "running"}
        batches.put(*self._place(), [span])
        if span["kind"] == "wait":
            self.list_wait(batches)
        self.is_written = True

    def take_back(self, batches: Batches) -> None:
        batches.delete(*self._place())

    def list_wait(self, batches: Batches) -> None:
        if not batches.is_dropped(self.span):
            batches.put(kinds.TRACE_WAITING, self._wait_key(), self.span)

    def unlist_wait(self, batches: Batches) -> None:
        batches.delete(kinds.TRACE_WAITING, self._wait_key())

    def _place(self) -> tuple[kinds.Kind, str]:
        run, id = self.span["run"], self.span["id"]
        if "parent" in self.span:
            return kinds.TRACE_OPEN, f"{layout.key_of_run(run)}/{id}"
        return kinds.TRACE_ROOTS, f"{layout.bucket_of(run)}/open/{id}"

    def _wait_key(self) -> str:
        """The same when a durable turn runs again."""
        return dumps([self.span["path"], self.span["name"], untagged(self.span.get("input"))])
