"""What must be written to the store in the same transaction as a message."""

from __future__ import annotations

import attrs

from ..core import SendOptions
from ..store import Change
from .step import Step


@attrs.frozen
class _AtomicOptions(SendOptions):
    step: Step | None = None
    changes: tuple[Change, ...] = ()


def stored_with(options: SendOptions, step: Step | None = None, *changes: Change) -> SendOptions:
    """Return the same options with this step and these changes, in place of any earlier ones.

    `step` is the journal's record of the send, if the sender is a durable turn.
    """
    return _AtomicOptions(
        options.priority, options.message_id, options.delay, options.session, step, changes
    )


def step_of(options: SendOptions) -> Step | None:
    return options.step if isinstance(options, _AtomicOptions) else None


def changes_of(options: SendOptions) -> tuple[Change, ...]:
    return options.changes if isinstance(options, _AtomicOptions) else ()
