"""`Recording`: one run with everything that a replay needs, which can be saved to a file."""

from __future__ import annotations

import json
import os
from functools import cached_property
from pathlib import Path

from ..codec import Json
from .spans import Span, SpanFields, in_causal_order, span_from
from .values import SUMMARY, is_lost

_FORMAT = 1
_LARGEST_FILE = 500_000_000


class Recording:
    """A recorded run, with the earlier turns that are needed to rebuild its actors' scratchpads.

    Get one from `Trace.recording` or `Recording.load`. Pass it to `replay`, or read `spans` to step
    through the run without running it.

    Attributes:
        run: The id of the run.
    """

    def __init__(self, run: str, store: str, fields: list[SpanFields]) -> None:
        self.run = run
        self._store, self._by_id = store, {span["id"]: span for span in fields}
        self._requests: dict[str, Json] = {}

    @cached_property
    def spans(self) -> list[Span]:
        """The run's spans, with full inputs and outputs. Each span comes after its cause."""
        own = [span for span in self._by_id.values() if span["run"] == self.run]
        return [
            span_from(span | {"input": self._input_of(span)}, self._store)
            for span, _ in in_causal_order(own)
        ]

    def save(self, file: str | os.PathLike[str]) -> None:
        """Write the recording as JSON.

        Args:
            file: The file to write. An existing file is replaced.

        Raises:
            OSError: The file cannot be written.
        """
        Path(file).write_text(self._as_text(), "utf-8")

    @classmethod
    def load(cls, file: str | os.PathLike[str]) -> Recording:
        """Read a file that was written by `save` or by `actorkit export --format recording`.

        Args:
            file: The file, of up to 500 MB.

        Returns:
            The recording.

        Raises:
            ValueError: The file is too large, is not a recording, or is from a newer actorkit.
            OSError: The file cannot be read.
        """
        if Path(file).stat().st_size > _LARGEST_FILE:
            raise ValueError(f"{file} is larger than {_LARGEST_FILE:,} bytes")
        try:
            data = json.loads(Path(file).read_bytes())
            if data["recording"] > _FORMAT:
                raise ValueError("it is from a newer actorkit")
            recording = cls(data["run"], data["store"], data["spans"])
            if not recording.spans:
                raise ValueError("it is empty")
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
            raise ValueError(f"{file} is not a recording that can be read: {error!r}") from None
        return recording

    def _as_text(self) -> str:
        data = {"recording": _FORMAT, "run": self.run, "store": self._store}
        return json.dumps(data | {"spans": list(self._by_id.values())}, indent=1) + "\n"

    def _input_of(self, span: SpanFields) -> Json:
        """Return the span's input. A model request is rebuilt from the requests that it extends."""
        chain = [span]
        while "extends" in chain[-1] and chain[-1]["id"] not in self._requests:
            base = self._by_id.get(chain[-1]["extends"][1])
            if base is None or is_lost(base.get("input")) or len(chain) > len(self._by_id):
                return {SUMMARY: "(a request)", "lost": "its beginning is no longer kept"}
            chain.append(base)
        whole: Json = self._requests.get(chain[-1]["id"], chain[-1].get("input"))
        for each in reversed(chain[:-1]):
            if is_lost(own := each["input"]):
                return own
            messages = whole["messages"][: each["extends"][2]] + own["messages"]
            whole = self._requests[each["id"]] = whole | own | {"messages": messages}
        return whole
