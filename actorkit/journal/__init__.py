"""Records the calls of a durable turn, so that the turn can run again without repeating them.

After a stop or a crash, a durable actor runs the handler of its unfinished message again from the
first line. The *turn* is the whole handling of the message, and a *run* is one attempt at it. The
turn's `Journal` has a `Step`, or *record*, for each call that an earlier run made. Each call goes
through these stages:

1. A tool call, `gather` or `race` enters through `calls`. A message enters through `route`, and
   `streams` records the chunks of a stream.
2. `Journal.identify` describes the call by a digest of its name and arguments, and by its *lane*:
   the calls and branches that enclose it (`position`). It adds *traits*, which are digests of the
   values that the tool and the calling task hold (`traits`, `inspection`).
3. `matcher` looks for the call's record, and *claims* it so that no other call can use it.
4. If the record has an outcome, the journal returns the outcome and the call is not made. Otherwise
   the call is made and recorded. First, `divergence` checks that a new call is not an old call with
   changed arguments.

A *note* is a step that has no effect outside the turn, such as the time or the winner of a race.
The journal is deleted in the transaction that ends the turn.

This folder knows nothing of mailboxes. `interfaces` says what it needs from `actorkit.durable`.
"""

from .aliases import aliases_before_next_steps as aliases_before_next_steps
from .calls import CallStart as CallStart, JournaledCalls as JournaledCalls
from .inspection import traits_of_tools as traits_of_tools
from .interfaces import TurnControl as TurnControl
from .journal import (
    Journal as Journal,
    current_journal as current_journal,
    journal_of as journal_of,
    will_run_again as will_run_again,
)
from .position import use_position as use_position
from .route import JournalRoute as JournalRoute, works_for_parent as works_for_parent
from .send_options import (
    DURABLE_ASK_PREFIX as DURABLE_ASK_PREFIX,
    RESEND_PREFIX as RESEND_PREFIX,
    RESEND_REPLY_SECONDS as RESEND_REPLY_SECONDS,
    changes_of as changes_of,
    step_of as step_of,
    stored_with as stored_with,
)
from .step import Step as Step
from .unclaimed import UnclaimedRecords as UnclaimedRecords
