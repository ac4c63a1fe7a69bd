"""Locks that last until their process ends, whatever else it does with the files.

SQLite's own POSIX locks are dropped when the process closes *any* descriptor of the file, as a
tool that reads the working folder will.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# From SQLite's file format: the bytes that each connection locks to say that it is there.
_SHARED_BYTES = (0x40000002, 510)
_IN_USE_BYTE = (128, 1)

_held: set[int] = set()


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    _held.add(descriptor := os.open(path, flags, 0o666))
    try:
        yield descriptor
    finally:
        if descriptor in _held:
            _held.remove(descriptor)
            os.close(descriptor)


def _close_in_the_child() -> None:
    """Or a forked worker would keep the lock after its parent was killed."""
    while _held:
        os.close(_held.pop())


@contextmanager
def exclusively(path: Path) -> Iterator[bool]:
    """Gives whether the lock was free."""
    with _descriptor(path, os.O_RDWR | os.O_CREAT) as descriptor:
        is_ours = False
        with suppress(BlockingIOError, PermissionError):
            _lock(descriptor)
            is_ours = True
        yield is_ours


@contextmanager
def keeping_the_log(database: Path) -> Iterator[None]:
    """Or a reader that closes would believe itself the last, and delete the log that we write."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            for path, span in ((database, _SHARED_BYTES), (f"{database}-shm", _IN_USE_BYTE)):
                request = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, *span, 0)
                descriptor = stack.enter_context(_descriptor(Path(path), os.O_RDONLY))
                with suppress(OSError):  # Not every file system has these.
                    fcntl.fcntl(descriptor, fcntl.F_OFD_SETLK, request)
        yield


if sys.platform == "win32":
    import msvcrt

    def _lock(descriptor: int) -> None:
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
else:
    import fcntl

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)

    os.register_at_fork(after_in_child=_close_in_the_child)
