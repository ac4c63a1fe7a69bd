"""A message as it travels: the same fields as in the store."""

from __future__ import annotations

from typing import Any

import attrs

from ..base import DataError
from ..codec import Arguments, Json, encode_arguments
from ..core import (
    Handler,
    Inbox,
    Message,
    Runtime,
    SendOptions,
    current_origin,
    declaration_of,
    misuse,
)
from ..durable import MessageRecord, check_options, message_from, record_of_message, storage_for

_TYPES: dict[str, Any] = {"handler": str, "arguments": dict, "run": str, "origin": list, "id": str}
_TYPES |= {"session": str, "priority": int | float, "due": int | float}


def handler_for(path: str, method: Any, given: Arguments, *kinds: str) -> Handler:
    handler = declaration_of(method)
    if handler is None or handler.kind not in kinds:
        raise misuse(object, path, method, handler)
    if given[1] or len(given[0]) not in handler.arities:
        handler.check_call(path, *given)
    return handler


def written(
    runtime: Runtime, path: str, handler: Handler, given: Arguments, options: SendOptions
) -> Json:
    title, message = f"{path}.{handler.name}", Message()
    check_options(title, options)
    message.serial = runtime.sent = runtime.sent + 1
    message.handler, message.options, message.origin = handler, options, current_origin()
    message.reply = None
    codec = storage_for(runtime, "a cluster").codec
    arguments = encode_arguments(codec, title, handler.function, given)
    return attrs.evolve(record_of_message(message, arguments, runtime), told=False).to_json()


def check(fields: Json) -> None:
    for name, kind in _TYPES.items():
        if (name in fields or name in ("handler", "arguments")) and not isinstance(
            fields.get(name), kind
        ):
            raise DataError(f"its {name} is malformed")
    origin = fields.get("origin", ["", "", "", ""])
    if len(origin) != 4 or not all(isinstance(each, str | None) for each in origin):
        raise DataError("its origin is malformed")


def read(inbox: Inbox, fields: Json, *kinds: str) -> Message:
    """Only a declared handler of the actor's own class, with arguments of its types."""
    check(fields)
    message = message_from(inbox, MessageRecord.from_json(fields), kinds)
    message.options.check(inbox.path)
    return message
