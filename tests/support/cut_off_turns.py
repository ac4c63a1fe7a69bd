"""The program that wrote the files cut-off-1 and cut-off-2 in tests/store/fixtures.

It ran on the release that introduced each format, and died in the middle of each of these
scenarios. Every later version must resume them and repeat nothing, so the scenarios may not change.

To write a store of a new format: `python tests/support/cut_off_turns.py FILE.db FILE.sql`.
"""

import os
import sqlite3
import subprocess
import sys
import tempfile
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

import anyio
import attrs

from actorkit import (
    Actor,
    ActorCrashed,
    Pipeline,
    Retention,
    gather,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Handoff,
    Message,
    Notebook,
    Offer,
    Request,
    ScriptedModel,
    Team,
    Worker,
    Workspace,
    best_of,
)
from actorkit.memory import Document, Memory, Prefetch, Recall, Session
from actorkit.schedule import Every, Firing, hold_lease, start_job
from agent_kit import call

CENTURY = 100 * 365 * 86400
FIXTURES = Path(__file__).parents[1] / "store" / "fixtures"


class World:
    """What happens outside the store: the effects of tools and the requests to models."""

    effects: list[str] = []  # noqa: RUF012
    is_writing = False
    paused = 0
    folder = None


async def pause_while_writing():
    if World.is_writing:
        World.paused += 1
        await anyio.sleep_forever()


def scripted(name, replies, pause_at=None, **options):
    """A model that chooses its reply by the last tool result or prompt."""

    async def script(request):
        if not request.tools:
            World.effects.append(f"{name} summarises")
            return "A summary."
        texts = [each.text for each in request.messages if each.status != "note"]
        cue = next(cue for cue in replies if cue in texts[-1])
        if cue == pause_at:
            await pause_while_writing()
        World.effects.append(f"{name} reads {cue}")
        return replies[cue]

    return ScriptedModel(script, **options)


@tool(on_unknown="fail")
async def pay(to: str) -> str:
    World.effects.append(f"pay {to}")
    return f"paid {to}"


@tool
async def look_up(topic: str) -> str:
    World.effects.append(f"look up {topic}")
    return f"about {topic} ".ljust(1300, "x")


async def read_the_manual() -> str:
    World.effects.append("read the manual")
    return "Pay promptly."


async def spawn(system, factory, name):
    return await system.spawn(factory, name=name, durable=True)


async def ask_with_id(ref, method, *args):
    return await ref.options(message_id="1").ask(method, *args)


async def agent_run(system, worker_budget=Budget(steps=9), budget=Budget(steps=40)):
    """The agent has used a workspace, a document and a summary. Its second worker is cut off."""
    replies = {"paid ann": "Ann has it.", "paid bob": "Bob has it."}
    replies |= {name: call("pay", to=name) for name in ("ann", "bob")}
    model = scripted("payer", replies, pause_at="paid bob")
    payer = Worker(partial(Agent, model, tools=[pay], budget=worker_budget), name="payer")
    replies = {
        "Settle": [call("write_files", path="a", text="b"), call("look_up", topic="rent")],
        "about rent": [call("set_plan", steps=["pay"]), call("look_up", topic="tax")],
        "about tax": call("look_up", topic="fees"),
        "about fees": call("payer", task="ann"),
        "Ann has it": call("payer", task="bob"),
        "Bob has it": "Settled.",
    }
    factory = partial(
        Agent,
        scripted("boss", replies, window=2000),
        tools=[look_up, payer, Notebook(), Workspace(World.folder)],
        memory=[Prefetch(Document("bills", "how to settle bills", read_the_manual))],
        context=ContextPolicy(keep_rounds=1, summarise_at=0.4),
        budget=budget,
    )
    return (await ask_with_id(await spawn(system, factory, "boss"), Agent.run, "Settle bills")).text


class Careful(Agent):
    model = scripted(
        "careful",
        {"Go": call("pay", to="cy"), "paid cy": call("pay", to="di"), "paid di": "Both paid."},
    )
    tools = (Offer(pay, approval=True, approval_timeout=CENTURY),)

    async def request_approval(self, approval):
        World.effects.append(f"request {approval.arguments}")


