"""Nodes that are killed and paused, and servers that restart. `make soak` makes 100 faults."""

import itertools
import os
import random
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import anyio
import pytest

import bank
import bank_node
from actorkit import ActorStopped, Semaphore, open_system
from actorkit.cluster import Cluster, nodes, owner_of
from bank_node import LEASE
from daemons import Nats
from nodes import Member
from stored import until

FAULTS = int(os.environ.get("FAULTS", "7"))
NATS_SERVERS = int(os.environ.get("NATS_SERVERS", "1"))
# Two owners of one actor would each commit the checkpoint after the same one.
AUDIT = """
CREATE TABLE audit (serial serial, owner text, id int);
CREATE FUNCTION audit() RETURNS trigger LANGUAGE plpgsql AS $$ BEGIN
    INSERT INTO public.audit (owner, id) VALUES (NEW.owner, (NEW.data::json ->> 'id')::int);
    RETURN NULL;
END $$;
CREATE TRIGGER audit AFTER INSERT OR UPDATE ON actorkit.records
    FOR EACH ROW WHEN (NEW.kind = 'checkpoint') EXECUTE FUNCTION audit();
"""


def started(stack, *words):
    process = stack.enter_context(
        subprocess.Popen([sys.executable, *words], stdout=subprocess.PIPE)
    )
    stack.callback(process.kill)
    assert process.stdout.readline() == b"started\n"
    return process


def test_the_bank_keeps_its_books(postgres, url, tmp_path):
    async def touch():
        async with open_system(store=url):
            pass

    def new_node():
        number = next(numbers)
        words = (
            url,
            ",".join(it.url for it in servers),
            trail,
            f"{number * 10**6}",
            ("asyncio", "trio")[number % 2],
        )
        return started(stack, bank_node.__file__, *words)

    def replace(how):
        (old := processes.pop(dice.randrange(3))).send_signal(how)
        assert old.wait(60) == (0 if how == signal.SIGTERM else -how)
        processes.append(new_node())

    def pause():
        (process := dice.choice(processes)).send_signal(signal.SIGSTOP)
        time.sleep(LEASE + 1)
        process.send_signal(signal.SIGCONT)

    def wait_for_work():
        """It has recovered when a transfer that is ordered from now on has been carried out."""
        start, deadline = len(trail.read_text().splitlines()), time.monotonic() + 30
        while True:
            words = [line.split() for line in trail.read_text().splitlines()[start:]]
            if (
                len(
                    {it[1] for it in words if it[0] == "accepted"}
                    & {it[-1] for it in words if it[0] == "effect"}
                )
                >= 10
            ):
                return
            assert time.monotonic() < deadline, "the bank stands still"
            time.sleep(0.1)

    dice, numbers, trail = random.Random(0), itertools.count(), tmp_path / "trail"
    anyio.run(touch)
    postgres.sql(url, AUDIT)
    with ExitStack() as stack:
        servers = [stack.enter_context(each) for each in Nats.several(NATS_SERVERS)]
        processes = [new_node() for _ in range(3)]
        kill, leave = (partial(replace, how) for how in (signal.SIGKILL, signal.SIGTERM))
        faults = [
            kill,
            pause,
            lambda: dice.choice(servers).restart(0.5),
            kill,
            partial(postgres.restart, 0.5),
            pause,
            leave,
        ]
        for fault in itertools.islice(itertools.cycle(faults), FAULTS):
            wait_for_work()
            time.sleep(dice.uniform(0, 0.3))
            fault()
            assert [each.poll() for each in processes] == [None] * 3
        wait_for_work()
        for process in processes:
            process.terminate()
            assert process.wait(60) == 0
    with trail.open("a", buffering=1) as file:
        check = partial(
            bank.check,
            url,
            lambda: trail.read_text().splitlines(),
            partial(print, file=file),
            may_pause=True,
        )
        transfers = anyio.run(check)
    steps = "SELECT id - lag(id) OVER (PARTITION BY owner ORDER BY serial) AS step FROM audit"
    assert postgres.sql(
        url, f"SELECT DISTINCT step FROM ({steps}) AS it WHERE step IS NOT NULL"
    ) == ["1"]
    print(f"{FAULTS} faults, {transfers:,} transfers")


