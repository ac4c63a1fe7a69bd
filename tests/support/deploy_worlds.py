"""Generated durable programs that are killed, and restarted with other settings.

Each program writes what really happens to a ledger, which `check` then reads. A line is one of:

    begin OWNER KEY    the body of a tool or a model was entered, under this idempotency key
    got SITE RESULT    a place in the program has received a result, which is "OWNER KEY NONCE"
    interrupted        `interrupt` has returned True
    done               the message has its final outcome

To kill real processes: `python tests/support/deploy_worlds.py FOLDER KILLS`.
"""

import json
import multiprocessing
import os
import sys
import time
from collections import Counter, defaultdict
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from random import Random

import anyio

from actorkit import (
    Actor,
    Interrupted,
    OutcomeUnknown,
    gather,
    handler,
    idempotency_key,
    named_branch,
    open_system,
    tool,
)
from actorkit.agents import (
    Agent,
    Budget,
    ContextPolicy,
    Handoff,
    Notebook,
    Offer,
    ScriptedModel,
    Team,
    ToolCall,
    Worker,
)
from actorkit.testing.killing import Program, current_program


def kind_of(seed):
    return Random(seed).choice(["tasks", "agent", "team"])


class Deploy:
    """The world of one process. The program is the same in all deploys, and the settings differ."""

    current = None

    def __init__(self, seed, number, write, tick):
        self.seed, self.write, self.tick = seed, write, tick
        self.dice = Random(f"{seed} {number}")
        self.kind = kind_of(seed)
        Deploy.current = self

    async def dawdle(self):
        await anyio.sleep(self.dice.choice([0, 0, 1, 3]) * self.tick)

    async def effect(self, owner):
        self.write(f"begin {owner} {(key := idempotency_key())}")
        await self.dawdle()
        return f"{owner} {key} {self.dice.getrandbits(32)}"


# Programs of task groups, with tools on several objects.


class Account:
    def __init__(self, owner, api_key):
        self.owner, self.api_key, self.calls = owner, api_key, 0

    @tool
    async def balance(self) -> str:
        self.calls += 1
        return await Deploy.current.effect(f"{self.owner}.balance")

    @tool(on_unknown="fail")
    async def charge(self, reference: str) -> str:
        return await Deploy.current.effect(f"{self.owner}.charge")


def notifier(owner, token):
    @tool
    async def notify() -> str:
        return await Deploy.current.effect(f"{owner}.notify") + token[:0]

    return notify


class Workflow(Actor):
    @handler(timeout=None, interrupted="commit")
    async def run(self, prompt: str) -> None:
        for stage in range(Random(Deploy.current.seed).randint(1, 2)):
            await self.stage(f"s{stage}", is_nested=False)

    async def stage(self, prefix, is_nested):
        deploy = Deploy.current
        plan = Random(f"{deploy.seed} {prefix}")
        way = plan.choice(["group", "group", "named", "gather"])
        owners = [f"{prefix}-{name}" for name in ("ann", "bob", "cy")[: plan.randint(2, 3)]]
        deploy.dice.shuffle(owners)
        if plan.random() < 0.3:  # Some tasks are known only by a number.
            serve = partial(self.serve_number, dict(enumerate(sorted(owners))), way, is_nested)
            calls = [partial(serve, sorted(owners).index(owner)) for owner in owners]
        else:
            calls = [partial(self.serve, owner, way == "named", is_nested) for owner in owners]
        if way == "gather":
            return await gather(*calls, limit=plan.choice([None, 2]))
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(call)

    async def serve_number(self, owners, way, is_nested, customer):
        await self.serve(owners[customer], way == "named", is_nested)

    async def serve(self, owner, is_named, is_nested):
        deploy = Deploy.current
        plan = Random(f"{deploy.seed} {owner} calls")
        # A deploy may keep a key, rotate it, or return to an earlier one.
        token = deploy.dice.choice(["blue", "green", str(deploy.dice.random())])
        account, notify = Account(owner, token), notifier(owner, token)
        with named_branch(owner) if is_named else nullcontext():
            for number in range(plan.randint(1, 3)):
                await deploy.dawdle()
                verb = plan.choice(["balance", "balance", "charge", "notify", "stage"])
                if verb == "stage":
                    if not is_nested:
                        await self.stage(f"{owner}{number}", is_nested=True)
                    continue
                call = {"balance": account.balance, "notify": notify}.get(verb)
                with suppress(OutcomeUnknown):
                    result = await (call() if call else account.charge(self.system.new_id()))
                    deploy.write(f"got {owner}.{verb}#{number} {result}")


# Programs of agents and teams.


