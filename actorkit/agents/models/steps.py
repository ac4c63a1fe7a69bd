"""`model_step`: a model call that another framework makes, recorded and traced like our own."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable
from hashlib import blake2b
from typing import TypeVar, Unpack

import attrs

from ...base import DataError, stored_as
from ...codec import Json, fingerprint
from ...core import annotate
from ...tools import StepOptions, StepTool
from ..messages import Reply, Request
from .model import record_usage

T = TypeVar("T")


async def model_step(
    model: str,
    request: Request,
    function: Callable[[], Awaitable[tuple[Reply, T]]],
    *,
    key: object = None,
    provider: str = "unknown",
    caller: object = None,
    **options: Unpack[StepOptions],
) -> T:
    """Make a `step` that counts as a model call, with its tokens and its cost.

    A turn that runs again finds the record by `key` and by the request's messages. As for an
    `Agent`, a changed model or changed instructions do not repeat a finished call.

    Args:
        model: The name of the model.
        request: A description of the request. The trace shows it, and guards get it as their
            argument.
        function: Makes the call. It returns a `Reply` that describes the answer and its usage, and
            the framework's own form of the answer as JSON values.
        key: More data that identifies the call.
        provider: The name of the provider, for the trace.
        caller: Whose call this is, as for `step`.
        **options: `guards`, `timeout`, `retry`, `writes` and `on_unknown`, as for `tool`.

    Returns:
        The framework's form of the answer.

    Raises:
        TypeError: `request` is not a `Request`, or `function` does not return such a pair.
        DataError: The key is not data, or the framework's form of the answer is not JSON.
        OutcomeUnknown: An earlier run was cut off in this call, and `on_unknown` is "fail".
        ReplayDiverged: The call cannot be safely matched with the records of an earlier run.

    A call that is cancelled records no outcome and no usage, so it counts as cut off.
    """
    if not isinstance(request, Request):
        raise TypeError(f"model_step takes a Request, not {request!r:.100}")

    async def call() -> _ReplyWithValue:
        annotate(provider=provider)
        match await function():
            case (Reply() as reply, value):
                usage = attrs.evolve(reply.usage, requests=reply.usage.requests or 1)
                record_usage(usage)
                parts = reply.text, reply.calls, usage, reply.finish
                return _ReplyWithValue(*parts, thinking=reply.thinking, value=_as_text(value))
        raise TypeError("the function of a model_step must return a Reply and a value")

    tool = StepTool("model_step", call, options, title=f"chat {model}")
    tool._effect_kind, tool._records_start = "model", options.get("on_unknown") == "fail"
    tool._hints = lambda request: {"model": model, "instructions": request.instructions}
    keyed = _KeyedRequest(*attrs.astuple(request, recurse=False), digest=_digest_of(request, key))
    result: T = json.loads((await tool.run(keyed, _ReplyWithValue, caller)).value)
    return result


@stored_as("Request")
@attrs.frozen
class _KeyedRequest(Request):
    digest: str = attrs.field(kw_only=True)

    def _actorkit_identity(self) -> Json:
        return self.digest


@stored_as("ReplyWithValue")
@attrs.frozen
class _ReplyWithValue(Reply):
    value: str = attrs.field(kw_only=True)
    """JSON text, because one text is much cheaper to check, mask and store than its many parts."""


def _as_text(value: object) -> str:
    try:
        return json.dumps(value, separators=(",", ":"))
    except (TypeError, ValueError) as error:
        raise DataError(f"the value of a model_step is not JSON: {error}") from None


def _digest_of(request: Request, key: object) -> str:
    """The digest is part of the stored format. It is faster to compute than a fingerprint."""
    messages = [
        (
            each.role,
            each.text,
            each.call_id,
            [(call.name, call.arguments, call.id) for call in each.calls],
            each.attachments and fingerprint("an attachment", each.attachments).digest,
        )
        for each in request.messages
    ]
    text = json.dumps([fingerprint("the key of a model_step", key).digest, messages])
    return blake2b(text.encode(), digest_size=16).hexdigest()
