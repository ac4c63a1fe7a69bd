"""What tells two calls apart when they have the same name and arguments.

A trait is one value that a tool is bound to (an attribute of its `self`, or a variable of its
closure), or that a task was started with. Only a digest of the value is stored.

Objects also hold clients, counters and keys that differ between runs. So each trait has a
`Strength`, which says what it proves when the trait differs from the recorded one.
"""

from __future__ import annotations

import dis
import inspect
import re
from collections import deque
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from decimal import Decimal
from enum import Enum, IntEnum
from functools import lru_cache, partial
from itertools import islice
from pathlib import PurePath
from types import CodeType, FrameType, FunctionType, MethodType, ModuleType
from uuid import UUID

from ..copying import is_record, slots_of
from ..data.digests import digest, title_of
from ..data.values import is_larger
from ..ref import Ref
from ..waits import LIBRARIES, TASK_BOTTOMS

Traits = dict[str, str]
"""By name: one digit for the strength, and then the digest."""


class Strength(IntEnum):
    NONE = 0
    WEAK = 1
    """A flag, a float or a list. It only chooses between the records of different tasks."""
    STATE = 2
    """Text that the object's own code changes, or a credential that a task holds."""
    HINT = 3
    """An object's credential, a value that it made for itself, or a task's local variable."""
    NUMBER = 4
    """An int that the object or task was given."""
    IDENTITY = 5
    """Text, or other immutable data, that the object or task was given."""


_CREDENTIAL = re.compile(r"(key|token|secret|passw(or)?d|credential|auth|cookie|nonce|session)")
_COUNTER = re.compile(
    r"(^|_)(count(er)?s?|calls|requests|hits|attempts?|tries|retries|runs?|pid|seed|timeout|delay"
    r"|seconds|limit)$"
)
_IMMUTABLE = (str, bytes, Enum, UUID, Decimal, PurePath, Ref, date, frozenset, type)
_CLASS, _DEFINED_IN, _CODE = "(class)", "(defined in)", "(code)"
_READS_A_QUEUE = "(reads a queue)"
_QUEUE_WORDS = re.compile(r"queue|worker|consumer|^(pop|popleft|next|get_nowait|receive\w*)$")
_ITEM_ASSIGNMENT = "[]"
_MOST_TRAITS, _MOST_ITEMS, _MOST_LEVELS, _MOST_BYTES = 48, 16, 3, 4096


def traits_of_tool(bound: object, hints: Mapping[str, str]) -> Traits:
    """Describe a function with its closure, or an object whose method is called."""
    collector = _Collector(of_task=False)
    for name, value in hints.items():
        collector.put(name, value, Strength.HINT)
    if bound is not None:
        collector.add_callable("", bound, Strength.IDENTITY, 0)
    return collector.traits


def traits_of_task(frame: FrameType | None) -> Traits:
    """Describe the running task by its first function's arguments, and by its local variables."""
    frames = []
    while frame is not None and _module_of(frame) not in TASK_BOTTOMS:
        frames.append(frame)
        frame = frame.f_back
    own = [each for each in frames if not _module_of(each).startswith(LIBRARIES)]
    ours = [each for each in frames if _module_of(each).startswith("actorkit.")]
    first = max((*own[-1:], *ours[-1:]), key=frames.index)
    collector = _Collector(of_task=True)
    collector.assigned = frozenset().union(*(_assigned_in(each.f_code) for each in own))
    found = inspect.getargvalues(first)
    arguments = [name for name in (*found.args, found.varargs, found.keywords) if name]
    if first in own:
        collector.put("(function)", first.f_code.co_name, Strength.IDENTITY)
    if any(_reads_a_queue(each.f_code) for each in own):
        collector.put(_READS_A_QUEUE, True, Strength.WEAK)
    for number, name in enumerate(arguments):
        label = name if first in own else str(number)  # Our own names must not be stored.
        collector.add(label, name, found.locals.get(name), Strength.IDENTITY, 0)
    for each in reversed(own):
        for name, value in each.f_locals.items():
            if each is not first or name not in arguments:
                is_data = isinstance(value, (*_IMMUTABLE, int, tuple, dict)) or is_record(
                    type(value)
                )
                strength = Strength.HINT if is_data else Strength.STATE
                label = f"{each.f_code.co_name}:{name}"
                collector.add(label, name, value, strength, _MOST_LEVELS - 1)
    return collector.traits


def differences(one: Traits, other: Traits) -> dict[str, Strength]:
    """A trait that only one side has proves nothing: a deploy may have added or removed it."""
    found = {
        name: Strength(int(min(value[0], other[name][0])))
        for name, value in one.items()
        if name in other and value[1:] != other[name][1:]
    }
    if _DEFINED_IN in found and _CODE in found:  # It was neither just moved nor just edited.
        found[_DEFINED_IN] = Strength.IDENTITY
    return found


def at_least(strength: Strength, traits: Traits) -> frozenset[tuple[str, str]]:
    return frozenset(item for item in traits.items() if int(item[1][0]) >= strength)