async def approval(system):
    """One call was approved and made. The next one waits for its approval."""
    ref, approved = await spawn(system, Careful, "careful"), set()
    await ref.options(message_id="1").tell(Agent.run, "Go")
    while not any("di" in each for each in approved):
        await anyio.sleep(0.01)
        for each in await ref.ask(Agent.approvals):
            if "di" in each.arguments:
                await pause_while_writing()
            if each.arguments not in approved:
                approved.add(each.arguments)
                await ref.signal(Agent.approval, True, id=each.id)
    return (await ask_with_id(ref, Agent.run, "Go")).text


async def start_team(system, budget=Budget(steps=20)):
    sales = scripted("sales", {"Refund": call("transfer_to_billing", note="It is theirs.")})
    replies = {"Refund": call("pay", to="ed"), "paid ed": call("pay", to="flo")}
    replies |= {"paid flo": "Refunded.", "Hello": "Hello to you."}
    billing = scripted("billing", dict(reversed(replies.items())), pause_at="paid ed")
    members = [
        Worker(partial(Agent, sales, tools=[Handoff("billing")]), name="sales"),
        Worker(partial(Agent, billing, tools=[pay]), name="billing"),
    ]
    return await spawn(system, partial(Team, members=members, budget=budget), "desk")


async def handoff(system, **settings):
    """The first member has handed over, and the second has made one of its two payments."""
    return (await ask_with_id(await start_team(system, **settings), Team.run, "Refund")).text


async def pipeline(system):
    """Two items have results, of which one is a failure, and the third is cut off."""

    async def weigh(item: str) -> int:
        if item == "third":
            await pause_while_writing()
        World.effects.append(f"weigh {item}")
        if item == "second":
            raise ActorCrashed("no scales")
        return len(item)

    items = ["first", "second", "third"]
    async with Pipeline(weigh).run(system, items, name="weighing", durable=True) as results:
        return [getattr(each, "value", None) or type(each.error) async for each in results]


class Poster(Actor):
    @handler(timeout=None)
    async def post(self, firing: Firing) -> None:
        await pay("the printer")
        await pause_while_writing()
        await pay("the courier")


async def job(system):
    """The job's first slot is half done. After the restart, the next slot is years away."""
    poster, every = await spawn(system, Poster, "poster"), 1 if World.is_writing else 10**9
    running = await start_job(system, Every(every), poster, Poster.post, name="job", verify=None)
    while True:
        await anyio.sleep(0.01)
        if done := [it for it in await running.receipts() if it.status == "done"]:
            return [each.attempts for each in done]


class Learner(Actor):
    @handler(timeout=None)
    async def learn(self) -> None:
        await Memory().remember("The kettle is broken.")
        await Session.current().add_turn("user", "Hello")
        agent = Agent(
            scripted("learner", {"Kept": "Noted.", "Learn": call("remember", lesson="Buy tea.")}),
            memory=[Recall(Memory(), remember="private")],
        )
        await agent.run("Learn")
        await pause_while_writing()
        await Session.current().add_turn("assistant", "Goodbye")

    @handler
    async def recall(self) -> list[list[str]]:
        notes, turns = await Memory().notes(), await Session.current().turns()
        return [sorted(each.text for each in notes), [each.text for each in turns]]


async def memory_write(system):
    """Two notes and one of a session's two turns are written."""
    ref = (await spawn(system, Learner, "learner")).options(session="s")
    await ask_with_id(ref, Learner.learn)
    return await ref.ask(Learner.recall)


class Account:
    def __init__(self, owner):
        self.owner = owner

    @tool(on_unknown="fail")
    async def charge(self, amount: int) -> str:
        World.effects.append(f"charge {self.owner} {amount}")
        return f"{self.owner} {amount}"


def movement(sign):
    @handler
    async def move(self, amount: int) -> int:
        self.scratchpad += sign * amount
        return self.scratchpad

    return move


