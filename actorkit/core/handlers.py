"""`@handler` and `@query`, and the table that each actor class makes of them."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable
from typing import Any, Literal, TypeVar, overload

from supervisors.policy import check_choice, check_seconds

from .errors import Deadlock

F = TypeVar("F", bound=Callable[..., Any])
Kind = Literal["handler", "stream", "query"]
Ending = Literal["rollback", "commit"]
Raises = type[Exception] | tuple[type[Exception], ...]

_MARK = "__actorkit_handler__"
_HOW_TO_CALL = {
    "handler": "is not an async generator: use ask or tell",
    "stream": "is an async generator: use `async with ref.stream(...)`",
    "query": "is a @query: use ask",
}


class Handler:
    """A declared method of an actor class."""

    __slots__ = (
        "function",
        "name",
        "kind",
        "timeout",
        "raises",
        "commits_if",
        "arities",
        "_signature",
        "_shapes",
    )

    def __init__(
        self,
        function: Callable[..., Any],
        kind: Kind,
        timeout: float = math.inf,
        raises: tuple[type[Exception], ...] = (),
        commits_if: tuple[str, ...] = (),
    ) -> None:
        self.function = function
        self.name: str = function.__name__
        self.kind = kind
        self.timeout = timeout
        self.raises = (*raises, Deadlock)
        self.commits_if = commits_if
        """The outcomes, besides returning, that keep what the turn has changed."""
        self.arities: set[int] = set()
        """Numbers of positional arguments that are known to fit, without keywords."""
        self._signature = inspect.signature(function)
        self._shapes: set[tuple[object, ...]] = set()

    def check_call(self, path: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raise in the sender what would otherwise crash the actor."""
        shape = (len(args), *kwargs)
        if shape in self._shapes:
            return
        try:
            self._signature.bind(None, *args, **kwargs)
        except TypeError as error:
            hint = "; to limit the wait, use anyio.fail_after" if "'timeout'" in str(error) else ""
            raise TypeError(f"{path}: {self.name}{self._signature}: {error}{hint}") from None
        if len(self._shapes) < 64:
            self._shapes.add(shape)
            if not kwargs:
                self.arities.add(len(args))


@overload
def handler(function: F, /) -> F: ...
@overload
def handler(
    *,
    timeout: float | None = 300,
    raises: Raises = (),
    interrupted: Ending = "rollback",
    raised: Ending = "rollback",
) -> Callable[[F], F]: ...
def handler(
    function: F | None = None,
    /,
    *,
    timeout: float | None = 300,
    raises: Raises = (),
    interrupted: Ending = "rollback",
    raised: Ending = "rollback",
) -> F | Callable[[F], F]:
    """Declare an async method, or an async generator, as one that takes messages.

    A turn that passes its `timeout` is a crash. An error in `raises` is not: it goes to the
    asker, and the actor goes on. With `interrupted="commit"`, an interrupted turn keeps what it
    has changed in the scratchpad; `raised` says the same for an error in `raises`.
    """

    def declare(function: F) -> F:
        name = _name_of(function, "@handler")
        streams = inspect.isasyncgenfunction(function)
        if not (streams or inspect.iscoroutinefunction(function)):
            raise TypeError(
                f"{name} is not async: write `async def`, or use @query if it only reads"
                " the scratchpad"
            )
        if timeout is not None:
            check_seconds(f"{name}: timeout", timeout)
        endings = {"interrupted": interrupted, "raised": raised}
        for outcome, ending in endings.items():
            check_choice(f"{name}: {outcome}", ending, ("rollback", "commit"))
        declared = Handler(
            function,
            "stream" if streams else "handler",
            math.inf if timeout is None else timeout,
            exception_types(f"{name}: raises", raises),
            tuple(outcome for outcome, ending in endings.items() if ending == "commit"),
        )
        setattr(function, _MARK, declared)
        return function

    return declare if function is None else declare(function)


def query(function: F, /) -> F:
    """Declare a plain method that reads the last committed scratchpad, and is answered at once."""
    name = _name_of(function, "@query")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} is async: write a plain `def`, or use @handler if it must await")
    setattr(function, _MARK, Handler(function, "query"))
    return function


def declaration_of(method: object) -> Handler | None:
    declared: Handler | None = getattr(method, _MARK, None) if inspect.isfunction(method) else None
    return declared


def exception_types(option: str, given: Raises) -> tuple[type[Exception], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"{option} takes exception classes, not {given!r}")
    return kinds


def _name_of(function: object, decorator: str) -> str:
    if not inspect.isfunction(function):
        raise TypeError(f"{decorator} goes directly on a method, not on {function!r}")
    return function.__qualname__.rpartition("<locals>.")[2]


def handlers_of(cls: type) -> dict[Any, Handler]:
    """Map each declared function, a base class's too, to the method that `cls` runs for it."""
    table: dict[Any, Handler] = {}
    for base in cls.__mro__:
        for name, function in vars(base).items():
            if not (inspect.isfunction(function) and hasattr(function, _MARK)):
                continue
            actual = inspect.getattr_static(cls, name)
            declared: Handler | None = getattr(actual, _MARK, None)
            if declared is None:
                raise TypeError(
                    f"{cls.__name__}.{name} replaces a declared method of {base.__name__}:"
                    " decorate it with @handler or @query too"
                )
            if declared.function is not actual:
                declared = _rewrapped(declared, actual)
            table[function] = declared
    return table


def _rewrapped(declared: Handler, outer: Callable[..., Any]) -> Handler:
    """Another decorator stands above ours, and must run too."""
    return Handler(outer, declared.kind, declared.timeout, declared.raises, declared.commits_if)


def misuse(cls: type, path: str, method: object, found: Handler | None) -> TypeError:
    """Say why `method` cannot be sent to this actor in this way."""
    if found is not None:
        return TypeError(f"{path}: {cls.__name__}.{found.name} {_HOW_TO_CALL[found.kind]}")
    if inspect.iscoroutine(method):
        method.close()
    name = getattr(method, "__name__", method if isinstance(method, str) else "method")
    if not inspect.isfunction(method):
        return TypeError(
            f"{path}: name the method through its class and put its arguments after it, as in"
            f" ask({cls.__name__}.{name}, ...); got {method!r}"
        )
    if any(method in vars(base).values() for base in cls.__mro__):
        return TypeError(
            f"{path}: {cls.__name__}.{name} is a plain method: decorate it with @handler or @query"
        )
    return TypeError(
        f"{path} is a {cls.__name__}, which does not have {_name_of(method, '')}:"
        " send it to an actor of that class"
    )
