"""flat_map, filter, batch, limits for each key, and feeding a run from its reader."""

import itertools
import random
from collections import Counter
from contextlib import contextmanager

import anyio
import pytest

from actorkit import ActorStopped, Done, Failed, MemoryStore, Pipeline, StoreError, open_system
from actorkit.testing import explore
from virtual_time import settle, takes

pytestmark = pytest.mark.anyio


def same(value):
    return value


async def nap(seconds):
    await anyio.sleep(seconds)
    return seconds


async def collect(pipeline, items, **options):
    async with open_system() as system, pipeline.run(system, items, **options) as results:
        return [result async for result in results], str(results.progress)


def plain(count):
    yield from range(count)


async def streamed(count):
    for number in range(count):
        yield number


async def listed(count):
    return [*range(count)]


@pytest.mark.parametrize("function", [range, plain, streamed, listed])
async def test_flat_map_and_filter_keep_the_input_and_progress_counts_inputs(function):
    pipeline = Pipeline(same).flat_map(function).filter(lambda number: number != 1)
    assert await collect(pipeline, [3, 0, 1]) == (
        [Done(3, 0), Done(3, 2), Done(1, 0)],
        "3 of 3 (0 failed)",
    )


async def test_a_generator_that_fails_keeps_its_values_and_adds_one_failure():
    def inverses(start):
        yield from (1 / number for number in (start, start - 1))

    (first, failed, *rest), progress = await collect(Pipeline(same).flat_map(inverses), [1, 2])
    assert (first, rest, progress) == (Done(1, 1), [Done(2, 0.5), Done(2, 1)], "2 of 2 (1 failed)")
    assert (failed.item, failed.stage, type(failed.error)) == (1, "inverses", ZeroDivisionError)
    [failed], _ = await collect(Pipeline(same).flat_map(abs), [1])
    assert "not iterable" in str(failed.error)


@pytest.mark.parametrize("ordered", [False, True])
async def test_an_endless_generator_is_read_as_results_are_taken_and_is_closed(ordered):
    made, closed = itertools.count(), []

    async def endless(item):
        try:
            while True:
                yield next(made)
        finally:
            closed.append(item)

    pipeline = Pipeline(same).flat_map(endless, workers=2).batch(5).then(sum)
    async with open_system() as system, pipeline.run(system, "abc", ordered=ordered) as results:
        for _ in range(20):
            await anext(results)
        await settle()
    assert (100 < next(made) < 150, sorted(closed)) == (True, ["a", "b"])


async def test_a_batch_goes_when_it_is_full_late_or_last():
    times = []

    async def source():
        for item, pause in zip("abcdefg", (0, 0, 0, 0, 1, 10, 1), strict=True):
            await anyio.sleep(pause)
            yield item

    def join(values):
        times.append(anyio.current_time() - began)
        return "".join(values)

    began = anyio.current_time()
    results, _ = await collect(Pipeline(str.upper).batch(3, within=2).then(join), source())
    assert results == [Done([*text], text.upper()) for text in ("abc", "de", "fg")]
    assert times == [0, 2, 12]


