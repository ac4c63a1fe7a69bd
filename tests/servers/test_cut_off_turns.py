"""Turns that the first release left unfinished in PostgreSQL go on, and repeat nothing."""

import pytest

from cut_off_turns import EXPECTED, FIXTURES, resume

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.mark.parametrize("scenario", EXPECTED, ids=lambda it: it.__name__)
async def test_it_resumes_with_nothing_repeated(postgres, url, scenario):
    postgres.sql(url, (FIXTURES / "cut-off-1.sql").read_text())
    assert await resume(url, scenario) == EXPECTED[scenario]
