"""The working copy of an agent's conversation, which a run edits.

Messages are only appended, apart from rare edits in batches, so the provider's cache stays valid.
"""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from typing import NamedTuple

import attrs

from supervisors.utils import check_count

from ..base import Sliced, SliceMeter, stored_as
from ..values import ADDED_FIELD, Blob
from .attachments import MAX_BYTES
from .conversation import Conversation, SessionState, View, has_id, ids_below, with_id
from .messages import (
    Message,
    message_tokens,
    replace_blobs,
    text_tokens,
    without_attachments,
    without_surrogates,
)

_STEPS_PER_MARK = 5
_MAX_MARKS = 3
# How many characters of a masked result are kept.
_MASKED_PREFIX = 150
_MIN_LENGTH_TO_MASK = 300


@stored_as("ContextPolicy")
@attrs.frozen(kw_only=True)
class ContextPolicy:
    """How an agent keeps its requests small.

    A round is one reply of the model, together with the results of its tool calls. Masking replaces
    a long result by its start, and an attachment by a line of text. More of an error is kept than
    of another result.

    Requests normally grow only at their end, so that the provider's cache can serve everything
    before it. The agent therefore edits older messages rarely and in batches. No edit separates a
    call from its result. Sizes are estimated at four bytes a token, and are corrected by the counts
    that the provider reports.

    Args:
        mask_after: Mask the results that are older than this many rounds. None turns this off.
        mask_batch: How many rounds are masked at a time.
        summarise_at: Replace older rounds by a summary when the request fills this share of the
            model's window. A `ContextOverflow` also causes a summary. None turns summaries off.
        keep_rounds: How many of the latest rounds are left out of a summary and kept as they are.
            Fewer rounds are kept if that many leave no room.
        result_tokens: The most tokens of one result that the model sees. None means no limit. A
            larger result is saved in the agent's `Workspace`. Without a workspace it is cut, and
            its first line says so. The results of one reply share at most 30% of the window.
        recovery: Whether a run goes back to an earlier point when the same failure keeps repeating.

    Raises:
        ValueError: An option is out of range.

    **Summaries.** The agent's `summariser` writes the summaries, or else the agent's own model
    does. Their cost counts against the run's budget. The run's prompt and the notes are kept word
    for word. If a summary fails, the conversation stays as it is, and a warning is logged.

    **Recovery.** If the same failure has happened in three of the last ten steps without progress,
    the agent returns to the last mark before the first of those failures. `Agent.rewind` describes
    marks. A note tells the model what failed, and which calls have had effects. The transcript
    keeps the undone steps, and does not show the note. After two returns in one run, the model is
    told to answer, and the run stops as "stuck". Any of these counts as progress:

    - The failing tool has succeeded.
    - A tool with `writes=True`, or a workspace's tool for writing or editing, has succeeded with
      new arguments.
    - Since the previous failure, any call has succeeded with new arguments or a new result.
    """

    mask_after: int | None = 10
    mask_batch: int = 10
    summarise_at: float | None = 0.8
    keep_rounds: int = 5
    result_tokens: int | None = 5000
    recovery: bool = attrs.field(default=True, **ADDED_FIELD)

    def __attrs_post_init__(self) -> None:
        for name in ("mask_after", "mask_batch", "keep_rounds", "result_tokens"):
            value = getattr(self, name)
            if value is not None or name in ("mask_batch", "keep_rounds"):
                check_count(f"ContextPolicy: {name}", value)
        share = self.summarise_at
        if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
            raise ValueError(f"ContextPolicy: summarise_at is a share up to 1, not {share!r}")


class Leftovers(NamedTuple):
    """What has left the scratchpad, but still belongs to the transcript or to the history."""

    messages: Sequence[Message] = ()
    blobs: Sequence[Blob] = ()
    note_ids: Sequence[int] = ()
    """The ids of the notes that have been dropped."""


def _ignore(message: Message) -> None:
    pass


