"""Typed output.

The model gives its answer as the arguments of a tool call, because every provider supports that.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from ...codec import TypeHint
from ..messages import ToolSpec
from ..result import Ending
from .actions import Action, Arguments
from .schemas import parse_json, parse_object, rendered, schema_of, validated
from .signatures import typed_dict

if TYPE_CHECKING:
    from ..loop.calls import PendingCall

FINAL_ANSWER = "final_answer"


class TypedAnswer:
    def __init__(self, kind: TypeHint) -> None:
        title, self._kind, self._wrapper = f"the output {kind!r}", kind, None
        if "properties" not in (schema := schema_of(kind, title)):
            self._wrapper = typed_dict({"answer": kind})
            schema = schema_of(self._wrapper, title)
        spec = ToolSpec(FINAL_ANSWER, "Give your final answer by calling this.", schema)
        self.action = Action(spec, self._parse, self._accept, "local")

    def parse_text(self, text: str) -> object:
        """Parse the answer of a model that wrote the JSON as text instead of calling the tool."""
        bare = text.strip().removeprefix("```json").strip("`\n ")
        return validated(parse_json(bare), self._kind)

    def _parse(self, text: str) -> Arguments:
        value = validated(parse_object(text), self._wrapper or self._kind)
        return {"answer": value["answer"] if self._wrapper else value}

    async def _accept(self, call: PendingCall, arguments: Arguments) -> str:
        call.run.end_with(Ending(rendered(arguments["answer"]), (arguments["answer"],)))
        return "Accepted."


@lru_cache(maxsize=1024)
def typed_answer_for(kind: TypeHint) -> TypedAnswer | None:
    return None if kind is str else TypedAnswer(kind)
