"""Durable actors, whose mailboxes, turns and scratchpads are kept in a store.

This folder is a plug-in to `actorkit.core`. `plugin` connects a store to a system, and `storage`
holds that connection. A durable actor replaces three parts of a plain actor:

- `DurableInbox` (`inbox`) accepts messages. It gives each message a `StoredMessage`, which tracks
  the message's writes and askers. `message_records` defines the stored form. The inbox leaves
  message ids to `deduplication`, and interruptions to `interruption`.
- `StoreCommitter` (`committer`) ends each turn with one transaction. The transaction deletes the
  message and its journal, and stores the reply and the scratchpad (`stored_scratchpad` and
  `entries`).
- `DurableActorCell` (`cell`) reads the actor's records at its first start, and `recovery` queues
  the unfinished messages again.

A turn that was cut off runs again from its first line, and `actorkit.journal` keeps it from
repeating its calls. `crash_loop` gives up on a message that keeps killing the process, with the
help of `suspects`. A failed message that nobody waits for goes to `dead_letters`.

The other modules build on these parts:

- `family` and `passivation` keep only the busy members of a family in memory, and `member_keys`
  lists all the members. `shard_count` stores how many shards a family has.
- `timers` stores named timers and watches, and `delays` keeps the messages that are not due yet,
  most of them in the compact form of `dormant`.
- `forwarding` passes a message on after its commit.
- `signals` stores signals, and `external_requests` delivers what other processes leave in the
  store.
- `eraser` deletes the records of a path, and `purger` deletes the records of a person.
- `records` lets programs store their own records.
- `system_records` lets higher folders store their own records, and `transport` says what this
  folder needs from a cluster.
"""

from .committer import StoredCommitCondition as StoredCommitCondition
from .dead_letters import DeadLetterStore as DeadLetterStore, letter_record as letter_record
from .eraser import Eraser as Eraser
from .family import Families as Families, FamilySupervisor as FamilySupervisor
from .forwarding import StoredForward as StoredForward
from .inbox import DurableInbox as DurableInbox
from .member_keys import MemberKeys as MemberKeys
from .message_records import (
    MessageRecord as MessageRecord,
    check_options as check_options,
    message_from as message_from,
    record_of_message as record_of_message,
)
from .paths import member_key as member_key, member_name as member_name
from .plugin import (
    open_storage as open_storage,
    spawn_durable as spawn_durable,
    start_family as start_family,
)
from .purger import Purger as Purger, signatures_in as signatures_in
from .records import Records as Records
from .shard_count import DEFAULT_SHARDS as DEFAULT_SHARDS
from .signals import StoredSignal as StoredSignal, signal_key as signal_key
from .storage import (
    PAGE_SIZE as PAGE_SIZE,
    Erasures as Erasures,
    Storage as Storage,
    cluster_of as cluster_of,
    storage_for as storage_for,
    storage_of as storage_of,
    update_records as update_records,
)
from .stored_message import StoredMessage as StoredMessage
from .stored_scratchpad import checkpoints_as_json as checkpoints_as_json
from .subject import Subject as Subject
from .system_records import SystemRecords as SystemRecords, records_of as records_of
from .transport import Transport as Transport
