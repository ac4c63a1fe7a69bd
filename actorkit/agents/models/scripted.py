"""A model that gives prepared replies, for tests and examples."""

from __future__ import annotations

import inspect
import re
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Sequence
from operator import is_
from typing import Unpack

import anyio

from supervisors.utils import check_seconds

from ...tools import report_progress
from ..errors import ContextOverflow
from ..messages import Message, Reply, Request, Thinking, ToolCall
from .model import Model, ModelOptions

ScriptedReply = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
Script = Iterable[ScriptedReply] | Callable[[Request], ScriptedReply | Awaitable[ScriptedReply]]

_MAX_REQUESTS_KEPT = 1000
_WORD = re.compile(r"\S+\s*|\s+")


class ScriptedModel(Model):
    """A model for tests, which gives prepared replies and streams their text word by word.

    Like a real service, the model refuses a request that is larger than its window, or in which a
    call is not followed by its result. The `requests` attribute holds the last 1,000 requests.

    Args:
        script: A list of replies, or a function that takes the request and returns a reply. A reply
            is text, a `ToolCall`, a list of texts and calls, a `Reply`, or an error to raise.
        seconds: How long each reply takes.
        **options: The options of `Model`.

    Raises:
        TypeError: `script` is a single string.
    """

    def __init__(
        self, script: Script, *, seconds: float = 0, **options: Unpack[ModelOptions]
    ) -> None:
        super().__init__("scripted", **options)
        if isinstance(script, str):
            raise TypeError(f"a script is a list of replies: write ScriptedModel([{script!r}])")
        check_seconds("ScriptedModel: seconds", seconds, zero=True)
        self.requests: deque[Request] = deque(maxlen=_MAX_REQUESTS_KEPT)
        self._script = script if callable(script) else iter(script)
        self._seconds = seconds
        self.__checked: tuple[Message, ...] = ()

    async def complete(self, request: Request) -> Reply:
        """Return the next reply of the script, or raise the script's next error.

        Args:
            request: The request, which is added to `requests`.

        Returns:
            The reply.

        Raises:
            ContextOverflow: The request is larger than the window.
            AssertionError: The script has no reply left, or a call is not followed by its result.

        A call that is cancelled during its `seconds` uses up no reply.
        """
        self.requests.append(request)
        known = len(self.__checked)
        is_longer = known <= len(request.messages) and all(
            map(is_, request.messages, self.__checked)
        )
        _check_pairing(request.messages[known if is_longer else 0 :])
        self.__checked = request.messages
        if (tokens := request.tokens) > self.window:
            raise ContextOverflow(f"{tokens} tokens do not fit a window of {self.window}")
        await anyio.sleep(self._seconds)
        if callable(self._script):
            entry = self._script(request)
        else:
            entry = next(self._script, AssertionError("its script has no reply left"))
        reply = _as_reply(await entry if inspect.isawaitable(entry) else entry)
        if reply.thinking:
            await report_progress(Thinking(reply.thinking))
        for word in _WORD.findall(reply.text):
            await report_progress(word)
        return reply


def _as_reply(entry: ScriptedReply) -> Reply:
    if isinstance(entry, Exception):
        raise entry
    if isinstance(entry, Reply):
        return entry
    if isinstance(entry, ToolCall):
        return Reply("", (entry,))
    parts = entry if isinstance(entry, list | tuple) else [entry]
    if not all(isinstance(part, str | ToolCall) for part in parts):
        raise TypeError(f"a scripted reply is text, a ToolCall or a list of them, not {entry!r}")
    text = "".join(part for part in parts if isinstance(part, str))
    return Reply(text, tuple(part for part in parts if isinstance(part, ToolCall)))


def _check_pairing(messages: Sequence[Message]) -> None:
    waiting: list[str] = []
    for message in messages:
        if message.role == "tool":
            if message.call_id not in waiting:
                raise AssertionError(f"the result of {message.call_id!r} follows no such call")
            waiting.remove(message.call_id)
        elif waiting:
            break
        else:
            waiting = [call.id for call in message.calls]
    if waiting:
        raise AssertionError(f"the calls {waiting} have no results")
