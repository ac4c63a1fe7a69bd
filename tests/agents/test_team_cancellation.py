"""What a cancelled call of a team leaves behind, wherever it is cancelled."""

from functools import partial

import anyio
import pytest

from actorkit import open_system
from actorkit.agents import Agent, ScriptedModel, Team, Worker, chain
from actorkit.testing import explore
from agent_kit import by_step, call, is_paired

pytestmark = pytest.mark.slow
plain_and_durable = pytest.mark.parametrize("durable", [False, True])


@pytest.fixture(params=["trio", "asyncio"])
def sweep(request):
    def sweep(scenario):
        assert explore(scenario, backend=request.param, runs=50, jumps=0, strict=True).points > 0

    return sweep


def team_with(model, *tools):
    class Desk(Team):
        members = (Worker(partial(Agent, model, tools=tools), name="help"),)

        def route(self, prompt):
            return "help"

    return Desk


@plain_and_durable
@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_cancelled_run_is_interrupted_unless_the_team_is_durable(sweep, durable, is_streamed):
    async def scenario(sim):
        async def dig() -> str:
            began.append(True)
            await anyio.sleep(5)
            ended.append(anyio.current_time())
            return "gold"

        began, ended = [], []
        desk = team_with(model := ScriptedModel(by_step(call("dig"), "done")), dig)
        async with open_system(store=sim.store if durable else None, trace=None) as system:
            team = await system.spawn(desk, name="desk", durable=durable)
            with sim.cancel_anywhere():
                if is_streamed:
                    async with team.stream(Team.run_stream, "go") as updates:
                        async for _ in updates:
                            pass
                else:
                    await team.ask(Team.run, "go")
            left = anyio.current_time()
            await anyio.sleep(20)
            assert len(ended) == len(began) if durable else all(it <= left for it in ended)
            was_begun = bool(began)
            assert (await team.ask(Team.run, "again")).output == "done"
            assert is_paired(messages := model.requests[-1].messages)
            assert not was_begun or "'go'" in str(messages)

    sweep(scenario)


@plain_and_durable
def test_a_cancelled_reset_can_be_sent_again(sweep, durable):
    async def scenario(sim):
        model = ScriptedModel(lambda request: "done")
        async with open_system(store=sim.store if durable else None, trace=None) as system:
            team = await system.spawn(team_with(model), name="desk", durable=durable)
            await team.ask(Team.run, "secret")
            with sim.cancel_anywhere() as scope:
                await team.ask(Team.reset)
            await anyio.sleep(1)
            if scope.cancel_called:
                await team.ask(Team.reset)
            await team.ask(Team.run, "new")
            assert "secret" not in str(model.requests[-1].messages)

    sweep(scenario)


def test_a_cancelled_chain_stops_its_agent(sweep):
    async def scenario(sim):
        model = ScriptedModel(lambda request: "notes", seconds=1)
        async with open_system() as system:
            with sim.cancel_anywhere():
                await chain(system, partial(Agent, model), "word " * 30, "Why?", piece_tokens=25)
            await anyio.sleep(0.1)
            assert [it.path for it in system.tree().walk() if it.kind == "actor"] == []

    sweep(scenario)
