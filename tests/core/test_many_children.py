"""Large backlogs and large numbers of children are handled in slices, and idle actors are cheap."""

import logging
from collections import Counter
from contextlib import asynccontextmanager
from contextvars import ContextVar
from functools import partial
from itertools import pairwise

import anyio
import pytest
from anyio.lowlevel import checkpoint

from actorkit import Actor, ActorCrashed, ActorStopped, Pool, handler, open_system
from supervisors import Backoff, RestartBudget

pytestmark = pytest.mark.anyio

MANY = 600
# trio runs the tasks of a batch in any order, so two slices can fall between a bystander's steps.
MOST_IN_A_STEP = 200


class Worker(Actor):
    def __init__(self, on_made=lambda: None):
        on_made()

    @handler
    async def task_id(self):
        return anyio.get_current_task().id

    @handler
    async def hang(self):
        await anyio.sleep_forever()

    @handler
    async def crash(self):
        raise RuntimeError("crash")


class Bystander:
    """Counts the work that is done between two of its own steps."""

    def __init__(self):
        self.step, self.work = 0, Counter()

    def count(self, *args):
        self.work[self.step] += 1

    @asynccontextmanager
    async def watching(self):
        async def run():
            while True:
                self.step += 1
                await checkpoint()

        self.work.clear()
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(run)
            yield
            tasks.cancel_scope.cancel()

    def check(self, total):
        assert self.work.total() == total
        assert max(self.work.values()) <= MOST_IN_A_STEP


@pytest.fixture
def dead_letter_counter():
    """A bystander that counts the logged dead letters."""
    bystander, logger = Bystander(), logging.getLogger("actorkit")
    logger.addFilter(bystander.count)
    yield bystander
    logger.removeFilter(bystander.count)


@pytest.mark.parametrize("delay", [0, 1000])
@pytest.mark.parametrize("is_pool", [False, True])
async def test_a_backlog_fails_in_slices_before_stop_returns(dead_letter_counter, delay, is_pool):
    async with open_system() as system:
        ref = await (Pool(Worker, workers=2).start(system) if is_pool else system.spawn(Worker))
        for _ in range(MANY):
            await ref.options(delay=delay).tell(Worker.hang)
        async with dead_letter_counter.watching():
            await ref.stop()
            assert len(system.dead_letters) == MANY
    dead_letter_counter.check(MANY)


@pytest.mark.parametrize("stop_the_team", [False, True])
async def test_stop_waits_for_the_backlog_of_an_actor_that_waits_for_its_restart(stop_the_team):
    async with open_system() as system:
        team = await system.supervisor("team", backoff=Backoff(100, maximum=100))
        ref = await team.spawn(Worker)
        for _ in range(2):
            with pytest.raises(ActorCrashed):
                await ref.ask(Worker.crash)
        await anyio.sleep(1)
        for _ in range(MANY):
            await ref.tell(Worker.hang)
        await (team if stop_the_team else ref).stop()
        assert len(system.dead_letters) == MANY


async def test_join_waits_for_the_backlog_of_an_actor_that_has_crashed():
    async with open_system() as system:
        ref = await system.spawn(Worker, restart="temporary")
        for _ in range(MANY):
            await ref.options(delay=1000).tell(Worker.hang)
        await ref.options(delay=1).tell(Worker.crash)
        await ref.join()
        assert len(system.dead_letters) == MANY + 1


async def test_an_ask_in_a_failing_backlog_is_not_part_of_a_deadlock():
    replies = []

    class Asker(Worker):
        @handler(raises=ActorStopped)
        async def ask_leaver(self):
            await leaver.ask(Worker.task_id)

    class Leaver(Worker):
        @asynccontextmanager
        async def lifespan(self):
            yield
            replies.append(await asker.ask(Worker.task_id))

    async with open_system() as system:
        asker, leaver = await system.spawn(Asker), await system.spawn(Leaver)
        for _ in range(MANY):
            await leaver.tell(Worker.hang)
        await asker.tell(Asker.ask_leaver)
        await anyio.sleep(1)
        await leaver.stop()
    assert len(replies) == 1


