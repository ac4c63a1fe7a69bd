"""The public surface as data. After adding to it, run this file to record it again."""

import importlib
import inspect
import json
import re
from contextlib import suppress
from pathlib import Path

import attrs

from actorkit.cli import main

RECORD = Path(__file__).parents[1] / "surface" / "surface.json"
PACKAGES = ["actorkit", "mailboxes", "supervisors"]
PACKAGES += [
    f"actorkit.{name}"
    for name in ("agents", "cluster", "dashboard", "memory", "schedule", "testing", "trace")
]
ROOTS = ("actorkit", "mailboxes", "supervisors")
PROTOCOLS = {
    "__call__",
    "__getitem__",
    "__setitem__",
    "__len__",
    "__iter__",
    "__contains__",
    "__aiter__",
    "__aenter__",
}
REQUIRED = "(required)"


def is_ours(thing):
    return getattr(thing, "__module__", "").partition(".")[0] in ROOTS


def default_of(parameter):
    if parameter.default is parameter.empty:
        return REQUIRED
    with suppress(TypeError, ValueError):  # Its class may gain a field.
        if attrs.has(kind := type(parameter.default)) and parameter.default == kind():
            return f"{kind.__name__}()"
    return re.sub(r" at 0x\w+", "", repr(parameter.default))


def describe_function(function):
    inner = inspect.unwrap(function)
    form = (
        "async"
        if inspect.iscoroutinefunction(inner)
        else "generator"
        if inspect.isasyncgenfunction(inner)
        else "plain"
    )
    parameters = inspect.signature(function).parameters.values()
    shown = (each for each in parameters if not each.name.startswith("_"))
    return {"form": form, "parameters": [[it.name, it.kind.name, default_of(it)] for it in shown]}


def describe_class(name, cls):
    bases = [
        each.__name__
        for each in cls.__mro__[1:]
        if each.__module__ == "builtins" or each in exported()
    ]
    found = {name: {"form": "class", "bases": bases}}
    own = [each for each in reversed(cls.__mro__) if is_ours(each)]
    members = {it: None for each in own for it in vars(each).get("__annotations__", ())}
    members |= {it: member for each in own for it, member in vars(each).items()}
    for each in (it for it in own if not attrs.has(it) and "__init__" in vars(it)):
        members |= dict.fromkeys(
            re.findall(r"self\.(\w+)(?=[\w, .:\[\]|]* = )", inspect.getsource(each.__init__))
        )
    for member, value in members.items():
        if member in ("__init__", *PROTOCOLS) or not member.startswith("_"):
            is_a_method = inspect.isfunction(value) or isinstance(value, classmethod | staticmethod)
            found[f"{name}.{member}"] = (
                describe_function(getattr(cls, member)) if is_a_method else {"form": "attribute"}
            )
    return found


def exported():
    modules = map(importlib.import_module, PACKAGES)
    return {getattr(it, name): f"{it.__name__}.{name}" for it in modules for name in it.__all__}


def describe_command(command):
    parameters = []
    for each in command.params:
        is_an_option = each.param_type_name == "option"
        default = REQUIRED if each.required else repr(each.to_info_dict()["default"])
        parameters.append(
            [each.opts[0], "KEYWORD_ONLY" if is_an_option else "POSITIONAL_ONLY", default]
        )
    return {"form": "command", "parameters": parameters}


def surface():
    found = {}
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            thing, title = getattr(package, name), f"{package.__name__}.{name}"
            found |= (
                describe_class(title, thing)
                if inspect.isclass(thing)
                else {title: describe_function(thing)}
            )
    found |= {f"actorkit {name}": describe_command(it) for name, it in main.commands.items()}
    questions = importlib.import_module("actorkit.dashboard.app")._QUESTIONS
    return found | {f"GET /api/{name}": {"form": "route"} for name in questions}


def breaks(old, new):
    """The ways in which a program that was written against `old` could fail."""
    for name, was in old.items():
        if (now := new.get(name)) is None:
            yield f"{name} is gone"
        elif was["form"] != now["form"]:
            yield f"{name} is no longer {was['form']}"
        else:
            yield from (
                f"{name} is no longer a {it}"
                for it in was.get("bases", ())
                if it not in now["bases"]
            )
            yield from (
                f"{name}: {it}"
                for it in _of_parameters(was.get("parameters", []), now.get("parameters", []))
            )


def _of_parameters(was, now):
    by_name = {name: (place, kind, default) for place, (name, kind, default) in enumerate(now)}
    for place, (name, kind, default) in enumerate(was):
        if name not in by_name:
            yield f"{name} is gone"
            continue
        new_place, new_kind, new_default = by_name.pop(name)
        if new_kind not in (kind, "POSITIONAL_OR_KEYWORD") or (
            kind.startswith("POSITIONAL") and place != new_place
        ):
            yield f"{name} has moved"
        if default not in (REQUIRED, new_default):
            yield f"the default of {name} has changed"
    for name, (_, kind, default) in by_name.items():
        if default == REQUIRED and not kind.startswith("VAR"):
            yield f"{name} is new, and required"


if __name__ == "__main__":
    if RECORD.exists() and (found := list(breaks(json.loads(RECORD.read_text()), surface()))):
        raise SystemExit("\n".join(["This would break released programs:", *found]))
    lines = (f"{json.dumps(name)}: {json.dumps(it)}" for name, it in sorted(surface().items()))
    RECORD.write_text("{\n" + ",\n".join(lines) + "\n}\n")
