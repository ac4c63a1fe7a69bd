"""Waiting for another node's answer. A call to a unit is sent again until it has one."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from contextlib import contextmanager

from ..base import ActorStopped, Deadlock, OutcomeUnknown
from ..codec import Json
from ..core import PausingWait, Runtime
from ..journal import RESEND_REPLY_SECONDS
from ..waitgraph import current_wait_node, refresh_pause
from .channel import EnvelopeChannel
from .layout import group_of
from .placement import TICK, Placement

_SILENCE = 4 * TICK


class Far(PausingWait):
    """The turn's timeout stands still only while the other side waits for a signal."""

    __slots__ = ("call",)

    def __init__(self, call: Call) -> None:
        super().__init__(call.text, current_wait_node())
        self.call = call

    def pause(self, is_paused: bool) -> None:
        if is_paused and not (self._pausing or self.is_over()):
            self._count(1)
            refresh_pause(self.wait_node)
        elif not is_paused:
            self._resume()


class Call:
    """`unit` is None for a pool, where `node` is whichever has taken it."""

    def __init__(self, id: str, unit: str | None, envelope: Json, text: str, now: float) -> None:
        self.id, self.unit, self.envelope, self.text = id, unit, envelope, text
        self.node: str | None = envelope.get("node")
        """A call whose envelope names a node is for that node itself, and not for an actor."""
        self.wait: Far | None = None
        self.began = self.heard_at = now
        self.sent_at = -1e9
        self.is_over = False
        self.deadlock: Deadlock | None = None


class RemoteCalls:
    def __init__(self, runtime: Runtime, placement: Placement, channel: EnvelopeChannel) -> None:
        self._runtime, self._placement, self._channel = runtime, placement, channel
        self._time, self._serials = runtime.loop.time, itertools.count(1)
        self.open: dict[str, Call] = {}

    @contextmanager
    def opened(self, unit: str | None, envelope: Json, text: str) -> Iterator[Call]:
        id = envelope["call"] = f"{self._channel.name}-{next(self._serials)}"
        call = self.open[id] = Call(id, unit, envelope, text, self._time())
        try:
            yield call
        finally:
            del self.open[id]
            if not call.is_over:
                self._withdraw(call)

    async def answer_to(self, call: Call) -> Json:
        call.wait, call.began = (wait := Far(call)), self._time()
        call.heard_at = call.began
        try:
            self._send(call)
            return await wait.park()
        except Deadlock as error:
            call.deadlock = error
            raise
        finally:
            wait.pause(False)
            call.wait = None

    def answered(self, envelope: Json) -> None:
        call = self.open.get(envelope["call"])
        if call is None or call.wait is None or envelope.get("n") != call.envelope.get("n"):
            return
        if "moved" in envelope:
            self._placement.look_again()
        else:
            call.node, call.is_over = envelope["from"], "chunk" not in envelope
            call.wait.wake(envelope)

    def heard_of(self, envelope: Json) -> None:
        """Those that a node is working on, each with whether it waits for a signal."""
        for id, is_paused in envelope["calls"].items():
            if (call := self.open.get(id)) is not None:
                call.heard_at, call.node = self._time(), envelope["from"]
                if call.wait is not None:
                    call.wait.pause(is_paused is True)

    def look_after(self) -> None:
        now, membership = self._time(), self._placement.membership
        for call in list(self.open.values()):
            if (wait := call.wait) is None or wait.is_over():
                continue
            path, silence = call.envelope["path"], now - call.heard_at
            if "node" in call.envelope:
                if call.node not in membership.beats:
                    wait.wake({"value": None})
                elif min(silence, now - call.sent_at) > _SILENCE:
                    self._send(call)
            elif call.unit is None:
                is_dead = call.node is not None and call.node not in membership.beats
                if is_dead or silence > membership.lease:
                    text = (
                        f"no node answers for the pool {path}: it may or may not have done the work"
                    )
                    wait.fail(ActorStopped(text, path))
            elif silence > RESEND_REPLY_SECONDS / 2:
                wait.fail(OutcomeUnknown(f"no node has answered for {path} in {silence:,.0f} s"))
            elif (owner := self._placement.owner_of(call.unit)) is None:
                if group_of(call.unit) not in self._placement.kinds:
                    wait.fail(ActorStopped(f"{path} has stopped, or no node runs it", path))
            elif owner != call.node or min(silence, now - call.sent_at) > _SILENCE:
                wait.pause(False)
                self._send(call)

    def _send(self, call: Call) -> None:
        call.sent_at = self._time()
        if call.unit is None and call.node is None:
            return self._channel.send(self._channel.of_pool(call.envelope["path"]), call.envelope)
        if call.unit is not None:
            call.node = self._placement.owner_of(call.unit)
        if call.node is not None:
            self._channel.to_node(call.node, call.envelope)

    def _withdraw(self, call: Call) -> None:
        envelope = {"verb": "cancel", "call": call.id, "deadlock": call.deadlock is not None}
        self._channel.to_all(envelope) if call.node is None else self._channel.to_node(
            call.node, envelope
        )
