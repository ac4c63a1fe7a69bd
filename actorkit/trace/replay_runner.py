"""`replay`: runs recorded turns again, one at a time, against the current code."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import anyio
import attrs

from supervisors import RestartBudget
from supervisors.lowlevel import Policy

from ..actors import check_factory
from ..base import DataError
from ..codec import Json, decode_arguments
from ..core import (
    ActorCell,
    Factory,
    Inbox,
    Ref,
    Runtime,
    TurnLoop,
    current_runtime,
    handlers_named,
    noted,
    scratchpad_type_of,
    start_child,
)
from ..durable import member_key
from ..tracing import Redact
from .recording import Recording
from .replay_interceptor import GRACE_SECONDS, ReplayedTurn, ReplayInterceptor
from .spans import Span, SpanFields, span_from, start_order_key
from .values import is_lost


@attrs.frozen
class Difference:
    """The first place where the current code differs from the recording.

    A difference is a call with other arguments, a new or a missing call, calls in another order,
    another delay, another reply or another error.

    Attributes:
        span: The recorded turn or call.
        text: A description of the difference.
    """

    span: Span
    text: str

    def __str__(self) -> str:
        return self.text


@attrs.frozen
class Replay:
    """The outcome of `replay`.

    Attributes:
        difference: The first difference from the recording, or None if there is none.
        turns: The number of the run's turns that were replayed.
        skipped: The paths of the run's actors for which no factory was given.
    """

    difference: Difference | None
    turns: int
    skipped: tuple[str, ...]
    _replayed: tuple[ReplayedTurn, ...] = attrs.field(repr=False)

    def result(self) -> Any:
        """Return what the first replayed turn returns with the current code.

        Raises:
            Exception: The error that the first turn raised, or the error that crashed any turn.
            AssertionError: A turn could not be replayed to its end.
        """
        for replayed in self._replayed:
            if replayed.outcome == "crashed" or (
                replayed.outcome == "raised" and replayed is self._replayed[0]
            ):
                raise replayed.value
        if not self._replayed or any(replayed.is_stopped for replayed in self._replayed):
            reason = self.difference or "the recorded turn was cut off"
            raise AssertionError(f"the replay did not reach its end: {reason}")
        return self._replayed[0].value


async def replay(
    recording: Recording, actors: Mapping[str, Factory], *, redact: Redact | None = None
) -> Replay:
    """Run the recorded turns of some actors again, and compare them with the recording.

    The results of tools, models, sends and signals come from the recording, as do the system's time
    and ids. No real call is made. Each turn runs alone, and starts from the scratchpad that it had.
    That scratchpad is rebuilt from the last stored scratchpad by replaying the turns since then, so
    the first difference may be in an earlier turn. Scratchpads themselves are not compared.

    A value that was masked or redacted in the trace stays so in the replay. When two texts are
    compared, `***` in either text matches any text. Masking changes the length of a result, so an
    agent may cut a long result at another place. That is not reported as a difference.

    A replay has these limits:

    - Lifespans run, but they cannot call tools.
    - An argument of a call, or a reply, that is larger than `Tracing(largest=...)` is not compared.
    - Concurrent branches get their results in the recorded order. A task that the turn starts has
      no record.
    - `open_system` raises an error.
    - `start_mcp_server` starts no server, and offers the tools that the recording shows.
    - A `Topic` has no subscribers, so a message that it sent to them is reported as a missing call.

    Args:
        recording: The run to replay.
        actors: Maps paths to factories. In a path, `*` matches any one name. Other actors are
            skipped.
        redact: The trace's `redact` function. Pass it if values must be redacted before they equal
            the recorded values.

    Returns:
        A `Replay` with the first difference and the result.

    Raises:
        TypeError: `recording` is not a `Recording`, or `actors` is not a mapping.
        ValueError: None of the `actors` took a turn in the run.

    A replay uses no store. If it is cancelled, its actors are stopped.
    """
    if not (isinstance(recording, Recording) and isinstance(actors, Mapping)):
        raise TypeError('write replay(await trace.recording(run), {"orders/*": Order})')
    turns = sorted(
        (span for span in recording._by_id.values() if span["kind"] == "turn"),
        key=start_order_key,
    )
    turns = _without_superseded_attempts(turns)
    paths = {span["path"]: _factory_for(span["path"], actors) for span in turns}
    if not any(paths.values()):
        raise ValueError(f"none of {[*actors]} took a turn in this run, only {[*paths]}")
    replayed_turns: list[ReplayedTurn] = []
    for path, factory in paths.items():
        if factory is not None:
            check_factory(path, factory)
            own = _in_the_order_taken([span for span in turns if span["path"] == path])
            replayed_turns += await _replay_actor(recording, own, factory, redact)
    replayed_turns.sort(key=lambda replayed: start_order_key(replayed.turn))
    found = [replayed.difference for replayed in replayed_turns if replayed.difference is not None]
    first = min(found, key=lambda each: each[0], default=None)
    difference = first and Difference(span_from(first[1], recording._store), first[2])
    counted = tuple(it for it in replayed_turns if it.turn["run"] == recording.run or it.is_stopped)
    skipped = tuple(path for path, factory in paths.items() if factory is None)
    ran = sum(replayed.turn["run"] == recording.run for replayed in counted)
    return Replay(difference, ran, skipped, counted)


def _in_the_order_taken(turns: list[SpanFields]) -> list[SpanFields]:
    """Order one actor's turns that began at the same time, as they may on a virtual clock.

    Their ids give the order of sending, which a priority or a condition may have overruled.
    """
    previous = {turn["id"]: turn["after"][1] for turn in turns if "after" in turn}
    depths: dict[str, int] = {}
    for turn in turns:
        chain = [turn["id"]]
        while chain[-1] not in depths and chain[-1] in previous and len(chain) <= len(turns):
            chain.append(previous[chain[-1]])
        for depth, id in enumerate(reversed(chain), depths.get(chain[-1], 0)):
            depths[id] = depth
    return sorted(turns, key=lambda turn: (turn["start"], depths[turn["id"]]))


def _without_superseded_attempts(turns: list[SpanFields]) -> list[SpanFields]:
    def message_of(turn: SpanFields) -> str:
        return repr([turn.get(name) for name in ("run", "parent", "path", "name", "input")])

    last = {message_of(turn): turn for turn in turns}
    return [
        it
        for it in turns
        if it["outcome"] not in ("killed", "suspended") or last[message_of(it)] is it
    ]


def _factory_for(path: str, actors: Mapping[str, Factory]) -> Factory | None:
    def fits(pattern: str) -> bool:
        return pattern.count("/") == path.count("/") and fnmatchcase(path, pattern)

    return actors.get(path) or next((it for pattern, it in actors.items() if fits(pattern)), None)


async def _replay_actor(
    recording: Recording, turns: list[SpanFields], factory: Factory, redact: Redact | None
) -> list[ReplayedTurn]:
    """Replay one actor's turns in a new system that has no store and no other actor."""
    runtime = Runtime(Policy("one_for_one", RestartBudget(), None, "stop", 5, 30), (), noted)
    runtime.set_interceptor(interceptor := ReplayInterceptor(runtime, recording, redact))
    token, replayed_turns = current_runtime.set(runtime), []
    scratchpads: dict[str, object] = {}
    try:
        async with runtime.open():
            runtime.start_services()
            for turn in turns:
                replayed_turns.append(replayed := interceptor.start_turn(turn))
                cell = await _actor_for(runtime, turn, factory)
                try:
                    await _run_again(cell, replayed, interceptor, scratchpads)
                except DataError as error:
                    replayed.stop(turn, f"cannot begin as it did: {error}")
                if replayed.is_stopped and replayed.difference is not None:
                    break
    finally:
        current_runtime.reset(token)
    return replayed_turns


