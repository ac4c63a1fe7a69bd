"""Measure actorkit against its targets: run.py [PART ...].

Every figure is a median, and those that are compared are taken in turns within one run.
"""

import argparse
import gc
import json
import os
import platform
import statistics
import subprocess
import sys
from collections.abc import Awaitable, Callable
from functools import partial
from math import inf
from pathlib import Path

import anyio

import agent_peers
import agents
import clustered
import durable
import durable_peers
import followers
import memories
import realistic
import recorded_steps
import savina
import scaling
import simulator
import stalls
import streaming
import traces
import workloads
from contestants import Actorkit, Contestant, Floor, PlainAnyio
from peers import Autogen, Pykka
from workloads import Figures

Measure = Callable[[], Figures]
Workload = Callable[[Contestant, int], Awaitable[Figures]]

CONTESTANTS: dict[str, tuple[type[Contestant], str]] = {
    "actorkit, asyncio": (Actorkit, "asyncio"),
    "floor": (Floor, "asyncio"),
    "plain anyio": (PlainAnyio, "asyncio"),
    "actorkit, uvloop": (Actorkit, "uvloop"),
    "actorkit, trio": (Actorkit, "trio"),
    "Pykka": (Pykka, "asyncio"),
    "autogen-core": (Autogen, "asyncio"),
}
OURS = "actorkit, asyncio"
REALISTIC = "actorkit, realistic"


def run(
    function: Callable[..., Awaitable[Figures]], *args: object, loop: str = "asyncio"
) -> Figures:
    gc.collect()
    if loop == "uvloop":
        return anyio.run(function, *args, backend_options={"use_uvloop": True})
    return anyio.run(function, *args, backend=loop)


def run_in_new_process(function: Callable[..., Awaitable[Figures]], *args: int) -> Figures:
    """The peers' modules would add to this process's memory, and to each garbage collection."""
    program = (
        f"import anyio, json; from {function.__module__} import {function.__name__} as workload;"
        f" print(json.dumps(anyio.run(workload, *{args})))"
    )
    folder = Path(__file__).parent
    return json.loads(subprocess.check_output([sys.executable, "-c", program], cwd=folder))


def medians(measures: dict[str, Measure], rounds: int) -> dict[str, Figures]:
    taken = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return {
        name: {key: statistics.median(each[name][key] for each in taken) for key in figures}
        for name, figures in taken[0].items()
    }


def contest(workload: Workload, count: int, rounds: int, autogen_count: int) -> dict[str, Figures]:
    measures: dict[str, Measure] = {
        name: partial(run, workload, cls(), autogen_count if cls is Autogen else count, loop=loop)
        for name, (cls, loop) in CONTESTANTS.items()
    }
    return medians(measures, rounds)


def verdict(text: str, figure: float, *, least: float = -inf, most: float = inf) -> None:
    target = f"at least {least:g}" if most == inf else f"at most {most:g}"
    met = "met" if least <= figure <= most else "MISSED"
    print(f"  => {text}: {figure:.2f} (target: {target}; {met})")


def tell() -> None:
    results = contest(workloads.tell, 50_000, rounds=15, autogen_count=2_000)
    for name, figures in results.items():
        print(f"  {name:20}{figures['rate']:>12,.0f} /s")
    verdict("of the floor", results[OURS]["rate"] / results["floor"]["rate"], least=0.4)


def ask() -> None:
    results = contest(workloads.ask, 10_000, rounds=9, autogen_count=2_000)
    for name, figures in results.items():
        rate, p50, p99 = figures["rate"], figures["p50"] * 1e6, figures["p99"] * 1e6
        print(f"  {name:20}{rate:>12,.0f} /s   p50 {p50:4.0f} µs   p99 {p99:4.0f} µs")
    verdict("of the floor", results[OURS]["rate"] / results["floor"]["rate"], least=0.5)


def spawn() -> None:
    results = contest(workloads.spawn, 10_000, rounds=5, autogen_count=10_000)
    sizes = contest(workloads.memory, 2_000, rounds=1, autogen_count=2_000)
    for name, figures in results.items():
        print(
            f"  {name:20}{figures['rate']:>12,.0f} /s   {sizes[name]['bytes'] / 1000:4.1f} KB each"
        )
    verdict("of plain anyio", results[OURS]["rate"] / results["plain anyio"]["rate"], least=1)
    verdict("KB for each actor", sizes[OURS]["bytes"] / 1000, most=12)


def ratio(key: str, large: Measure, small: Measure, rounds: int) -> float:
    results = medians({"large": large, "small": small}, rounds)
    return results["large"][key] / results["small"][key]


