"""`run_command`, which runs a program in a process group of its own."""

from __future__ import annotations

import os
import re
import signal
import subprocess
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import anyio
import attrs
from anyio.abc import ByteSendStream, Process
from anyio.lowlevel import checkpoint

from supervisors.utils import check_seconds

from ..base import stored_as
from ..core import current_interceptor
from ..masking import Scrubber
from ..values import Immutable
from .definition import Args, Kwargs, Render, Tool

P = ParamSpec("P")
R = TypeVar("R")

# This lists what is safe, because a list of what is secret could never be complete.
_INHERITED_VARIABLE = re.compile(
    r"PATH|HOME|USER|LOGNAME|SHELL|TMPDIR|TZ|LANG|LANGUAGE|LC_[A-Z]+|VIRTUAL_ENV"
)
_SECRET_VARIABLE = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)$", re.IGNORECASE)
_MIN_SECRET_LENGTH = 8
_SECONDS_TO_CLEAN_UP = 1
_READ_BYTES = 65_536
_MAX_PIPE_BYTES = 1_048_576


@stored_as("CommandResult")
@attrs.frozen
class CommandResult(Immutable):
    """The outcome of a command that has exited.

    Args:
        returncode: The exit status. If a signal ended the command, it is minus the signal's number.
        stdout: The standard output, decoded as UTF-8. Invalid bytes become U+FFFD.
        stderr: The standard error, decoded in the same way.
        truncated: Whether the middle of `stdout` or `stderr` was left out.
    """

    returncode: int
    stdout: str = ""
    stderr: str = ""
    truncated: bool = False


@stored_as("actorkit.tools.CommandTimeout")
class CommandTimeout(TimeoutError):
    """A command passed its timeout, and was ended.

    Args:
        text: The error message.
        stdout: What the command had written to its standard output.
        stderr: What the command had written to its standard error.
    """

    def __init__(self, text: str, stdout: str = "", stderr: str = "") -> None:
        super().__init__(text)
        self.stdout, self.stderr = stdout, stderr


class _CommandTool(Tool[P, R]):
    def _invoke(self, args: Args, kwargs: Kwargs, render: Render | None = None) -> Awaitable[Any]:
        # The trace records the arguments before the body runs, so the body cannot do this.
        env = kwargs.get("env")
        if isinstance(env, Mapping) and (interceptor := current_interceptor()) is not None:
            interceptor.hide(_secrets_in(env))
        return super()._invoke(args, kwargs, render)


def _as_command_tool(function: Callable[P, Awaitable[R]]) -> Tool[P, R]:
    async def always() -> bool:
        return True

    plain: Tool[P, R] = _CommandTool(function, None)
    plain._wants_approval = always
    return plain.options(writes=True, on_unknown="fail")


@_as_command_tool
@stored_as("run_command")
async def run_command(
    command: Sequence[str | Path],
    *,
    cwd: str | Path | None = None,
    env: Mapping[str, str] | None = None,
    input: str | None = None,
    timeout: float | None = 600,
    max_output: int = 1_000_000,
) -> CommandResult:
    """Run a program without a shell, and return its exit status and its output.

    This is not a sandbox: the program can do whatever your user account can do. When the program
    exits or times out, or the call is cancelled, every process in its process group is ended.

    Args:
        command: The program and its arguments, such as `["git", "status"]`.
        cwd: The folder in which the program runs. The default is the current folder.
        env: Environment variables to add. The program inherits only a few that hold no secrets,
            such as `PATH`, `HOME` and `LANG`.
        input: Text for the standard input, which is otherwise empty.
        timeout: The seconds that the program may run, or None for no limit.
        max_output: How many bytes to keep of each of stdout and stderr. The start and the end of
            longer output are kept.

    Returns:
        A `CommandResult`. An exit status other than zero is not an error.

    Raises:
        CommandTimeout: The program passed its timeout. This is a `TimeoutError`.
        OSError: The program could not start, for example because it or `cwd` does not exist.
        OutcomeUnknown: An earlier run of this durable turn was cut off during the command.
        TypeError: An argument has the wrong type, such as one string in place of the list.
        ValueError: The list is empty, or another argument has an invalid value.
        NotImplementedError: The operating system is Windows.
    """
    if os.name != "posix":
        raise NotImplementedError("run_command needs process groups, which Windows does not have")
    _check_command(command)
    if timeout is not None:
        check_seconds("run_command: timeout", timeout)
    if not (isinstance(max_output, int) and max_output >= 0):
        raise ValueError(f"run_command: max_output is a number of bytes, not {max_output!r}")
    if not isinstance(input, str | None):
        raise TypeError(f"run_command: input is text, not {type(input).__name__}")
    added = checked_environment("run_command", env)
    inherited = {name: it for name, it in os.environ.items() if _INHERITED_VARIABLE.fullmatch(name)}
    data = (input or "").encode(errors="replace")

    with closing(_Output(max_output)) as stdout, closing(_Output(max_output)) as stderr:
        start = partial(
            anyio.open_process,
            [os.fspath(part) for part in command],
            stdin=subprocess.PIPE if data else subprocess.DEVNULL,
            stdout=stdout.write_end.fileno(),
            stderr=stderr.write_end.fileno(),
            cwd=cwd,
            env=inherited | added,
            start_new_session=True,
        )
        async with _process_group(start, (stdout, stderr)) as process:
            with anyio.move_on_after(timeout):
                await _wait_for_exit(process, data, (stdout, stderr))
            returncode = process.returncode
        await checkpoint()  # The caller may have been cancelled while the group was being ended.
        mask = Scrubber(tuple(_secrets_in(added))).mask
        texts = mask(stdout.final_text()), mask(stderr.final_text())
    if returncode is None:
        # The arguments and the output may hold secrets, so the message names only the program.
        text = f"the command {Path(command[0]).name} passed its timeout of {timeout:g} s"
        raise CommandTimeout(text, *texts)
    return CommandResult(returncode, *texts, truncated=bool(stdout.dropped or stderr.dropped))


