"""Locks on a SQLite store's files that other code in the process cannot release by accident.

SQLite's own POSIX locks are dropped when the process closes *any* descriptor of the file. That
happens, for example, when a tool reads every file in the working folder.
"""

from __future__ import annotations

import os
import struct
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

# From SQLite's file format: the start and length of the bytes that each open connection locks.
_SHARED_BYTES = (0x40000002, 510)
_IN_USE_BYTE = (128, 1)

_open_descriptors: set[int] = set()


@contextmanager
def _descriptor(path: Path, flags: int) -> Iterator[int]:
    _open_descriptors.add(descriptor := os.open(path, flags, 0o666))
    try:
        yield descriptor
    finally:
        if descriptor in _open_descriptors:
            _open_descriptors.remove(descriptor)
            os.close(descriptor)


def _close_after_fork() -> None:
    """Otherwise a forked worker would keep the lock after its parent was killed."""
    while _open_descriptors:
        os.close(_open_descriptors.pop())


@contextmanager
def try_exclusive_lock(path: Path) -> Iterator[bool]:
    """Lock the file without waiting. Yields False if the file is already locked."""
    with _descriptor(path, os.O_RDWR | os.O_CREAT) as descriptor:
        is_acquired = False
        with suppress(BlockingIOError, PermissionError):
            _lock(descriptor)
            is_acquired = True
        yield is_acquired


@contextmanager
def protect_wal(database: Path) -> Iterator[None]:
    """Keep a closing reader from deleting the write-ahead log, as the last connection does."""
    with ExitStack() as stack:
        if sys.platform == "linux":
            for path, span in ((database, _SHARED_BYTES), (f"{database}-shm", _IN_USE_BYTE)):
                request = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, *span, 0)
                descriptor = stack.enter_context(_descriptor(Path(path), os.O_RDONLY))
                with suppress(OSError):  # Not every file system supports these locks.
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

    os.register_at_fork(after_in_child=_close_after_fork)
