"""How the folders above find a system's store and a turn's journal.

This module imports the rest of the folder only for its types, so a program without a store never
loads it. The casts are safe because this folder has the only implementation of each protocol.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from ..core.message import current_effect_log

if TYPE_CHECKING:
    from ..core.runtime import Runtime
    from ..core.turns import Turns
    from .journal import Journal
    from .storage import Storage
    from .transport import Transport


def storage_of(runtime: Runtime | None) -> Storage | None:
    return None if runtime is None else cast("Storage | None", runtime.durability)


def storage_for(runtime: Runtime, what: str) -> Storage:
    """Raises a ValueError that names `what` if the system has no store."""
    return cast("Storage", runtime.durability_for(what))


def cluster_of(runtime: Runtime | None) -> Transport | None:
    return None if (storage := storage_of(runtime)) is None else storage.cluster


def journal_of(turns: Turns | None) -> Journal | None:
    return None if turns is None else cast("Journal | None", turns.effect_log)


def current_journal() -> Journal | None:
    """The journal of the durable turn that the caller is part of."""
    return cast("Journal | None", current_effect_log())
