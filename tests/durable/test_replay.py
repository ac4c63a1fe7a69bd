"""A turn that runs again repeats no finished call."""

import gc
import weakref
from functools import partial

import anyio
import attrs
import pydantic
import pytest

from actorkit import (
    ActorCrashed,
    ActorStopped,
    DataError,
    MemoryStore,
    OutcomeUnknown,
    Pool,
    ReplayDiverged,
    Retry,
    Semaphore,
    gather,
    idempotency_key,
    open_system,
    race,
    tool,
)
from cast import Counter
from process_tools import key_in_a_process
from stored import Clerk, approval, clerk, deploy, run_for
from virtual_time import takes

pytestmark = pytest.mark.anyio


@pytest.fixture
def store():
    return MemoryStore()


class Effects(list):
    """A tool that notes each time its body runs, and returns the count."""

    def tool(self, **options):
        async def effect(label="", seconds: float = 0) -> int:
            self.append(label)
            count = len(self)
            await anyio.sleep(seconds)
            return count

        return tool(**options)(effect)


@pytest.fixture
def effects():
    return Effects()


async def twice(store, first, second=None):
    """Cut the turn off after five seconds, and let it run again."""

    def slowly(script):
        async def turn(self):
            result = await script(self)
            await anyio.sleep(10)
            return result

        return turn

    assert await run_for(5, store, slowly(first), start=True) == []
    return await run_for(100, store, slowly(second or first))


async def test_finished_calls_match_by_name_arguments_and_occurrence(store, effects):
    effect = effects.tool()

    async def old(self):
        return [await effect("a"), await effect("b"), await effect("a")]

    async def new(self):
        return [await effect(label="b"), await effect("new"), await effect("a"), await effect("a")]

    assert await twice(store, old, new) == [[2, 4, 1, 3]]
    assert effects == ["a", "b", "a", "new"]


async def test_a_call_that_was_cut_off_is_repeated_under_the_same_key(store):
    keys = []

    @tool(retry=Retry(attempts=2, on=OSError))
    async def charge(amount):
        keys.append(idempotency_key())
        if len(keys) == 2:
            raise OSError
        await anyio.sleep(6)

    async def script(self):
        await charge(5)
        await charge(5)

    await twice(store, script)
    assert keys[0] == keys[1] == keys[2] != keys[3]


@pytest.mark.real_time
async def test_the_key_is_there_in_threads_and_processes_and_outside_turns():
    first, second = await tool(lambda: idempotency_key())(), await key_in_a_process()
    assert len(first) == len(second) == 32
    assert first != second
    with pytest.raises(RuntimeError, match="belongs in the body of a @tool"):
        idempotency_key()


async def test_a_tool_that_must_not_repeat_raises_outcome_unknown(store, effects):
    effect = effects.tool(on_unknown="fail")

    async def script(self):
        try:
            return await effect("pay", seconds=8)
        except OutcomeUnknown as error:
            return str(error)

    (text,) = await twice(store, script)
    assert "effect was cut off" in text
    assert effects == ["pay"]


async def test_a_call_that_only_waited_for_its_guard_has_not_begun(store, effects):
    slots = Semaphore(1)
    effect = effects.tool(on_unknown="fail", guards=[slots])

    async def script(self):
        return await effect("pay")

    async with slots:
        await run_for(5, store, script, start=True)
    assert await run_for(5, store, script) == [1]


async def test_leaving_the_recorded_path_never_repeats_such_a_tool(store, effects):
    effect = effects.tool(on_unknown="fail")

    async def script(self, amount):
        await effect(amount)
        await anyio.sleep(10)

    await run_for(5, store, partial(script, amount=100), start=True)
    async with deploy(store, partial(script, amount=120)) as (system, _):
        await anyio.sleep(20)
    assert [type(letter.error) for letter in system.dead_letters] == [ReplayDiverged]
    assert effects == [100]


