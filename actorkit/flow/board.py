"""A mapping of variables that tasks and threads can share and watch."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import suppress
from string import Template
from typing import Any

import anyio
from anyio.lowlevel import checkpoint

from supervisors.utils import Watchable

from ..base import Loop, current_loop
from ..values import isolate

_MAX_VARIABLES = 10_000


class Board(MutableMapping[str, Any]):
    """A mutable mapping of variables that tasks and threads share, such as an agent's tools.

    Values are copied when they are written and when they are read, so assign a value to change it.
    A write takes effect at once, and a rollback does not undo it. For `compare_and_set` and
    `changed`, a variable that is not set counts as None.

    A write raises `TypeError` if the name is not text, and `ValueError` if the board is full.

    Args:
        **variables: The initial variables. A board holds at most 10,000.
    """

    def __init__(self, /, **variables: object) -> None:
        self._variables: dict[str, object] = {}
        self._changes = Watchable()
        self._loop: Loop | None = None
        self._lock = threading.Lock()  # A tool that runs in a thread may write too.
        self.update(variables)

    def __getitem__(self, name: str) -> Any:
        return isolate(self._variables[name])

    def __setitem__(self, name: str, value: object) -> None:
        self._set_if(name, value, lambda: True)

    def __delitem__(self, name: str) -> None:
        del self._variables[name]
        self._notify()

    def __iter__(self) -> Iterator[str]:
        return iter(list(self._variables))

    def __len__(self) -> int:
        return len(self._variables)

    def __repr__(self) -> str:
        return f"<Board {', '.join(self._variables)}>"

    def compare_and_set(self, name: str, expected: object, value: object) -> bool:
        """Set a variable only if it still has the expected value.

        Use this when there is an `await` between reading a variable and writing it.

        Args:
            name: The variable's name.
            expected: The value that you last read, or None if the variable was not set.
            value: The new value.

        Returns:
            Whether the variable was set.
        """
        return self._set_if(name, value, lambda: bool(self._variables.get(name) == expected))

    async def changed(self, name: str, seen: object) -> Any:
        """Wait until the variable differs from `seen`, and return its value.

        Args:
            name: The variable's name.
            seen: The value that you last read, so that a change just before this call is not
                missed.

        Returns:
            A copy of the value, or None if the variable is not set.

        Cancelling this call ends only the wait.
        """
        self._loop = current_loop()
        await checkpoint()
        while self._variables.get(name) == seen:
            await self._changes.changed()
        return self.get(name)

    def render(self, template: str) -> str:
        """Fill a template with the board's variables.

        The template is filled in one pass, so a `$` inside a variable's text is not expanded.

        Args:
            template: Text in which `$name` or `${name}` stands for a variable, and `$$` for `$`.

        Returns:
            The filled text.

        Raises:
            KeyError: The template names a variable that is not set.
        """
        parsed = Template(template)
        if missing := [name for name in parsed.get_identifiers() if name not in self._variables]:
            raise KeyError(f"the board has no {', '.join(missing)}; write $$ for a dollar sign")
        return parsed.safe_substitute(self._variables)

    def _set_if(self, name: str, value: object, condition: Callable[[], bool]) -> bool:
        if not isinstance(name, str):
            raise TypeError(f"a board's variables are named by text, not by {name!r}")
        with self._lock:
            if not condition():
                return False
            if name not in self._variables and len(self._variables) >= _MAX_VARIABLES:
                raise ValueError(f"a board holds at most {_MAX_VARIABLES:,} variables")
            self._variables[name] = isolate(value)
        self._notify()
        return True

    def _notify(self) -> None:
        if self._loop is None or self._loop.thread is threading.current_thread():
            self._changes.notify()
            return
        with suppress(anyio.RunFinishedError):
            anyio.from_thread.run_sync(self._changes.notify, token=self._loop.token)