def compare_cpu(title: str, ours: Measure, other: Measure, count: int, most: float = inf) -> None:
    """Print the CPU time of each of `count` operations, and the ratio of the two."""
    first, second = (it["cpu"] for it in medians({"ours": ours, "other": other}, 9).values())
    text = f"{title} ({first / count * 1e6:,.1f} µs against {second / count * 1e6:,.1f})"
    if most == inf:
        print(f"  {text}: {first / second:.2f}")
    else:
        verdict(text, first / second, most=most)


def realistic_programs() -> None:
    def sized(workload: Callable[..., Awaitable[Figures]], *args: object) -> Measure:
        return partial(run, workload, count, *args)

    count = 20_000
    compare_cpu("an ask", sized(realistic.asks), sized(realistic.asks_twin), count, 2.5)
    compare_cpu("traced", sized(realistic.asks, True), sized(realistic.asks_twin), count, 6)
    compare_cpu("a hop in a ring", sized(realistic.ring), sized(realistic.ring_twin), count, 1.8)
    compare_cpu("a pipeline", sized(realistic.pipeline), sized(realistic.pipeline_twin), count, 1.8)
    count = 5_000
    traced, untraced = sized(realistic.tool_calls, True), sized(realistic.tool_calls)
    compare_cpu("three tool calls, traced against untraced", traced, untraced, count, 3)
    long, short = (partial(run, realistic.conversation, runs) for runs in (300, 30))
    compare_cpu("a conversation of 300 runs against 30", long, short, 1, 11)


def savina_and_skynet() -> None:
    programs = [
        (savina.ping_pong, savina.ping_pong_twin, 40_000, 40_000),
        (savina.fork_join, savina.fork_join_twin, 1000, 1000 * savina.FORK_WORKERS),
        (savina.big, savina.big_twin, 200, 2 * 200 * savina.BIG_ACTORS),
        (savina.banking, savina.banking_twin, 20_000, 20_000),
        (savina.skynet, savina.skynet_twin, 10_000, 11_111),
    ]
    for ours, twin, size, count in programs:
        compare_cpu(ours.__name__, partial(run, ours, size), partial(run, twin, size), count)


def event_loop_stalls() -> None:
    cases = {
        "a traced table of 100,000": (stalls.traced_table, 100_000),
        "spawning with that table": (stalls.durable_table, 100_000),
        "a plain dict of 100,000": (stalls.plain_dict, 100_000),
        "a durable actor with that dict": (stalls.durable_dict, 100_000),
        "a turn that touches a table of 100,000": (stalls.touched_table, 100_000),
        "the same in a durable actor": (stalls.touched_table, 100_000, True),
        "spawning with 100,000 timers": (stalls.timers, 100_000),
        "spawning with 10,000 messages": (stalls.backlog, 10_000),
        "spawning with a conversation of 300 runs": (stalls.conversation, 300),
    }
    measures = {name: partial(run_in_new_process, *case) for name, case in cases.items()}
    for name, figures in medians(measures, rounds=3).items():
        details = f"{figures['seconds']:.2f} s in all; {figures['own'] * 1e3:.0f} ms without the GC"
        text = f"ms of the longest stall, {name} ({details})"
        verdict(text, figures["stall"] * 1e3, most=50)
    for refusal, count in (stalls.refuse_floats, 4_000_000), (stalls.refuse_dicts, 1_700_000):
        seconds = statistics.median(run(refusal, count)["seconds"] for _ in range(3))
        verdict(f"seconds to {refusal.__name__.replace('_', f' {count:,} ')}", seconds, most=1)


def million() -> None:
    figures = run_in_new_process(scaling.start_and_stop, 1_000_000)
    print(f"  {figures['start']:.1f} s to start, {figures['stop']:.1f} s to stop")
    print(f"  {figures['bytes'] / 1e9:.2f} GB of resident memory")


def scale() -> None:
    actors = [partial(run, workloads.spawn, Actorkit(), count) for count in (100_000, 10_000)]
    times = ratio("seconds_with_stop", *actors, rounds=3)
    verdict("100,000 actors against 10,000, to start, ask and stop", times, most=15)
    for field in ("table", "log"):
        sizes = [partial(run, scaling.touch_one_entry, field, size) for size in (100_000, 100)]
        verdict(f"a turn on a {field} of 100,000 against 100", ratio("seconds", *sizes, 5), most=2)
    pipeline = run(scaling.long_pipeline, 1_000_000)
    text = f"memory over a million items ({pipeline['rate']:,.0f} /s) against the first tenth"
    verdict(text, pipeline["growth"], most=1.05)
    pipeline = run(scaling.fan_out_and_batch, 1_000_000)
    verdict(
        f"the same with flat_map and batch ({pipeline['rate']:,.0f} /s)",
        pipeline["growth"],
        most=1.05,
    )
    held = [partial(run, scaling.turns_beside_held, count) for count in (10_000, 0)]
    verdict("a turn beside 10,000 held messages against none", ratio("seconds", *held, 7), most=2)
    gaps = run(scaling.busy_sender, 500_000)
    text = f"tells between two steps of a bystander (longest gap {gaps['seconds'] * 1e3:.1f} ms)"
    verdict(text, gaps["messages"], most=1000)