async def test_sinks_get_the_whole_backlog_of_an_actor_that_crashes_as_the_system_closes():
    kinds = Counter()

    async def sink(event):
        kinds[event.kind] += 1

    async with open_system(sinks=[sink]) as system:
        ref = await system.spawn(Worker, restart="temporary")
        for _ in range(MANY):
            await ref.options(delay=1000).tell(Worker.hang)
        with pytest.raises(ActorCrashed):
            await ref.ask(Worker.crash)
    assert kinds["dead_letter"] == MANY


async def test_many_children_stop_in_slices_and_in_reverse_order():
    stopped = []

    async def sink(event):
        if event.kind == "stop":
            stopped.append(event.path)

    async with open_system(sinks=[sink]) as system:
        team = await system.supervisor("team")
        refs = [await team.spawn(Worker) for _ in range(MANY)]
        await refs[MANY // 2].ask(Worker.task_id)
        sizes = [MANY]
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(team.stop)
            while sizes[-1]:
                await checkpoint()
                sizes.append(sum(len(each.children) for each in system.tree().children))
    assert max(before - after for before, after in pairwise(sizes)) <= MOST_IN_A_STEP
    assert stopped == [*(ref.path for ref in reversed(refs)), "team"]


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{"strategy": "one_for_all"}, {"budget": RestartBudget(0)}], ids=["group", "parent"]
)
async def test_many_children_restart_in_slices(options):
    bystander = Bystander()
    async with open_system() as system:
        team = await system.supervisor("team", **options)
        refs = [await team.spawn(partial(Worker, bystander.count)) for _ in range(MANY)]
        async with bystander.watching():
            with pytest.raises(ActorCrashed):
                await refs[-1].ask(Worker.crash)
            await refs[-1].ask(Worker.task_id)
    bystander.check(MANY)


async def test_an_actor_gets_its_task_with_its_first_message_and_keeps_it():
    async with open_system() as system:
        before = len(anyio.get_running_tasks())
        used, unused = await system.spawn(Worker), await system.spawn(Worker)
        assert len(anyio.get_running_tasks()) == before
        assert [each.state for each in system.tree().children] == ["idle", "idle"]
        first = await used.ask(Worker.task_id)
        await anyio.sleep(1000)
        assert await used.ask(Worker.task_id) == first
        await unused.stop()
        with pytest.raises(ActorStopped):
            await unused.ask(Worker.task_id)


async def test_an_actor_that_never_had_a_message_stops_its_children():
    async with open_system() as system:
        instance = Worker()
        parent = await system.spawn(lambda: instance)
        child = await instance.spawn(Worker)
        await parent.stop()
        with pytest.raises(ActorStopped):
            await child.ask(Worker.task_id)


async def test_a_child_whose_task_starts_late_does_not_keep_the_values_of_its_parents_spawner():
    request = ContextVar("request")

    class Child(Actor):
        @handler
        async def read(self):
            return request.get()

    class Parent(Actor):
        @asynccontextmanager
        async def lifespan(self):
            children.append(await self.spawn(Child))
            request.set("of the lifespan")
            yield

    children = []
    async with open_system() as system:
        request.set("of the spawner")
        await system.spawn(Parent)
        request.set("of the sender")
        assert await children[0].ask(Child.read) == "of the sender"


async def test_each_of_several_slow_clean_ups_gets_its_own_time_limit():
    seconds = {}

    class Slow(Actor):
        @asynccontextmanager
        async def lifespan(self):
            yield
            try:
                await anyio.sleep_forever()
            finally:
                seconds[self.name] = anyio.current_time() - began

    async with open_system() as system:
        refs = [await system.spawn(Slow, name=str(it), shutdown=it) for it in (9, 2, 5)]
        began = anyio.current_time()
        async with anyio.create_task_group() as tasks:
            for ref in refs:
                tasks.start_soon(ref.stop)
    assert seconds == pytest.approx({"9": 9, "2": 2, "5": 5}, abs=0.1)
