"""A file of each released format opens whole."""

import json
import re
import shutil
from pathlib import Path

import pytest

import format_1_checks
from actorkit import open_system
from actorkit.cluster import layout as cluster
from actorkit.durable import kinds
from actorkit.trace import layout as trace
from actorkit.trace import open_trace
from stored import sql


def kinds_in(module):
    words = (it for name, it in vars(module).items() if name.isupper() and isinstance(it, str))
    return {it for it in words if it[0].isalpha()}


def test_the_fixtures_hold_every_kind_of_record(tmp_path):
    records = sql(shutil.copy(format_1_checks.FILE, tmp_path), "SELECT * FROM records")
    assert {it[1] for it in records if it[0] == trace.OWNER} == kinds_in(trace)
    dump = format_1_checks.FILE.with_suffix(".sql").read_text()
    held = {it[1] for it in records if it[0] != trace.OWNER}
    held |= set(re.findall(r"records VALUES \('(?!/post)[^']*', '([^']*)'", dump))

    table = (Path(__file__).parents[2] / "docs" / "store.md").read_text().partition("Holds |")[2]
    documented = set(re.findall("`(.+?)`", "".join(re.findall(r"(?m)^\|.*?\|", table))))
    # A large message passes only between running nodes.
    assert held == (documented | kinds_in(kinds) | kinds_in(cluster)) - {cluster.LARGE}
    for record in records:
        json.loads(record[3])


@pytest.mark.anyio
@pytest.mark.real_time
async def test_format_1(tmp_path):
    await format_1_checks.check(shutil.copy(format_1_checks.FILE, tmp_path))


@pytest.mark.anyio
@pytest.mark.real_time
async def test_only_a_system_migrates_format_1_and_it_rewrites_no_record(tmp_path):
    file = shutil.copy(format_1_checks.FILE, tmp_path)
    unfinished = "SELECT * FROM records WHERE kind IN ('step', 'message', 'reply') ORDER BY 1, 2, 3"
    before = sql(file, unfinished)
    async with open_trace(file) as old:
        assert await old.runs()
    assert sql(file, "PRAGMA user_version") == [(1,)]
    async with open_system(store=file):
        pass
    assert (sql(file, "PRAGMA user_version"), sql(file, unfinished)) == ([(2,)], before)
