"""Turns that the first release left unfinished go on, and repeat nothing."""

import shutil

import pytest

from cut_off_turns import EXPECTED, FIXTURES, resume

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture
def store(tmp_path):
    return shutil.copy(FIXTURES / "cut-off-1.db", tmp_path)


@pytest.mark.parametrize("scenario", EXPECTED, ids=lambda it: it.__name__)
async def test_it_resumes_with_nothing_repeated(store, scenario):
    assert await resume(store, scenario) == EXPECTED[scenario]
