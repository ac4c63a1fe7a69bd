"""The bank under `kill -9`, real and simulated. `make soak` makes 200 real kills."""

import os
import random
import subprocess
import sys
import time
from functools import partial

import anyio
import pytest

import bank
from actorkit.testing import explore

pytestmark = pytest.mark.slow

KILLS = int(os.environ.get("KILLS", "6"))


def test_real_kills_at_random_moments(tmp_path):
    dice, store, trail = random.Random(0), tmp_path / "bank.db", tmp_path / "trail"
    first = 0
    for kill in range(KILLS):
        command = [bank.__file__, store, trail, str(first), ("asyncio", "trio")[kill % 2]]
        with subprocess.Popen([sys.executable, *command], stdout=subprocess.PIPE) as program:
            assert program.stdout.readline() == b"starting\n"
            time.sleep(dice.uniform(0, 0.5))
            assert program.poll() is None
            program.kill()
        accepted = [line[9:] for line in trail.read_text().splitlines() if line[0] == "a"]
        first = max(0, max(map(int, accepted), default=0) - 8)  # Some are ordered again.
    with trail.open("a", buffering=1) as file:
        read = lambda: trail.read_text().splitlines()  # noqa: E731
        transfers = anyio.run(bank.check, store, read, partial(print, file=file))
    assert transfers > KILLS
    print(f"{KILLS} kills, {transfers:,} transfers")


@pytest.mark.parametrize("backend", ["trio", "asyncio"])
def test_a_simulated_kill_at_every_point(backend):
    found = explore(partial(bank.killed_anywhere, numbers=(1, 5)), runs=250, backend=backend)
    assert (found.points_missed, found.points > 100) == (0, True)
    print(found)
