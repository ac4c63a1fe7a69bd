"""Reads single records for many tasks with one query, as the `Writer` does for their writes."""

from __future__ import annotations

import anyio

from ..base import Future, Loop, StoreError
from .interface import Record, StoreSession
from .writer import as_store_error

# A lookup needs two parameters, and SQLite before 3.32 allows only 999 in a statement.
_MOST_IN_A_QUERY = 499


class _Query:
    def __init__(self) -> None:
        self.found: dict[tuple[str, str], Record | None] = {}
        """The record for each owner and key. It is None until the query has found one."""
        self.error: StoreError | None = None
        self.waiters: list[Future] = []

    def finish(self, error: StoreError | None) -> None:
        self.error = error
        for waiter in self.waiters:
            if not waiter.done():
                waiter.set_result(None)


class Lookups:
    """Looks up records of one kind. The system runs `run` in a task, and ends it with `close`."""

    def __init__(self, loop: Loop, session: StoreSession, kind: str) -> None:
        self._loop, self._session, self._kind = loop, session, kind
        self._waiting: list[_Query] = []
        self._wakeup: Future | None = None
        self._scope = anyio.CancelScope()

    async def get(self, owner: str, key: str) -> Record | None:
        """Return the record, if it exists. The read begins after this call, never before it."""
        if self._scope.cancel_called:
            raise _closed_error()
        if not self._waiting or len(self._waiting[-1].found) >= _MOST_IN_A_QUERY:
            self._waiting.append(_Query())
            if self._wakeup is not None and not self._wakeup.done():
                self._wakeup.set_result(None)
        query = self._waiting[-1]
        query.found[owner, key] = None
        query.waiters.append(waiter := self._loop.create_future())
        await waiter
        if query.error is not None:
            raise type(query.error)(*query.error.args) from query.error.__cause__
        return query.found[owner, key]

    def close(self) -> None:
        self._scope.cancel()

    async def run(self) -> None:
        try:
            with self._scope:
                while True:
                    if self._waiting:
                        await self._answer(self._waiting.pop(0))
                    else:
                        self._wakeup = self._loop.create_future()
                        await self._wakeup
        finally:
            for query in self._waiting:
                query.finish(_closed_error())

    async def _answer(self, query: _Query) -> None:
        error: StoreError | None = _closed_error()
        try:
            for record in await self._session.read_each(self._kind, [*query.found]):
                query.found[record.owner, record.key] = record
            error = None
        except Exception as failure:
            error = as_store_error(failure)
        finally:
            query.finish(error)


def _closed_error() -> StoreError:
    return StoreError("the store has closed with its system")
