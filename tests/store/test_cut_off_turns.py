"""Turns that a release left unfinished go on, and repeat nothing."""

import shutil

import pytest

import cut_off_turns
from actorkit.agents import Budget, Offer, Team
from cut_off_turns import EXPECTED, FIXTURES, agent_run, handoff, pay, resume, start_team

pytestmark = [pytest.mark.anyio, pytest.mark.real_time]


@pytest.fixture(params=[1, 2], ids=["format_1", "format_2"])
def store(tmp_path, request):
    return shutil.copy(FIXTURES / f"cut-off-{request.param}.db", tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("scenario", EXPECTED, ids=lambda it: it.__name__)
async def test_it_resumes_with_nothing_repeated(store, scenario):
    assert await resume(store, scenario) == EXPECTED[scenario]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "setting"),
    [(agent_run, "budget"), (agent_run, "worker_budget"), (handoff, "budget")],
)
async def test_the_same_deploy_may_change_a_budget(store, scenario, setting):
    assert await resume(store, scenario, **{setting: Budget(steps=17)}) == EXPECTED[scenario]


async def test_the_same_deploy_may_add_an_approval(store, monkeypatch):
    monkeypatch.setattr(cut_off_turns, "pay", Offer(pay, approval=lambda to: to == "ed"))
    assert await resume(store, handoff) == EXPECTED[handoff]


async def test_an_interruption_reaches_the_member_that_has_the_task(store):
    async def interrupt_and_greet(system):
        team = await start_team(system)
        assert await team.interrupt("1")
        return (await team.ask(Team.run, "Hello")).text

    assert await resume(store, interrupt_and_greet) == ("Hello to you.", ["billing reads Hello"])
