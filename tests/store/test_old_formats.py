"""A file of each released format opens whole."""

import shutil

import pytest

import format_1_checks
from stored import sql

KINDS = {
    *("system", "checkpoint", "entry", "message", "step", "signal", "reply", "result", "alarm"),
    *("letter", "letter steps", "ledger", "history", "guard", "use", "lease", "fence"),
    *("job", "listed job", "receipt", "failure", "heartbeat", "pattern", "habits"),
    *("note", "vector", "edition", "head", "value", "turn", "session in use"),
}
OF_THE_TRACE = {
    *("roots", "spans", "open", "value", "totals", "failed", "events", "batch", "letter"),
    *("feedback", "waiting", "statistics", "picture"),
}


@pytest.mark.anyio
@pytest.mark.real_time
async def test_format_1(tmp_path):
    path = shutil.copy(format_1_checks.FILE, tmp_path)
    found = sql(path, "SELECT DISTINCT owner = '/trace', kind FROM records")
    assert set(found) == {(0, it) for it in KINDS} | {(1, it) for it in OF_THE_TRACE}
    await format_1_checks.check(path)
