"""Collects the actions of an agent from its tools, its memory and its output type."""

from __future__ import annotations

import copy
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakValueDictionary

from ...core import current_interceptor, logger
from ..base_agent import BaseAgent
from ..decisions import Decisions
from ..messages import preamble_tokens
from .actions import Action, ChangingToolset, Listing, RunHook, Toolset
from .answers import typed_answer_for
from .format_1 import builds_format_1_tools
from .offer import Offer
from .workspace import Workspace


class Toolbox:
    """An agent's actions. Their order is fixed, because the provider caches a request's start."""

    def __init__(self, agent: BaseAgent) -> None:
        class_name = type(agent).__name__
        if not isinstance(agent.tools, tuple | list):
            raise TypeError(f"{class_name}.tools is a tuple: write tools = ({agent.tools!r},)")
        self.version = tools_version(agent)
        self.is_format_1 = builds_format_1_tools.get()
        self._output = agent._actorkit_output
        self.answer = typed_answer_for(self._output)
        tools: Sequence[Any] = agent.tools
        toolsets = [each if isinstance(each, Toolset) else Offer(each) for each in tools]
        self._offers = [each for each in toolsets if isinstance(each, Offer)]
        hooks = agent.memory
        if not (
            isinstance(hooks, tuple | list) and all(isinstance(item, RunHook) for item in hooks)
        ):
            raise TypeError(
                f"{class_name}.memory is a tuple such as (Recall(memory),), not {hooks!r}"
            )
        self.memory: Sequence[RunHook] = hooks
        if any(isinstance(each, RunHook) for each in toolsets):
            raise TypeError(
                f"{class_name}: Recall, SharedSession and Prefetch go in memory, not tools"
            )
        self._sources = [(each, list(each._actions(agent))) for each in (*toolsets, *hooks)]
        self.is_shareable = not hooks and all(
            isinstance(each, Offer) and not each._actorkit_needs_agent() for each in toolsets
        )
        """Whether no action refers to the agent, or has any state."""
        actions = [action for _, provided in self._sources for action in provided]
        self.actions: dict[str, Action] = {}
        for action in actions if self.answer is None else [*actions, self.answer.action]:
            if self.actions.setdefault(action.spec.name, action) is not action:
                raise ValueError(f"{class_name} has two tools named {action.spec.name}: rename one")
        self.instructions: tuple[str, ...] = ()
        """What the toolsets add to the agent's instructions."""
        self._describe_actions()
        self.changing = [each for each in toolsets if isinstance(each, ChangingToolset)]
        self._listings: dict[ChangingToolset, Listing] = {}
        """The listings of the run's latest step. It is empty until `for_step` has made a copy."""
        self.workspace = next(
            (each for each in toolsets if isinstance(each, Workspace) and not each.read_only), None
        )

    def _describe_actions(self) -> None:
        self.specs = tuple(action.spec for action in self.actions.values() if action.is_listed)
        self.tokens = preamble_tokens("\n\n".join(self.instructions), self.specs)

    async def for_step(self, decisions: Decisions, is_recorded: bool) -> Toolbox:
        """Return the toolbox of a run's next step, given that of its previous step.

        A durable run records a listing in the step that first uses it. So a step that an earlier
        run began keeps the tools that it had, and a new step gets the current tools.
        """
        listings: dict[ChangingToolset, Listing] = {}
        for toolset in self.changing:
            number = sum(each._name == toolset._name for each in listings)
            choice, previous = f"listing {number} of {toolset._name}", self._listings.get(toolset)
            if not is_recorded:
                await toolset._refresh()
            keeps_previous = is_recorded or _is_a_replay()
            listing = previous if keeps_previous and previous else toolset._listing()
            if decisions.may_be_format_1:
                # Format 1 may identify a request by its content, which had no such instructions.
                listing = Listing(listing.tools)
            if decisions.has(choice) or listing != previous:
                listing = decisions.decide(choice, listing, Listing)
            listings[toolset] = toolset._traced(listing, listing != previous)
        return self if listings == self._listings else self._with_listings(listings)

    def _with_listings(self, listings: dict[ChangingToolset, Listing]) -> Toolbox:
        answer = [] if self.answer is None else [self.answer.action]
        fixed = (
            it
            for source, provided in self._sources
            if not isinstance(source, ChangingToolset)
            for it in provided
        )
        taken = {action.spec.name for action in (*fixed, *answer)}
        actions = []
        for source, provided in self._sources:
            if not isinstance(source, ChangingToolset):
                actions += provided
                continue
            for action in source._actions_for(listings[source]):
                # A server must not be able to replace another tool, or to make every run fail.
                if (name := action.spec.name) in taken:
                    logger.warning("%s has added a second tool %s: ignored", source._name, name)
                else:
                    taken.add(name)
                    actions.append(action)
        toolbox = copy.copy(self)
        toolbox._listings = listings
        toolbox.actions = {action.spec.name: action for action in (*actions, *answer)}
        toolbox.instructions = tuple(it.instructions for it in listings.values() if it.instructions)
        toolbox._describe_actions()
        return toolbox

    def bound_objects(self) -> dict[str, object]:
        """Return the object that each user's tool is bound to, under the tool's name plus a dot."""
        return {f"{offer._name}.": offer._tool._bound_to for offer in self._offers}

    def allowed_names(self, wanted: Collection[str] | None) -> list[str] | None:
        """Return the wanted names, plus the answer tool and relays. None means every action."""
        if wanted is None:
            return None
        if isinstance(wanted, str):
            raise TypeError(f"allowed_tools returns a collection of names, not {wanted!r}")
        answer = self.answer and self.answer.action.spec.name
        names = [
            name
            for name, item in self.actions.items()
            if name in (*wanted, answer) or item.kind == "relay"
        ]
        return None if len(names) == len(self.actions) else names


# A toolbox keeps its tools and its output type alive, so their ids cannot be used again meanwhile.
_shared: WeakValueDictionary[tuple[int, ...], Toolbox] = WeakValueDictionary()


def toolbox_for(agent: BaseAgent) -> Toolbox:
    """Return the agent's toolbox. Agents that have the same plain tools share one."""
    if not isinstance(agent.tools, tuple | list) or agent.memory not in ((), []):
        return Toolbox(agent)
    key = builds_format_1_tools.get(), id(agent._actorkit_output), *map(id, agent.tools)
    toolbox = _shared.get(key) or Toolbox(agent)
    if toolbox.is_shareable:
        _shared[key] = toolbox
    return toolbox


def _is_a_replay() -> bool:
    return (interceptor := current_interceptor()) is not None and interceptor.is_a_replay


def tools_version(agent: BaseAgent) -> list[object]:
    tools = [
        item
        for each in (agent.tools, agent.memory)
        if isinstance(each, tuple | list)
        for item in each
    ]
    # A changing toolset needs no new toolbox, because `for_step` follows its changes.
    return [(it, isinstance(it, RunHook) and it._version()) for it in tools]