def _check_command(command: Sequence[str | Path]) -> None:
    if isinstance(command, str | bytes) or not isinstance(command, Sequence):
        raise TypeError(
            'run_command takes a list, such as ["git", "status"], and uses no shell.'
            ' For a shell, write ["sh", "-c", text]'
        )
    if not command:
        raise ValueError("run_command: the list is empty, but its first item must name a program")
    for part in command:
        if not isinstance(part, str | os.PathLike):
            raise TypeError(f"run_command: each item is text or a path, not {type(part).__name__}")


def checked_environment(owner: str, env: Mapping[str, str] | None) -> dict[str, str]:
    if not isinstance(env, Mapping | None):
        raise TypeError(f"{owner}: env is a dict of names and values, not {type(env).__name__}")
    for name, value in (env or {}).items():
        if not (isinstance(name, str) and isinstance(value, str)):
            raise TypeError(f"{owner}: the name and the value of the variable {name!r} are text")
    return dict(env or {})


def _secrets_in(env: Mapping[str, object]) -> list[str]:
    values = (value for name, value in env.items() if _SECRET_VARIABLE.search(str(name)))
    return [it for it in values if isinstance(it, str) and len(it) >= _MIN_SECRET_LENGTH]


class _Output:
    """A pipe, and the first and last bytes that were read from it.

    Unlike one of anyio's streams, it can be emptied without waiting for every writer to close it.
    """

    def __init__(self, limit: int) -> None:
        self._read_end, write_end = os.pipe()
        os.set_blocking(self._read_end, False)
        self.write_end = open(write_end, "wb", buffering=0)  # noqa: SIM115
        self._limit, self._kept = limit, bytearray()
        self.dropped = 0

    async def read_until_closed(self) -> None:
        while True:
            await anyio.wait_readable(self._read_end)
            with suppress(BlockingIOError):
                if not self._read(_READ_BYTES):
                    return

    def final_text(self) -> str:
        with suppress(BlockingIOError):
            self._read(_MAX_PIPE_BYTES)
        if not self.dropped:
            return self._kept.decode(errors="replace")
        middle, gap = self._limit // 2, f"\n[{self.dropped:,} bytes are left out.]\n".encode()
        return (self._kept[:middle] + gap + self._kept[middle:]).decode(errors="replace")

    def close(self) -> None:
        self.write_end.close()
        os.close(self._read_end)

    def _read(self, size: int) -> int:
        self._kept += (data := os.read(self._read_end, size))
        if (excess := len(self._kept) - self._limit) > 0:
            del self._kept[self._limit // 2 : self._limit // 2 + excess]
            self.dropped += excess
        return len(data)


@asynccontextmanager
async def _process_group(
    start: Callable[[], Awaitable[Process]], outputs: Sequence[_Output]
) -> AsyncIterator[Process]:
    outcome: Process | Exception | None = None

    async def start_shielded() -> None:
        nonlocal outcome
        with anyio.CancelScope(shield=True):
            try:
                outcome = await start()
            except Exception as error:  # The task group would wrap it in an ExceptionGroup.
                outcome = error
            for output in outputs:
                output.write_end.close()

    await checkpoint()
    try:
        # A cancellation during the start would end only the first process, and not its group. The
        # start has its own task, because asyncio's `Task.cancel` ignores a shield.
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(start_shielded)
        assert outcome is not None
        if isinstance(outcome, Exception):
            raise outcome
        yield outcome
    finally:
        if isinstance(outcome, Process):
            await _end_group(outcome, outputs)


async def _wait_for_exit(process: Process, data: bytes, outputs: Sequence[_Output]) -> None:
    async with anyio.create_task_group() as tasks:
        for output in outputs:
            tasks.start_soon(output.read_until_closed)
        if process.stdin is not None:
            tasks.start_soon(_send_input, process.stdin, data)
        await process.wait()
        tasks.cancel_scope.cancel()  # A process that it left behind may keep the pipes open.


async def _send_input(stdin: ByteSendStream, data: bytes) -> None:
    # A program is free to exit without reading its input.
    with suppress(anyio.BrokenResourceError, anyio.ClosedResourceError, ConnectionError):
        await stdin.send(data)
        await stdin.aclose()


async def _end_group(process: Process, outputs: Sequence[_Output]) -> None:
    """Send SIGTERM first, so that a program such as git can remove its lock files."""
    with anyio.CancelScope(shield=True):
        try:
            _signal_group(process, signal.SIGTERM)
            with anyio.move_on_after(_SECONDS_TO_CLEAN_UP):
                async with anyio.create_task_group() as tasks:
                    for output in outputs:
                        tasks.start_soon(output.read_until_closed)
                    await process.wait()
        finally:
            _signal_group(process, signal.SIGKILL)
            await process.aclose()


def _signal_group(process: Process, number: signal.Signals) -> None:
    # macOS raises PermissionError for a group whose processes have all exited.
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, number)
