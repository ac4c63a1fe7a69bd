"""`follow`, `steer` and `decide`: what a program does with a conversation in progress."""

from __future__ import annotations

from collections import deque
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any, Self

from anyio.lowlevel import checkpoint

from ...core import Ref, noted
from ..current import current_session
from ..participant import Participant
from ..tooling.rendering import rendered
from .pending import ApprovalDecision
from .reading import Updates, check_limit
from .steering import STEERING
from .updates import Transcript, Update

_MAX_TEXT_LENGTH = 100_000


class _Follower:
    def __init__(self, ref: Ref[Participant[Any]], limit: int) -> None:
        self._ref, self._limit = ref, limit
        self._latest = Updates()
        self._unread: deque[Transcript | Update] = deque()

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Transcript | Update:
        await checkpoint()
        while not self._unread:
            await self.fetch()
        return self._unread.popleft()

    async def fetch(self) -> None:
        # The route is used directly, so that a turn which follows does not record each update.
        ref, latest = self._ref, self._latest
        arguments = (latest.epoch, latest.position, self._limit, ref._is_placed())
        answer = await ref._route.ask(ref, Participant._actorkit_updates, (arguments, {}))
        assert isinstance(answer, Updates)
        self._latest = answer
        self._unread += answer.items


@asynccontextmanager
async def follow(
    ref: Ref[Participant[Any]], *, limit: int = 100
) -> AsyncIterator[AsyncIterator[Transcript | Update]]:
    """Watch a conversation: `async with follow(ref) as updates: async for update in updates: ...`.

    The first item is a `Transcript`. Every update after it follows, with no gap and no repeat. A
    later `Transcript` replaces all that came before it. One comes if the reader has fallen far
    behind, if a run has failed or was interrupted, and after an edit or a restart.

    A run ends with a `Result`, which comes after its turn has been committed. A run that fails or
    is interrupted ends with a `Transcript` instead. A new `Transcript` does not make a reader miss
    the `Result` of a recent run, which comes just before or after that transcript. If middleware
    has refused the prompt, no `Message` comes, so show the result's `text`. In a cluster, the typed
    `output` of a `Result` arrives as JSON values.

    A prompt that only joins the queue causes no update. A user's `Message` means that a waiting
    text has entered the conversation. A worker's updates are wrapped in a `WorkerUpdate`, except
    for its `Approval`s.

    Any number of readers may follow. The agent keeps its last 1,000 updates, or 2 MB, and a reader
    that falls further behind gets a new `Transcript`. A reader does not keep a member of a family
    awake.

    A team's transcript has the prompts and the answers. The text, thinking and tool activity of the
    working member arrive as the team's own updates, and the member's messages arrive as
    `WorkerUpdate`s.

    Args:
        ref: An agent or a team, on any node. Choose a session with `ref.options(session=...)`.
        limit: The largest number of messages in each transcript.

    Yields:
        An endless async iterator of `Transcript`, `Delta`, `Thinking`, `Message`, `ToolStarted`,
        `ToolProgress`, `Approval`, `WorkerUpdate` and `Result`.

    Raises:
        ActorStopped: No actor has this path, or the actor has stopped permanently.
        ValueError: `limit` is invalid.

    A reader never delays the agent, and leaving the block does not interrupt the run. If a wait for
    the next item is cancelled, no item is lost.
    """
    check_limit(limit)
    follower = _Follower(ref, limit)
    await follower.fetch()
    yield follower


async def steer(ref: Ref[Participant[Any]], text: str) -> None:
    """Add a message from the user, which the model sees at its next step.

    If the run takes no further step, or no run is in progress, the message goes before the next
    prompt. A team passes the first 2,000 characters to the next member that starts. For a durable
    agent, the call returns once the message is on disk.

    The message is not a prompt, so `Middleware.wrap_run` does not see it. `truncate`, `load` and
    `reset` discard the messages that are still waiting.

    Args:
        ref: An agent or a team. Choose a session with `ref.options(session=...)`.
        text: The message, of at most 100,000 characters.

    Raises:
        ValueError: The text is blank or too long.
        ActorStopped: No actor has this path.

    If the call is cancelled, the message may or may not have been added. `Transcript.queued` shows
    the messages that are waiting.
    """
    if not (isinstance(text, str) and text.strip() and len(text) <= _MAX_TEXT_LENGTH):
        limit = f"{_MAX_TEXT_LENGTH:,} characters"
        raise ValueError(f"steer takes text that is not blank, of at most {limit}: {text!r:.100}")
    await ref.signal(STEERING, text, id=ref._options.session or current_session() or None)


async def decide(
    ref: Ref[Participant[Any]],
    id: str,
    granted: bool,
    reason: str = "",
    arguments: Mapping[str, object] | str | None = None,
) -> bool:
    """Approve or deny a tool call that is waiting. The first decision on a call wins.

    Args:
        ref: The agent or team. The call may also belong to one of its workers or members.
        id: The `id` of the `Approval`.
        granted: True to let the call run, or False to deny it. The run continues in both cases.
        reason: Text that the model is given with the call's result.
        arguments: Arguments that replace all of the model's, as a mapping or as JSON text.

    Returns:
        True if this decision counts. False if another came first, or no such call is waiting.

    Raises:
        TypeError: `id` or `reason` is not text, or `granted` is not a bool.
        ValueError: The arguments do not fit the tool, or were given with a denial. The call then
            keeps waiting.
        ActorStopped: No actor has this path.

    If this function is cancelled, the decision may or may not have been made. It is safe to decide
    again. If the run is interrupted before a decision, the call's result says that its request for
    approval was cancelled.
    """
    if not (isinstance(id, str) and isinstance(granted, bool) and isinstance(reason, str)):
        raise TypeError("write decide(ref, approval.id, True or False, reason='text')")
    text = None if arguments is None else rendered(arguments)
    if text is not None and not granted:
        raise ValueError("decide takes edited arguments only for a call that is granted")
    if len(reason) + len(text or "") > 10 * _MAX_TEXT_LENGTH:
        raise ValueError("the reason and the arguments have at most 1,000,000 characters together")
    token = noted("token of a decision", f"{ref._runtime.random.getrandbits(64):016x}")
    return await ref.ask(
        Participant._actorkit_decide, id, ApprovalDecision(granted, reason, text, token)
    )
