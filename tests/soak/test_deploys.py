"""Generated programs through kills and deploys. `make soak` runs 20,000 schedules and 300 kills."""

import json
import os
import subprocess
import sys
from collections import Counter
from functools import partial

import pytest

import deploy_worlds
from actorkit.testing import explore

KILLS = int(os.environ.get("KILLS", "8"))


@pytest.mark.slow
def test_simulated_kills():
    totals = Counter()
    found = explore(partial(deploy_worlds.simulated, totals), runs=60, jumps=0)
    print(found, dict(totals))
    assert all(totals[name] for name in ("tasks", "agent", "team", "interrupted", "cut off"))
    assert totals["kills in mid-turn"] > found.runs / 2


@pytest.mark.slow
def test_real_kills(tmp_path):
    command = [sys.executable, deploy_worlds.__file__, tmp_path, str(KILLS)]
    totals = json.loads(subprocess.check_output(command))
    print(totals)
    assert totals["kills in mid-turn"] >= KILLS


@pytest.mark.parametrize(
    ("lines", "finding"),
    [
        ("begin a.x k; got b.x#0 a.x k 1", "another call's result"),
        ("begin a.x k; got a.x#0 a.x k 1; begin a.x k", "repeats a finished call"),
        ("begin a.charge k; begin a.charge k", "pays twice"),
        ("interrupted; begin a.x k", "after the interruption"),
        ("got a.x#0 a.x k 1; got a.x#0 a.x l 2", "has changed"),
    ],
)
def test_the_check_of_the_ledger_finds_each_fault(lines, finding):
    with pytest.raises(AssertionError, match=finding):
        deploy_worlds.check([*lines.split("; "), "done"])
