"""The tell, ask and spawn workloads, which any contestant can run."""

import gc
import time
import tracemalloc
from itertools import pairwise

from contestants import Contestant

Figures = dict[str, float]


def check(got: int, expected: int) -> None:
    if got != expected:
        raise AssertionError(f"the counter reads {got}, not {expected}")


async def tell(contestant: Contestant, count: int) -> Figures:
    async with contestant.open():
        counter = await contestant.spawn()
        began = time.perf_counter()
        await contestant.tell_many(counter, count)
        check(await contestant.ask(counter, 0), count)
        return {"rate": count / (time.perf_counter() - began)}


async def ask(contestant: Contestant, count: int) -> Figures:
    async with contestant.open():
        counter = await contestant.spawn()
        stamps = [time.perf_counter()]
        for _ in range(count):
            total = await contestant.ask(counter, 1)
            stamps.append(time.perf_counter())
        check(total, count)
    times = sorted(after - before for before, after in pairwise(stamps))
    return {
        "rate": count / (stamps[-1] - stamps[0]),
        "p50": times[count // 2],
        "p99": times[count * 99 // 100],
    }


async def _spawn_and_ask(contestant: Contestant, count: int) -> list[object]:
    counters = [await contestant.spawn() for _ in range(count)]
    for counter in counters:
        check(await contestant.ask(counter, 1), 1)
    return counters


async def spawn(contestant: Contestant, count: int) -> Figures:
    began = time.perf_counter()
    async with contestant.open():
        await _spawn_and_ask(contestant, count)
        rate = count / (time.perf_counter() - began)
    return {"rate": rate, "seconds_with_stop": time.perf_counter() - began}


async def memory(contestant: Contestant, count: int) -> Figures:
    """Python's allocations for each live actor. A thread's stack is not among them."""
    async with contestant.open():
        gc.collect()
        tracemalloc.start()
        counters = await _spawn_and_ask(contestant, count)
        gc.collect()
        used = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return {"bytes": used / len(counters)}
