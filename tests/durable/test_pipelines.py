"""A durable pipeline does not repeat the items that it has finished."""

from collections import Counter

import anyio
import attrs
import pytest

from actorkit import DataError, Done, MemoryStore, Pipeline, open_system, tool

pytestmark = pytest.mark.anyio


@attrs.frozen
class Page:
    words: tuple[str, ...]


class Crawl:
    def __init__(self):
        self.store, self.calls = MemoryStore(), Counter()

    async def fetch(self, item):
        await anyio.sleep(1)
        self.calls[item] += 1
        if item == "bad":
            raise ConnectionError("down")
        return item

    @tool
    async def parse(self, text: str) -> Page:
        return Page((text, str(self.calls[text])))

    async def run(self, items, *, seconds=1000, last=None, **options):
        found = []
        pipeline = Pipeline(self.fetch).then(last or self.parse, workers=2)
        async with open_system(store=self.store) as system:
            async with pipeline.run(
                system, items, name="crawl", durable=True, **options
            ) as results:
                with anyio.move_on_after(seconds):
                    async for result in results:
                        found.append(result)
        return found


async def test_finished_items_are_delivered_again_and_not_redone():
    crawl, items = Crawl(), ["a", "bad", "a", "b", "c", "a"]
    assert len(await crawl.run(items, seconds=3.5)) == 3
    results = await crawl.run(items, ordered=True)
    assert [result.item for result in results] == items
    assert [result.value.words[1] for result in results if result.item == "a"] == ["1", "2", "3"]
    assert (results[1].stage, repr(results[1].error)) == ("fetch", "ConnectionError('down')")
    assert crawl.calls == Counter(items)


async def test_the_input_may_change_its_order_and_its_items():
    crawl = Crawl()
    await crawl.run(["a", "b", "c"])
    results = await crawl.run(iter(["d", "c", "a"]), ordered=True)
    assert results == [Done(item, Page((item, "1"))) for item in "dca"]


async def test_results_stay_while_a_run_is_unfinished_and_for_a_week_after_its_end():
    crawl, day = Crawl(), 86_400
    await crawl.run(["a", "b"], seconds=1.5)
    for days, calls in ((20, 1), (6, 1), (8, 2)):
        await anyio.sleep(days * day)
        await crawl.run(["a", "b"])
        assert crawl.calls["a"] == calls


async def test_what_cannot_be_stored_or_read_is_named():
    def count(text) -> int:
        return len(text)

    crawl = Crawl()
    (failed,) = await crawl.run(["a"], last=lambda text: Page((text,)))
    assert "crawl: a result is of type Page, but is not declared so" in str(failed.error)
    await crawl.run(["a"])
    with pytest.raises(DataError, match="crawl: a result is declared as int"):
        await crawl.run(["a"], last=count)
    with pytest.raises(DataError, match="crawl: an item has a part of type object"):
        await crawl.run([object()])
    async with open_system(store=crawl.store) as system:
        with pytest.raises(ValueError, match="a durable run needs a name"):
            Pipeline(count).run(system, [], durable=True)