@pytest.mark.parametrize("own_tasks", [False, True])
async def test_a_new_call_beside_a_recorded_one_is_no_divergence(store, effects, own_tasks):
    effect = effects.tool(on_unknown="fail")

    async def later(waits, label):
        await anyio.sleep(waits[label])
        await effect(label)

    async def script(self, waits):
        calls = [partial(later, Waits(waits), label) for label in "ab"]
        if not own_tasks:
            return await gather(*calls)
        async with anyio.create_task_group() as tasks:
            for call in calls:
                tasks.start_soon(call)

    first, again = {"a": 9, "b": 0}, {"a": 0, "b": 0.01 if own_tasks else 3}
    assert len(await twice(store, partial(script, waits=first), partial(script, waits=again))) == 1
    assert effects == ["b", "a"]


async def test_equal_calls_in_two_branches_each_get_their_own_result(store, effects):
    effect = effects.tool()

    async def branch(seconds):
        await effect("wait", seconds)
        return await effect("roll")

    async def script(self):
        return await gather(partial(branch, 2), partial(branch, 1))

    assert await twice(store, script) == [[4, 3]]


async def test_time_ids_names_and_winners_are_recorded(store, effects):
    effect, runs = effects.tool(), []

    async def sleep(label):
        await anyio.sleep({"first": 2, "second": 3 if runs else 1}[label])
        return label

    async def script(self):
        system = self.system
        found = [system.now(), system.new_id(), system.new_id(), (await self.spawn(Counter)).path]
        found += [await race(partial(sleep, "first"), partial(sleep, "second"))]
        await effect(found)
        runs.append(found)

    await twice(store, script)
    assert runs[0] == runs[1]
    assert runs[0][1] != runs[0][2]
    assert len(effects) == 1


async def test_generated_names_are_new_to_the_store(store):
    names = set()
    for _ in range(3):
        async with open_system(store=store) as system:
            names.add((await system.spawn(Counter)).name)
    assert len(names) == 3


async def test_the_loser_of_a_race_is_not_unknown(store, effects):
    effect = effects.tool(on_unknown="fail")

    async def quick():
        await anyio.sleep(1)
        return await effect("quick")

    async def script(self):
        winner = await race(partial(effect, "slow", 9), quick)
        await anyio.sleep(6)
        await effect("after")
        return winner

    assert await twice(store, script) == [2]
    assert effects == ["slow", "quick", "after"]


class Refused(Exception):
    def __init__(self, *, status):
        super().__init__(f"status {status}")
        self.status = status


async def test_a_tools_error_is_recorded_with_its_type_and_fields(store):
    calls = []

    @tool
    async def fetch(error):
        calls.append(error)
        raise Refused(status=404) if error == "own" else FileNotFoundError(2, "gone", "a.txt")

    async def script(self):
        with pytest.raises(Refused, match=r"^status 404$") as refused:
            await fetch("own")
        with pytest.raises(FileNotFoundError, match=r"gone: 'a\.txt'") as missing:
            await fetch("os")
        return [refused.value.status, missing.value.errno]

    assert await twice(store, script) == [[404, 2]]
    assert calls == ["own", "os"]


async def test_a_tool_inside_an_unfinished_tool_is_not_repeated(store, effects):
    inner = effects.tool(on_unknown="fail")

    @tool
    async def outer(seconds):
        count = await inner("inner")
        await anyio.sleep(seconds)
        return count

    async def script(self):
        return [await outer(0), await outer(8), await inner("inner")]

    assert await twice(store, script) == [[1, 2, 3]]