async def _actor_for(runtime: Runtime, turn: SpanFields, factory: Factory) -> ActorCell:
    def make() -> Any:
        actor: Any = factory()
        if "member" in turn:
            actor.key = member_key(path.rpartition("/")[2])
        return actor

    path = turn["path"]
    for cell in list(runtime.root.children.values()):
        if isinstance(cell, ActorCell) and cell.path == path:
            if not cell.turn_loop.ending:
                return cell
            await cell.wait_terminated()
    cell = ActorCell(Inbox(runtime, path, 1024, "wait"), path, make, "temporary", 5, 30)
    await start_child(runtime.root, cell)
    return cell


async def _run_again(
    cell: ActorCell,
    replayed: ReplayedTurn,
    interceptor: ReplayInterceptor,
    scratchpads: dict[str, object],
) -> None:
    turn, inbox, codec = replayed.turn, cell.turn_loop.inbox, interceptor.codec
    if len(handlers := handlers_named(inbox.handlers, turn["name"])) != 1:
        raise DataError(f"{inbox.actor_class.__name__} has no such handler")
    [handler] = handlers
    given = _required_value(turn, "input", "its arguments") or {}
    args, kwargs = decode_arguments(codec, "the message", handler.function, given)
    replayed.scratchpad = _scratchpad_for(turn, cell.turn_loop, interceptor, scratchpads)
    ref: Ref[Any] = Ref(inbox.runtime, cell.path).options(session=turn.get("session"))
    # A turn that was interrupted in the recording might never end by itself.
    timeout = (turn.get("duration") or 0) + GRACE_SECONDS if replayed.was_interrupted else None
    with anyio.move_on_after(timeout), suppress(Exception):  # The interceptor has the error.
        if handler.kind == "stream":
            async with ref.stream(handler.function, *args, **kwargs) as chunks:
                async for _ in chunks:
                    pass
        else:
            await ref.ask(handler.function, *args, **kwargs)
    if replayed.outcome is None:
        replayed.stop()
        await ref.interrupt()
    if replayed.outcome == "returned":
        scratchpads[turn["id"]] = cell.turn_loop.checkpoints.latest()


def _scratchpad_for(
    turn: SpanFields,
    turn_loop: TurnLoop,
    interceptor: ReplayInterceptor,
    scratchpads: dict[str, object],
) -> object:
    if "after" in turn:
        if turn["after"][1] not in scratchpads:
            raise DataError("the turn before it is no longer kept, or no longer returns")
        return scratchpads[turn["after"][1]]
    if "state" not in turn:
        raise DataError("it never ran")
    actor = turn_loop.actor
    data, version = _required_value(turn, "state", "its scratchpad"), turn.get("version", 1)
    if is_old := version < actor._actorkit_class_info.version:
        data = actor.upgrade(data, version)
    kind = scratchpad_type_of(actor)
    return interceptor.codec.decode(data, kind, "the scratchpad", tags_optional=is_old)


def _required_value(turn: SpanFields, field: str, title: str) -> Json:
    value: Json = turn.get(field)
    if is_lost(value):
        raise DataError(f"the record lacks {title}: {value['lost']}")
    return value