def names_its_object(traits: Traits) -> bool:
    """Whether the traits hold data that the object was given, and not only names from the code."""
    return any(not name.endswith(")") for name, _ in at_least(Strength.NUMBER, traits))


def may_have_one_item(one: Traits, other: Traits) -> bool:
    """Whether two workers of a queue have a local variable in common, which may be their item."""
    shared = at_least(Strength.HINT, one) & at_least(Strength.HINT, other)
    return _READS_A_QUEUE in one and any(":" in name and name[-1] != ")" for name, _ in shared)


@lru_cache(maxsize=4096)
def digest_of_code(code: CodeType) -> str:
    """By its names and constants, which a new version of Python does not change."""
    constants = [each for each in code.co_consts if type(each) in (str, int, float)]
    return str(digest(sorted(code.co_names), sorted(map(repr, constants))))


class _Collector:
    def __init__(self, *, of_task: bool) -> None:
        self.traits: Traits = {}
        self.assigned: frozenset[str] = frozenset()
        """The attributes and variables that the code seen so far assigns to."""
        self._of_task = of_task
        self._of_keys = Strength.STATE if of_task else Strength.HINT
        """For credentials, times, clients and the values that an object makes for itself."""

    def put(self, label: str, value: object, strength: Strength, digits: int = 12) -> None:
        if isinstance(value, str | bytes):
            value = value[:_MOST_BYTES], len(value)
        if len(self.traits) < _MOST_TRAITS and (text := digest(value)) is not None:
            self.traits[label] = f"{strength:d}{text[:digits]}"

    def add(self, label: str, name: str, value: object, most: Strength, level: int) -> None:
        """`most` is the greatest strength that the value, or any part of it, may have."""
        is_assigned = name in self.assigned and (level > 0 or not self._of_task)
        if isinstance(value, int | float) and not isinstance(value, Enum):
            if is_assigned or _COUNTER.search(name.lower()):
                if self._of_task:
                    self.put(label, value, Strength.WEAK)
            else:
                self.put(
                    label,
                    value,
                    min(most, Strength.NUMBER if type(value) is int else Strength.WEAK),
                )
            return
        most = min(most, Strength.STATE) if is_assigned else most
        is_credential = bool(_CREDENTIAL.search(name.lower()))
        most = min(most, self._of_keys) if is_credential or isinstance(value, datetime) else most
        if value is None or isinstance(value, list | set | deque):
            with suppress(Exception):  # It is nested too deeply, or is changed by a thread.
                if not is_larger(value, _MOST_BYTES):
                    self.put(label, value, Strength.WEAK)
        elif isinstance(value, _IMMUTABLE):
            # A digest of four digits is too short to betray a password.
            self.put(label, value, most, 4 if is_credential else 12)
        elif level >= _MOST_LEVELS or len(self.traits) >= _MOST_TRAITS:
            return
        elif isinstance(value, tuple):
            names = getattr(value, "_fields", None) or map(str, range(_MOST_ITEMS))
            for part, item in zip(names, value, strict=False):
                self.add(f"{label}[{part}]", part, item, most, level + isinstance(item, tuple))
        elif isinstance(value, dict):
            self._add_entries(label, value, most, level + 1)
        else:
            self.add_callable(f"{label}.", value, most, level + 1)

    def add_callable(self, prefix: str, value: object, most: Strength, level: int) -> None:
        if isinstance(value, partial):
            self.add(f"{prefix}args", "", value.args, most, level)
            for name, argument in value.keywords.items():
                self.add(prefix + name, name, argument, most, level)
            self.add_callable(prefix, value.func, most, level)
        elif isinstance(value, MethodType):
            self.add_callable(prefix, value.__func__, most, level)
            self.add_callable(prefix, value.__self__, most, level)
        elif isinstance(value, FunctionType):
            self._add_function(prefix, value, most, level)
        elif isinstance(value, type):
            self.put(prefix + _CLASS, value.__name__, most)
        elif (stand_in := getattr(type(value), "_actorkit_described_by", None)) is not None:
            if isinstance(described := stand_in(value), str):
                self.put(f"{prefix}name", described, most)
            elif described is not None:  # A tool's closure is as near as the tool itself.
                self.add_callable(prefix, described, most, max(level - 1, 0))
        elif not (isinstance(value, ModuleType | BaseException) or _is_ours(type(value))):
            self._add_object(prefix, value, most, level)

    def _add_entries(
        self, label: str, entries: Mapping[object, object], most: Strength, level: int
    ) -> None:
        most = min(most, Strength.STATE) if _ITEM_ASSIGNMENT in self.assigned else most
        for key, item in list(islice(entries.items(), _MOST_ITEMS)):
            if isinstance(key, str):  # The key may be a user's text, which is not stored.
                strength = Strength.WEAK if isinstance(item, int) else most
                self.add(f"{label}[{str(digest(key))[:6]}]", key, item, strength, level)

    def _add_function(
        self, prefix: str, function: FunctionType, most: Strength, level: int
    ) -> None:
        code = function.__code__
        if function.__globals__.get("__name__", "").startswith("actorkit."):
            if (wrapped := getattr(function, "__wrapped__", None)) is not None:
                self.add_callable(prefix, wrapped, most, level)
            return
        self.assigned |= _assigned_in(code)
        if code.co_name == "<lambda>":
            self.put(prefix + _CODE, digest_of_code(code), most)
        elif prefix:
            self.put(f"{prefix}(function)", title_of(function), most)
        else:
            self.traits |= _origin_of(function.__module__, code)
        for name, value in _captured_by(function):
            self.add(prefix + name, name, value, most, level)

    def _add_object(self, prefix: str, instance: object, most: Strength, level: int) -> None:
        """An object's identity is what its constructor was given."""
        cls: type = type(instance)
        self.put(prefix + _CLASS, cls.__name__, most)
        parameters, assigned = _study_class(cls)
        self.assigned |= assigned
        attributes = _attributes_of(instance)
        is_client = hasattr(cls, "__enter__") or hasattr(cls, "__aenter__")
        if is_client and level:
            most = min(most, self._of_keys)
        # If a parameter is not kept under its own name, any attribute may be made from it.
        kept = {name.lstrip("_") for name in attributes}
        if level <= 1 and not is_client and not parameters.keys() <= kept:
            of_others = self._of_keys if self._of_task else most
        else:
            of_others = Strength.WEAK if level else self._of_keys
        for name, value in attributes.items():
            default = parameters.get(name.lstrip("_"), inspect.Parameter.empty)
            if name.lstrip("_") not in parameters:
                strength = of_others
            elif default is None or isinstance(default, _IMMUTABLE):  # `empty` is a class.
                strength = most
            else:  # A number that has a default is a setting, and a factory's value is its own.
                strength = Strength.WEAK if isinstance(default, int | float) else self._of_keys
            if strength > Strength.WEAK or not (level and name.startswith("_")):
                self.add(prefix + name, name, value, min(most, strength), level)


