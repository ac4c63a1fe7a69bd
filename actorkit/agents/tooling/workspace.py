"""Tools with which a model uses the files in one folder.

The docstrings of the four tool methods are sent to the model.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...base import stored_as
from ...tools import tool
from ..current import current_family_member
from ..errors import ToolError
from .actions import Action, Toolset, builtin_action, check_tool_name
from .folder import RESULTS, Folder

if TYPE_CHECKING:
    from ..agent import Agent
    from ..loop.calls import PendingCall


class Workspace(Toolset):
    """Tools to list, search, read and write the files below one folder, and no other files.

    An agent saves its large tool results in its first writable workspace. In a writable workspace,
    each member of a family gets its own subfolder.

    Args:
        folder: The root of the workspace.
        read_only: If true, the model gets no tool for writing.
        name: The suffix of the tools' names, as in `read_files`.

    Raises:
        NotADirectoryError: `folder` is a file, or a read-only workspace's folder does not exist.
        ValueError: Providers would not accept the tools' names.
    """

    def __init__(
        self, folder: str | os.PathLike[str], *, read_only: bool = False, name: str = "files"
    ) -> None:
        check_tool_name(f"write_{name}")
        self._folder, self.read_only, self._name = Path(folder).absolute(), read_only, name
        if not self._folder.is_dir() and (read_only or self._folder.exists()):
            raise NotADirectoryError(f"{os.fspath(folder)} is not a folder")

    def _actions(self, agent: Agent[object]) -> Iterable[Action]:
        verbs: list[Callable[..., Awaitable[str]]] = [self._list, self._grep, self._read]
        verbs += [] if self.read_only else [self._write]
        return [
            builtin_action(each, "pager", name=f"{each.__name__[1:]}_{self._name}")
            for each in verbs
        ]

    async def _list(self, call: PendingCall, folder: str = "", start: int = 1) -> str:
        """List files."""
        return await self._access_folder("list", folder, start, call.token_limit)

    async def _grep(self, call: PendingCall, text: str, path: str = "") -> str:
        """Find lines that hold plain text, in any case. | separates alternatives."""
        return await self._access_folder("grep", text, path, call.token_limit)

    async def _read(
        self, call: PendingCall, path: str, start: int = 1, lines: int = 200, column: int = 1
    ) -> str:
        """Read lines of a file."""
        return await self._access_folder("read", path, start, lines, column, call.token_limit)

    async def _write(self, call: PendingCall, path: str, text: str, append: bool = False) -> str:
        """Write a file."""
        return await self._access_folder("write", path, text, append)

    async def _save_result(self, text: str) -> str:
        """Save a large result as a file, and return text that tells the model how to read it."""
        path = f"{RESULTS}/result-{_digest(text)}.txt"
        await self._access_folder("keep_result", path, text)
        return f"read_{self._name} and grep_{self._name} find it in {path}"

    async def _access_folder(self, verb: str, *arguments: str | int) -> str:
        member = None if self.read_only else current_family_member()
        root = self._folder if member is None else self._folder / _digest(member)
        is_append = verb == "write" and arguments[-1]
        access = _access.options(
            writes=verb == "write", on_unknown="fail" if is_append else "retry"
        )
        access.__name__ = f"{verb}_{self._name}"
        return await access(_Root(root, self._name), verb, arguments)


@stored_as("_Root")
class _Root:
    """A workspace's folder. The journal identifies it by name, so the folder may be moved."""

    def __init__(self, path: Path, name: str) -> None:
        self.path, self._name = path, name

    def _actorkit_identity(self) -> str:
        return self._name


@tool
@stored_as("_access")
def _access(root: _Root, verb: str, arguments: tuple[Any, ...]) -> str:
    try:
        return getattr(Folder(root.path), verb)(*arguments) or ""
    except OSError as error:  # The full message would show the model where the folder is.
        raise ToolError(f"{type(error).__name__}: {error.strerror}") from error


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()
