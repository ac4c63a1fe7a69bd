"""The seam by which `actorkit.memory` takes part in a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ...base import NotRecorded, StoreError
from ...core import summary
from ...waitgraph import current_wait_node
from ..tooling.actions import Action, Toolset

if TYPE_CHECKING:
    from ..agent import Agent
    from ..result import Result
    from .run import AgentRun


class Aid(Toolset):
    """Anything in an agent's `memory`."""

    def _actions(self, agent: Agent[Any]) -> Iterable[Action]:
        return ()

    async def _before(self, run: AgentRun, prompt: str) -> str | None:
        """A note for the model, which goes just before the prompt."""
        return None

    async def _after(self, result: Result[Any]) -> None:
        pass


@contextmanager
def dispensable(run: AgentRun, aid: Aid) -> Iterator[None]:
    """A run without its memory is better than none."""
    try:
        yield
    except (NotRecorded, StoreError):
        raise
    except Exception as error:
        current_wait_node().loop.scrub(error)
        run.warn("memory", f"{type(aid).__name__} failed: {summary(error)}")
