"""Turns that a release left unfinished in PostgreSQL go on, and repeat nothing."""

import pytest

from cut_off_turns import EXPECTED, FIXTURES, resume

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.mark.parametrize("scenario", EXPECTED, ids=lambda it: it.__name__)
@pytest.mark.parametrize("format", [1, 2])
async def test_it_resumes_with_nothing_repeated(postgres, url, scenario, format):
    postgres.sql(url, (FIXTURES / f"cut-off-{format}.sql").read_text())
    assert await resume(url, scenario) == EXPECTED[scenario]