class Till(Actor[int]):
    withdraw = movement(-1)

    @handler
    async def crash(self) -> None:
        World.effects.append("crash")
        raise OSError("jammed")

    @query
    def total(self) -> int:
        return self.scratchpad


class Shop(Actor):
    @handler(timeout=None)
    async def trade(self) -> list[object]:
        till, found = self.system.lookup(Till, "till"), []

        async def charge(owner, amount):
            found.append(await Account(owner).charge(amount))

        @tool
        async def open_up(lease) -> None:
            World.effects.append("open up")

        async def bid(price, state):
            return float(len(await pay(f"bidder {price}")))

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(charge, "gus", 1)
            tasks.start_soon(charge, "hal", 2)
        found.sort()
        found += await gather(*(partial(Account(it).charge, 3) for it in ("ida", "jo")))
        async with hold_lease(self.system, "shop", ttl=0.5) as lease:
            await open_up(lease)
        found.append((await best_of([partial(bid, 1), partial(bid, 22)], {}, float)).index)
        request = Request([Message("user", "Name it")])
        found.append((await scripted("namer", {})(request)).text)
        found.append(await till.ask(Till.withdraw, 5))
        with suppress(ActorCrashed):
            await till.ask(Till.crash)
        await till.options(delay=CENTURY).tell(Till.withdraw, 100)
        await pause_while_writing()
        return [*found, await till.ask(Till.total)]


async def other_calls(system):
    """Tools on objects, in tasks and branches, and handlers that a factory function made."""
    await spawn(system, Till, "till")
    return await ask_with_id(await spawn(system, Shop, "shop"), Shop.trade)


# For each scenario: its result, and the only effects that it may have when it is resumed.
EXPECTED = {
    agent_run: ("Settled.", ["payer reads paid bob", "boss reads Bob has it"]),
    approval: ("Both paid.", ["pay di", "careful reads paid di"]),
    handoff: ("Refunded.", ["billing reads paid ed", "pay flo", "billing reads paid flo"]),
    pipeline: ([5, ActorCrashed, 5], ["weigh third"]),
    job: ([1], ["pay the courier"]),
    memory_write: ([["Buy tea.", "The kettle is broken."], ["Hello", "Goodbye"]], []),
    other_calls: (["gus 1", "hal 2", "ida 3", "jo 3", 1, "A summary.", -5, -5], []),
}


async def resume(store, scenario, **settings):
    """Return the scenario's result and its effects."""
    with tempfile.TemporaryDirectory() as World.folder:
        World.effects = []
        async with open_system(store=store, drain=0) as system:
            result = await scenario(system, **settings)
        return result, World.effects + [f"write {it}" for it in os.listdir(World.folder)]


async def write(store):
    World.is_writing, World.folder = True, tempfile.mkdtemp()
    retention = Retention(**dict.fromkeys(attrs.fields_dict(Retention), CENTURY))
    async with open_system(store=store, retention=retention, trace=None) as system:
        async with anyio.create_task_group() as tasks:
            for scenario in EXPECTED:
                tasks.start_soon(scenario, system)
            with anyio.fail_after(20):
                while World.paused < len(EXPECTED):  # noqa: ASYNC110
                    await anyio.sleep(0.05)
            await anyio.sleep(0.3)
            print(*World.effects, sep="\n", flush=True)
            os._exit(0)


def write_both(file, dump):
    from daemons import Postgres, program

    subprocess.run([sys.executable, __file__, file], check=True)
    with closing(sqlite3.connect(file)) as connection:
        connection.execute("VACUUM")
        connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    os.remove(f"{file}-lock")
    with Postgres() as postgres:
        subprocess.run([sys.executable, __file__, url := postgres.new_database()], check=True)
        words = [program("pg_dump"), "--inserts", "--no-owner", url]
        lines = subprocess.check_output(words, text=True).splitlines()
    Path(dump).write_text(
        "".join(f"{it}\n" for it in lines if it and it[:2] != "--" and it[0] != "\\")
    )


if __name__ == "__main__":
    write_both(*sys.argv[1:]) if sys.argv[2:] else anyio.run(write, sys.argv[1])
