import itertools

import anyio
import anyio.lowlevel
import pytest

from actorkit import ActorStopped, Done, Failed, Pipeline, gather, open_system
from cast import Counter, paths
from mailboxes import Mailbox
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


async def nap(seconds):
    await anyio.sleep(seconds)
    return seconds


async def invert(number):
    return 1 / number


async def collect(pipeline, parent, items, **options):
    async with pipeline.run(parent, items, **options) as results:
        return [result async for result in results]


@pytest.mark.parametrize(("ordered", "order"), [(False, [1, 2, 4]), (True, [4, 1, 2])])
async def test_workers_overlap(ordered, order):
    async with open_system() as system:
        with takes(4):
            results = await collect(
                Pipeline(nap, workers=3).then(invert), system, [4, 1, 2], ordered=ordered
            )
        assert results == [Done(item, 1 / item) for item in order]
        assert paths(system) == []


async def test_a_failed_item_is_reported_and_the_rest_go_on():
    async with open_system() as system:
        async with Pipeline(nap).then(invert).then(str).run(system, [1, 0, 2]) as results:
            first, failed, last = [result async for result in results]
        assert (first, last) == (Done(1, "1.0"), Done(2, "0.5"))
        assert isinstance(failed, Failed)
        assert (failed.item, failed.stage, type(failed.error)) == (0, "invert", ZeroDivisionError)
        assert str(results.progress) == "3 of 3 (1 failed)"


async def test_no_input_a_repeated_stage_and_a_second_run():
    pipeline = Pipeline(invert, workers=2).then(invert)
    async with open_system() as system:
        assert await collect(pipeline, system, []) == []
        assert await collect(pipeline, system, iter([4])) == [Done(4, 4)]


@pytest.mark.parametrize("ordered", [False, True])
async def test_endless_input_is_read_only_as_results_are_taken(ordered):
    source = itertools.count()
    async with open_system() as system:
        async with (
            Pipeline(abs, workers=2).then(abs).run(system, source, ordered=ordered) as results
        ):
            for _ in range(100):
                await anext(results)
            await settle()
            assert results.progress.total is None
        assert 100 < next(source) <= 112


async def test_a_slow_first_item_bounds_what_waits_for_order():
    read = []

    def source():
        for seconds in itertools.chain([100], itertools.repeat(0)):
            read.append(seconds)
            yield seconds

    async with open_system() as system:
        async with Pipeline(nap, workers=4).run(system, source(), ordered=True) as results:
            assert (await anext(results)).item == 100
            assert len(read) <= 21


async def test_leaving_early_cancels_the_workers_and_closes_the_input():
    ended = []

    async def source():
        try:
            for seconds in itertools.chain([1], itertools.repeat(99)):
                yield seconds
        finally:
            await anyio.lowlevel.checkpoint()
            ended.append("input")

    async def work(seconds):
        try:
            await anyio.sleep(seconds)
        finally:
            ended.append(seconds)

    async with open_system() as system:
        with takes(1):
            async with Pipeline(work, workers=2).run(system, source(), name="p") as results:
                await anext(results)
                await settle()
                assert paths(system) == ["p", "p/input", "p/work-1", "p/work-2"]
        assert sorted(map(str, ended)) == ["1", "99", "99", "input"]
        assert paths(system) == []


async def test_an_error_of_the_input_comes_after_the_items_before_it():
    def source():
        yield from (1, 2)
        raise OSError("cannot list")

    got = []
    async with open_system() as system:
        with pytest.raises(OSError, match="cannot list"):
            async with Pipeline(nap).run(system, source()) as results:
                async for result in results:
                    got.append(result.item)
    assert got == [1, 2]


async def test_a_run_that_is_stopped_from_above_says_so():
    async with open_system() as system:
        team = await system.supervisor("team")
        async with Pipeline(nap).run(team, [1, 99]) as results:
            await anext(results)
            await team.stop()
            with pytest.raises(ActorStopped, match="before its end"):
                await anext(results)


async def test_a_pipeline_in_a_turn_ends_with_an_interrupt():
    async with open_system() as system:
        actor = await system.spawn(Counter, name="a")
        await actor.tell(Counter.do, lambda self: collect(Pipeline(nap), self, [99], name="p"))
        await settle()
        assert "a/p/nap-1" in paths(system)
        await actor.interrupt()
        assert paths(system) == ["a"]


def test_misuse():
    with pytest.raises(ValueError, match="stage nap: workers"):
        Pipeline(nap, workers=-1)
    with pytest.raises(ValueError, match="stage nap: capacity"):
        Pipeline(abs).then(nap, capacity=0)
    with pytest.raises(TypeError, match=r"run\(system, items\)"):
        Pipeline(nap).run([1], None)


async def test_a_mailbox_as_input_has_no_known_total():
    box = Mailbox()
    box.put_nowait(1)
    async with open_system() as system, Pipeline(abs).run(system, box) as results:
        await anext(results)
        assert results.progress.total is None


async def test_ordered_results_have_one_reader_at_a_time():
    async with open_system() as system, Pipeline(nap).run(system, [1, 2], ordered=True) as results:
        with pytest.raises(RuntimeError, match="only one task"):
            await gather(*[lambda: anext(results)] * 2)
