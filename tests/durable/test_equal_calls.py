"""Equal calls of one task keep their order when a turn runs again under several deploys."""

from contextlib import nullcontext, suppress
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    MemoryStore,
    gather,
    handler,
    idempotency_key,
    named_branch,
    open_system,
    tool,
)
from stored import Clerk, clerk, deploy

pytestmark = pytest.mark.anyio

made = []


class Printer:
    def __init__(self, api_key):
        self.api_key = api_key

    @tool
    async def next_number(self, series: str) -> int:
        made.append(len(made))
        return made[-1]


async def run_under(deploys, script):
    """Run one turn under each deploy, and cut off every run but the last."""

    async def turn(number, is_new, self):
        result = await script(number, is_new)
        await anyio.sleep(10)
        return result

    store = MemoryStore()
    made.clear()
    for number, name in enumerate(deploys, 1):
        async with deploy(store, partial(turn, number, name == "new")) as (_, ref):
            if number == len(deploys):
                return await ref.options(message_id="1").ask(Clerk.work)
            await ref.options(message_id="1").tell(Clerk.work)
            await anyio.sleep(5)


async def in_a_task(function, *args):
    async def task():
        results.append(await function(*args))

    results = []
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(task)
    return results[0]


async def take(count, call):
    numbers = []
    for _ in range(count):
        numbers.append(await call("invoices"))
    return numbers


async def rotate_a_key(count, is_new):
    return await take(count, Printer(f"key-{is_new}").next_number)


async def rotate_a_key_in_a_task_with_a_loop_variable(count, is_new):
    async def work():
        numbers = []
        for page in "abcd"[: limits[0]]:
            numbers.append((page, await printers[0].next_number("invoices")))
        return [number for _, number in numbers]

    limits, printers = [count], [Printer(f"key-{is_new}")]
    return await in_a_task(work)


async def change_a_local_variable(count, is_new):
    async def work():
        region, numbers = regions[0], []
        while len(numbers) < limits[0]:
            numbers.append((region, await printers[0].next_number("invoices")))
        return [number for _, number in numbers]

    limits, regions, printers = [count], ["east" if is_new else "west"], [Printer("key")]
    return await in_a_task(work)


async def name_the_task(count, is_new):
    async def work():
        with named_branch("printing") if flags[0] else nullcontext():
            return await take(limits[0], Printer("key").next_number)

    limits, flags = [count], [is_new]
    return await in_a_task(work)


async def name_the_tool(count, is_new):
    call = Printer("key").next_number
    return await take(count, call.options(record_name="number") if is_new else call)


async def move_into_a_branch(count, is_new):
    async def work():
        return await take(limits[0], Printer("key").next_number)

    limits = [count]
    return (await gather(work))[0] if is_new else await work()


@pytest.mark.parametrize("deploys", ["old new new", "old old new new", "old new new new"])
@pytest.mark.parametrize(
    "change",
    [
        rotate_a_key,
        rotate_a_key_in_a_task_with_a_loop_variable,
        change_a_local_variable,
        name_the_task,
        name_the_tool,
        move_into_a_branch,
    ],
)
async def test_a_record_of_a_new_deploy_does_not_overtake_an_older_one(change, deploys):
    """Each run makes one call more than the run before it."""
    expected = list(range(len(deploys.split())))
    assert (await run_under(deploys.split(), change), made) == (expected, expected)


@pytest.mark.parametrize("deploys", ["old new old old", "old new old new", "old new new old"])
@pytest.mark.parametrize("change", [rotate_a_key, rotate_a_key_in_a_task_with_a_loop_variable])
async def test_a_deploy_may_be_rolled_back(change, deploys):
    assert (await run_under(deploys.split(), change), made) == ([0, 1, 2, 3], [0, 1, 2, 3])


@pytest.mark.parametrize(
    ("orders", "expected"),
    [
        ("p pq qp", [1, 0]),
        ("pq pqr qpr", [1, 0, 2]),
        ("p pqp pqp", [0, 1, 2]),
        ("pq pqrp pqrp", [0, 1, 2, 3]),
        ("p pq qp named", [1, 0]),
    ],
)
async def test_a_workers_records_stay_with_their_items(orders, expected):
    """Each word lists the items of one run. Only a local variable shows the item of a call."""

    async def script(number, is_new):
        async def worker():
            while items:
                item = items.pop(0)
                with named_branch(item) if flags[0] else nullcontext():
                    numbers.append(await printers[0].next_number("invoices"))

        items, flags = list(orders.split()[number - 1]), [number == 3 and "named" in orders]
        numbers, printers = [], [Printer(f"key-{is_new}")]
        await in_a_task(worker)
        return numbers

    assert await run_under(["old", "new", "new"], script) == expected


