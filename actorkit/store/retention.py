"""How long a store keeps finished work."""

import attrs

from supervisors.utils import check_seconds

DAY = 86_400


@attrs.frozen(kw_only=True)
class Retention:
    """For how many seconds a store keeps each kind of finished work.

    Pass it as `open_system(retention=...)`. Expired records are removed while the store is being
    written. The state of an actor never expires: `System.erase` deletes it.

    Args:
        message_ids: Message ids and their replies, counted from the end of the turn. After this
            time, a message with the same id is a new message.
        dead_letters: Dead letters, requests that no system took, and replies that a durable turn
            has not collected.
        pipelines: The results of a pipeline's run, counted from when the last result was read.
        receipts: The receipts of a job's slots, counted from when each receipt became final.
        history: Each message of a durable agent's conversation.
        trace: The trace's spans, their values and the daily statistics.
        sessions: Sessions and their notes, counted from the session's last write.

    Raises:
        ValueError: A duration is not positive.
    """

    message_ids: float = DAY
    dead_letters: float = 30 * DAY
    pipelines: float = 7 * DAY
    receipts: float = 90 * DAY
    history: float = 30 * DAY
    trace: float = 7 * DAY
    sessions: float = 30 * DAY

    def __attrs_post_init__(self) -> None:
        for name, seconds in attrs.asdict(self).items():
            check_seconds(f"Retention: {name}", seconds)
