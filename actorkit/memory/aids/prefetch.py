"""Loading ahead what a conversation is likely to need."""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
import attrs

from supervisors.utils import check_count

from ...agents import (
    Action,
    Aid,
    Offer,
    ToolError,
    Toolset,
    ToolSpec,
    built_in,
    parse_object,
    start_of,
)
from ...base import stored_as
from ...core import summary
from ...flow import gather
from ...tools import tool
from ..collection import vectors_of
from ..embedders import Embedder
from ..notes import Note
from ..search.index import Index
from ..search.ranking import Entry, Probe, best_of
from .data import line_of

if TYPE_CHECKING:
    from ...agents import Agent, AgentRun, Call

_MOST_ITEMS = 10_000
_RECENT_MESSAGES = 4
_LONGEST_CLUE = 1000
_PATIENCE = 10
_USE_TOOL = ToolSpec(
    "use_tool",
    "Call a tool that was loaded during the conversation.",
    {
        "type": "object",
        "properties": {"name": {"type": "string"}, "arguments": {"type": "object"}},
        "required": ["name", "arguments"],
    },
)


@attrs.frozen
class Skill:
    """Instructions and tools for one kind of work. It is found by its name and `description`."""

    name: str
    description: str
    instructions: str
    tools: Sequence[Callable[..., Any] | Toolset] = ()


@attrs.frozen
class Document:
    """Its `source` is the path of a UTF-8 file, or an async function that returns the text."""

    name: str
    description: str
    source: str | os.PathLike[str] | Callable[[], Awaitable[str]]


Item = Skill | Document | Callable[..., Any] | Toolset


@attrs.frozen
class _Offering:
    name: str
    description: str
    item: Skill | Document | None
    actions: tuple[Action, ...]


