"""Tools with which a model uses the files in one folder.

The docstrings of the tool methods are sent to the model.
"""

from __future__ import annotations

import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from hashlib import blake2b
from pathlib import Path
from typing import Any

import attrs

from ...base import OutcomeUnknown, stored_as
from ...tools import tool
from ..base_agent import BaseAgent
from ..current import current_family_member
from ..errors import ToolError
from ..run_state import PendingCall
from .actions import Action, Toolset, builtin_action, check_tool_name
from .command_tool import WorkspaceCommand
from .folder import RESULTS, Folder
from .patterns import import_re2


class Workspace(Toolset):
    r"""Tools to list, search, read and write the files below one folder, and no other files.

    An agent saves its large tool results in `results/` in its first writable workspace, and keeps
    the last 1,000. In a writable workspace, each member of a family gets its own subfolder, which
    starts empty. The member's commands run there, and a worker with a workspace on the same folder
    shares that subfolder.

    `commands=True` is not a sandbox. A command starts in the folder, but it can do whatever your
    user account can do, also outside the folder.

    Args:
        folder: The root of the workspace.
        read_only: If true, the model gets no tool for writing.
        name: The suffix of the tools' names, as in `read_files`.
        edit: If true, the model gets `edit_files`, which replaces exact text in a file.
        regex: If true, `grep_files` takes a regular expression. This needs the extra `regex`.
        hidden: If true, the tools reach files and folders whose names begin with a dot.
        skip: Patterns for names that lists and searches skip, such as `"node_modules"` or
            `"*.pyc"`. They always skip `.git`, `.hg`, `.jj`, `.svn`, `.venv`, `.tox`, `.nox`,
            `.cache` and `.*_cache`. `.gitignore` is not read. The model can still list, search or
            read a skipped folder by giving its path.
        commands: If true, the model gets `run_command`. If the workspace has another `name`, the
            tool is `run_command_<name>`.
        approval: Whether each command waits for approval, or a function that takes the command as a
            list and returns whether that command needs approval. A command is denied if nobody
            decides within a week. Only a spawned agent can wait for approval.
        command_timeout: The seconds that a command may run.
        env: Environment variables for commands, which inherit only a few, such as `PATH`.

    Raises:
        NotADirectoryError: `folder` is a file, or a read-only workspace's folder does not exist.
        ValueError: Providers would not accept the tools' names, `read_only` is combined with `edit`
            or `commands`, or `command_timeout` is invalid.
        TypeError: `skip`, `approval` or `env` has the wrong type.
        ImportError: `regex` is true, and its extra is not installed.

    **Files.** No path or link leads outside the folder, and lists and searches skip links. Files
    are UTF-8 text, and a search names the files that are not. A file that is written or edited
    holds at most 16 MB. The file tools never write in `.git`, `.hg`, `.jj` or `.svn`, because a
    hook that was written there would run without approval.

    **Edits.** `edit_files(path, old, new, replace_all=False)` replaces `old` with `new`. The text
    must match exactly, and it must occur once unless `replace_all` is true. Otherwise the file is
    not changed, and the error gives the lines of the matches, or quotes text that differs only in
    white space. An edit keeps the file's byte order mark, permissions and line ends. In a file with
    CRLF line ends, the new lines get CRLF too.

    The calls of one reply run at the same time. Several edits of one file are all made, but in no
    fixed order, and a command in the same reply may start before them.

    **Regular expressions.** With `regex=True`, the search tool is
    `grep_files(pattern, path="", glob="", ignore_case=False)`. It uses Google's RE2, which matches
    in linear time, so a pattern such as `(a+)+$` cannot hang your program.

    - RE2 has no lookaround and no backreferences. Its `\w`, `\d` and `\b` know only ASCII, and
      `\pL` matches a letter of any script.
    - A pattern matches within one line. In a line of more than 32,000 bytes, a match of more than
      2,000 bytes may be missed.
    - A search stops after 20 seconds, and tells the model that its results are incomplete.

    **Commands.** A command runs through `actorkit.run_command`, so there is no shell unless the
    model names one. A timeout or a cancellation ends the command's whole process group. An exit
    status other than zero is an ordinary result, and so is a timeout. Long output keeps its start
    and its end, where a test runner prints its summary.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        read_only: bool = False,
        name: str = "files",
        edit: bool = False,
        regex: bool = False,
        hidden: bool = False,
        skip: Iterable[str] = (),
        commands: bool = False,
        approval: bool | Callable[[list[str]], bool] = True,
        command_timeout: float = 120,
        env: Mapping[str, str] | None = None,
    ) -> None:
        check_tool_name(f"write_{name}")
        self._folder, self.read_only, self._name = Path(folder).absolute(), read_only, name
        if not self._folder.is_dir() and (read_only or self._folder.exists()):
            raise NotADirectoryError(f"{os.fspath(folder)} is not a folder")
        if read_only and (edit or commands):
            raise ValueError("a read-only workspace cannot have edit=True or commands=True")
        self.__can_edit, self.__has_regex = edit, regex
        self.__hidden, self.__skip = hidden, tuple(skip)
        if isinstance(skip, str) or not all(isinstance(each, str) for each in self.__skip):
            raise TypeError(f'Workspace: skip is a list such as ["build"], not {skip!r}')
        if regex:
            import_re2()
        self.__commands: WorkspaceCommand | None = None
        if commands:
            tool_name = "run_command" if name == "files" else f"run_command_{name}"
            self.__commands = WorkspaceCommand(
                tool_name, self.__root, approval, command_timeout, env
            )

    def _actions(self, agent: BaseAgent) -> Iterable[Action]:
        verbs: dict[str, Callable[..., Awaitable[str]]] = {
            "list": self._list,
            "grep": self.__grep_regex if self.__has_regex else self._grep,
            "read": self._read,
        }
        if not self.read_only:
            verbs["write"] = self._write
        if self.__can_edit:
            verbs["edit"] = self.__edit
        for verb, method in verbs.items():
            action = builtin_action(method, "pager", name=f"{verb}_{self._name}")
            yield attrs.evolve(action, writes=verb in ("write", "edit"))
        if self.__commands is not None:
            yield self.__commands.action()

    async def _list(self, call: PendingCall, folder: str = "", start: int = 1) -> str:
        """List files."""
        return await self.__access_folder("list", folder, start, call.token_limit)

    async def _grep(self, call: PendingCall, text: str, path: str = "") -> str:
        """Find lines that hold plain text, in any case. | separates alternatives."""
        return await self.__access_folder("grep", text, path, call.token_limit)

    async def __grep_regex(
        self,
        call: PendingCall,
        pattern: str,
        path: str = "",
        glob: str = "",
        ignore_case: bool = False,
    ) -> str:
        """Find lines that match a regular expression, without lookaround or backreferences.

        Args:
            glob: Search only files with such a name, as in *.py.
        """
        arguments = pattern, path, glob, ignore_case, call.token_limit
        return await self.__access_folder("grep_regex", *arguments)

    async def _read(
        self, call: PendingCall, path: str, start: int = 1, lines: int = 200, column: int = 1
    ) -> str:
        """Read lines of a file."""
        return await self.__access_folder("read", path, start, lines, column, call.token_limit)

    async def _write(self, call: PendingCall, path: str, text: str, append: bool = False) -> str:
        """Write a file."""
        return await self.__access_folder("write", path, text, append)

    async def __edit(
        self, call: PendingCall, path: str, old: str, new: str, replace_all: bool = False
    ) -> str:
        """Replace text in a file.

        Args:
            old: The exact text, with its indentation and without line numbers. It must occur
                once, unless replace_all is true.
        """
        try:
            return await self.__access_folder("edit", path, old, new, replace_all)
        except OutcomeUnknown:
            raise ToolError(
                "A restart cut this edit off. Read the file to see whether the edit was made."
            ) from None

    async def _actorkit_save_result(self, text: str) -> str:
        """Save a large result as a file, and return text that tells the model how to read it."""
        path = f"{RESULTS}/result-{_digest(text)}.txt"
        await self.__access_folder("keep_result", path, text)
        return f"read_{self._name} and grep_{self._name} find it in {path}"

    async def __access_folder(self, verb: str, *arguments: str | int) -> str:
        must_not_repeat = verb == "edit" or (verb == "write" and arguments[-1])
        access = _access.options(
            writes=verb in ("write", "edit"), on_unknown="fail" if must_not_repeat else "retry"
        )
        access.__name__ = f"{verb}_{self._name}"
        folder = Folder(self.__root(), self.__hidden, self.__skip)
        return await access(_Root(folder, self._name), verb, arguments)

    def __root(self) -> Path:
        member = None if self.read_only else current_family_member()
        return self._folder if member is None else self._folder / _digest(member)


@stored_as("_Root")
class _Root:
    """A workspace's folder. The journal identifies it by name, so the folder may be moved."""

    def __init__(self, folder: Folder, name: str) -> None:
        self.folder, self._name = folder, name

    def _actorkit_identity(self) -> str:
        return self._name


@tool
@stored_as("_access")
def _access(root: _Root, verb: str, arguments: tuple[Any, ...]) -> str:
    try:
        return getattr(root.folder, verb)(*arguments) or ""
    except OSError as error:  # The full message would show the model where the folder is.
        raise ToolError(f"{type(error).__name__}: {error.strerror}") from error


def _digest(text: str) -> str:
    return blake2b(text.encode(), digest_size=8).hexdigest()
