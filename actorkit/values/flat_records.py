"""A fast way to save the most common scratchpad: a record whose fields are numbers or text.

For each class, a function without loops is generated that saves a record as a tuple. That is ten
times faster than a copy made by `Copier`.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .copying import ATOMS, is_record, slots_of

# The caller's label, the value of each slot, and a copy of `__dict__` if the record has one.
Flat = tuple[Any, ...]


@lru_cache(maxsize=4096)
def flattener(cls: type) -> Callable[[str | None, object], Flat | None]:
    """Return a function that saves a flat instance of `cls`, and gives None for other values."""
    if cls in ATOMS:
        return lambda label, value: (label, value) if type(value) is cls else None
    if not is_record(cls) or hasattr(cls, "__getattr__"):
        return lambda label, value: None
    fields = [f"value.{name}" for name in slots_of(cls)]
    conditions = ["type(value) is cls", *(f"type({field}) in ATOMS" for field in fields)]
    if cls.__dictoffset__:
        conditions.append("ATOMS.issuperset(map(type, value.__dict__.values()))")
        fields.append("value.__dict__.copy()")
    saved = ", ".join(["label", *fields])
    source = f"""
def flatten(label, value):
    try:
        return ({saved},) if {" and ".join(conditions)} else None
    except AttributeError:  # A slot that has no value yet.
        return None
"""
    namespace: dict[str, Any] = {"cls": cls, "ATOMS": ATOMS}
    exec(source, namespace)
    flatten: Callable[[str | None, object], Flat | None] = namespace["flatten"]
    return flatten


def unflatten(cls: type, flat: Flat) -> object:
    if cls in ATOMS:
        return flat[1]
    value: object = object.__new__(cls)
    for name, field in zip(slots_of(cls), flat[1:], strict=False):
        object.__setattr__(value, name, field)
    if cls.__dictoffset__:
        vars(value).update(flat[-1])
    return value