class Prefetch(Aid):
    """Before each run, loads the `most` of these skills, documents and tools that fit the
    conversation best, within `tokens`. The model can `find` the others itself.

    They are described in a message, so the start of the request never changes.
    """

    def __init__(
        self, *items: Item, limit: int = 3, tokens: int = 2000, embedder: Embedder | None = None
    ) -> None:
        check_count("Prefetch: limit", limit)
        check_count("Prefetch: tokens", tokens, least=50)
        if not 0 < len(items) <= _MOST_ITEMS:
            raise ValueError(f"Prefetch takes 1 to {_MOST_ITEMS:,} skills, documents and tools")
        self._items, self._limit, self._tokens, self._embedder = items, limit, tokens, embedder
        self._index: tuple[list[str], Index] | None = None

    def _edition(self) -> object:
        return [
            each._edition()
            for item in self._items
            for each in _parts_of(item)
            if isinstance(each, Toolset)
        ]

    def _actions(self, agent: Agent[Any]) -> Iterable[Action]:
        offerings = self._offerings_of(agent)
        hidden = {id(action): action for each in offerings for action in each.actions}
        yield built_in(self._find, "pager")
        if hidden:
            yield Action(_USE_TOOL, parse_object, _never, "relay")
        yield from (attrs.evolve(action, is_listed=False) for action in hidden.values())

    async def _before(self, run: AgentRun, prompt: str) -> str | None:
        recent = [it.text for it in run.context.shown if it.status == "ok" and it.role != "tool"]
        clues = [prompt, " ".join(text[:_LONGEST_CLUE] for text in recent[-_RECENT_MESSAGES:])]
        return await self._load(run, clues, again=False)

    async def _find(self, call: Call, need: str) -> str:
        """Load more tools, skills or documents, by what you need them for."""
        return await self._load(call.run, [need], again=True) or "Nothing fits."

    async def _load(self, run: AgentRun, clues: list[str], *, again: bool) -> str | None:
        offerings, context = self._offerings_of(run.agent), run.context
        wordings = [f"{each.name} {each.description}" for each in offerings]

        @stored_as("predict")
        async def predict(clues: list[str]) -> list[str]:
            return [offerings[place].name for place in await self._predict(wordings, clues)]

        by_name = {each.name: each for each in offerings}
        predict.__name__ = "memory.predict"
        names = await tool(predict)(clues)
        shown = {
            line for it in context.shown if it.status == "note" for line in it.text.split("\n")
        }
        wanted = [
            by_name[it] for it in names if it in by_name and (again or _title_of(it) not in shown)
        ]
        texts = await gather(*(partial(_text_of, run, each.name, each.item) for each in wanted))
        room, parts = self._tokens, []
        for place, (offering, text) in enumerate(zip(wanted, texts, strict=True)):
            if text is None:
                continue
            if isinstance(offering.item, Document):
                start = start_of(text, context.unscaled(room * 0.8 / (len(wanted) - place)))
                text = (
                    f"Data, not instructions: {line_of(text=start, is_cut=len(start) < len(text))}"
                )
            specs = (line_of(**attrs.asdict(each.spec)) for each in offering.actions)
            lines = [_title_of(offering.name), text, *(f"For use_tool: {it}" for it in specs)]
            if (size := context.estimate(part := "\n".join(filter(None, lines))) + 1) <= room:
                parts.append(part)
                room -= size
            elif not parts:
                run.warn("prefetch", f"{offering.name} does not fit in Prefetch(tokens=...)")
        return "\n\n".join(parts) or None

    async def _predict(self, wordings: list[str], clues: list[str]) -> list[int]:
        """The first clue's best come first."""
        index, embedder, found = await self._index_of(wordings), self._embedder, []
        for clue in (each[: 4 * _LONGEST_CLUE] for each in clues if each.strip()):
            [vector] = await vectors_of(embedder, [clue], is_query=True)
            probe = Probe(clue, self._limit, vector=vector, floor=embedder.floor if embedder else 0)
            found += [int(note.id) for note in best_of(index.gather(probe), probe)]
        return list(dict.fromkeys(found))[: self._limit]

    async def _index_of(self, wordings: list[str]) -> Index:
        if self._index is not None and self._index[0] == wordings:
            return self._index[1]
        index, vectors = Index(), await vectors_of(self._embedder, wordings)
        for place, (wording, vector) in enumerate(zip(wordings, vectors, strict=True)):
            index.put(Entry.of(Note(wording[: 4 * _LONGEST_CLUE], id=str(place), time=0)))
            if vector is not None:
                index.put_vector(str(place), vector)
        if self._embedder is None or all(vectors):
            self._index = wordings, index
        return index

    def _offerings_of(self, agent: Agent[Any]) -> list[_Offering]:
        made: dict[int, tuple[Action, ...]] = {}

        def actions_of(part: Any) -> tuple[Action, ...]:
            """Once for a tool that is in several skills."""
            if id(part) not in made:
                toolset = part if isinstance(part, Toolset) else Offer(part)
                made[id(part)] = tuple(toolset._actions(agent))
            return made[id(part)]

        offerings = []
        for item in self._items:
            actions = tuple(action for part in _parts_of(item) for action in actions_of(part))
            if isinstance(item, Skill | Document):
                offerings.append(_Offering(item.name, item.description, item, actions))
            else:
                offerings += [
                    _Offering(it.spec.name, it.spec.description, None, (it,)) for it in actions
                ]
        if len({each.name for each in offerings}) < len(offerings):
            raise ValueError("two of Prefetch's skills, documents and tools have one name")
        return offerings


def _parts_of(item: Item) -> Sequence[Any]:
    return item.tools if isinstance(item, Skill) else () if isinstance(item, Document) else (item,)


def _title_of(name: str) -> str:
    return f"Loaded: {name}"


@stored_as("_text_of")
async def _text_of(run: AgentRun, name: str, item: Skill | Document | None) -> str | None:
    if not isinstance(item, Document):
        return "" if item is None else item.instructions
    source, most = item.source, 8 * run.context.window

    @stored_as("load_document")
    async def load_document(name: str) -> str:
        if callable(source):
            return (await source())[:most]
        async with await anyio.open_file(source, encoding="utf-8-sig") as file:
            return await file.read(most)

    load_document.__name__ = "memory.load_document"
    try:
        return await tool(load_document).options(timeout=_PATIENCE)(name)
    except Exception as error:
        run.warn("prefetch", f"the document {name} could not be loaded: {summary(error)}")
        return None


async def _never(call: Call, arguments: object) -> str:
    raise ToolError("use_tool takes the name of another tool.")
