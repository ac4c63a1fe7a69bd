"""The message ids that actorkit makes for itself. Each begins with a control character."""

COLLECTED_PREFIX = "\x1f"
"""Begins the id that a durable turn gives its ask, so that a re-run can collect the reply."""

RESEND_PREFIX = "\x1e"
"""Begins an id whose only use is to send the message again if its actor moves to another node."""

RESEND_REPLIES_KEPT = 3600
"""For how many seconds the reply to a message with such an id is kept."""
