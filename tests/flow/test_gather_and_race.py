from functools import partial

import anyio
import pytest

from actorkit import gather, race
from virtual_time import takes

pytestmark = pytest.mark.anyio


def after(seconds, result, ended=None):
    async def call():
        try:
            await anyio.sleep(seconds)
        finally:
            if ended is not None:
                ended.append(result)
        if isinstance(result, BaseException):
            raise result
        return result

    return call


@pytest.mark.parametrize(("limit", "seconds"), [(None, 3), (2, 3), (1, 6)])
async def test_gather_keeps_the_order_within_its_limit(limit, seconds):
    with takes(seconds):
        assert await gather(after(3, "a"), after(1, "b"), after(2, "c"), limit=limit) == list("abc")


async def test_gather_of_nothing():
    assert await gather() == []


async def test_an_error_cancels_the_rest_and_is_raised_as_itself():
    ended = []
    with takes(1), pytest.raises(KeyError):
        await gather(
            after(9, "slow", ended), after(1, KeyError()), after(0, "late", ended), limit=2
        )
    assert ended == ["slow"]


async def test_of_two_errors_neither_is_lost():
    async def fail_in_clean_up():
        try:
            await anyio.sleep(9)
        finally:
            raise ValueError

    with pytest.RaisesGroup(KeyError, ValueError):
        await gather(fail_in_clean_up, after(1, KeyError()))


@pytest.mark.parametrize("combine", [gather, race])
async def test_a_cancellation_ends_every_branch(combine):
    ended = []
    with takes(1), anyio.move_on_after(1) as scope:
        await combine(after(9, "a", ended), after(9, "b", ended))
    assert scope.cancelled_caught
    assert sorted(ended) == ["a", "b"]


async def test_race_returns_the_first_success_once_the_rest_have_ended():
    ended = []
    with takes(2):
        assert await race(after(1, KeyError()), after(2, None), after(9, "slow", ended)) is None
    assert ended == ["slow"]


async def test_a_race_that_nobody_wins():
    with pytest.RaisesGroup(KeyError, ValueError):
        await race(after(1, KeyError()), after(2, ValueError()))
    with pytest.raises(KeyError):
        await race(after(1, KeyError()))


@pytest.mark.parametrize("combine", [gather, race])
async def test_an_exit_is_not_a_failure_to_pass_over(combine):
    with takes(1), pytest.raises(SystemExit):
        await combine(after(1, SystemExit()), after(2, "b"))


async def test_misuse():
    with pytest.raises(TypeError, match="partial"):
        await gather(anyio.sleep(1))
    with pytest.raises(TypeError, match=r"\*calls"):
        await race([partial(anyio.sleep, 1)])
    with pytest.raises(ValueError, match="limit"):
        await gather(limit=0)
    with pytest.raises(ValueError, match="at least one"):
        await race()
