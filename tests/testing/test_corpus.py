import inspect
from functools import partial

import pytest

from actorkit.testing import ScheduleFailure, explore
from corpus import PROGRAMS


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_bug_is_found_shrunk_and_replayed(name):
    buggy = partial(PROGRAMS[name], mended=False)
    with pytest.raises(ScheduleFailure) as found:
        explore(buggy, runs=1000)
    assert found.value.switches <= 5
    with pytest.raises(ScheduleFailure) as again:
        explore(buggy, runs=1, seed=found.value.seed)
    assert str(again.value).splitlines()[1:] == str(found.value).splitlines()[1:]


@pytest.mark.parametrize("name", PROGRAMS)
def test_its_twin_raises_no_alarm(name):
    covered = explore(partial(PROGRAMS[name], mended=True), runs=1000)
    assert covered.schedules > 1
    assert (covered.points > 0) == ("_anywhere(" in inspect.getsource(PROGRAMS[name]))
