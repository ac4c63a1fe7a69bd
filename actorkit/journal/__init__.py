"""The record of the calls that a durable turn has made, so that a re-run repeats none of them."""

from .calls import CallStart as CallStart, JournaledCalls as JournaledCalls
from .current import (
    current_journal as current_journal,
    journal_of as journal_of,
    will_run_again as will_run_again,
)
from .inspection import traits_of_tools as traits_of_tools
from .journal import Journal as Journal
from .message_ids import (
    COLLECTED_PREFIX as COLLECTED_PREFIX,
    RESEND_PREFIX as RESEND_PREFIX,
    RESEND_REPLIES_KEPT as RESEND_REPLIES_KEPT,
)
from .place import entered as entered
from .route import JournalRoute as JournalRoute, works_for as works_for
from .send_options import changes_of as changes_of, step_of as step_of, stored_with as stored_with
from .step import Step as Step
from .unclaimed import UnclaimedRecords as UnclaimedRecords
