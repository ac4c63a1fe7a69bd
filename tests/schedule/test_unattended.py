"""`pytest tests/schedule/test_unattended.py -rP` prints the figures."""

import pytest

from unattended_worlds import crowd, month

pytestmark = pytest.mark.slow


def test_a_month_against_a_hostile_api():
    ours, plain = month("actorkit"), month("plain loop")
    print(*(f"{name:32}{ours[name]:>8,}{plain[name]:>8,}" for name in ours), sep="\n")
    assert ours["with exactly one final receipt"] == ours["slots"] == 720
    for harm in ("false done", "over the limit", "in a suspension"):
        assert (ours[harm], plain[harm] > 0) == (0, True)
    assert (ours["posted twice"], ours["kills"] > 50) == (0, True)


@pytest.mark.anyio
async def test_a_crowd_makes_one_fetch_a_period_and_stagger_flattens_its_peak():
    together, staggered = await crowd(1200, stagger=0), await crowd(1200, stagger=120)
    print(together, staggered)
    assert together["fetches a period"] == staggered["fetches a period"] == 1
    assert together["peak a second"] >= 20 * staggered["peak a second"]