class Context:
    """The working copy of a conversation during one turn. `save` writes the changes back.

    `load` makes one. Its size is limited by the model's window, which can still mean many thousands
    of messages.
    """

    ids: list[int]
    """The ids of the messages that the model sees."""
    shown: list[Message]
    """The same messages as the model sees them, so the older ones are masked."""
    _shown_tokens: int
    _masked_below: int
    _unmasked_rounds: list[int]

    def __init__(self, conversation: Conversation, state: SessionState) -> None:
        self._begin_turn(conversation, state)
        self.messages: dict[int, Message] = {}
        """The messages that this turn has held, including those that no view lists any more."""
        self.blobs: dict[str, Blob] = {}
        """The content of their attachments, by digest."""
        self._ids_with_attachments: list[int] = []
        self._saved_version: tuple[object, ...] = ()
        self.notes, self._masked_below = state.view.notes, state.view.masked_below
        self.ids, self.shown, self._shown_tokens, self._unmasked_rounds = [], [], 0, []

    @classmethod
    def load(cls, conversation: Conversation, state: SessionState | None = None) -> Sliced[Context]:
        """Without a `state`, load the current session. Only that one can be saved."""
        state, meter = state or conversation.current_state(), SliceMeter()
        context = cls(conversation, state)
        for id, message in conversation.messages_by_id(sorted(state.ids())):
            context.hold(id, message)
            if meter.is_full_after():
                yield
        context._unsaved_ids.clear()
        for id in state.view.ids:
            context._append(id, context._as_shown(id))
            if meter.is_full_after():
                yield
        return context

    def _begin_turn(self, conversation: Conversation, state: SessionState) -> None:
        self._conversation = conversation
        self.on_message: Callable[[Message], None] = _ignore
        """Called with each new message."""
        self._unsaved_ids: list[int] = []
        self.transcript = state.transcript
        self.time: float | None = None
        """The time that new messages get."""
        self.prompt_id: int | None = None
        """The prompt of the run in progress, which is neither masked nor summarised."""
        self.marks, self.steps = state.marks, state.view.steps
        # Both are in tokens. The preamble is everything in a request except the conversation.
        self.window = self.preamble = 0

    def resume(self, conversation: Conversation) -> bool:
        """Begin another turn, or return False if the conversation has changed since `save`.

        A new `Context` reads and measures every message, so each run would cost more than the last.
        """
        saved = self._saved_version
        is_unchanged = bool(saved) and all(map(is_, saved, _version_of(conversation)))
        if is_unchanged:
            self._saved_version = ()
            self._begin_turn(conversation, conversation.current_state())
        return is_unchanged

    def restore(self, view: View) -> None:
        self.notes = view.notes
        self._set_shown(view.ids, view.masked_below)

    def view(self) -> View:
        return View(tuple(self.ids), self._masked_below, self.notes, self.steps)

    def save(self) -> Sliced[Leftovers]:
        """End the turn. Afterwards this object holds the same as a new `Context` would."""
        conversation, view = self._conversation, self.view()
        conversation.view, conversation.marks = view, self.marks
        conversation.transcript = self.transcript
        if conversation.last_used is not None:  # A run may have waited for days.
            conversation.last_used = max(conversation.last_used, self.time or 0)
        # Most messages are in the view, so the marks seldom need to be searched.
        unwanted = self.messages.keys() - view.ids
        for mark in self.marks if unwanted else ():
            unwanted.difference_update(mark.ids)
        for id in self._unsaved_ids:
            if id not in unwanted and id not in conversation.messages:
                conversation.messages[id] = replace_blobs(self.messages[id], Blob.reference)
        # The conversation is valid from here on. After a summary, most of a window leaves it.
        retired, note_ids, meter = [], [], SliceMeter()
        for id in sorted(unwanted):
            conversation.messages.pop(id, None)
            if (message := self.messages[id]).status == "note":
                note_ids.append(id)
            elif has_id(self.transcript, id):
                retired.append(message)
            if meter.is_full_after():
                conversation.messages._freeze()  # Otherwise all deletions would be applied at once.
                yield
        blobs = self._save_files((view, *self.marks)) if self.blobs else []
        self._keep_only_what_is_saved(unwanted)
        return Leftovers(retired, blobs, note_ids)

    def _keep_only_what_is_saved(self, unwanted: set[int]) -> None:
        reloaded = set(self._ids_with_attachments) - unwanted
        if unwanted or reloaded:  # A reader of the transcript may still be using the old dicts.
            self.messages = {id: it for id, it in self.messages.items() if id not in unwanted}
            self.blobs, self._ids_with_attachments, self.prompt_id = {}, [], None
            for id, message in self._conversation.messages_by_id(sorted(reloaded)):
                self.hold(id, message)
            self._update_shown(newly_masked=range(0))
        self.on_message, self._saved_version = _ignore, _version_of(self._conversation)

    def _save_files(self, views: Sequence[View]) -> list[Blob]:
        files = self._conversation.files
        unmasked = {id for view in views for id in view.ids if id >= view.masked_below}
        wanted = {it._data.digest for id in unmasked for it in self.messages[id].attachments}
        self._conversation.drop_files(digest for digest in self.blobs if digest not in wanted)
        for digest, blob in self.blobs.items():
            if digest in wanted and digest not in files:
                files[digest] = blob
        return [blob for digest, blob in self.blobs.items() if digest not in files]

    def add(self, message: Message) -> int:
        id = self.register(message)
        self._append(id, self.messages[id])
        return id

    def _append(self, id: int, shown: Message) -> None:
        self.ids.append(id)
        self.shown.append(shown)
        self._shown_tokens += message_tokens(shown)
        if self._begins_unmasked_round(id):
            self._unmasked_rounds.append(id)

    def register(self, message: Message) -> int:
        """Give a new message an id, and add it to the transcript but not to the model's view.

        The labels are set in place, which saves a copy, so nothing else may have the message yet.
        """
        id = self._conversation.next_id
        self._conversation.next_id += 1
        if not message.text.isascii():
            message = attrs.evolve(message, text=without_surrogates(message.text))
        object.__setattr__(message, "id", str(id))
        object.__setattr__(message, "time", self.time if message.time is None else message.time)
        self.hold(id, message)
        self.transcript = with_id(self.transcript, id)
        self.on_message(message)
        return id

    def hold(self, id: int, message: Message) -> None:
        self.messages[id] = message
        self._unsaved_ids.append(id)
        if message.attachments:
            self._ids_with_attachments.append(id)
            self.blobs |= {it._data.digest: it._data for it in message.attachments if it._data.data}

    def files(self) -> Mapping[str, Blob]:
        """Return the attachments' content, including what is kept for other sessions."""
        return ChainMap(self.blobs, self._conversation.files)

    def cut_transcript(self, first_removed: int) -> None:
        self.transcript = ids_below(self.transcript, first_removed)

    def show(self, ids: Iterable[int]) -> None:
        self._set_shown(ids, self._masked_below)

    def next_id(self) -> int:
        return self._conversation.next_id

    def step_done(self) -> None:
        self.steps += 1
        if self.steps % _STEPS_PER_MARK == 0:
            self.set_mark()

    def set_mark(self) -> None:
        earlier = (mark for mark in self.marks if mark.steps != self.steps)
        self.marks = (*earlier, self.view())[-_MAX_MARKS:]

    def unmasked(self, ids: Iterable[int]) -> list[Message]:
        return [self.messages[id] for id in ids]

    def tokens(self) -> int:
        return round(self.unscaled_tokens() * self._conversation.scale)

    def unscaled_tokens(self) -> int:
        return self.preamble + self._shown_tokens

    def estimate(self, text: str) -> int:
        return round(text_tokens(text) * self._conversation.scale)

    def unscaled(self, tokens: float) -> int:
        return int(tokens / self._conversation.scale)

    def size_of(self, messages: Iterable[Message]) -> int:
        return round(sum(map(message_tokens, messages)) * self._conversation.scale)

    def calibrate(self, reported: int) -> None:
        # Most of a short request is the provider's own framing, so its size would skew the scale.
        if (estimated := self.unscaled_tokens()) >= min(500, self.window // 4):
            self._conversation.scale = round(min(max(reported / estimated, 0.5), 4), 2)

    def round_starts(self) -> list[int]:
        """Return the indexes where a cut would not separate a call from its result."""
        return [
            index
            for index, message in enumerate(self.shown)
            if message.role != "tool"
            and (index == 0 or self.shown[index - 1].role != "user" or _is_a_prompt(message))
        ]

    def mask_in_batches(self, policy: ContextPolicy) -> bool:
        if policy.mask_after is None or len(self.ids) < policy.mask_after + policy.mask_batch:
            return False
        is_due = len(self._unmasked_rounds) >= policy.mask_after + policy.mask_batch
        return is_due and self.mask(keep=policy.mask_after)

    def mask(self, keep: int) -> bool:
        """Mask the results of all but the last `keep` rounds. Return whether that saved tokens."""
        rounds, before = [*self._unmasked_rounds, self.next_id()], self._shown_tokens
        newly_masked = range(self._masked_below, rounds[max(len(rounds) - 1 - keep, 0)])
        self._masked_below = newly_masked.stop
        self._update_shown(newly_masked)
        return self._shown_tokens < before

    def mask_to(self, tokens: float) -> bool:
        """Mask the oldest results until the request fits in `tokens`. Return whether it fits."""
        for keep in reversed(range(len(self._unmasked_rounds))):
            if self.tokens() > tokens:
                self.mask(keep)
        return self.tokens() <= tokens

    def mask_large_attachments(self) -> bool:
        """Mask old rounds while the attachments are too large for one request to a provider."""
        has_masked = False
        for keep in reversed(range(1, len(self._unmasked_rounds))) if self.blobs else ():
            if sum(each.size for it in self.shown for each in it.attachments) <= MAX_BYTES:
                break
            has_masked |= self.mask(keep)
        return has_masked

    def replace_start(self, cut: int, replacement: Sequence[int]) -> None:
        self.show([*replacement, *self.ids[cut:]])

    def _begins_unmasked_round(self, id: int) -> bool:
        message, first = self.messages[id], self._masked_below
        if message.calls:
            return id >= first
        # A reply without calls has no results to mask, so it only counts after an attachment.
        return message.role == "assistant" and any(
            first <= each < id for each in reversed(self._ids_with_attachments)
        )

    def _set_shown(self, ids: Iterable[int], masked_below: int) -> None:
        self.ids, self._masked_below = list(ids), masked_below
        self.shown = [*map(self._as_shown, self.ids)]
        self._shown_tokens = sum(map(message_tokens, self.shown))
        self._unmasked_rounds = [*filter(self._begins_unmasked_round, self.ids)]

    def _update_shown(self, newly_masked: range) -> None:
        """Update the newly masked messages, and those whose attachments may have been masked."""
        with_attachments = set(self._ids_with_attachments)
        for index, id in enumerate(self.ids):
            if id in newly_masked or id in with_attachments:
                old, self.shown[index] = self.shown[index], self._as_shown(id)
                self._shown_tokens += message_tokens(self.shown[index]) - message_tokens(old)
        self._unmasked_rounds = [*filter(self._begins_unmasked_round, self._unmasked_rounds)]

    def _as_shown(self, id: int) -> Message:
        is_masked = id < self._masked_below and id != self.prompt_id
        return _masked(self.messages[id]) if is_masked else self.messages[id]


def _version_of(conversation: Conversation) -> tuple[object, ...]:
    """Return immutable objects, of which one is replaced whenever the conversation changes."""
    messages, files = conversation.messages._freeze(), conversation.files._freeze()
    return conversation.view, conversation.marks, messages, files


def _is_a_prompt(message: Message) -> bool:
    return message.role == "user" and message.status != "note"


def _masked(message: Message) -> Message:
    message = _with_short_text(message)
    if message.attachments:
        return without_attachments(message, "old attachment dropped", message.attachments)
    return message


def _with_short_text(message: Message) -> Message:
    # More of an error is kept than of a result, so that the model does not repeat its mistake.
    kept = _MASKED_PREFIX if message.status == "ok" else 3 * _MASKED_PREFIX
    if message.role != "tool" or len(message.text) < kept + _MIN_LENGTH_TO_MASK - _MASKED_PREFIX:
        return message
    text = f"{message.text[:kept]}… [old result: {len(message.text) - kept} characters dropped]"
    return attrs.evolve(message, text=text)
