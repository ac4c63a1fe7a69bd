"""A bounded priority queue that is safe under cancellation, for any anyio program."""

from .errors import MailboxClosed, MailboxEmpty, MailboxFull
from .mailbox import Mailbox, Overflow as Overflow

__all__ = ["Mailbox", "MailboxClosed", "MailboxEmpty", "MailboxFull"]