def simulate() -> None:
    backends: tuple[simulator.Backend, ...] = ("trio", "asyncio")
    for backend in backends:
        plain = partial(simulator.plain_runs, 300, backend)
        explored = partial(simulator.explored_runs, 300, backend)
        results = medians({"plain": plain, "explored": explored}, rounds=15)
        rate, plain_rate = results["explored"]["rate"], results["plain"]["rate"]
        verdict(f"runs a second on {backend}", rate, least=300)
        verdict(f"or as a share of {plain_rate:,.0f} plain runs", rate / plain_rate, least=0.8)
    header = "found in run (forced switches)", "trio", "asyncio", "delay_yields", "stress test"
    for name, *cells in (header, *simulator.corpus_rows()):
        print(f"  {name:34}" + "".join(f"{cell:>14}" for cell in cells))


def durable_contest(count: int, steps: int, history: bool, rounds: int) -> dict[str, Figures]:
    def entry(contestant: durable.Contestant, loop: str = "asyncio") -> Measure:
        return partial(run, durable.measure, contestant, count, steps, history, loop=loop)

    measures = {
        OURS: entry(durable.actorkit),
        "LangGraph": entry(durable_peers.langgraph),
        "DBOS": entry(durable_peers.dbos),
        "floor": entry(durable.floor),
        "actorkit, trio": entry(durable.actorkit, "trio"),
        REALISTIC: entry(realistic.durable_asks),
    }
    results = medians(measures, rounds)
    for name, figures in results.items():
        rate, seconds, size = figures["rate"], figures["seconds"], figures["bytes"] / 1e6
        print(f"  {name:20}{rate:>12,.0f} /s {seconds:7.2f} s {size:7.1f} MB")
    return results


def against_the_faster_peer(results: dict[str, Figures], name: str = OURS) -> float:
    return results[name]["rate"] / max(results["LangGraph"]["rate"], results["DBOS"]["rate"])


def commit() -> None:
    alone = durable_contest(count=1, steps=500, history=False, rounds=5)
    verdict("1 agent against the faster peer", against_the_faster_peer(alone), least=2)
    together = durable_contest(count=100, steps=30, history=False, rounds=5)
    verdict("100 agents against the faster peer", against_the_faster_peer(together), least=15)
    verdict("the same, realistic", against_the_faster_peer(together, REALISTIC), least=10)


def history() -> None:
    results = durable_contest(count=1, steps=2000, history=True, rounds=3)
    verdict("of the faster peer's time", 1 / against_the_faster_peer(results), most=0.5)
    verdict("MB", results[OURS]["bytes"] / 1e6, most=6)


def family() -> None:
    small, large = (run(durable.reopening, turns)["seconds"] for turns in (1000, 100_000))
    text = f"reopening after 100,000 turns ({large * 1e3:.0f} ms) against 1,000"
    verdict(text, large / small, most=2)
    small, large = (run(durable.family_memory, members)["bytes"] for members in (1000, 100_000))
    verdict(
        f"memory of 100,000 members ({large / 1e6:.1f} MB) against 1,000", large / small, most=1.2
    )


def context() -> None:
    managed, unmanaged = (run(agents.long_run, 200, each) for each in (True, False))
    text = f"{managed['tokens']:,} input tokens against {unmanaged['tokens']:,} unmanaged"
    verdict(text, managed["tokens"] / unmanaged["tokens"], most=0.5)
    verdict("of them an unchanged prefix", managed["unchanged"], least=0.8)
    for name, tokens in run(agents.added_tokens).items():
        verdict(f"tokens added to a request, {name}", tokens, most=100)


def crowd() -> None:
    contestants = {OURS: agents.actorkit, "LangGraph": agent_peers.langgraph}
    measures = {name: partial(run, agents.crowd, it, 1000, 10) for name, it in contestants.items()}
    results = medians(measures, rounds=3)
    for name, figures in results.items():
        times = f"p50 {figures['p50']:5.2f} s   p99 {figures['p99']:5.2f} s"
        print(f"  {name:20}{figures['cpu'] * 1e6:8,.0f} µs of CPU a step   {times}")
    ours, theirs = results.values()
    verdict("of LangGraph's CPU time", ours["cpu"] / theirs["cpu"], most=0.2)
    verdict("of LangGraph's p99", ours["p99"] / theirs["p99"], most=1)


