class MailboxClosed(Exception):
    """A put into a closed mailbox, or a get from one that is closed and empty."""


class MailboxEmpty(Exception):
    """`get_nowait` found nothing."""


class MailboxFull(Exception):
    """There is no room, and the caller cannot or may not wait for some."""
