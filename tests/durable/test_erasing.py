"""Erasing in virtual time. The same tests run on SQLite and on PostgreSQL."""

import pytest

from actorkit import MemoryStore
from erasing_contract import *  # noqa: F403

pytestmark = pytest.mark.anyio


@pytest.fixture
def store():
    return MemoryStore()


@pytest.fixture
def contents(store):
    return lambda: repr([store._tables._records, store._tables._requests]).encode()
