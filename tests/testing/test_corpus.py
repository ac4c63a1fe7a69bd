import inspect
from functools import partial

import pytest

from actorkit.testing import ScheduleFailure, explore
from corpus import PROGRAMS

# These programs stand for I/O with checkpoints, which take a fixed time on asyncio.
pytestmark = pytest.mark.parametrize(
    "options",
    [{"backend": "trio"}, {"backend": "asyncio", "delay_yields": True}],
    ids=["trio", "asyncio"],
)
# These bugs need a woken task to be passed over, which asyncio never does.
ONLY_ON_TRIO = {"crossing_asks", "query_overtakes_a_tell", "ask_that_nobody_answers"}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_the_bug_is_found_shrunk_and_replayed(name, options):
    buggy = partial(PROGRAMS[name], mended=False)
    if options["backend"] == "asyncio" and name in ONLY_ON_TRIO:
        assert explore(buggy, runs=200, **options).runs == 200
        return
    with pytest.raises(ScheduleFailure) as found:
        explore(buggy, runs=1000, **options)
    assert found.value.switches <= 5
    with pytest.raises(ScheduleFailure) as again:
        explore(buggy, runs=1, seed=found.value.seed, **options)
    assert str(again.value).splitlines()[1:] == str(found.value).splitlines()[1:]


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_its_twin_raises_no_alarm(name, options):
    covered = explore(
        partial(PROGRAMS[name], mended=True),
        runs=1000 if options["backend"] == "trio" else 300,
        **options,
    )
    assert covered.schedules > 1 or (options["backend"] == "asyncio" and name in ONLY_ON_TRIO)
    assert (covered.points > 0) == ("_anywhere(" in inspect.getsource(PROGRAMS[name]))
