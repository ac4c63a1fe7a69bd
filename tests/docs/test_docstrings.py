"""The reference is generated from the docstrings, so each public name needs a complete one."""

import importlib
import inspect
import re
from pathlib import Path
from typing import is_typeddict

import pytest

from surface import MADE_BY_US, PACKAGES, is_ours

REFERENCE = Path(__file__).parents[2] / "docs" / "reference"


def public_things(package):
    """Yield each public function, class, method and property, with its name."""
    module = importlib.import_module(package)
    for name in module.__all__:
        yield name, (thing := getattr(module, name))
        for base in filter(is_ours, getattr(thing, "__mro__", ())):
            for member in vars(base):
                value = inspect.getattr_static(thing, member)
                is_code = inspect.isroutine(value) or isinstance(value, property)
                if is_code and not member.startswith("_"):
                    yield f"{name}.{member}", getattr(thing, member)


def parameters_of(name, thing):
    is_error = inspect.isclass(thing) and issubclass(thing, BaseException)
    if is_error or name in MADE_BY_US or not callable(thing):
        return []
    if is_typeddict(thing):
        return list(thing.__annotations__)
    return [it for it in inspect.signature(thing).parameters if it != "self" and it[0] != "_"]


def gaps_of(name, thing):
    text = (thing.__doc__ if inspect.isclass(thing) else inspect.getdoc(thing)) or ""
    if not text:
        yield "has no docstring"
    for parameter in parameters_of(name, thing):
        if not re.search(rf"\b{parameter}\b", text):
            yield f"does not describe {parameter}"
    if inspect.iscoroutinefunction(thing) and "cancel" not in text.lower():
        yield "does not say what a cancellation leaves behind"


@pytest.mark.parametrize("package", PACKAGES)
def test_every_public_name_has_a_complete_docstring(package):
    things = dict(public_things(package))
    assert things
    assert [f"{name} {gap}" for name in things for gap in gaps_of(name, things[name])] == []


def test_the_reference_has_every_package():
    text = "".join(page.read_text("utf-8") for page in REFERENCE.glob("*.md"))
    assert set(PACKAGES) <= set(re.findall(r"(?m)^::: (\S+)$", text))
