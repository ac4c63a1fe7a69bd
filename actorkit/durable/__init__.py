"""Actors whose mailboxes, turns and scratchpads are in a store. It is a plug-in to the core."""

from .commit_condition import StoredCommitCondition as StoredCommitCondition
from .dead_letters import DeadLetterStore as DeadLetterStore, letter_record as letter_record
from .erasing import Eraser as Eraser
from .erasures import Erasures as Erasures
from .family import Families as Families, FamilySupervisor as FamilySupervisor
from .inbox import DurableInbox as DurableInbox
from .member_keys import MemberKeys as MemberKeys
from .member_names import member_key as member_key, member_name as member_name
from .message_records import (
    MessageRecord as MessageRecord,
    check_options as check_options,
    message_from as message_from,
    record_of_message as record_of_message,
)
from .plugin import (
    open_storage as open_storage,
    spawn_durable as spawn_durable,
    start_family as start_family,
)
from .purging import Purger as Purger, signatures_in as signatures_in
from .revising import PAGE_SIZE as PAGE_SIZE, revise as revise
from .signals import signal_key as signal_key
from .storage import (
    Storage as Storage,
    cluster_of as cluster_of,
    storage_for as storage_for,
    storage_of as storage_of,
)
from .stored_message import StoredMessage as StoredMessage
from .stored_scratchpad import plain_checkpoints as plain_checkpoints
from .subject import Subject as Subject
from .system_records import SystemRecords as SystemRecords, records_of as records_of
from .transport import Transport as Transport
