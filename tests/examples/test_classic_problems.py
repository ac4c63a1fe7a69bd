"""The classic problems keep their invariants in every schedule, and broken variants do not."""

import importlib.util
import re
import subprocess
import sys
from itertools import accumulate
from pathlib import Path

import anyio
import pytest

from actorkit import handler, open_system
from actorkit.testing import Probe, ScheduleFailure, explore

EXAMPLE = Path(__file__).parents[2] / "examples" / "classic_problems.py"
spec = importlib.util.spec_from_file_location(EXAMPLE.stem, EXAMPLE)
# The store resolves annotations such as "Ref[Account]" through sys.modules.
problems = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(problems)

# Ann can afford both of her transfers only if Bob's money arrives first.
TRANSFERS = [("ann", "bob", 70), ("bob", "ann", 50), ("ann", "eve", 70)]


def test_the_program_prints_a_line_for_each_problem():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=100)
    assert (done.returncode, done.stderr) == (0, "")
    buffer, philosophers, barber, bank = done.stdout.splitlines()
    assert "30 items" in buffer
    assert "15 meals" in philosophers
    assert sum(map(int, re.findall(r"\d+", barber))) == 12
    assert "{'ann': 50, 'bob': 150, 'eve': 100}" in bank


async def buffer_scenario(sim):
    async with open_system() as system:
        probe = Probe(system)
        taken = await problems.bounded_buffer(system, pairs=3, items_each=2)
    assert sorted(item for items in taken for item in items) == list(range(6))
    sizes = list(accumulate({"put": 1, "take": -1}.get(it.handler, 0) for it in probe.messages))
    assert len(sizes) >= 12
    assert max(sizes) <= problems.BOUND, "the bound is exceeded"


@pytest.mark.slow
def test_every_item_is_consumed_once_and_the_bound_holds():
    assert explore(buffer_scenario, runs=50).schedules > 25


def test_a_buffer_without_its_condition_is_caught(monkeypatch):
    class Unbounded(problems.Buffer):
        @handler
        async def put(self, item: int) -> None:
            self.scratchpad.append(item)

    monkeypatch.setattr(problems, "Buffer", Unbounded)
    with pytest.raises(ScheduleFailure, match="the bound is exceeded"):
        explore(buffer_scenario)


async def philosophers_scenario(sim):
    eating, meals, crowds = set(), [], []

    async def eat(seat):
        neighbours = {(seat - 1) % problems.SEATS, (seat + 1) % problems.SEATS}
        assert not eating & neighbours, "two neighbours eat at once"
        eating.add(seat)
        crowds.append(len(eating))
        await anyio.sleep(10)
        eating.remove(seat)
        meals.append(seat)

    sim.stub(problems.eat, eat)
    async with open_system() as system:
        assert await problems.dining_philosophers(system, meals=2) == [2] * problems.SEATS
    assert sorted(meals) == sorted([*range(problems.SEATS)] * 2)
    return max(crowds)


def test_no_neighbours_eat_at_once_and_all_finish():
    async def scenario(sim):
        # Feeding one philosopher at a time would also be safe, so require that two eat together.
        assert await philosophers_scenario(sim) == 2

    assert explore(scenario, runs=50).schedules > 25


def test_philosophers_who_take_one_fork_at_a_time_are_caught(monkeypatch):
    class Hasty(problems.Philosopher):
        @handler(timeout=None)
        async def dine(self, waiter, seat: int, meals: int) -> int:
            forks = [seat, (seat + 1) % problems.SEATS]
            for _ in range(meals):
                for fork in forks:
                    await waiter.ask(problems.Waiter.pick_up, {fork})
                await problems.eat(seat)
                await waiter.tell(problems.Waiter.put_down, set(forks))
            return meals

    monkeypatch.setattr(problems, "Philosopher", Hasty)
    with pytest.raises(ScheduleFailure, match="A hang"):
        explore(philosophers_scenario)


