"""What must be written to the store in the same transaction as a message."""

from __future__ import annotations

from typing import TYPE_CHECKING

import attrs

from ..core.message import Options
from .store import Change

if TYPE_CHECKING:
    from .step import Step


@attrs.frozen
class _AtomicOptions(Options):
    step: Step | None = None
    changes: tuple[Change, ...] = ()


def stored_with(options: Options, step: Step | None = None, *changes: Change) -> Options:
    """Return the same options with this step and these changes, in place of any earlier ones.

    `step` is the journal's record of the send, if the sender is a durable turn.
    """
    return _AtomicOptions(
        options.priority, options.message_id, options.delay, options.session, step, changes
    )


def step_of(options: Options) -> Step | None:
    return options.step if isinstance(options, _AtomicOptions) else None


def changes_of(options: Options) -> tuple[Change, ...]:
    return options.changes if isinstance(options, _AtomicOptions) else ()
