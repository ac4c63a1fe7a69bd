"""The requests that another process can leave in a store's inbox, as JSON."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any, TypeVar

from ..codec import Codec, Json, dumps
from ..core import Signal, check_value, codec_for, key_of
from . import kinds
from .interface import Reader

T = TypeVar("T")


def signal_request(path: str, signal: Signal[T], value: T, id: Hashable) -> str:
    if not (isinstance(path, str) and all(path.split("/"))):
        raise TypeError(f"signal takes an actor's path, such as 'team/writer', not {path!r}")
    key_of(path, signal, id)
    return dumps({"path": path, **signal_fields(codec_for(None), path, signal, value, id)})


async def retry_request(reader: Reader, id: str) -> str:
    if not isinstance(id, str):
        raise TypeError(f"write retry(letter.id), not retry({id!r})")
    for record in await reader.read("", [kinds.LETTER], id, id):
        return dumps({"path": kinds.parse(record)["path"], "retry": id})
    raise LookupError(f"the store has no dead letter {id!r}: was it sent again already?")


def signal_fields(codec: Codec, path: str, signal: Signal[T], value: T, id: Hashable) -> Json:
    check_value(path, signal, value)
    title = f"{path}: the signal {signal.name}"
    return {
        "signal": signal.name,
        "id": codec.encode(id, Any, f"{title}: id"),
        "value": codec.encode(value, signal.type, title),
    }
