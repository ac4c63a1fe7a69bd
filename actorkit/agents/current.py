"""Access to the current turn, session and event stream.

An agent may also be used as a plain object in any task, so these functions work outside a turn.
"""

from __future__ import annotations

from ..actors import Parent
from ..core import (
    ActorInstance,
    TurnLoop,
    current_interceptor,
    current_origin,
    current_runtime,
    current_turn_loop,
    noted,
)
from ..durable import Families, storage_of
from .result import MAX_PROMPT_LENGTH


def own_turn_loop(actor: ActorInstance | Parent) -> TurnLoop | None:
    """Return the actor's turn loop, or None if the caller is not in a turn of that actor."""
    turn_loop = current_turn_loop()
    return turn_loop if turn_loop is not None and turn_loop.actor is actor else None


def display_name(actor: ActorInstance) -> str:
    cell = getattr(actor, "_actorkit_cell", None)
    return type(actor).__name__ if cell is None else str(cell.path)


def current_family_member() -> str | None:
    """Return the path of the family member that is the current actor or an ancestor of it."""
    turn_loop = current_turn_loop()
    if turn_loop is None or (storage := storage_of(turn_loop.runtime)) is None:
        return None
    families = storage.runtime.service(Families).by_path
    family = next((path for path in families if turn_loop.path.startswith(f"{path}/")), None)
    return family and f"{family}/{turn_loop.path[len(family) + 1 :].partition('/')[0]}"


def emit_event(actor: ActorInstance, name: str, outcome: str, detail: str | None = None) -> None:
    if (runtime := current_runtime.get()) is not None and (
        runtime.events.listeners or runtime.interceptor
    ):
        path, within = display_name(actor), current_origin()
        runtime.events.emit("agent", path, name=name, outcome=outcome, detail=detail, within=within)


def current_session() -> str | None:
    origin = current_origin()
    return None if origin is None else origin.session


def feedback_fields(prompt: str) -> tuple[str | None, str | None, str]:
    """Return the `run`, `session` and `prompt` fields of a `Result`.

    Feedback needs these values, and the trace may lose its own copy if the process is killed.
    """
    origin = current_origin()
    run = None if origin is None or current_interceptor() is None else noted("run", origin.run)
    return run, current_session(), prompt[:MAX_PROMPT_LENGTH]