HOLDER = """
import sys, anyio
sys.path.insert(0, sys.argv[3])
from functools import partial
from actorkit import Pool, Semaphore, open_system
from actorkit.cluster import Cluster
from nodes import Member

async def main():
    async with open_system(store=sys.argv[1], cluster=Cluster(sys.argv[2], lease=2)) as system:
        await system.spawn(partial(Member, "first"), name="one", durable=True)
        await Pool(partial(Member, "first"), workers=1).start(system, name="pool")
        async with Semaphore(1, name="only"):
            print("started", flush=True)
            await anyio.sleep_forever()

anyio.run(main)
"""


@pytest.mark.anyio
@pytest.mark.real_time
@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "paused"])
async def test_what_a_silent_node_had_comes_back(url, nats, how):
    async def ask_the_pool():
        with pytest.raises(ActorStopped, match="may or may not"):
            await system.lookup(Member, "pool").ask(Member.add, 1, 1000)

    async def take_the_slot():
        async with Semaphore(1, name="only"):
            assert len(nodes(system)) == 1

    async def ask():
        assert await ref.ask(Member.add, 1, 0.5) == 1

    async def is_unknown():
        return "unknown" in [each.state for each in nodes(system)]

    async def has_joined_again():
        return len(nodes(system)) == 2

    with ExitStack() as stack:
        first = started(stack, "-c", HOLDER, url, nats.url, Path(bank.__file__).parent)
        async with open_system(store=url, cluster=Cluster(nats.url, lease=LEASE)) as system:
            ref = await system.spawn(partial(Member, "second"), name="one", durable=True)
            owner = await owner_of(ref)
            async with anyio.create_task_group() as tasks:
                for work in (ask_the_pool, take_the_slot, ask, partial(until, is_unknown)):
                    tasks.start_soon(work)
                await anyio.sleep(0.2)
                first.send_signal(how)
            assert await owner_of(ref) not in (owner, None)
            if how == signal.SIGSTOP:
                first.send_signal(signal.SIGCONT)
                await until(has_joined_again)
            assert (await ref.ask(Member.add, 1), await ref.ask(Member.where)) == (
                2,
                ("second", ""),
            )


@pytest.mark.anyio
@pytest.mark.real_time
async def test_a_node_hands_over_at_sigterm(url, nats, caplog):
    with ExitStack() as stack:
        first = started(stack, "-c", HOLDER, url, nats.url, Path(bank.__file__).parent)
        async with open_system(store=url, cluster=Cluster(nats.url, lease=LEASE)) as system:
            ref = await system.spawn(partial(Member, "second"), name="one", durable=True)
            assert await ref.ask(Member.where) == ("first", "")
            await ref.tell(Member.add, 1, 0.3)
            first.terminate()
            assert await ref.ask(Member.add, 1) == 2
            assert await anyio.to_thread.run_sync(first.wait) == -signal.SIGTERM
            assert await ref.ask(Member.where) == ("second", "")
    assert caplog.text == ""  # A node that died would be reported when its lease ran out.


def test_the_example(url, nats):
    words = [
        sys.executable,
        Path(bank.__file__).parents[2] / "examples" / "cluster.py",
        url,
        nats.url,
    ]
    with subprocess.Popen([*words, "--rounds", "4"], stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline().startswith(f"1 nodes: ann 1 in {first.pid}")
        second = subprocess.run(
            [*words, "--rounds", "1"], capture_output=True, text=True, check=True
        )
        assert second.stdout.startswith("2 nodes: ")
        assert "fay 5 in" in first.stdout.read() + second.stdout
