"""The seam by which `actorkit.memory` takes part in a run."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from ...base import NotRecorded, StoreError
from ...core.events import summary
from ...waitgraph import current_strand
from ..tooling.actions import Action, Toolset

if TYPE_CHECKING:
    from ..agent import Agent
    from ..result import Result
    from .run import Run


class Aid(Toolset):
    """Anything in an agent's `memory`."""

    def _actions(self, agent: Agent[Any]) -> Iterable[Action]:
        return ()

    async def _before(self, run: Run, prompt: str) -> str | None:
        """A note for the model, which goes just before the prompt."""
        return None

    async def _after(self, result: Result[Any]) -> None:
        pass


@contextmanager
def dispensable(run: Run, aid: Aid) -> Iterator[None]:
    """A run without its memory is better than none."""
    try:
        yield
    except (NotRecorded, StoreError):
        raise
    except Exception as error:
        current_strand().loop.scrub(error)
        run.warn("memory", f"{type(aid).__name__} failed: {summary(error)}")
