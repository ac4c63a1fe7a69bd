"""Mailboxes, refs and the turn loop. docs/architecture.md follows a message through them."""

from .actor_cell import (
    ActorCell as ActorCell,
    BuiltInHandlers as BuiltInHandlers,
    Factory as Factory,
    cell_of as cell_of,
    rollback as rollback,
)
from .checkpoints import (
    KEPT as KEPT,
    Checkpoint as Checkpoint,
    Checkpoints as Checkpoints,
    unknown_checkpoint as unknown_checkpoint,
)
from .children import (
    SupervisedTask as SupervisedTask,
    children_of as children_of,
    is_about_to_stop as is_about_to_stop,
    start_child as start_child,
    start_or_adopt as start_or_adopt,
)
from .class_info import (
    ActorClassInfo as ActorClassInfo,
    ActorInstance as ActorInstance,
    scratchpad_type as scratchpad_type,
    scratchpad_type_of as scratchpad_type_of,
)
from .committer import (
    CommitCondition as CommitCondition,
    ExternalCommitter as ExternalCommitter,
    Failure as Failure,
)
from .current import (
    annotate as annotate,
    current_effect_log as current_effect_log,
    current_interceptor as current_interceptor,
    intercept as intercept,
    is_recorded as is_recorded,
    noted as noted,
    system_random as system_random,
    system_time as system_time,
)
from .delays import Delays as Delays
from .events import (
    CYCLE_SEPARATOR as CYCLE_SEPARATOR,
    DeadLetter as DeadLetter,
    Event as Event,
    EventKind as EventKind,
    Sink as Sink,
    SinkFeed as SinkFeed,
    logger as logger,
    summary as summary,
)
from .exits import ExitListener as ExitListener, Unsubscribe as Unsubscribe
from .forwarding import Forward as Forward, Forwarding as Forwarding
from .handlers import (
    Handler as Handler,
    Method as Method,
    async_query as async_query,
    declaration_of as declaration_of,
    handler as handler,
    handlers_named as handlers_named,
    handlers_of as handlers_of,
    may_be_hidden as may_be_hidden,
    misuse as misuse,
    query as query,
)
from .inbox import Inbox as Inbox
from .interceptor import (
    Effect as Effect,
    Interceptor as Interceptor,
    OpenStream as OpenStream,
    wait_reason as wait_reason,
)
from .message import (
    DEFAULT_OPTIONS as DEFAULT_OPTIONS,
    ActorMessage as ActorMessage,
    Origin as Origin,
    SendOptions as SendOptions,
    Snapshot as Snapshot,
    current_origin as current_origin,
    current_priority as current_priority,
    current_query as current_query,
    current_turn as current_turn,
)
from .named_timers import (
    NamedTimers as NamedTimers,
    Replacement as Replacement,
    cancel_timer as cancel_timer,
    describe_timer as describe_timer,
    next_tick_time as next_tick_time,
)
from .node_control import join_node as join_node, stop_node as stop_node
from .pending_ask import PendingAsk as PendingAsk, ask_inbox as ask_inbox
from .process_exit import Terminated as Terminated
from .ref import Ref as Ref
from .routes import (
    LOCAL_ROUTE as LOCAL_ROUTE,
    Activator as Activator,
    Route as Route,
    router_of as router_of,
)
from .runtime import (
    DEAD_LETTERS_KEPT as DEAD_LETTERS_KEPT,
    Runtime as Runtime,
    current_runtime as current_runtime,
    runtime_of as runtime_of,
)
from .signals import (
    PausingWait as PausingWait,
    Signal as Signal,
    SignalKey as SignalKey,
    check_value as check_value,
    has_shallow_type as has_shallow_type,
    key_of as key_of,
)
from .sigterm import (
    leave_sigterm_to_parent as leave_sigterm_to_parent,
    stop_on_sigterm as stop_on_sigterm,
)
from .stream import Chunks as Chunks, Stream as Stream, TransientChunk as TransientChunk
from .supervised_node import SupervisedNode as SupervisedNode
from .system_codec import codec_for as codec_for
from .timers import Alarm as Alarm
from .turn_loop import TurnLoop as TurnLoop, current_turn_loop as current_turn_loop
from .watches import Watches as Watches