async def test_sends_are_not_repeated(store):
    async def script(self):
        bank, counter = self.system.lookup(Clerk, "bank"), self.system.lookup(Counter, "counter")
        await bank.tell(Clerk.add, 1)
        await counter.tell(Counter.add, 1)
        await bank.signal(approval, True)
        answers = [await bank.ask(Clerk.add, 10), await counter.ask(Counter.add, 10)]
        answers.append(await bank.ask(Clerk.total))
        await anyio.sleep(10)
        return answers

    for seconds in (5, 20):
        async with open_system(store=store, drain=0) as system:
            bank, counter = (
                await clerk(system, name="bank"),
                await system.spawn(Counter, name="counter"),
            )
            await bank.ask(Clerk.add, 100)
            ref = await clerk(system, script)
            await ref.options(message_id="x").tell(Clerk.work)
            await anyio.sleep(seconds)
            found = [
                await ref.ask(Clerk.seen),
                await bank.ask(Clerk.total),
                await counter.ask(Counter.total),
            ]
    assert found == [[[111, 11, 111]], 211, 0]


async def test_an_unfinished_ask_of_a_durable_actor_is_joined_even_days_later(store):
    async def script(self):
        return await self.system.lookup(Clerk, "bank").ask(Clerk.note, "once", seconds=10)

    async with open_system(store=store, drain=0) as system:
        await clerk(system, name="bank")
        await (await clerk(system, script)).tell(Clerk.work)
        await anyio.sleep(5)
    async with open_system(store=store) as system:
        bank = await clerk(system, name="bank")
        await anyio.sleep(3 * 86_400)
        await bank.ask(Clerk.add, 1)
        ref = await clerk(system, script)
        await anyio.sleep(1)
        assert await ref.ask(Clerk.seen) == await bank.ask(Clerk.seen) == ["once"]


async def test_stored_work_waits_for_a_peer_that_is_spawned_after_it(store):
    async def script(self):
        await anyio.sleep(1)
        await self.system.lookup(Clerk, "bank").tell(Clerk.add, 1)

    await run_for(0, store, script, start=True)
    with takes(1):  # The wait does not hold up a system that closes.
        async with open_system(store=store) as system:
            await clerk(system, script)
    async with open_system(store=store) as system:
        await clerk(system, script)
        await anyio.sleep(10)
        bank = await clerk(system, name="bank")
        await anyio.sleep(1)
        assert await bank.ask(Clerk.total) == 1


async def test_new_work_fails_at_once_if_a_peer_is_missing(store):
    async def script(self):
        await self.system.lookup(Clerk, "nobody").tell(Clerk.add, 1)

    async with deploy(store, script) as (_, ref):
        with takes(0), pytest.raises(ActorCrashed) as crashed:
            await ref.ask(Clerk.work)
    assert isinstance(crashed.value.__cause__, ActorStopped)


@pytest.mark.parametrize("cause", ["shutdown", "sibling"])
async def test_a_callee_that_is_stopped_first_does_not_crash_the_turn(store, cause):
    async def script(self):
        return await self.system.lookup(Counter, "counter").ask(Counter.add_slowly, 1, 5)

    async def start(system):
        return await clerk(system, script), await system.spawn(Counter, name="counter")

    async with open_system(store=store, drain=0, strategy="one_for_all") as system:
        ref, _ = await start(system)
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        if cause == "sibling":
            await (await system.spawn(Clerk)).tell(Clerk.add, "not a number")
            await anyio.sleep(10)
    async with open_system(store=store) as system:
        ref, _ = await start(system)
        await anyio.sleep(10)
        assert await ref.ask(Clerk.seen) == [1]


async def test_a_turn_that_runs_again_finds_the_children_that_it_gave_to_the_system(store):
    async def script(self):
        await (await self.system.spawn(Counter, name="helper")).tell(Counter.add, 1)
        await Pool(Counter, workers=1).start(self.system)
        await anyio.sleep(5)

    async with open_system(store=store) as system:
        team = await system.supervisor("team", strategy="one_for_all")
        ref, sibling = await clerk(team, script), await team.spawn(Counter)
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        await sibling.tell(Counter.add, "not a number")
        await anyio.sleep(10)
        assert await ref.ask(Clerk.seen) == [None]
        assert await system.lookup(Counter, "helper").ask(Counter.total) == 1
        assert len(system.tree().children) == 3