def stream() -> None:
    readers = {
        OURS: streaming.actorkit,
        "pydantic-ai, direct": streaming.pydantic_ai,
        "OpenAI's SDK": streaming.bare_sdk,
    }
    with streaming.server() as url:
        results = medians({name: partial(run, it, url) for name, it in readers.items()}, rounds=15)
    for name, figures in results.items():
        print(f"  {name:20}{figures['seconds'] * 1e3:8.1f} ms of CPU for 200 chunks")
    ours, direct, _ = (each["seconds"] for each in results.values())
    verdict("of pydantic-ai's direct call", ours / direct, most=1.2)


def foreign_steps() -> None:
    hosts = {
        "plain": recorded_steps.plain,
        OURS: recorded_steps.actorkit,
        "DBOS": recorded_steps.dbos,
    }
    results = medians({name: partial(run, host) for name, host in hosts.items()}, rounds=9)
    for name, figures in results.items():
        print(f"  {name:20}{figures['seconds'] * 1e6:8,.0f} µs a step")
    plain, ours, theirs = (each["seconds"] for each in results.values())
    verdict("the overhead, as a share of DBOS's", (ours - plain) / (theirs - plain), most=0.5)


def follow() -> None:
    cases = {"two readers": False, "and a stalled one": True}
    measures = {name: partial(run, followers.stream, 100, 0.04, it) for name, it in cases.items()}
    results = medians(measures, rounds=3)
    for name, figures in results.items():
        times = f"p50 {figures['p50']:5.2f} s   slowest {figures['slowest']:5.2f} s"
        print(f"  {name:20}{figures['cpu'] * 1e6:8,.0f} µs of CPU a word   {times}")
    without, stalled = results.values()
    verdict(
        "the slowest run, with against without", stalled["slowest"] / without["slowest"], most=1.05
    )
    short, long = (run(followers.stream, words, 0, True)["blocks"] for words in (1100, 2200))
    verdict(f"blocks of memory after 2,200 words ({long:,}) against 1,100", long / short, most=1.2)


def large_trace() -> None:
    small, large = traces.answer_times(100_000, 1_000_000)
    for name, seconds in large.items():
        print(f"  {name:42}{small[name]:7.3f} s {seconds:7.3f} s")
    verdict("seconds of the slowest, with a million", max(large.values()), most=1)
    verdict("all, against 100,000", sum(large.values()) / sum(small.values()), most=1.5)


def memory() -> None:
    figures = run(memories.measure)
    times = {name: f"{it * 1e3:,.1f} ms" for name, it in figures.items()}
    print(f"  the first search {times['loading']}, p99 of a 1 ms sleep {times['gap']}")
    text = f"a search ({times['search']}) against a product ({times['product']})"
    verdict(text, figures["search"] / figures["product"], most=3)


def cluster() -> None:
    asks, turns = clustered.measure()
    text = f"a pool's asks ({asks['ours']:,.0f} /s) against bare requests ({asks['bare']:,.0f} /s)"
    verdict(text, asks["ours"] / asks["bare"], least=0.5)
    verdict("seconds of a takeover beyond the lease", asks["takeover"] - clustered.LEASE, most=2)
    for askers, it in turns.items():
        costs = (
            f"{it['nodes'] * 1e6:5,.0f} µs in the nodes, {it['servers'] * 1e6:5,.0f} in the servers"
        )
        print(f"  {askers:6} askers {it['rate']:8,.0f} turns /s, each {costs}")
    verdict("µs of a remote turn in the nodes", turns["remote"]["nodes"] * 1e6, most=700)


def main() -> None:
    parts = {"realistic": realistic_programs, "savina": savina_and_skynet}
    parts |= {"stalls": event_loop_stalls, "million": million}
    parts |= {"tell": tell, "ask": ask, "spawn": spawn, "scaling": scale, "simulator": simulate}
    parts |= {"durable": commit, "history": history, "family": family}
    parts |= {
        "context": context,
        "agents": crowd,
        "stream": stream,
        "steps": foreign_steps,
        "followers": follow,
        "trace": large_trace,
        "memory": memory,
        "cluster": cluster,
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    chosen = parser.parse_args().parts or list(parts)
    if unknown := set(chosen) - set(parts):
        parser.error(f"choose from {', '.join(parts)}, not {', '.join(unknown)}")
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    for name in chosen:
        print(name, flush=True)
        parts[name]()


if __name__ == "__main__":
    main()