@tool(on_unknown="fail")
async def pay(to: str) -> str:
    return await Deploy.current.effect(f"{to}.charge")


@tool
async def fetch(to: str) -> str:
    return await Deploy.current.effect(f"{to}.fetch")


def model_for(name, has_workers, last_call):
    async def script(request):
        deploy = Deploy.current
        prompts = [it for it in request.messages if it.role == "user" and it.status == "ok"]
        if "Hello" in prompts[-1].text.splitlines()[-1]:
            return "Hello."
        task = name if name != "worker" else prompts[-1].text.rpartition(" ")[2]
        replies = [it for it in request.messages if it.role == "assistant" and it.calls]
        results = {it.call_id: it for it in request.messages if it.role == "tool"}
        for step, reply in enumerate(replies):
            deploy.write(f"got {task}-{step}.model# {reply.text}")
            for call in reply.calls:
                if call.name in ("pay", "fetch") and results[call.id].status == "ok":
                    verb = "charge" if call.name == "pay" else "fetch"
                    site = f"{json.loads(call.arguments)['to']}.{verb}#"
                    deploy.write(f"got {site} {results[call.id].text}")
        text = await deploy.effect(f"{(here := f'{task}-{len(replies)}')}.model")
        plan = Random(f"{deploy.seed} {here}")
        if len(replies) >= Random(f"{deploy.seed} {task}").randint(1, 2):
            return [text, *last_call]
        names = plan.choices(["pay", "fetch", *["worker"] * has_workers], k=plan.randint(1, 2))
        keys = {"pay": "to", "fetch": "to", "worker": "task"}
        return [text, *(ToolCall(it, {keys[it]: f"{here}-{n}"}) for n, it in enumerate(names))]

    return ScriptedModel(script)


def some_budget(dice):
    budgets = [
        Budget(steps=dice.randint(15, 60)),
        Budget(tokens=10**6, seconds=9000),
        Budget(steps=2),
    ]
    return dice.choices([None, *budgets], [3, 3, 3, 1])[0]


class Member(Agent):
    @asynccontextmanager
    async def lifespan(self):
        await Deploy.current.dawdle()
        yield

    async def request_approval(self, approval):
        await self.ref.signal(Agent.approval, True, id=approval.id)


def agent_factory(name, has_workers=True, hands_off=False):
    dice = Deploy.current.dice
    tools = [Offer(pay, approval=dice.random() < 0.4), fetch, *[Notebook()] * dice.randint(0, 1)]
    if has_workers:
        sees = dice.choice(["task", "all"])
        tools.append(Worker(agent_factory("worker", False), name="worker", sees=sees))
    if dice.random() < 0.15:
        del tools[dice.randrange(len(tools))]
    return partial(
        Member,
        model_for(name, has_workers, [ToolCall("transfer_to_second")] * hands_off),
        tools=[*tools, *[Handoff("second")] * hands_off],
        instructions="Be brief. " * dice.randint(0, 9),
        budget=some_budget(dice),
        context=ContextPolicy(mask_after=dice.choice([1, 10]), mask_batch=dice.choice([1, 10])),
    )


class Desk(Team):
    def route(self, prompt):
        return "second" if prompt == "Hello" else None


def factory_for(deploy):
    if deploy.kind == "tasks":
        return Workflow
    if deploy.kind == "agent":
        return agent_factory("first")
    members = [
        Worker(agent_factory("first", hands_off=True), name="first"),
        Worker(agent_factory("second"), name="second"),
    ]
    return partial(Desk, members=members, budget=some_budget(deploy.dice))


async def live(store, deploy, *, may_interrupt):
    """One life of the process: it finishes the message, or interrupts it."""
    method = {"tasks": Workflow.run, "agent": Member.run, "team": Desk.run}[deploy.kind]
    async with open_system(store=store, drain=0) as system:
        top = await system.spawn(factory_for(deploy), name="top", durable=True)
        await top.options(message_id="1").tell(method, "go")
        if may_interrupt and deploy.dice.random() < 0.3:
            await deploy.dawdle()
            if await top.interrupt("1"):
                deploy.write("interrupted")
        with suppress(Interrupted):
            await top.options(message_id="1").ask(method, "go")
        deploy.write("done")
        if deploy.kind != "tasks":  # This wakes a member that might still have the old task.
            await top.ask(method, "Hello")
        await anyio.sleep(10 * deploy.tick)
        assert system.dead_letters == []


