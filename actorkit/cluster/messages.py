"""A message as it travels: the same fields as in the store."""

from __future__ import annotations

from typing import Any

from ..base import DataError
from ..codec import Arguments, Json, encode_arguments
from ..core.handlers import Handler, declaration_of, misuse
from ..core.inbox import Inbox
from ..core.message import Message, Options, current_origin
from ..core.runtime import Runtime
from ..durable.current import storage_for
from ..durable.inbox import check_options
from ..durable.stored_message import fields_of, message_from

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
    runtime: Runtime, path: str, handler: Handler, given: Arguments, options: Options
) -> Json:
    title, message = f"{path}.{handler.name}", Message()
    check_options(title, options)
    message.serial = runtime.sent = runtime.sent + 1
    message.handler, message.options, message.origin = handler, options, current_origin()
    message.reply = None
    codec = storage_for(runtime, "a cluster").codec
    fields = fields_of(message, encode_arguments(codec, title, handler.function, given), runtime)
    del fields["told"]
    return fields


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
    message = message_from(inbox, fields, kinds)
    message.options.check(inbox.path)
    return message
