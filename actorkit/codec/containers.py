"""The forms of sequences and mappings."""

from __future__ import annotations

import json
import math
from collections import Counter, OrderedDict, deque
from collections.abc import Callable
from functools import cached_property
from types import GenericAlias, NoneType
from typing import Any, get_args, get_origin

from ..values import Log, Table
from .context import SHELVED, Entries, surroundings
from .type_codec import TAG, Form, Json, Misfit, at, each, name_of_type, pack
from .type_hints import field_hints, optional_keys

SEQUENCES = (list, tuple, set, frozenset, deque)
MAPPINGS = (dict, OrderedDict, Counter)

FormOf = Callable[[Any], Form]

# For each declared type, the types of the items that stand in JSON as they are.
_AS_THEY_ARE: dict[Any, set[type]] = {
    int: {int},
    str: {str},
    float: {int, float},
    Any: {NoneType, bool, int, str, float},
}


class Pair(tuple[Any, Any]):
    """An entry of a scratchpad's `Table`. It is stored without a tag."""

    __slots__ = ()


def arguments(kind: Any, count: int) -> tuple[Any, ...]:
    return (*get_args(kind), *[Any] * count)[:count]


class Container(Form):
    def __init__(self, kind: Any, form_of: FormOf) -> None:
        super().__init__(kind)
        self._form_of = form_of


class SequenceForm(Container):
    def __init__(self, kind: Any, form_of: FormOf) -> None:
        super().__init__(kind, form_of)
        args = get_args(kind)
        self._fixed = args if self.cls in (tuple, Pair) and args and args[-1] is not ... else None
        (self._item,) = arguments(kind, 1)

    def accepts(self, tag: str) -> bool:
        return tag in ("list", "tuple", "set", "frozenset", "deque", "Log")

    def tagged(self, data: Json) -> Json:
        return data if self.cls is Pair else super().tagged(data)

    def to_json(self, value: Any) -> Json:
        if getattr(value, "maxlen", None) is not None:
            raise Misfit("is a deque with a maxlen, which would be lost: use a Log and trim it")
        items = self._convert("write", value)
        if self.cls in (set, frozenset):  # So that equal sets are equal text in every process.
            items.sort(key=json.dumps)
        return items

    def from_json(self, data: Json) -> Any:
        if not isinstance(data, list):
            raise self.wrong_data(data)
        try:
            value = self.cls(self._convert("read", data))
        except TypeError:
            raise self.wrong_data(data) from None
        if len(value) < len(data):
            raise Misfit(f"is declared as {name_of_type(self.kind)}, but has repeated items")
        return value

    def _convert(self, way: str, items: Any) -> list[Any]:
        if self._fixed is None:
            if self._stand_as_they_are(items):
                return list(items)
            return each(getattr(self._form_of(self._item), way), items)
        if len(items) != len(self._fixed):
            raise Misfit(f"is declared as {name_of_type(self.kind)}, but has {len(items)} items")
        kinds = iter(self._fixed)
        return each(lambda item: getattr(self._form_of(next(kinds)), way)(item), items)

    def _stand_as_they_are(self, items: Any) -> bool:
        kinds = set(map(type, items))
        if not kinds <= _AS_THEY_ARE.get(self._form_of(self._item).kind, set()):
            return False
        return float not in kinds or (kinds == {float} and all(map(math.isfinite, items)))


class MappingForm(Container):
    def accepts(self, tag: str) -> bool:
        return tag in ("dict", "OrderedDict", "Counter", "Table")

    def to_json(self, value: Any) -> Json:
        return pack(self._convert("write", value.items()))

    def from_json(self, data: Json) -> Any:
        if isinstance(data, dict) and TAG not in data:
            return self.cls(dict(self._convert("read", data.items())))
        if isinstance(data, list) and all(type(one) is list and len(one) == 2 for one in data):
            return self.cls(dict(self._convert("read", data)))
        raise self.wrong_data(data)

    @cached_property
    def _forms(self) -> list[Form]:
        return [self._form_of(kind) for kind in arguments(self.kind, 2)]

    def _convert(self, way: str, pairs: Any) -> list[Any]:
        keys, values = getattr(self._forms[0], way), getattr(self._forms[1], way)
        done = []
        for key, value in pairs:
            converted = at(" (a key)", keys, key)
            try:
                done.append([converted, values(value)])
            except Misfit as misfit:
                misfit.place = f"[{key!r:.60}]{misfit.place}"
                raise
        return done


class TypedDictForm(MappingForm):
    def __init__(self, kind: Any, form_of: FormOf) -> None:
        super().__init__(kind, form_of)
        self._name, self.tag = self.tag, "dict"

    @cached_property
    def _hints(self) -> dict[str, Any]:
        return field_hints(self.kind)

    @cached_property
    def _required(self) -> set[str]:
        return self._hints.keys() - optional_keys(self.cls)

    def holds(self, value: object) -> bool:
        return type(value) is dict

    def _convert(self, way: str, pairs: Any) -> list[Any]:
        given = dict(pairs)
        if missing := sorted(self._required - given.keys()):
            raise Misfit(f"is declared as {self._name}, but lacks {missing[0]!r}")
        if unknown := [key for key in given if key not in self._hints]:
            raise Misfit(f"has {unknown[0]!r:.60}, which {self._name} does not declare")
        return [
            [key, at(f"[{key!r}]", getattr(self._form_of(self._hints[key]), way), value)]
            for key, value in given.items()
        ]


class VersionedForm(Container):
    """Outside a scratchpad, a `Log` is written as a list and a `Table` as a dict."""

    def __init__(self, kind: Any, form_of: FormOf) -> None:
        super().__init__(kind, form_of)
        self._generic: Any = Log if issubclass(self.cls, Log) else Table
        self.tag = self._generic.__name__
        for base in getattr(self.cls, "__orig_bases__", ()):  # As in `class Chat(Log[str])`.
            kind = base if get_origin(base) is self._generic and not get_args(kind) else kind
        if self._generic is Log:
            (self._entry,) = arguments(kind, 1)
            self._plain = form_of(GenericAlias(list, (self._entry,)))
        else:
            self._entry = GenericAlias(Pair, arguments(kind, 2))
            self._plain = form_of(GenericAlias(dict, arguments(kind, 2)))

    def accepts(self, tag: str) -> bool:
        return self._plain.accepts(tag)

    def write(self, value: Any) -> Json:
        if self.holds(value) and (shelver := surroundings.get().shelver) is not None:
            return shelver.shelve(value, self._entry)
        return super().write(value)

    def to_json(self, value: Any) -> Json:
        return self._plain.to_json(self._plain.cls(value._plain_items()))

    def from_json(self, data: Json) -> Any:
        shelver = surroundings.get().shelver
        if shelver is not None and isinstance(data, dict) and SHELVED in data:
            return shelver.original(data)
        items, value = self._plain.from_json(data), object.__new__(self.cls)
        if isinstance(data, Entries):
            data.version = value._restore(items, data.places)
        else:
            self._generic.__init__(value, items)
        return value