def _module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _is_ours(cls: type) -> bool:
    """An actor is known by its path. Of actorkit's other objects, only records hold data."""
    is_record = hasattr(cls, "__attrs_attrs__")
    return hasattr(cls, "_actorkit_blueprint") or (
        cls.__module__.startswith(LIBRARIES) and not is_record
    )


@lru_cache(maxsize=4096)
def _origin_of(module: str, code: CodeType) -> Traits:
    place = str(digest(module, code.co_qualname))
    return {
        _DEFINED_IN: f"{Strength.WEAK:d}{place[:8]}",
        _CODE: f"{Strength.WEAK:d}{digest_of_code(code)[:8]}",
    }


def _captured_by(function: FunctionType) -> Iterator[tuple[str, object]]:
    code = function.__code__
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The variable has no value yet.
            if name != "__class__":
                yield name, cell.cell_contents
    if "<locals>" in code.co_qualname:  # As in `def charge(amount, provider=provider)`.
        positional = reversed(code.co_varnames[: code.co_argcount])
        yield from zip(positional, reversed(function.__defaults__ or ()), strict=False)
        yield from (function.__kwdefaults__ or {}).items()


def _attributes_of(instance: object) -> dict[str, object]:
    """No property or `__getattr__` runs, since those may have effects."""
    cls: type = type(instance)
    found: dict[str, object] = {}
    for name in ("__dict__", *slots_of(cls)):
        with suppress(AttributeError):
            value = object.__getattribute__(instance, name)
            found |= value if name == "__dict__" else {name: value}
    return {name: value for name, value in found.items() if not name.startswith("__")}


@lru_cache(maxsize=1024)
def _study_class(cls: type) -> tuple[dict[str, object], frozenset[str]]:
    """The constructor's parameters with their defaults, and what the other methods assign to."""
    try:
        parameters = inspect.signature(cls).parameters.values()
        defaults = {each.name.lstrip("_"): each.default for each in parameters}
    except (TypeError, ValueError):  # A class that is written in C, such as SimpleNamespace.
        defaults = {"*": inspect.Parameter.empty}
    methods = [
        getattr(member, "__wrapped__", member)
        for base in cls.__mro__
        for name, member in vars(base).items()
        if callable(member) and not name.endswith("init__")
    ]
    codes = (each.__code__ for each in methods if isinstance(each, FunctionType))
    return defaults, frozenset().union(*map(_assigned_in, codes))


@lru_cache(maxsize=4096)
def _assigned_in(code: CodeType) -> frozenset[str]:
    """The attributes and the outer variables that a function assigns to."""
    names: set[str] = set()
    for step in dis.get_instructions(code):
        if step.opname == "STORE_ATTR" or (
            step.opname == "STORE_DEREF" and step.argval in code.co_freevars
        ):
            names.add(step.argval)
        elif step.opname == "STORE_SUBSCR":
            names.add(_ITEM_ASSIGNMENT)
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(names).union(*map(_assigned_in, inner))


@lru_cache(maxsize=4096)
def _reads_a_queue(code: CodeType) -> bool:
    names = (code.co_name, *code.co_names, *code.co_varnames, *code.co_freevars)
    has_async_for = any(step.opname == "GET_AITER" for step in dis.get_instructions(code))
    return has_async_for or any(map(_QUEUE_WORDS.search, names))
