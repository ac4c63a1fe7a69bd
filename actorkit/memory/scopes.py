"""Identifies the caller, and from that the scopes that the caller may use.

In the store, each scope is one *owner*: an actor's path, a session's key, or `/global`.
"""

from __future__ import annotations

import json
import re
from typing import Literal, NamedTuple, get_args

from supervisors.lowlevel import current_incarnation
from supervisors.utils import check_choice

from ..actors import System
from ..base import stored_as
from ..core import ActorCell, Runtime, current_origin, current_runtime, current_turn
from ..store import kinds

Scope = Literal["private", "session", "global"]
SCOPES: tuple[Scope, ...] = get_args(Scope)

GLOBAL = "/global"
_MAX_NAME_LENGTH = 200
_TASK_SUFFIX = re.compile(r"(~\d+|-[0-9a-f]{12})$")


@stored_as("actorkit.memory.scopes.ScopeError")
class ScopeError(PermissionError):
    """The caller does not have the scope that it asked for, or may not write to that scope."""


class CallerIdentity(NamedTuple):
    runtime: Runtime
    actor: str | None
    session: str | None

    def owner(self, scope: Scope) -> str:
        check_choice("scope", scope, SCOPES)
        if (owner := self.owners().get(scope)) is not None:
            return owner
        if scope == "private":
            raise ScopeError(
                "only an actor has a private scope: use memory.view(system, actor=...)"
            )
        raise ScopeError("there is no session here: send the message with options(session=...)")

    def owners(self) -> dict[Scope, str]:
        session = (
            None if self.session is None else kinds.SESSION + key_of("a session", self.session)
        )
        owners = zip(SCOPES, (self.actor, session, GLOBAL), strict=True)
        return {scope: owner for scope, owner in owners if owner is not None}


def key_of(what: str, name: str) -> str:
    """Check a name and escape it, because it may contain characters that a database rejects."""
    if not (isinstance(name, str) and 0 < len(name) <= _MAX_NAME_LENGTH):
        raise ValueError(
            f"{what} is named by 1 to {_MAX_NAME_LENGTH} characters, not {name!r:.100}"
        )
    return json.dumps(name)


def calling_actor() -> CallerIdentity | None:
    incarnation = current_incarnation.get()
    if incarnation is None or not isinstance(cell := incarnation.node, ActorCell):
        return None
    # A child's lifespan inherits `current_turn` from its parent, but must not use that session.
    message, turn_loop = current_turn.get(), cell.turn_loop
    origin = current_origin() if message is not None and message.consumer is turn_loop else None
    return CallerIdentity(
        turn_loop.runtime, _stable_path(cell), None if origin is None else origin.session
    )


def _stable_path(cell: ActorCell) -> str:
    """Return the actor's path, without the suffix that an agent's worker gets for each task.

    All the workers of one name therefore share a private scope, and remember earlier tasks.
    """
    if (parent_agent := getattr(cell.turn_loop.actor, "_actorkit_parent_agent", None)) is None:
        return cell.turn_loop.inbox.path
    return f"{_stable_path(parent_agent._actorkit_cell)}/{_TASK_SUFFIX.sub('', cell.name)}"


def current_caller() -> CallerIdentity:
    if (caller := calling_actor()) is not None:
        return caller
    if (runtime := current_runtime.get()) is None:
        raise RuntimeError("memory belongs to a system: use it inside an open_system block")
    return CallerIdentity(runtime, None, None)


def caller_for(system: System, actor: str | None, session: str | None) -> CallerIdentity:
    """Code outside the actors may act for any actor and session. An actor acts only for itself."""
    if not isinstance(system, System):
        raise TypeError(f"the first argument is the system, not {system!r:.100}")
    if not (actor is None or (isinstance(actor, str) and all(actor.split("/")))):
        raise TypeError(f"actor takes a path, such as ref.path, not {actor!r:.100}")
    if system._runtime.closed:
        raise RuntimeError("this system has closed: use its memory inside its open_system block")
    if (own := calling_actor()) is None:
        return CallerIdentity(system._runtime, actor, session)
    if actor not in (None, own.actor) or session not in (None, own.session):
        raise ScopeError(f"{own.actor} can reach only its own scope, and its message's session")
    return own._replace(runtime=system._runtime, session=session)
