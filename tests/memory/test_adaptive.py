"""Tools that learn from their failures."""

from collections import Counter
from contextlib import asynccontextmanager

import anyio
import pytest

from actorkit import MemoryStore, Retry, open_system, tool
from actorkit.agents import Agent
from actorkit.memory import Adaptive, failure_patterns, why
from actorkit.trace import replay
from agent_kit import by_step, call, collector, results, running
from cast import outcome
from stored import Clerk, approval, deploy
from traced import newest

pytestmark = pytest.mark.anyio

made = Counter()


@tool(timeout=1)
async def slow(seconds: float) -> str:
    await anyio.sleep(seconds)
    return "done"


@tool
async def down(number: int) -> str:
    made["down"] += 1
    raise ConnectionError(f"no route to host {number}")


@tool
async def up(number: int) -> str:
    return "up"


@tool
async def every_other(number: int) -> str:
    made[number] += 1
    if made[number] == 1:
        raise ConnectionError("reset")
    return "done"


@tool
async def picky(number: int) -> str:
    made["picky"] += 1
    if number % 2:
        raise ValueError(f"{number} is odd")
    return "done"


@asynccontextmanager
async def watching(store=None):
    made.clear()
    events, sink = collector()
    async with open_system(store=store, sinks=[sink]):
        yield (news := [])
    news += [
        f"{it.outcome} {it.detail.partition(';')[0]}" for it in events if it.kind == "adaptation"
    ]


async def failures(adaptive, arguments):
    return sum([isinstance(await outcome(adaptive(each)), Exception) for each in arguments])


async def test_a_timeout_grows_to_its_bound_and_the_next_process_knows():
    async with watching(store := MemoryStore()) as news:
        assert await failures(Adaptive(slow, timeout=5), [2] * 30) == 3
    assert news == ["applied timeout", "kept timeout"]
    async with watching(store):
        assert await failures(Adaptive(slow, timeout=5), [2, 4, 6]) == 1
        assert await failures(Adaptive(slow, timeout=3), [4]) == 1
        assert await failures(Adaptive(slow), [2]) == 1
    pattern = (await failure_patterns(store))[0]
    assert (pattern.count, pattern.kind, pattern.remedies) == (6, "timeout", {"timeout": (1, 1)})
    assert (
        "timeout has helped 1 of 1"
        in (await why(store, (await newest(store, "run")).id)).remedies[0]
    )


async def test_a_change_that_does_not_help_is_undone_and_rests():
    adaptive = Adaptive(slow, timeout=5, attempts=2)
    async with watching(store := MemoryStore()) as news:
        await failures(adaptive, [100] * 60)
        began = anyio.current_time()
        await failures(adaptive, [100])
        assert anyio.current_time() - began == pytest.approx(1)
    assert news == ["applied timeout", "undone timeout", "applied retry", "undone retry"]
    assert (await failure_patterns(store))[0].remedies == {"timeout": (1, 0), "retry": (1, 0)}


async def test_a_change_that_stops_helping_is_undone():
    async with watching() as news:
        await failures(Adaptive(slow, timeout=5), [2] * 30 + [100] * 12)
    assert news == ["applied timeout", "kept timeout", "undone timeout"]


async def test_alternatives_are_tried_in_order_and_reordered():
    async with watching() as news:
        assert await failures(Adaptive(down, up), range(30)) == 0
    assert (made["down"], news) == (3, ["applied reorder to up", "kept reorder to up"])


async def test_a_retry_stays_within_its_attempts():
    async with watching() as news:
        assert await failures(Adaptive(every_other, attempts=2), range(30)) == 3
        await failures(Adaptive(down, attempts=4), range(4))
    assert (made["down"], news[:2]) == (3 + 4, ["applied retry", "kept retry"])


async def test_validation_comes_first_once_input_keeps_failing():
    def validate(number):
        if number % 2:
            raise ValueError("refused")

    async with watching() as news:
        assert await failures(Adaptive(picky, validate=validate), range(50)) == 25
    assert (made["picky"], news) == (25 + 3, ["applied validate", "kept validate"])


async def test_approval_is_asked_once_calls_keep_failing():
    async def approve(number):
        return number % 2 == 0

    async with watching():
        await failures(adaptive := Adaptive(picky, approval=approve), range(6))
        with pytest.raises(PermissionError, match="not approved"):
            await adaptive(7)
        assert await adaptive(8) == "done"


async def test_an_agent_learns_to_ask_for_approval():
    script = by_step(call("picky", number=1), "ok")
    async with running(script, tools=[Adaptive(picky, approval=True)]) as (ann, model):
        for _ in range(3):
            await ann.ask(Agent.run, "go")
        await ann.tell(Agent.run, "go")
        await anyio.sleep(1)
        [waiting] = await ann.ask(Agent.approvals)
        await ann.signal(Agent.approval, False, id=waiting.id)
        await anyio.sleep(1)
    assert results(model.requests[-1].messages)[-1] == "Not run: approval was denied."


async def test_nothing_changes_without_a_bound_or_a_system():
    async with watching() as news:
        assert await failures(Adaptive(down), range(30)) == 30
    assert (news, await Adaptive(down, up)(1)) == ([], "up")
    with pytest.raises(TypeError, match="@tool"):
        Adaptive(len)


async def test_a_turn_that_runs_again_makes_the_same_calls_and_counts_them_once():
    async def script(self):
        found = [await Adaptive(down, up)(number) for number in range(5)]
        await self.wait_for(approval)
        return found

    made.clear()
    async with deploy(store := MemoryStore(), script) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
    async with deploy(store, script) as (_, ref):
        await ref.signal(approval, True)
        await anyio.sleep(1)
        assert await ref.ask(Clerk.seen) == [["up"] * 5]
    assert made["down"] == (await failure_patterns(store))[0].count == 3
    replayed = await replay(await newest(store, "recording"), {"clerk": lambda: Clerk(script)})
    assert (replayed.difference, replayed.result()) == (None, ["up"] * 5)


async def test_a_validator_that_refuses_good_calls_is_undone():
    def validate(number):
        raise ValueError("refused")

    async with watching() as news:
        assert await failures(Adaptive(picky, validate=validate), [1] * 3 + [2] * 40) == 3 + 20
    assert news == ["applied validate", "undone validate"]


async def test_a_write_that_timed_out_is_not_made_again_elsewhere():
    with pytest.raises(TimeoutError):
        await Adaptive(slow.options(writes=True), up)(5)


async def test_a_tools_own_attempts_are_not_lent_to_another_failure():
    async with watching():
        await failures(
            Adaptive(down.options(retry=Retry(on="rate_limit", attempts=8)), attempts=2), range(6)
        )
    assert made["down"] == 6