async def test_a_failure_before_a_batch_is_alone_and_one_after_it_is_of_all_its_inputs():
    pipeline = Pipeline(lambda number: 1 // number).batch(2).then(lambda values: 1 // sum(values))
    results, progress = await collect(pipeline, [1, 0, 2, 3, 4], ordered=True)
    assert [(type(each), each.item) for each in results] == [
        (Done, [1, 2]),
        (Failed, 0),
        (Failed, [3, 4]),
    ]
    assert progress == "5 of 5 (3 failed)"


async def test_a_busy_key_is_skipped_and_its_items_keep_their_order():
    running, most = Counter(), Counter()

    async def fetch(url):
        running[url[0]] += 1
        most[url[0]] = max(most[url[0]], running[url[0]])
        await anyio.sleep(1)
        running[url[0]] -= 1

    urls = [f"{host}{number:02}" for host in "abc" for number in range(20)]
    for per_key in (1, 2):
        with takes(20 / per_key):
            pipeline = Pipeline(fetch, workers=6, key=lambda url: url[0], per_key=per_key)
            results, _ = await collect(pipeline, urls)
        assert most == dict.fromkeys("abc", per_key)
        assert per_key > 1 or [it.item for it in results if it.item[0] == "b"] == urls[20:40]


async def test_a_key_that_fails_fails_its_item_alone():
    results, _ = await collect(Pipeline(same, key=lambda it: it[0]), ["a", "", [[]], "b"])
    assert [type(each) for each in results] == [Done, Failed, Failed, Done]


@pytest.mark.parametrize("ordered", [False, True])
async def test_the_reader_feeds_the_run_until_nothing_is_in_flight(ordered):
    pipeline = (
        Pipeline(same)
        .flat_map(lambda it: [2 * it, 2 * it + 1])
        .filter(lambda it: it < 512)
        .batch(7)
    )
    async with open_system() as system, pipeline.run(system, [1], ordered=ordered) as results:
        found = []
        async for result in results:
            found += result.value
            await anyio.sleep(10)
            for number in result.value:
                await results.add(number)
        assert (sorted(found), str(results.progress)) == ([*range(2, 512)], "511 of 511 (0 failed)")
        with pytest.raises(RuntimeError, match="has ended"):
            await results.add(1)


async def test_an_added_item_does_not_wait_for_an_input_that_is_idle():
    async def source():
        yield 1
        await anyio.sleep_forever()

    async with open_system() as system, Pipeline(same).run(system, source()) as results:
        await results.add((await anext(results)).value + 1)
        with takes(0):
            assert await anext(results) == Done(2, 2)


def test_misuse():
    with pytest.warns(RuntimeWarning, match="streamed is an async generator.*use flat_map"):
        Pipeline(abs).then(streamed)
    with pytest.raises(TypeError, match="per_key needs a key"):
        Pipeline(abs, per_key=2)
    with pytest.raises(ValueError, match="batch: size"):
        Pipeline(abs).batch(0)


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("seed", range(15))
async def test_a_random_pipeline_gives_what_a_plain_loop_gives(seed, ordered):
    choices, expected = random.Random(seed), [*range(30)]

    def slow(function):
        async def stage(value):
            await anyio.sleep(choices.choice([0, 0, 1, 5]))
            return function(value)

        return stage

    pipeline = Pipeline(same)
    for _ in range(5):
        options = {"workers": choices.randint(1, 4), "capacity": choices.randint(1, 3)}
        options |= choices.choice(
            [{}, {"key": lambda it: it % 3, "per_key": choices.randint(1, 2)}]
        )
        kind = choices.choice(["then", "filter", "flat_map", "batch"])
        if kind == "then":
            pipeline, expected = (
                pipeline.then(slow(lambda it: it + 1), **options),
                [it + 1 for it in expected],
            )
        elif kind == "filter":
            pipeline, expected = (
                pipeline.filter(slow(lambda it: it % 5), **options),
                [it for it in expected if it % 5],
            )
        elif kind == "flat_map":
            pipeline = pipeline.flat_map(slow(lambda it: [it] * (it % 3)), **options)
            expected = [it for it in expected for _ in range(it % 3)]
        else:
            pipeline = pipeline.batch(4, within=choices.choice([None, 2])).flat_map(same)
    results, progress = await collect(pipeline, range(30), ordered=ordered)
    arrange = list if ordered else sorted
    assert (arrange(it.value for it in results), progress) == (
        arrange(expected),
        "30 of 30 (0 failed)",
    )


class Indexer:
    """A crawler whose calls can be counted across runs."""

    def __init__(self):
        self.store, self.calls, self.is_broken = MemoryStore(), Counter(), False

    async def fetch(self, page: int) -> int:
        await anyio.sleep(1)
        self.calls["fetch", page] += 1
        return page

    async def split(self, page: int):
        for part in range(3):
            await anyio.sleep(0.3)
            if self.is_broken and (page, part) == (2, 1):
                raise OSError("broken")
            yield [page, part]

    async def embed(self, parts: list[list[int]]) -> list[list[int]]:
        await anyio.sleep(0.7)
        if self.is_broken and [3, 0] in parts:
            raise OSError("broken")
        self.calls.update(("embed", *part) for part in parts)
        return parts

    async def run(self, seconds=1000, *, adds=True, **options):
        pipeline = (
            Pipeline(self.fetch, workers=2)
            .flat_map(self.split, workers=2)
            .batch(4)
            .then(self.embed)
        )
        found = []
        async with open_system(store=self.store) as system:
            async with pipeline.run(system, [1], name="index", durable=True, **options) as results:
                with anyio.move_on_after(seconds):
                    async for result in results:
                        for page, part in result.value if isinstance(result, Done) else ():
                            found.append((page, part))
                            if adds and part < 2 and page < 4:
                                await results.add(2 * page + part)
        return sorted(found)


EVERYTHING = [(page, part) for page in range(1, 8) for part in range(3)]


@pytest.mark.slow
@pytest.mark.parametrize("ordered", [False, True])
async def test_a_durable_run_that_is_cut_off_anywhere_loses_and_doubles_nothing(ordered):
    for cut in range(1, 50, 2):
        indexer = Indexer()
        for seconds in (cut / 4 + 0.01, 0.53, 1.27):
            await indexer.run(seconds, ordered=ordered)
        assert await indexer.run(ordered=ordered) == EVERYTHING
        assert set(indexer.calls.values()) == {1}


async def test_a_durable_run_remembers_what_was_added():
    indexer = Indexer()
    await indexer.run()
    assert await indexer.run(adds=False) == EVERYTHING
    await anyio.sleep(8 * 86_400)
    assert await indexer.run(adds=False) == EVERYTHING[:3]


async def test_only_the_stored_failures_are_run_again_and_only_on_request():
    indexer = Indexer()
    indexer.is_broken = True
    partial = await indexer.run()
    indexer.is_broken = False
    assert await indexer.run() == partial != EVERYTHING
    assert await indexer.run(retry_failed=True) == EVERYTHING
    assert set(indexer.calls.values()) == {1}


@pytest.mark.parametrize("has_filter", [False, True])
async def test_what_a_retry_has_stored_expires_with_the_values_that_it_came_from(has_filter):
    store, site = MemoryStore(), {"page": "old", "broken": "parse"}

    def fetch(url: str) -> str:
        return site[url]

    def parse(text: str) -> str:
        assert site["broken"] != "parse"
        return text

    def index(text: str) -> str:
        assert site["broken"] != "index"
        return text

    async def run_after(days, **changes):
        await anyio.sleep(days * 86_400)
        site.update(changes)
        pipeline = (Pipeline(fetch).filter(bool) if has_filter else Pipeline(fetch)).then(parse)
        async with (
            open_system(store=store) as system,
            pipeline.then(index).run(
                system, ["page"], name="p", durable=True, retry_failed=True
            ) as results,
        ):
            return [it.value if isinstance(it, Done) else it.stage async for it in results]

    assert await run_after(0) == ["parse"]
    assert await run_after(4, broken="index") == ["index"]
    assert await run_after(4, broken=None, page="new") == ["new"]


async def test_a_simple_pipeline_repeats_only_its_unfinished_or_failed_stage(caplog):
    store, calls, is_broken = MemoryStore(), Counter(), True

    def fetch(item: int) -> int:
        calls[item] += 1
        return item

    async def parse(wrapped) -> int:
        await anyio.sleep(1)
        return 1 // (wrapped() != 2 or not is_broken)

    async def run(seconds, **options):
        pipeline, found = Pipeline(fetch).then(lambda item: lambda: item).then(parse), []
        async with open_system(store=store) as system:
            async with pipeline.run(
                system, [1, 2, 1], name="p", durable=True, **options
            ) as results:
                with anyio.move_on_after(seconds):
                    async for result in results:
                        found.append(type(result))
        return Counter(found)

    await run(0.5)
    assert await run(10) == {Done: 2, Failed: 1}
    is_broken = False
    assert (await run(10, retry_failed=True), await run(0.1)) == ({Done: 3}, {Done: 3})
    assert calls == {1: 2, 2: 1}
    assert "the stage runs again if the pipeline is resumed" in caplog.text


@pytest.mark.slow
def test_no_schedule_loses_a_value_or_reports_a_false_deadlock():
    async def scenario(sim):
        pipeline = (
            Pipeline(nap, workers=2, key=bool)
            .flat_map(plain, workers=2)
            .filter(bool)
            .batch(2, within=1)
        )
        for ordered in (False, True):
            async with (
                open_system() as system,
                pipeline.run(system, [2, 0, 3], ordered=ordered) as results,
            ):
                values = []
                async for result in results:
                    values += result.value
                    if 2 in result.value:
                        await results.add(2)
            assert sorted(values) == [1, 1, 1, 2]

    explore(scenario, runs=100)


class FlakyStore(MemoryStore):
    """Its reads take time, and it refuses one write of a record that contains `refused`."""

    refused = None

    def __init__(self):
        super().__init__()
        read, commit = self._tables.read, self._tables.commit

        async def slow_read(*args, **kwargs):
            await anyio.sleep(0.01)
            return await read(*args, **kwargs)

        async def flaky_commit(changes):
            if self.refused is not None and self.refused in repr(changes):
                self.refused = None
                raise OSError("the disk is full")
            await commit(changes)

        self._tables.read, self._tables.commit = slow_read, flaky_commit


async def resume(store, pipeline, items, *, seconds=1000, adds=(), **options):
    found = []
    async with open_system(store=store) as system:
        async with pipeline.run(system, items, name="p", durable=True, **options) as results:
            for item in adds:
                await results.add(item)
            with anyio.move_on_after(seconds):
                async for result in results:
                    found.append(result)
    return found


async def test_an_input_and_an_equal_added_item_resume_as_two_items():
    store, pipeline = FlakyStore(), Pipeline(same).batch(2)
    for _ in range(2):
        assert await resume(store, pipeline, iter([1]), adds=[1]) == [Done([1, 1], [1, 1])]


@pytest.mark.parametrize("function", [plain, listed])
async def test_a_store_failure_in_a_fan_out_lasts_for_one_run(function):
    store, pipeline = FlakyStore(), Pipeline(same).flat_map(function)
    store.refused = '"value":1'
    assert type((await resume(store, pipeline, [3]))[-1].error) is StoreError
    assert await resume(store, pipeline, [3]) == [Done(3, 0), Done(3, 1), Done(3, 2)]


@pytest.mark.parametrize("stage", ["call", "generator", "waiting generator"])
async def test_an_error_in_the_clean_up_of_a_cancelled_stage_is_not_stored(stage, caplog):
    @contextmanager
    def connection():
        try:
            yield
        except BaseException:
            raise OSError("closed too early") from None

    async def call(count):
        with connection():
            return await nap(count)

    async def generator(count):
        with connection():
            for number in range(count):
                yield await nap(1) if stage == "generator" else number

    start = Pipeline(same)
    pipeline = (start.then(call) if stage == "call" else start.flat_map(generator)).filter(bool)
    store, pipeline = MemoryStore(), pipeline.then(nap)
    await resume(store, pipeline, [20], seconds=0.5)
    assert {type(each) for each in await resume(store, pipeline, [20])} == {Done}
    assert not caplog.text


async def test_a_resumed_ordered_run_keeps_a_failure_after_the_batch_that_began_before_it():
    store, pipeline = MemoryStore(), Pipeline(lambda number: 1 // number).batch(2)
    for _ in range(2):
        results = await resume(store, pipeline, [1, 0, 2, 3], ordered=True)
        assert [each.item for each in results] == [[1, 2], 0, [3]]


async def test_an_earlier_stage_of_a_durable_run_may_have_annotations_that_are_not_types():
    def fetch(item):
        return item

    fetch.__annotations__ = {"item": "a page's number", "return": "the page's text"}
    assert await resume(MemoryStore(), Pipeline(fetch).then(str), [1]) == [Done(1, "1")]


@pytest.mark.parametrize("ordered", [False, True])
async def test_no_item_is_taken_from_the_input_while_the_pipeline_is_full(ordered):
    items, pipeline = itertools.count(), Pipeline(same).then(same)
    async with open_system() as system, pipeline.run(system, items, ordered=ordered) as results:
        await anext(results)
        await settle()
    assert next(items) == 9  # One was read, two are with the workers, and six are in buffers.


async def test_adding_to_a_run_whose_parent_has_stopped_raises_what_reading_raises():
    async with open_system() as system:
        parent = await system.supervisor("parent")
        async with Pipeline(nap).run(parent, [5]) as results:
            await parent.stop()
            with pytest.raises(ActorStopped):
                await results.add(1)


async def test_a_store_failure_that_a_stage_raises_lasts_for_one_run():
    errors = [StoreError("the disk is full")]

    def fetch(item):
        if errors:
            raise errors.pop()
        return item

    store, pipeline = MemoryStore(), Pipeline(fetch).filter(bool)
    assert [type((await resume(store, pipeline, [1]))[0]) for _ in range(2)] == [Failed, Done]