async def test_a_new_field_with_a_default_does_not_make_a_call_new(store, effects):
    effect = effects.tool()
    old = attrs.make_class("Query", ["text"])
    new = attrs.make_class("Query", {"text": attrs.field(), "tags": attrs.field(factory=list)})

    async def script(self, cls):
        return await effect(cls({"b", "a"}))

    assert await twice(store, partial(script, cls=old), partial(script, cls=new)) == [1]


async def test_a_recorded_result_that_no_longer_fits_keeps_the_message(store, caplog):
    def script(kind):
        @tool
        async def fetch() -> kind:
            return "text"

        async def turn(self):
            return [await fetch(), await anyio.sleep(10)]

        return turn

    await run_for(5, store, script(str), start=True)
    async with deploy(store, script(int)) as (system, ref):
        await ref.join()
    assert system.dead_letters == []
    assert "clerk: the result of fetch is declared as int" in caplog.text
    assert await run_for(20, store, script(str)) == [["text", None]]


async def test_what_cannot_be_recorded_is_refused_by_name(store):
    @tool
    async def use(client):
        return object() if client is None else None

    async def script(self):
        with pytest.raises(DataError, match="a call of use has a part of type Lock"):
            await use(type("Lock", (), {})())
        with pytest.raises(DataError, match="the result of use is of type object"):
            await use(None)
        return "both"

    assert await run_for(1, store, script, start=True) == ["both"]


async def test_a_changed_default_is_another_argument(store, effects):
    effect = effects.tool()

    async def script(self, model):
        return await effect(attrs.make_class("Job", {"model": attrs.field(default=model)})())

    assert await twice(store, partial(script, model="small"), partial(script, model="large")) == [2]


async def test_a_model_is_known_by_its_values_in_any_order(store, effects):
    class Mail(pydantic.BaseModel):
        to: set[int]
        password: pydantic.SecretStr

    effect = effects.tool()

    async def script(self, to, passwords):
        return [await effect(Mail(to=to, password=password)) for password in passwords]

    first, second = (
        partial(script, to=[0, 8], passwords="a"),
        partial(script, to=[8, 0], passwords="ba"),
    )
    assert await twice(store, first, second) == [[2, 1]]


async def test_a_branch_never_takes_the_record_of_one_beside_it(store, effects):
    effect = effects.tool()

    async def order(system, name, seconds):
        await anyio.sleep(seconds[name])
        await effect((name, system.new_id()))

    async def script(self, seconds):
        await gather(
            lambda: order(self.system, "a", seconds), lambda: order(self.system, "b", seconds)
        )

    await run_for(5, store, partial(script, seconds=Waits({"a": 0, "b": 9})), start=True)
    await run_for(20, store, partial(script, seconds=Waits({"a": 2, "b": 0})))
    assert [name for name, _ in effects] == ["a", "b"]
    assert effects[0][1] != effects[1][1]


class Waits:
    """Not data, so it does not tell one run's branches from the other's."""

    def __init__(self, seconds):
        self.seconds = seconds

    def __getitem__(self, name):
        return self.seconds[name]


async def test_branches_may_change_their_order(store, effects):
    effect = effects.tool(on_unknown="fail")

    async def script(self, labels):
        return sorted(await gather(*(lambda label=label: effect(label) for label in labels)))

    assert await twice(store, partial(script, labels="ab"), partial(script, labels="ba")) == [
        [1, 2]
    ]


async def test_a_chain_of_sends_keeps_no_finished_turn_in_memory(store):
    arguments = []

    async def tick(self, marker):
        arguments.append(weakref.ref(marker))
        await self.ref.options(delay=1).tell(Clerk.work, frozenset([len(arguments)]))

    async with deploy(store, tick) as (_, ref):
        await ref.tell(Clerk.work, frozenset([len(arguments)]))
        await anyio.sleep(50)
        gc.collect()
        assert len(arguments) >= 50
        assert not any(each() for each in arguments[:-2])
