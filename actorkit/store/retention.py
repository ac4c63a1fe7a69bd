"""How long a store keeps finished work."""

import attrs

from supervisors.utils import check_seconds

DAY = 86_400


@attrs.frozen(kw_only=True)
class Retention:
    """For how many seconds a store keeps what is finished."""

    message_ids: float = DAY
    """With their replies, from the end of the turn."""
    dead_letters: float = 30 * DAY
    """Also requests that nobody took, and replies that a durable turn has not collected."""
    pipelines: float = 7 * DAY
    """The results of a run, from when the last was read."""
    receipts: float = 90 * DAY
    """Of a job's slots, from when each became final."""
    history: float = 30 * DAY
    """Each message of a durable agent."""
    trace: float = 7 * DAY
    sessions: float = 30 * DAY
    """With their notes, from their last write."""

    def __attrs_post_init__(self) -> None:
        for name, seconds in attrs.asdict(self).items():
            check_seconds(f"Retention: {name}", seconds)