async def barber_scenario(sim):
    haircuts = []

    async def cut_hair(customer):
        haircuts.append(customer)
        await anyio.sleep(10)

    sim.stub(problems.cut_hair, cut_hair)
    async with open_system() as system:
        probe = Probe(system)
        # Five come at once, one as the first haircut ends, and one after the barber is asleep.
        served = await problems.sleeping_barber(system, [0, 0, 0, 0, 0, 10, 100])
    assert sorted(haircuts) == [customer for customer in range(7) if served[customer]]
    assert served[-1]
    waiting = 0
    for message in probe.messages:
        if message.handler == "leave":
            waiting -= 1
        elif message.handler == "enter" and served[message.args[0]]:
            waiting += 1
            assert waiting <= problems.CHAIRS, "the room is overfull"
        elif message.handler == "enter":
            assert waiting == problems.CHAIRS, "a customer is turned away from a free chair"
    assert False in served


@pytest.mark.slow
def test_every_customer_is_served_or_turned_away_and_the_room_is_never_overfull():
    assert explore(barber_scenario, runs=50).schedules > 25


def test_a_room_that_admits_everyone_is_caught(monkeypatch):
    class Crowded(problems.WaitingRoom):
        @handler
        async def enter(self, customer: int, barber) -> bool:
            self.scratchpad.add(customer)
            return self.forward(barber, problems.Barber.serve, customer, self.ref)

    monkeypatch.setattr(problems, "WaitingRoom", Crowded)
    with pytest.raises(ScheduleFailure, match="the room is overfull"):
        explore(barber_scenario)


def check_books(accepted, balances):
    expected = dict.fromkeys(balances, problems.OPENING_BALANCE)
    for (source, target, amount), was_accepted in zip(TRANSFERS, accepted, strict=True):
        if was_accepted:
            expected[source] -= amount
            expected[target] += amount
    assert sum(balances.values()) == 3 * problems.OPENING_BALANCE, "money is not conserved"
    assert balances == expected
    assert min(balances.values()) >= 0


async def bank_scenario(sim):
    async with open_system() as system:
        probe = Probe(system)
        accepted, balances = await problems.bank(system, TRANSFERS)
    check_books(accepted, balances)
    # A later deposit could hide an overdraft, so follow the balances turn by turn.
    running = dict.fromkeys(balances, problems.OPENING_BALANCE)
    for message in probe.messages:
        if message.handler == "deposit":
            running[message.path] += message.args[0]
        elif message.handler == "transfer":
            target, amount = message.args
            if accepted[TRANSFERS.index((message.path, target.path, amount))]:
                running[message.path] -= amount
        assert running[message.path] >= 0, "an account is overdrawn"
    assert running == balances
    return tuple(accepted)


@pytest.mark.slow
def test_transfers_conserve_money_without_overdraft_or_deadlock():
    outcomes = set()

    async def scenario(sim):
        outcomes.add(await bank_scenario(sim))

    explore(scenario, runs=100)
    assert outcomes == {(True, True, True), (True, True, False), (False, True, True)}


def test_accounts_that_ask_each_other_are_caught(monkeypatch):
    class Asking(problems.Account):
        @handler
        async def transfer(self, target, amount: int) -> bool:
            if amount > self.scratchpad:
                return False
            self.scratchpad -= amount
            return await target.ask(Asking.deposit, amount)

    monkeypatch.setattr(problems, "Account", Asking)
    with pytest.raises(ScheduleFailure, match="wait for each other"):
        explore(bank_scenario)


async def killed_bank_scenario(sim):
    async def run():
        async with open_system(store=sim.store) as system:
            return await problems.bank(system, TRANSFERS, durable=True)

    with sim.kill_anywhere():
        await run()
    check_books(*await run())


@pytest.mark.slow
def test_durable_transfers_happen_once_wherever_the_program_is_killed():
    exploration = explore(killed_bank_scenario, runs=200)
    assert exploration.points > 20
    assert exploration.points_missed == 0