async def test_the_order_survives_more_deploys_than_a_record_has_aliases():
    async def script(number, is_new):
        return await take(number, Printer(f"key-{min(number, 8)}").next_number)

    assert await run_under(["new"] * 9, script) == made == list(range(9))


async def test_asks_of_a_renamed_handler_keep_their_order():
    class Old(Actor):
        @handler
        async def count(self, series: str) -> int:
            return await Printer("key").next_number(series)

    class New(Actor):
        @handler
        async def next_number(self, series: str) -> int:
            return await Printer("key").next_number(series)

        count = next_number

    async def script(count, call, self):
        results.append(await take(count, call))
        await anyio.sleep(10)

    store, results = MemoryStore(), []
    made.clear()
    for count, cls in enumerate([Old, New, New], 1):
        async with open_system(store=store, drain=0) as system:
            counter = await system.spawn(cls, name="counter")
            ref = await clerk(system, partial(script, count, partial(counter.ask, cls.count)))
            await ref.options(message_id="1").tell(Clerk.work)
            await anyio.sleep(5)
    assert results == [[0], [0, 1], [0, 1, 2]]


async def test_the_order_survives_a_dead_letter_that_drops_a_failed_call():
    class Jamming(Printer):
        @tool
        async def next_number(self, series: str) -> int:
            made.append(len(made))
            if made[-1] == 1:
                raise OSError("the paper is jammed")
            return made[-1]

    async def script(key, count, self):
        results.append(numbers := [])
        while len(numbers) < count:
            with suppress(OSError):
                numbers.append(await Jamming(key).next_number("invoices"))
        if len(results) == 2:
            raise RuntimeError
        await anyio.sleep(10)

    store, results = MemoryStore(), []
    made.clear()
    async with deploy(store, partial(script, "old", 1)) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
    async with deploy(store, partial(script, "new", 2)) as (system, _):
        await anyio.sleep(5)
        await system.retry(system.dead_letters[0].id)
        await anyio.sleep(5)
    assert results == [[0], [0, 2], [0, 2]]


async def test_an_object_that_returns_does_not_repeat_the_call_whose_record_was_taken():
    async def script(number, is_new):
        keys = [["old"], ["new", "new"], ["new", "new", "old"]][number - 1]
        return [await Printer(key).next_number("invoices") for key in keys]

    with pytest.raises(ActorCrashed, match="cannot tell which call"):
        await run_under(["old", "new", "new"], script)
    assert made == [0, 1]


async def test_a_retried_dead_letter_keeps_its_keys_and_its_order_after_a_key_was_rotated():
    class Bank(Printer):
        @tool
        async def pay(self, to: str) -> str:
            keys[-1].append(key := idempotency_key())
            if len(keys) < 3 and key != keys[0][0]:
                raise TimeoutError
            return key

    async def script(api_key, count, self):
        keys.append([])
        results.clear()
        for _ in range(count):
            with suppress(TimeoutError):
                results.append(await Bank(api_key).pay("ann"))
        if len(keys) == 2:
            raise RuntimeError
        await anyio.sleep(10)

    store, keys, results = MemoryStore(), [], []
    async with deploy(store, partial(script, "old", 2)) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(5)
    async with deploy(store, partial(script, "new", 3)) as (system, _):
        await anyio.sleep(5)
        await system.retry(system.dead_letters[0].id)
        await anyio.sleep(5)
    async with deploy(store, partial(script, "new", 3)):
        await anyio.sleep(5)
    first, second, third = results
    assert keys == [[first, second], [third], [second, third], []]


@pytest.mark.parametrize("is_gathered", [True, False])
async def test_branches_keep_their_records_after_a_run_without_branches(is_gathered):
    async def script(number, is_new):
        async def job(item):
            await anyio.sleep(delays[item])
            found[item] = await Printer("key").next_number("invoices")

        delays, found = [{"p": 1, "q": 99}, {"p": 1, "q": 1}, {"p": 2, "q": 1}][number - 1], {}
        if is_new:
            await job("p")
            await job("q")
        elif is_gathered:
            await gather(partial(job, "p"), partial(job, "q"))
        else:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(job, "p")
                tasks.start_soon(job, "q")
        return found

    assert await run_under(["old", "new", "old"], script) == {"p": 0, "q": 1}
