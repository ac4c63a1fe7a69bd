"""An extension of griffe, which reads the docstrings for the reference.

griffe reads the source, so it cannot see the `__init__` that attrs generates. It also shows the
constructors of classes that only actorkit creates, whose docstrings have no `Args`.
"""

import inspect

import attrs
import griffe


class Constructors(griffe.Extension):
    def on_class_members(self, *, cls: griffe.Class, **other: object) -> None:
        documented = (cls, cls.members.get("__init__"))
        if not any(it and it.docstring and "Args:" in it.docstring.value for it in documented):
            cls.members.pop("__init__", None)
        elif "__init__" not in cls.members and attrs.has(real := griffe.dynamic_import(cls.path)):
            parameters = [griffe.Parameter("self")]
            for name, parameter in inspect.signature(real).parameters.items():
                parameters.append(_described(parameter, cls.members.get(name)))
            init = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
            cls.set_member("__init__", init)


def _described(parameter: inspect.Parameter, field: griffe.Attribute | None) -> griffe.Parameter:
    has_default = parameter.default is not parameter.empty
    is_factory = parameter.default is attrs.NOTHING
    return griffe.Parameter(
        parameter.name,
        annotation=field and field.annotation,
        kind=griffe.ParameterKind[parameter.kind.name.lower()],
        default=("..." if is_factory else repr(parameter.default)) if has_default else None,
    )
