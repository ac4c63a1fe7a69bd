from __future__ import annotations

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

from ..loop.aid import Aid
from ..messages import preamble_tokens
from .actions import Action, Toolset
from .answers import answer_of
from .offer import Offer
from .workspace import Workspace

if TYPE_CHECKING:
    from ..agent import Agent


class Toolbox:
    """An agent's actions, in an order that never changes: they begin each request."""

    def __init__(self, agent: Agent[Any]) -> None:
        title = type(agent).__name__
        if not isinstance(agent.tools, tuple | list):
            raise TypeError(f"{title}.tools is a tuple: write tools = ({agent.tools!r},)")
        self.edition = edition_of(agent)
        self.answer = answer_of(agent._actorkit_output)
        toolsets = [each if isinstance(each, Toolset) else Offer(each) for each in agent.tools]
        self._offers = [each for each in toolsets if isinstance(each, Offer)]
        aids = agent.memory
        if not (isinstance(aids, tuple | list) and all(isinstance(it, Aid) for it in aids)):
            raise TypeError(f"{title}.memory is a tuple such as (Recall(memory),), not {aids!r}")
        if any(isinstance(each, Aid) for each in toolsets):
            raise TypeError(f"{title}: Recall, SharedSession and Prefetch go in memory, not tools")
        actions = [action for each in (*toolsets, *aids) for action in each._actions(agent)]
        self.actions: dict[str, Action] = {}
        for action in actions if self.answer is None else [*actions, self.answer.action]:
            if self.actions.setdefault(action.spec.name, action) is not action:
                raise ValueError(f"{title} has two tools named {action.spec.name}: rename one")
        self.specs = tuple(action.spec for action in self.actions.values() if action.is_listed)
        self.tokens = preamble_tokens("", self.specs)
        self.workspace = next(
            (each for each in toolsets if isinstance(each, Workspace) and not each.read_only), None
        )

    def bound_objects(self) -> dict[str, object]:
        """What each of the program's own tools is bound to, by the tool's name and a dot."""
        return {f"{offer._name}.": offer._tool._bound_to for offer in self._offers}

    def among(self, wanted: Collection[str] | None) -> list[str] | None:
        """Their names, with that of the typed answer. None if that is all."""
        if wanted is None:
            return None
        if isinstance(wanted, str):
            raise TypeError(f"allowed_tools returns a collection of names, not {wanted!r}")
        answer = self.answer and self.answer.action.spec.name
        names = [
            name
            for name, it in self.actions.items()
            if name in (*wanted, answer) or it.kind == "relay"
        ]
        return None if len(names) == len(self.actions) else names


def edition_of(agent: Agent[Any]) -> list[object]:
    tools = [
        it for each in (agent.tools, agent.memory) if isinstance(each, tuple | list) for it in each
    ]
    return [(each, isinstance(each, Toolset) and each._edition()) for each in tools]
