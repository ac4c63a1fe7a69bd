"""The interceptor of a replay. It answers each effect from the recording, and performs none."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from itertools import chain
from typing import Any, NoReturn, TypeVar

import anyio
from anyio.lowlevel import checkpoint

from supervisors.lowlevel import current_incarnation

from ..base import DataError
from ..codec import Json, decode_error
from ..core import (
    Chunks,
    Effect,
    Interceptor,
    Message,
    OpenStream,
    Runtime,
    TurnLoop,
    codec_for,
    current_turn,
    declaration_of,
)
from ..journal import UnclaimedRecords
from ..tracing import Redact
from ..values import snapshot
from .differences import ABSENT, changes
from .errors import error_text
from .lineage import whole_request
from .masks import Masks
from .matching import matches
from .order import ReplayOrder
from .recorder import result_type_of
from .recording import Recording, is_lost
from .spans import CALLS, SENDS, Fields
from .statistics import group_of
from .streams import ReplayedStream
from .timeline import beginning
from .values import Lost, arguments_of, brief, shown, unescaped

T = TypeVar("T")

GRACE = 1.0
_OTHER_BRANCHES = 0.05
_LARGEST = 64_000_000
_SHOWN = 200


class Take:
    """One recorded turn, and what becomes of it today."""

    def __init__(self, turn: Fields, calls: list[Fields]) -> None:
        self.turn = turn
        self.calls = UnclaimedRecords((_title(each, True), each) for each in calls)
        self.order = ReplayOrder(calls)
        notes = {} if is_lost(turn.get("notes")) else turn.get("notes", {})
        self.notes = UnclaimedRecords((name, (it,)) for name in notes for it in notes[name])
        timed_out = turn.get("failure") == "timeout" and "passed its timeout" in turn["error"]
        was_waiting = any(each["outcome"] == "cancelled" for each in calls)
        self.was_cut = turn["outcome"] not in ("returned", "raised", "crashed") or (
            timed_out and was_waiting
        )
        self.scratchpad: Any = ABSENT
        self.turn_loop: TurnLoop | None = None
        self.message: Message | None = None
        self.outcome: str | None = None
        self.value: Any = None
        self.is_stopped = False
        self.difference: tuple[float, Fields, str] | None = None

    def calls_left(self) -> list[Fields]:
        """The recorded calls that the current code has not made, in their order."""
        return sorted(chain.from_iterable(self.calls.values()), key=beginning)

    def differs(self, span: Fields, text: str) -> None:
        turn = self.turn
        # A turn's outcome comes after all that it has called.
        time = span["start"] + ((span.get("duration") or 0) if span is turn and self.outcome else 0)
        title = f"{turn['path']}.{turn['name']} (run {turn['run']})"
        self.difference = self.difference or (time, span, f"{title} {text}")

    def stop(self, span: Fields | None = None, text: str = "") -> None:
        if span is not None and not self.is_stopped:
            self.differs(span, text)
        self.is_stopped = True
        if self.turn_loop is not None and self.outcome is None:
            self.turn_loop.interrupt()


class ReplayInterceptor(Interceptor):
    is_a_replay = True

    def __init__(self, runtime: Runtime, recording: Recording, redact: Redact | None) -> None:
        self.codec, self._masks = codec_for(runtime), Masks(runtime.loop, redact)
        self._recording = recording
        self._calls: defaultdict[str, list[Fields]] = defaultdict(list)
        for span in sorted(recording._by_id.values(), key=beginning):
            if span["kind"] in (*CALLS, *SENDS, "wait") and "parent" in span:
                self._calls[span["parent"]].append(span)
        self._take: Take

    def recorded_tools(self) -> list[dict[str, Any]]:
        spans = (it for it in self._recording._by_id.values() if it["kind"] == "model")
        offered = (tool for it in spans for tool in (it.get("input") or {}).get("tools", ()))
        return list({tool["name"]: unescaped(tool) for tool in offered}.values())

    def next_take(self, turn: Fields) -> Take:
        self._take = Take(turn, self._calls[turn["id"]])
        return self._take

    def turn_began(self, turn_loop: TurnLoop, message: Message) -> None:
        take = self._take
        is_asked_for = take.scratchpad is not ABSENT and message.reply is not None
        if take.message is not None or not is_asked_for or turn_loop.path != take.turn["path"]:
            return turn_loop.interrupt()  # A lifespan sent it, so it was another run.
        take.turn_loop, take.message = turn_loop, message
        turn_loop.actor.scratchpad = snapshot(take.scratchpad)
        turn_loop.checkpoints.amend(take.scratchpad)

    def turn_ended(
        self, turn_loop: TurnLoop, message: Message, outcome: str, value: object
    ) -> None:
        take, turn = self._take, self._take.turn
        if message is not take.message:
            return
        take.outcome, take.value = outcome, value
        if take.is_stopped:
            return
        today = (
            f"fails with {error_text(value):.300}"
            if isinstance(value, BaseException)
            else "returns"
        )
        if skipped := next((it for it in take.calls_left() if it["outcome"] != "cancelled"), None):
            take.differs(skipped, f"{today} without its recorded {_title(skipped)}")
        elif take.was_cut:
            return
        elif (outcome == "returned") != (turn["outcome"] == "returned"):
            then = f"failed with {turn['error']:.300}" if "error" in turn else "returned"
            take.differs(turn, f"{today}, where it {then}")
        elif isinstance(value, BaseException):
            if text := self._mismatch(
                turn["error"].partition("\n")[0][:_SHOWN],
                error_text(value).partition("\n")[0][:_SHOWN],
            ):
                take.differs(turn, f"fails otherwise: {text}")
        elif text := self._mismatch(turn.get("output"), shown(value, _LARGEST)):
            take.differs(turn, f"replies otherwise: {text}")

    def note(self, name: str, value: T) -> T:
        recorded = self._take.notes.first(name) if self._is_in_the_take() else None
        return value if recorded is None else self._take.notes.claim(name, recorded)[0]

    async def effect(self, effect: Effect, work: Callable[[], Awaitable[T]]) -> T:
        call = await self._claim(effect)
        await self._take.order.wait_for_turn(call)
        await self._end_as_recorded(call, effect)
        value: T = await self._output_of(call, effect)
        return value

    @asynccontextmanager
    async def stream(self, effect: Effect, opening: OpenStream) -> AsyncIterator[Chunks[Any]]:
        call = await self._claim(effect)
        chunks = await self._output_of(call, effect) if "output" in call else []
        yield ReplayedStream(chunks, partial(self._end_as_recorded, call, effect))

    def _is_in_the_take(self) -> bool:
        message = current_turn.get()
        return (
            message is not None and message is self._take.message and message.consumer is not None
        )

    async def _claim(self, effect: Effect) -> Fields:
        await checkpoint()
        if not self._is_in_the_take():
            await _refuse(effect, getattr(self, "_take", None))
        take = self._take
        own = {"kind": effect.kind, "name": effect.name, "to": effect.to}
        if effect.kind == "model":
            today = whole_request(effect.args[0], _LARGEST)
        else:
            today = shown(arguments_of(effect), _LARGEST)

        def mismatch(call: Fields) -> str | None:
            return self._mismatch(self._recording._input_of(call) or {}, today)

        key = _title(own, True)
        if call := take.calls.first(key, lambda each: mismatch(each) is None):
            if later := take.order.overtaker_of(take.calls.claim(key, call)):
                take.differs(call, f"makes its {_title(call)} only after its {_title(later)}")
            if (was := call.get("delay", 0)) != effect.delay:
                take.differs(call, f"delays its {_title(call)} by {effect.delay:g} s, not {was:g}")
            return call
        if call := take.calls.first(key):
            await self._stop(call, f"makes its {_title(own)} otherwise: {mismatch(call)}")
        if left := take.calls_left():
            await self._stop(left[0], f"makes a {_title(own)}, not its {_title(left[0])}")
        await self._stop(None if take.was_cut else take.turn, f"makes a new {_title(own)}")

    async def _end_as_recorded(self, call: Fields, effect: Effect) -> None:
        if call["outcome"] == "raised":
            if is_lost(call["raised"]):
                await self._stop(call, f"lacks the error of its {_title(call)}")
            handler, message = declaration_of(effect.function), self._take.message
            declared = [each.raises for each in (handler, message and message.handler) if each]
            raise decode_error(self.codec, call["raised"], sum(declared, ()))
        if call["outcome"] != "returned":
            # Whatever cancelled it may do so again: a race's winner, or the user's own deadline.
            seconds = (call.get("duration") or 0) + GRACE
            is_bounded = anyio.current_effective_deadline() <= anyio.current_time() + seconds
            was_cut = self._take.was_cut
            await anyio.sleep(_OTHER_BRANCHES if was_cut and not is_bounded else seconds)
            await self._stop(None if was_cut else call, f"no longer cancels its {_title(call)}")

    async def _output_of(self, call: Fields, effect: Effect) -> Any:
        if (data := call.get("output")) is None:
            return None
        if is_lost(data):
            await self._stop(call, f"lacks the result of its {_title(call)}: {data['lost']}")
        try:
            return self.codec.decode(data, result_type_of(effect), "it")
        except DataError as error:
            await self._stop(call, f"cannot take the result of its {_title(call)}: {error}")

    async def _stop(self, span: Fields | None, text: str) -> NoReturn:
        self._take.stop(span, text)
        await _forever()

    def _mismatch(self, recorded: Json, today: Json | Lost) -> str | None:
        """What was too large to keep is taken on trust."""
        if is_lost(recorded) or isinstance(today, Lost):
            return None
        change = next(changes(recorded, today, matches), None)
        change = change and next(changes(recorded, self._masks.json("input", today), matches), None)
        if change is None:
            return None
        was, now = _around_the_difference(change.was, change.now)
        return f"{change.place.lstrip('.') or 'it'} was {was}, and is {now}"


async def _refuse(effect: Effect, take: Take | None) -> NoReturn:
    incarnation = current_incarnation.get()
    if (
        current_turn.get() is None
        and incarnation is not None
        and (incarnation.stopping or not incarnation.ready)
    ):
        raise RuntimeError(
            f"a replay has no record of {effect.name}, which a lifespan calls: pass a factory whose"
            " lifespan calls no tool"
        )
    if take is not None:
        await anyio.sleep((take.turn.get("duration") or 0) + GRACE)
        if take.outcome is None and not take.was_cut:
            take.stop(take.turn, f"waits for a task that calls {effect.name}, outside the record")
    await _forever()


async def _forever() -> NoReturn:
    while True:
        await anyio.sleep_forever()


def _title(span: Fields, loosely: bool = False) -> str:
    """Loosely, a name that was generated is like any other."""
    if (to := span.get("to")) is not None:
        return f"{span['kind']} {group_of(to) if loosely else to}.{span['name']}"
    return f"{'wait for' if span['kind'] == 'wait' else 'call of'} {span['name']}"


def _around_the_difference(was: Json, now: Json) -> list[str]:
    if isinstance(was, str) and isinstance(now, str):
        pairs = enumerate(zip(was, now, strict=False))
        first = next((at for at, (one, other) in pairs if one != other), min(len(was), len(now)))
        if (start := first - _SHOWN // 2) > 0:
            was, now = f"…{was[start:]}", f"…{now[start:]}"
    return [
        "absent" if it is ABSENT else brief([it], _SHOWN)[1:].removesuffix("]") for it in (was, now)
    ]
