"""Everything at once, under faults. `make soak` runs it for 20 minutes, to see it level off."""

import asyncio
import gc
import logging
import os
import threading
from collections import Counter
from pathlib import Path
from random import Random
from statistics import median

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Breaker,
    Interrupted,
    RateLimit,
    Retention,
    Retry,
    Semaphore,
    handler,
    open_system,
    tool,
)
from actorkit.agents import Agent, ContextPolicy, ModelError, ScriptedModel
from actorkit.memory import Adaptive, Feedback, Memory, Recall, SharedSession
from actorkit.schedule import Check, Every, Firing, start_heartbeat, start_job
from agent_kit import by_step, call
from remembering import Topics

SECONDS = float(os.environ.get("ENDURANCE", "3"))
AGENTS, CLIENTS, SAMPLES = 1000, 20, 40
SUBJECTS = ("cat", "car", "rain", "refund", "parcel")

dice, counts, memory = Random(0), Counter(), Memory(embedder=Topics())
keys = Semaphore.of([f"lent-key-{number}" for number in range(8)], name="keys")
guards = [RateLimit(500, per=1, name="api"), Breaker(failures=20, cooldown=0.2, name="api"), keys]


@tool(guards=guards, timeout=0.2, retry=Retry(on="service", attempts=2, backoff=None))
async def look_up(topic: str) -> str:
    await anyio.sleep(10 if dice.random() < 0.02 else 0.005)
    if dice.random() < 0.1:
        raise ConnectionError(f"reset after {dice.randrange(1000)} bytes")
    return f"{topic} " * 50


@tool(timeout=0.2)
def from_the_archive(topic: str) -> str:
    return topic


def script(request):
    if dice.random() < 0.02:
        raise ValueError("the model refuses")
    steps = by_step(call("look_up", topic=dice.choice(SUBJECTS)), "an answer")
    return steps(request) if request.tools else "a summary"


class Assistant(Agent):
    model = ScriptedModel(script, seconds=0.01, window=1500)
    context = ContextPolicy(keep_rounds=1)
    tools = (Adaptive(look_up, from_the_archive, timeout=0.5),)
    memory = (Recall(memory, tokens=150), SharedSession(tokens=150))

    @handler
    async def crash(self) -> None:
        raise RuntimeError("an injected crash")


class Reporter(Actor[int]):
    @handler
    async def report(self, firing: Firing) -> None:
        self.scratchpad += len(await look_up("news"))
        counts["reports"] += 1


async def client(system, users):
    """A task lasts a twentieth of the run, and then its session is left to expire."""
    while True:
        user, fault = dice.randrange(AGENTS), dice.random()
        task = f"{user} {int(system.now() * 20 / SECONDS)}"
        ref, prompt = users[str(user)].options(session=task), f"About my {dice.choice(SUBJECTS)}"
        try:
            if fault < 0.02:
                await ref.tell(Assistant.crash)
            with anyio.move_on_after(0.02 if 0.02 < fault < 0.05 else None) as scope:
                result = await ref.ask(Assistant.run, prompt)
                counts["runs"] += 1
            if scope.cancelled_caught:
                await ref.interrupt()
            elif fault > 0.97:
                await memory.feedback(result, Feedback("Be brief", score=0.2))
        except (ModelError, ActorCrashed, ActorStopped, Interrupted):
            counts["failed"] += 1
        await anyio.sleep(0.3)


def sample(file):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return {
        "memory, MB": pages * os.sysconf("SC_PAGESIZE") / 1e6,
        "tasks": len(asyncio.all_tasks()),
        "threads": threading.active_count(),
        "open files": len(os.listdir("/proc/self/fd")),
        "store, MB": sum(each.stat().st_size for each in file.parent.iterdir()) / 1e6,
    }


async def endure(file):
    kept, samples = max(SECONDS / 20, 10), []
    retention = Retention(
        **dict.fromkeys(
            ("message_ids", "dead_letters", "receipts", "history", "trace", "sessions"), kept
        )
    )
    async with open_system(store=file, retention=retention, drain=0) as system:
        users = await system.family(Assistant, name="users", awake=AGENTS, idle=SECONDS / 10)
        reporter = await system.spawn(Reporter, name="reporter", durable=True, restart="permanent")
        await start_job(
            system, Every(1), reporter, Reporter.report, name="job", verify=None, retry=None
        )
        await start_heartbeat(system, [Check(lambda: None, name="well")], name="heart", every=1)
        async with anyio.create_task_group() as tasks:
            for _ in range(CLIENTS):
                tasks.start_soon(client, system, users)
            for _ in range(SAMPLES if SECONDS > 60 else 4):
                await anyio.sleep(SECONDS / (SAMPLES if SECONDS > 60 else 4))
                samples.append(sample(file))
            tasks.cancel_scope.cancel()
    return samples


@pytest.mark.slow
@pytest.mark.skipif(not Path("/proc/self").exists(), reason="it measures through /proc")
def test_nothing_keeps_growing(tmp_path):
    logging.disable()  # pytest would keep each record, with its traceback.
    try:
        samples = anyio.run(endure, tmp_path / "agents.db")
    finally:
        logging.disable(logging.NOTSET)
    print(dict(counts))
    assert (counts["runs"] > 5 * SECONDS, counts["reports"] > SECONDS / 4) == (True, True)
    size, growing = len(samples) // 4, []
    for name in samples[0]:
        quarters = [median(each[name] for each in samples[at * size :][:size]) for at in range(4)]
        print(f"{name:12}", *(f"{each:8.1f}" for each in quarters))
        growing += [name] * (quarters[3] > 1.05 * quarters[2] + 2)
    assert SECONDS <= 60 or growing == []
