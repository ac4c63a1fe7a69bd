"""The errors that a mailbox raises."""


class MailboxClosed(Exception):
    """Raised by a put into a closed mailbox, or by a get from a closed and empty mailbox."""


class MailboxEmpty(Exception):
    """Raised by `get_nowait` when the mailbox is empty."""


class MailboxFull(Exception):
    """The mailbox is full, and the call or the overflow policy does not allow waiting for room."""
