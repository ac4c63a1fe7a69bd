"""A short cut for the commonest scratchpad: a record whose fields are all numbers or text.

Straight-line code, generated as attrs generates its own, saves one as a tuple ten times faster
than the general copier copies it.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from .copying import ATOMS, is_record, slots_of

# A label, and then the fields.
Flat = tuple[Any, ...]


@lru_cache(maxsize=4096)
def flattener(kind: type) -> Callable[[Any, Any], Flat | None]:
    """A function that saves a flat `kind`, and returns None for any other value."""
    if kind in ATOMS:
        return lambda label, value: (label, value) if type(value) is kind else None
    if not is_record(kind) or hasattr(kind, "__getattr__"):
        return lambda label, value: None
    fields = [f"value.{name}" for name in slots_of(kind)]
    tests = ["type(value) is kind", *(f"type({field}) in ATOMS" for field in fields)]
    if kind.__dictoffset__:
        tests.append("ATOMS.issuperset(map(type, value.__dict__.values()))")
        fields.append("value.__dict__.copy()")
    saved = ", ".join(["label", *fields])
    source = f"""
def flatten(label, value):
    try:
        return ({saved},) if {" and ".join(tests)} else None
    except AttributeError:  # A slot that has no value yet.
        return None
"""
    names: dict[str, Any] = {"kind": kind, "ATOMS": ATOMS}
    exec(source, names)
    flatten: Callable[[Any, Any], Flat | None] = names["flatten"]
    return flatten


def unflatten(kind: type, flat: Flat) -> Any:
    if kind in ATOMS:
        return flat[1]
    value: Any = object.__new__(kind)
    for name, field in zip(slots_of(kind), flat[1:], strict=False):
        object.__setattr__(value, name, field)
    if kind.__dictoffset__:
        vars(value).update(flat[-1])
    return value