def check(lines):
    """Return how many calls were made, and how many of them again after being cut off."""
    keys, results, received = defaultdict(Counter), {}, set()
    is_over = False
    for line in lines:
        verb, *words = line.split()
        if verb == "begin":
            owner, key = words
            assert not is_over, f"{line} comes after the interruption or the end"
            assert key not in received, f"{line} repeats a finished call"
            keys[owner][key] += 1
            assert keys[owner][key] == 1 or not owner.endswith(".charge"), f"{line} pays twice"
        elif verb == "got":
            site, owner, key, _ = words
            assert site.partition("#")[0] == owner, f"{line} is another call's result"
            assert results.setdefault(site, words[1:]) == words[1:], f"{line} has changed"
            received.add(key)
        else:
            is_over = True
    assert "done" in lines
    assert len({key for _, key, _ in results.values()}) == len(results), "two sites share a result"
    return keys


def check_program(seed, lines):
    keys = check(lines)
    kind, allowed = kind_of(seed), Counter()
    for owner, made in keys.items():
        if kind == "tasks":
            name, _, verb = owner.partition(".")
            plan = Random(f"{seed} {name} calls")
            verbs = ["balance", "balance", "charge", "notify", "stage"]
            allowed[owner] = [plan.choice(verbs) for _ in range(plan.randint(1, 3))].count(verb)
        assert len(made) <= max(allowed[owner], 1), f"{owner} was called again under a new key"
    calls = sum(map(len, keys.values()))
    again = sum(it.total() for it in keys.values()) - calls
    return Counter(
        {kind: 1, "calls": calls, "cut off": again, "interrupted": "interrupted" in lines}
    )


async def simulated(totals, sim):
    """One program, which is killed or stopped once or twice before its last life."""
    seed, lines = sim.random.getrandbits(48), []
    for number in range(sim.random.randint(1, 2)):
        is_a_kill = sim.random.random() < 0.8
        await _cut_off(sim, seed, number, lines, is_a_kill)
        totals["kills in mid-turn" if is_a_kill else "stops in mid-turn"] += "done" not in lines
    await live(sim.store, Deploy(seed, 2, lines.append, 1), may_interrupt=True)
    totals.update(check_program(seed, lines))


async def _cut_off(sim, seed, number, lines, is_a_kill):
    """It ends a few steps of the scheduler after a random line, as `kill_anywhere` would end it."""
    program, reached = Program(), anyio.Event()
    goal = len(lines) + sim.random.randint(1, 12)

    def write(line):
        if not program.killed:  # A simulated kill lets `finally` blocks run.
            lines.append(line)
        if len(lines) >= goal:
            reached.set()

    async def strike():
        await reached.wait()
        for _ in range(sim.random.randint(0, 20)):
            await anyio.lowlevel.checkpoint()
        program.kill() if is_a_kill else program.scope.cancel()

    async with anyio.create_task_group() as tasks:
        tasks.start_soon(strike)
        token = current_program.set(program)
        try:
            with program.scope:
                await live(sim.store, Deploy(seed, number, write, 1), may_interrupt=number > 0)
        except Exception:
            if not program.killed:
                raise
        current_program.reset(token)
        tasks.cancel_scope.cancel()


def in_a_process(folder, seed, number):
    descriptor = os.open(folder / f"{seed}.txt", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    deploy = Deploy(seed, number, lambda line: os.write(descriptor, f"{line}\n".encode()), 0.004)
    work = partial(live, folder / f"{seed}.db", deploy, may_interrupt=number > 0)
    anyio.run(work, backend=("asyncio", "trio")[(seed + number) % 2])


def kill_real_processes(folder, kills):
    """Each kill comes after a random line of the ledger, so that it lands in the middle of work."""
    dice, totals, seed = Random(0), Counter(), 0
    while totals["kills in mid-turn"] < kills:
        (ledger := folder / f"{(seed := seed + 1)}.txt").touch()
        for number in range(lives := dice.randint(2, 4)):
            goal = len(ledger.read_text().splitlines()) + dice.randint(1, 10)
            arguments = folder, seed, number
            process = multiprocessing.get_context("fork").Process(
                None, in_a_process, args=arguments
            )
            process.start()
            while number < lives - 1 and process.is_alive():
                if len(ledger.read_text().splitlines()) >= goal:
                    time.sleep(dice.random() * 0.005)
                    process.kill()
                    break
                time.sleep(0.001)
            process.join(100)
            assert process.exitcode in (0, -9), f"the program {seed} failed"
            totals["kills in mid-turn"] += "done" not in ledger.read_text()
        totals.update(check_program(seed, ledger.read_text().splitlines()))
    print(json.dumps(totals))


if __name__ == "__main__":
    import trio  # noqa: F401 (so that no forked process spends its time on imports)

    import actorkit.trace.recorder  # noqa: F401

    kill_real_processes(Path(sys.argv[1]), int(sys.argv[2]))
