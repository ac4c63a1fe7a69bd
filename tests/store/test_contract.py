import pytest

from actorkit import MemoryStore, SQLiteStore
from store_contract import *  # noqa: F403


@pytest.fixture(params=["memory", "sqlite"])
def store(request, tmp_path):
    return MemoryStore() if request.param == "memory" else SQLiteStore(tmp_path / "agents.db")
