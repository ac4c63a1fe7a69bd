"""`@handler` and `@query`, and the table that each actor class makes of them."""

from __future__ import annotations

import copy
import functools
import inspect
import math
from collections.abc import AsyncIterator, Callable
from pathlib import PurePath
from typing import Any, Literal, TypeVar, overload

from supervisors.utils import check_choice, check_seconds

from ..base import Deadlock, explicit_name

Method = Callable[..., object]
"""A handler or a query, as it is written in its class."""
F = TypeVar("F", bound=Method)
HandlerKind = Literal["handler", "stream", "query"]
OnFailure = Literal["rollback", "commit"]
Raises = type[Exception] | tuple[type[Exception], ...]

_MARK = "__actorkit_handler__"
_HOW_TO_CALL = {
    "handler": "is not an async generator: use ask or tell",
    "stream": "is an async generator: use `async with ref.stream(...)`",
    "query": "is a @query: use ask",
}

# These equal the documented defaults, but are distinct objects, so a given value can be recognised.
_DEFAULT_TIMEOUT: float = type("Default", (int,), {})(300)
_DEFAULT_ENDING: OnFailure = type("Default", (str,), {})("rollback")


class Condition:
    """The `when` of a handler. As text, it is the place where it is written."""

    __slots__ = ("_function", "takes_arguments", "_signature", "_place")

    def __init__(self, function: Callable[..., object], method: Method, title: str) -> None:
        if not callable(function) or inspect.iscoroutinefunction(function):
            raise TypeError(f"{title}: when is a plain function, as in when=lambda self: ...")
        own, self._signature = inspect.signature(function), inspect.signature(method)
        kinds = [each.kind for each in own.parameters.values()]
        self.takes_arguments = len(kinds) != 1 or kinds[0] is inspect.Parameter.VAR_POSITIONAL
        parameters = self._signature.parameters.values()
        positional = [None for it in parameters if it.kind <= it.POSITIONAL_OR_KEYWORD]
        keywords = {it.name: None for it in parameters if it.kind is it.KEYWORD_ONLY}
        try:
            own.bind(*positional, **keywords) if self.takes_arguments else own.bind(None)
        except TypeError:
            text = f"when takes only the actor, or else all of the parameters {self._signature}"
            raise TypeError(f"{title}: {text}") from None
        code = getattr(function, "__code__", None) or inspect.unwrap(method).__code__
        self._function = function
        self._place = f"{PurePath(code.co_filename).name}:{code.co_firstlineno}"

    def __str__(self) -> str:
        return self._place

    def holds(self, actor: object, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        if not self.takes_arguments:
            return self._function(actor)
        if kwargs or len(args) + 1 != len(self._signature.parameters):
            call = self._signature.bind(actor, *args, **kwargs)
            call.apply_defaults()
            return self._function(*call.args, **call.kwargs)
        return self._function(actor, *args)


class Handler:
    """A declared method of an actor class."""

    __slots__ = (
        "function",
        "name",
        "stable_name",
        "aliases",
        "kind",
        "timeout",
        "raises",
        "commits_if",
        "when",
        "is_async_query",
        "may_be_hidden",
        "_explicit",
        "arities",
        "_signature",
        "_shapes",
    )

    def __init__(
        self,
        function: Callable[..., Any],
        kind: HandlerKind,
        timeout: float = math.inf,
        raises: tuple[type[Exception], ...] = (),
        commits_if: tuple[str, ...] = (),
    ) -> None:
        self.function = function
        self.name: str = function.__name__
        """The attribute of the actor's class that holds it."""
        self.stable_name = explicit_name(function) or self.name
        self.aliases: tuple[str, ...] = ()
        """The other attributes that hold it. A saved message may name any of them."""
        self.kind = kind
        self.timeout = timeout
        self.raises = (*raises, Deadlock)
        self.commits_if = commits_if
        """The outcomes, besides returning, that keep what the turn has changed."""
        self.when: Condition | None = None
        self.is_async_query = kind == "query" and inspect.iscoroutinefunction(function)
        self.may_be_hidden = False
        """Whether a subclass may use this name for something that is not a handler."""
        self._explicit: tuple[str, ...] = ()
        """The names of the options that were given to the decorator."""
        self.arities: set[int] = set()
        """Numbers of positional arguments that are known to fit, without keywords."""
        self._signature = inspect.signature(function)
        self._shapes: set[tuple[int | str, ...]] = set()

    def inherit_options(self, base: Handler) -> None:
        """Add the base's errors, and take its other options unless this handler has its own."""
        if "timeout" not in self._explicit:
            self.timeout = base.timeout
        inherited = (each for each in base.commits_if if each not in self._explicit)
        self.commits_if = tuple(dict.fromkeys((*self.commits_if, *inherited)))
        self.raises = tuple(dict.fromkeys((*self.raises, *base.raises)))

    def raising(self, error: Exception, *, is_declared: bool) -> Handler:
        """Return a copy that raises the error instead of calling the method."""

        async def fail(*args: object, **kwargs: object) -> None:
            raise error

        async def fail_as_a_stream(*args: object, **kwargs: object) -> AsyncIterator[None]:
            await fail()
            yield

        failing, function = copy.copy(self), fail_as_a_stream if self.kind == "stream" else fail
        failing.function, failing.when = functools.wraps(self.function)(function), None
        failing.raises = (*self.raises, type(error)) if is_declared else self.raises
        return failing

    def check_call(self, path: str, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        """Check the arguments in the sender, so that a wrong call does not crash the actor."""
        shape: tuple[int | str, ...] = (len(args), *kwargs)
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
    interrupted: OnFailure = "rollback",
    raised: OnFailure = "rollback",
    when: Callable[..., object] | None = None,
) -> Callable[[F], F]: ...
def handler(
    function: F | None = None,
    /,
    *,
    timeout: float | None = _DEFAULT_TIMEOUT,
    raises: Raises = (),
    interrupted: OnFailure = _DEFAULT_ENDING,
    raised: OnFailure = _DEFAULT_ENDING,
    when: Callable[..., object] | None = None,
) -> F | Callable[[F], F]:
    """Declare an async method, or an async generator, as one that takes messages.

    The method stays a plain method, so calling it on `self` sends no message.

    These rules apply to a condition:

    - It takes only the actor, or the actor and all of the method's arguments. If it raises an
      error, that message's turn crashes. An overriding handler does not inherit the condition.
    - Held messages are tested again after each turn, oldest first. So a condition must depend only
      on what turns change.
    - A condition that takes only the actor is tested once for all its messages. A condition with
      arguments is tested for each held message, so many such messages slow down every turn.
    - Held messages take no room in the mailbox. An actor holds at most 100,000, and a further
      message fails with `MailboxFull`.
    - A held message is never a deadlock by itself, because any sender might release it. If no
      sender does, an asking turn ends at its timeout. For an asker without a timeout, `explore`
      reports a hang.
    - A durable actor keeps its held messages on disk. When a plain actor stops, its held messages
      become dead letters.

    Args:
        function: The method, if the decorator is used without parentheses.
        timeout: How many seconds a turn may take before the actor crashes, or None for no limit.
        raises: The errors that go to the asker without crashing the actor.
        interrupted: `"commit"` keeps what an interrupted turn has changed in the scratchpad.
        raised: `"commit"` keeps the changes of a turn that raised one of the errors in `raises`.
        when: A condition, which takes the actor and may also take the method's arguments. While it
            is false, the message is held and later messages go ahead. It must only read.

    Returns:
        The method itself, or a decorator if no method was given.

    Raises:
        TypeError: The method is not async, `raises` holds something that is no exception class, or
            `when` does not fit the method's parameters.
        ValueError: Another option is invalid.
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
            math.inf if timeout is None else float(timeout),
            exception_types(f"{name}: raises", raises),
            tuple(outcome for outcome, ending in endings.items() if ending == "commit"),
        )
        declared.when = None if when is None else Condition(when, function, name)
        declared._explicit = (
            *(["timeout"] if timeout is not _DEFAULT_TIMEOUT else []),
            *(outcome for outcome, ending in endings.items() if ending is not _DEFAULT_ENDING),
        )
        setattr(function, _MARK, declared)
        return function

    return declare if function is None else declare(function)


def query(function: F, /) -> F:
    """Declare a plain method that reads the last committed scratchpad, and is answered at once.

    Call it with `ref.ask`. A query does not wait for the running turn or for earlier messages. If
    it raises an error, the asker gets that error, and the actor does not crash. If the scratchpad
    is large, a query may wait while the commit of a finished handler is being copied.

    Args:
        function: The method. Its changes to the scratchpad are discarded.

    Returns:
        The method itself.

    Raises:
        TypeError: The method is async.
    """
    name = _name_of(function, "@query")
    if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} is async: write a plain `def`, or use @handler if it must await")
    setattr(function, _MARK, Handler(function, "query"))
    return function


def async_query(function: F, /) -> F:
    """Declare a query that may wait. It takes no turn, and sees the actor as it is at the moment.

    A request from another node may be delivered twice, so any effect must be safe to repeat.
    """
    setattr(function, _MARK, Handler(function, "query"))
    return function


def may_be_hidden(function: F, /) -> F:
    """Mark a new handler of a released class, whose subclasses may already use its name."""
    getattr(function, _MARK).may_be_hidden = True
    return function


def declaration_of(method: object) -> Handler | None:
    return getattr(method, _MARK, None) if inspect.isfunction(method) else None


def exception_types(option: str, given: Raises) -> tuple[type[Exception], ...]:
    kinds = tuple(given) if isinstance(given, tuple | list) else (given,)
    if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in kinds):
        raise TypeError(f"{option} takes exception classes, not {given!r}")
    return kinds


def _name_of(function: object, decorator: str) -> str:
    if not inspect.isfunction(function):
        raise TypeError(f"{decorator} goes directly on a method, not on {function!r}")
    return function.__qualname__.rpartition("<locals>.")[2]


def handlers_of(cls: type) -> dict[Method, Handler]:
    """Map each declared function, a base class's too, to the method that `cls` runs for it."""
    table: dict[Method, Handler] = {}
    by_method: dict[Method, Handler] = {}
    for base in cls.__mro__:
        for name, function in vars(base).items():
            if (declared := declaration_of(function)) is None:
                continue
            actual = inspect.getattr_static(cls, name)
            if not hasattr(actual, _MARK):
                if declared.may_be_hidden:
                    continue
                raise TypeError(
                    f"{cls.__name__}.{name} replaces a declared method of {base.__name__}:"
                    " decorate it with @handler or @query too"
                )
            if actual not in by_method:
                by_method[actual] = _handler_in_class(cls, name, actual)
            table[function] = found = by_method[actual]
            if name not in (found.name, *found.aliases):
                found.aliases = getattr(actual, _MARK).aliases = (*found.aliases, name)
    return table


def _handler_in_class(cls: type, attribute: str, method: Method) -> Handler:
    """The handler for `method`, under a name that no other handler of the class has."""
    declared: Handler = getattr(method, _MARK)
    # The functions that one factory returns all have the same `__name__`.
    is_named_well = inspect.getattr_static(cls, declared.name, None) is method
    name = declared.name if is_named_well else attribute
    if declared.name == declared.function.__name__ != name:
        # A sender knows only the declaration, so the first class that holds it names that too.
        declared.name = declared.stable_name = name
    # `method` may be another decorator's wrapper around the declared function.
    own = Handler(method, declared.kind, declared.timeout, declared.raises, declared.commits_if)
    own.name, own.stable_name = name, explicit_name(method) or name
    own.raises, own.when = declared.raises, declared.when
    return own


def handlers_named(table: dict[Method, Handler], stable_name: str) -> list[Handler]:
    """The handlers that a saved message with this name may be for.

    There can be several only for a message of format 1, which has its function's `__name__`.
    """
    handlers = list(dict.fromkeys(table.values()))
    return (
        [each for each in handlers if each.stable_name == stable_name]
        or [each for each in handlers if stable_name in each.aliases]
        or [
            each
            for each in handlers
            if stable_name == each.function.__name__ and explicit_name(each.function) is None
        ]
    )


def misuse(cls: type, path: str, method: object, found: Handler | None) -> TypeError:
    """Return an error that says why `method` cannot be sent to this actor in this way."""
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
