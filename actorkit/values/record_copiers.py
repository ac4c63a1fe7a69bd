"""Generates the function that copies the records of one class, as attrs generates `__init__`.

A few lines for each slot run several times faster than a loop over the slots. The function skips
`__init__` and `__setattr__`, because converters and validators have already run.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from keyword import iskeyword
from textwrap import indent
from types import MemberDescriptorType
from typing import Any

from .records import is_frozen, slots_of

# `copies` is None for a whole value. Then it is made only if a field has to be copied.
_START = """
def copy_record(value, copies=None):
    if copies is None:
        duplicate = new(cls)
    elif (key := id(value)) in copies:
        return copies[key]
    else:
        duplicate = copies[key] = new(cls)
"""
_COPY_FIELD = """\
if (field_type := type(field)) not in SHARED_TYPES:
    copies = copies or {id(value): duplicate}
    field = function_of(field_type, copy_part)(field, copies)"""
_COPY_FROZEN_FIELD = """\
if (field_type := type(field)) not in SHARED_TYPES:
    copies = copies or {id(value): duplicate}
    if (copied := function_of(field_type, copy_part)(field, copies)) is not field:
        field, has_changed = copied, True"""
_SLOT = """
    try:
        field = {get}
    except AttributeError:  # The slot has no value yet.
        pass
    else:
{copy_field}
        {put}
"""
_DICT = """
    fields = duplicate.__dict__
    for name, field in value.__dict__.items():
{copy_field}
        fields[name] = field
"""
_SHARE_IF_UNCHANGED = """
    if not has_changed:
        duplicate = value
        if copies:
            copies[id(value)] = value
"""
_END = """
    return duplicate
"""


def generate_copy_function(cls: Any, copier_names: Mapping[str, object]) -> Callable[..., Any]:
    """`copier_names` gives the code its `SHARED_TYPES`, `function_of` and `copy_part`."""
    source = _START + ("    has_changed = False\n" if is_frozen(cls) else "")
    copy_field = indent(_COPY_FROZEN_FIELD if is_frozen(cls) else _COPY_FIELD, " " * 8)
    for name in dict.fromkeys(slots_of(cls)):
        get, put = f"get_attribute(value, {name!r})", f"set_attribute(duplicate, {name!r}, field)"
        if _is_ordinary_slot(cls, name):
            get = f"value.{name}"
            if cls.__setattr__ is object.__setattr__:
                put = f"duplicate.{name} = field"
        source += _SLOT.format(get=get, copy_field=copy_field, put=put)
    if cls.__dictoffset__:
        source += _DICT.format(copy_field=copy_field)
    if is_frozen(cls):
        source += _SHARE_IF_UNCHANGED
    names: dict[str, Any] = {
        **copier_names,
        "cls": cls,
        "new": object.__new__,
        "get_attribute": object.__getattribute__,
        "set_attribute": object.__setattr__,
    }
    exec(compile(source + _END, f"<actorkit: copy {cls.__name__}>", "exec"), names)
    function: Callable[..., Any] = names["copy_record"]
    return function


def _is_ordinary_slot(cls: Any, name: str) -> bool:
    """Whether `value.name` only reads the slot. attrs computes a `cached_property` on a miss."""
    return (
        name.isidentifier()
        and not iskeyword(name)
        and isinstance(getattr(cls, name, None), MemberDescriptorType)
        and not hasattr(cls, "__getattr__")
        and cls.__getattribute__ is object.__getattribute__
    )
