"""A call that runs again gets its own record, or is made, or raises an error. It never guesses."""

import asyncio
import dataclasses
import itertools
import secrets
import types
import weakref
from contextlib import nullcontext
from functools import partial

import anyio
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    DataError,
    MemoryStore,
    OutcomeUnknown,
    ReplayDiverged,
    gather,
    handler,
    named_branch,
    open_system,
    query,
    tool,
)
from actorkit.agents import Agent, Message, Request, ScriptedModel
from agent_kit import by_step, call, results
from stored import Clerk, clerk, deploy
from virtual_time import takes

pytestmark = pytest.mark.anyio


class Runs:
    """Runs one turn several times. Each run but the last is cut off after five seconds."""

    def __init__(self):
        self.store, self.effects, self.number = MemoryStore(), [], 0
        self.delays = {}

    async def __call__(self, *scripts):
        for self.number, script in enumerate(scripts, 1):
            async with deploy(self.store, partial(self._turn, script)) as (_, ref):
                if self.number == len(scripts):
                    return await ref.options(message_id="1").ask(Clerk.work)
                await ref.options(message_id="1").tell(Clerk.work)
                await anyio.sleep(5)

    async def _turn(self, script, actor):
        result = await script(actor)
        await anyio.sleep(10)
        return result

    async def error(self, *scripts):
        with pytest.raises(ActorCrashed) as crashed:
            await self(*scripts)
        error = crashed.value.__cause__
        while isinstance(error, ExceptionGroup):
            error = error.exceptions[0]
        assert isinstance(error, ReplayDiverged), error
        return str(error)

    def __repr__(self):
        return "<runs>"

    async def wait(self, name):
        """`delays` has the seconds of each run."""
        await anyio.sleep(self.delays[name][self.number - 1])

    def did(self, effect):
        self.effects.append(effect)
        return f"{effect} #{len(self.effects)}"


runs = None


@pytest.fixture(autouse=True)
def _new_runs():
    global runs
    runs = Runs()


async def in_tasks(function, *items):
    found = {}

    async def task(item):
        found[getattr(item, "label", item)] = await function(item)

    async with anyio.create_task_group() as tasks:
        for item in items:
            tasks.start_soon(task, item)
    return found


class Client:
    def __init__(self):
        self.id, self.requests = secrets.token_hex(), 0

    async def __aenter__(self):
        return self


class Account:
    """It also holds a client, a counter, a key and an id, which are new in each run."""

    def __init__(self, owner, api_key):
        self.owner, self.api_key, self.client = owner, api_key, Client()
        self.lookups, self.instance = 0, secrets.token_hex()

    @property
    def label(self):
        return self.owner

    @tool
    async def balance(self) -> str:
        self.lookups += 1
        self.client.requests += 1
        return runs.did(self.owner)


@dataclasses.dataclass
class NumberedAccount:
    number: int
    visits: int = 0
    trace: str = dataclasses.field(default_factory=secrets.token_hex)

    @property
    def label(self):
        return ["ann", "bob"][self.number]

    @tool
    async def balance(self) -> str:
        self.visits += 1
        return runs.did(self.label)


class UrlAccount:
    def __init__(self, name):
        self._url = f"/accounts/{name}"

    @property
    def label(self):
        return self._url[-3:]

    @tool
    async def balance(self) -> str:
        return runs.did(self.label)


def closure_account(label):
    calls = 0

    @tool
    async def balance() -> str:
        nonlocal calls
        calls += 1
        return runs.did(label)

    return types.SimpleNamespace(label=label, balance=balance)


@pytest.fixture(
    params=[
        lambda name: Account(name, secrets.token_hex()),
        lambda name: NumberedAccount(["ann", "bob"].index(name)),
        UrlAccount,
        closure_account,
    ],
    ids=["attribute", "number", "derived", "closure"],
)
def account(request):
    return request.param


@pytest.mark.parametrize("bobs_first_delay", [2, 9], ids=["both recorded", "one recorded"])
async def test_tasks_that_overtake_each_other_get_their_own_objects_records(
    account, bobs_first_delay
):
    async def check(each):
        await runs.wait(each.label)
        return [await each.balance(), await each.balance()]

    async def script(self):
        return await in_tasks(check, account("ann"), account("bob"))

    runs.delays = {"ann": (1, 3), "bob": (bobs_first_delay, 0)}
    assert await runs(script, script) == {"ann": ["ann #1", "ann #2"], "bob": ["bob #3", "bob #4"]}


@pytest.mark.parametrize("is_gathered", [False, True])
async def test_a_deploy_may_reorder_the_objects(account, is_gathered):
    async def visit(system, each):
        await runs.wait(each.label)
        return [each.label, await each.balance(), system.new_id() if is_gathered else ""]

    async def script(names, self):
        calls = [partial(visit, self.system, account(name)) for name in names]
        found.append(sorted(await gather(*calls) if is_gathered else [await it() for it in calls]))

    found, runs.delays = [], {"ann": (0, 1), "bob": (1, 0)}
    await runs(partial(script, ["ann", "bob"]), partial(script, ["bob", "ann"]))
    assert found[0] == found[1]
    assert runs.effects == ["ann", "bob"]


async def test_clients_counters_and_keys_do_not_make_a_finished_call_run_again():
    numbers = itertools.count()

    def make_tool(client, token, attempt):
        log, state = [], {"last": "nothing", "calls": 0}

        @tool(on_unknown="fail")
        async def send() -> str:
            log.append((client, token, attempt))
            state["last"], state["calls"] = secrets.token_hex(), state["calls"] + 1
            return runs.did("send")

        return send

    async def script(self):
        send, ann = make_tool(Client(), secrets.token_hex(), next(numbers)), Account("ann", "key")
        ann.api_key += secrets.token_hex()
        return [await send(), await send(), await ann.balance(), await ann.balance()]

    with takes(20):
        assert await runs(script, script, script) == ["send #1", "send #2", "ann #3", "ann #4"]


class Provider:
    def __init__(self, name):
        self.name = name


def payer(provider, **options):
    @tool(**options)
    async def charge(amount: int) -> str:
        return runs.did(provider)

    return charge


def paying(charge):
    return lambda self: charge(5)


@pytest.mark.parametrize(
    "wrap",
    [
        str,
        Provider,
        lambda name: {"name": name},
        lambda name: (name, 1),
        lambda name: type(name, (), {})(),
    ],
    ids=["text", "object", "dict", "tuple", "class"],
)
async def test_a_tool_that_closes_over_another_value_never_gets_the_old_result(wrap):
    text = await runs.error(paying(payer(wrap("stripe"))), paying(payer(wrap("adyen"))))
    assert "has another `provider" in text
    assert "record_name='charge'" in text
    assert len(runs.effects) == 1


async def test_the_record_names_that_the_error_suggests_resolve_the_error():
    old, new = paying(payer("stripe")), payer("adyen")
    assert await runs(old, paying(new.options(record_name="charge"))) == "stripe #1"
    runs.store = MemoryStore()
    assert await runs(old, paying(payer("adyen", record_name="adyen charge"))) == "adyen #3"
    with pytest.raises(TypeError, match="record_name is text"):
        new.options(record_name="")


async def test_a_renamed_method_keeps_its_records_by_its_old_name():
    class Renamed(UrlAccount):
        @tool(record_name="UrlAccount.balance")
        async def funds(self) -> str:
            return runs.did("again")

    Renamed.__name__ = "UrlAccount"

    async def old(self):
        return [await UrlAccount(name).balance() for name in ("ann", "bob")]

    async def new(self):
        return [await Renamed(name).funds() for name in ("bob", "ann")]

    assert await runs(old, new) == ["bob #2", "ann #1"]


def module_with(name, body):
    names = {"__name__": name, "tool": tool, "did": lambda it: runs.did(it)}
    exec(f"@tool\nasync def charge(amount):\n    return {body}", names)
    return paying(names["charge"])


async def test_a_function_may_move_or_change_but_another_of_its_name_is_not_taken_for_it():
    old = module_with("stripe", "did('stripe')")
    for new in (module_with("billing", "did('stripe')"), module_with("stripe", "did('edited')")):
        runs.store, runs.effects = MemoryStore(), []
        assert await runs(old, new) == "stripe #1"
    runs.store = MemoryStore()
    assert "is defined elsewhere" in await runs.error(old, module_with("adyen", "did('adyen')"))


@tool
async def roll() -> str:
    return runs.did("roll")


@tool(on_unknown="fail")
async def pay(name: str, reference: str = "") -> str:
    return runs.did(f"pay {name}")


@pytest.mark.parametrize("bobs_first_delay", [2, 9])
@pytest.mark.parametrize("names", [("ann", "bob"), (1, 2)])
async def test_tasks_with_different_arguments_keep_their_own_ids_and_results(
    names, bobs_first_delay
):
    async def script(self):
        async def order(name):
            await runs.wait(name)
            return await pay(str(name), self.system.new_id() + await roll())

        return sorted((await in_tasks(order, *names)).values())

    runs.delays = dict(zip(names, [(1, 2, 3), (bobs_first_delay, 0, 0)], strict=True))
    paid = [f"pay {names[0]}", f"pay {names[1]}"]
    assert await runs(script, script, script) == [f"{paid[0]} #2", f"{paid[1]} #4"]
    assert runs.effects == ["roll", paid[0], "roll", paid[1]]


@pytest.mark.parametrize("key", ["name", 7])
async def test_tasks_may_differ_only_inside_a_dict(key):
    async def script(self):
        rolls = {}

        async def order(details):
            await runs.wait(details[key])
            rolls[details[key]] = await roll()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(order, {key: "ann"})
            tasks.start_soon(order, {key: "bob"})
        return rolls

    runs.delays = {"ann": (1, 2), "bob": (2, 1)}
    assert await runs(script, script) == {"ann": "roll #1", "bob": "roll #2"}


async def test_workers_of_one_queue_may_swap_their_items():
    async def script(self):
        queue = ["ann", "bob"]

        async def worker(number):
            await runs.wait(number)
            return await pay(queue.pop(0))

        return sorted((await in_tasks(worker, 0, 1)).values())

    runs.delays = {0: (0, 1), 1: (1, 0)}
    with takes(16):
        assert await runs(script, script) == ["pay ann #1", "pay bob #2"]


class Opaque:
    """Its instances have no attribute that distinguishes them."""

    __slots__ = ()


@pytest.mark.parametrize("second_delay", [2, 9])
async def test_calls_that_cannot_be_told_apart_raise_an_error_with_the_remedy(second_delay, caplog):
    async def script(self):
        one, other = Opaque(), Opaque()
        runs.delays = {one: (1, 2), other: (second_delay, 1)}

        async def task(item):
            await runs.wait(item)
            return await roll()

        return [*(await in_tasks(task, one, other)).values()]

    text = await runs.error(script, script)
    assert "cannot tell which call of roll" in text
    assert "named_branch" in text
    assert ("two tasks make the same call of roll" in caplog.text) == (second_delay == 2)


@pytest.mark.parametrize("second_delay", [2, 9])
async def test_named_branches_distinguish_identical_calls(second_delay):
    async def script(self):
        names = {Opaque(): "ann", Opaque(): "bob"}

        async def task(item):
            with named_branch(names[item]):
                await runs.wait(names[item])
                return await roll()

        return {names[item]: it for item, it in (await in_tasks(task, *names)).items()}

    runs.delays = {"ann": (1, 2), "bob": (second_delay, 1)}
    assert await runs(script, script) == {"ann": "roll #1", "bob": "roll #2"}


async def test_a_deploy_may_add_names_to_tasks():
    async def script(is_named, self):
        async def task(name):
            await runs.wait(name)
            if not is_named:
                return await roll()
            with named_branch(name):
                return await roll()

        return await in_tasks(task, "ann", "bob")

    runs.delays = {"ann": (1, 2), "bob": (2, 1)}
    found = await runs(partial(script, False), partial(script, True))
    assert found == {"ann": "roll #1", "bob": "roll #2"}


async def test_a_name_must_be_data_and_unique_but_is_ignored_outside_durable_turns():
    async def task(_):
        with named_branch("same"):
            await anyio.sleep(1)

    async def script(self):
        with pytest.raises(TypeError, match="name is data"), named_branch(object()):
            pass
        with pytest.RaisesGroup(pytest.RaisesExc(ValueError, match="have one name")):
            await in_tasks(task, 1, 2)
        return "checked"

    assert await in_tasks(task, 1, 2) == {1: None, 2: None}
    assert await runs(script) == "checked"


async def test_two_models_that_get_one_request_keep_their_own_replies():
    async def script(self):
        async def ask(model):
            await runs.wait(model.name)
            return (await model(Request([Message("user", "Hello")]))).text

        models = [ScriptedModel(lambda _, name=name: runs.did(name)) for name in "ab"]
        for model, name in zip(models, "ab", strict=True):
            model.name = model.label = name
        return await in_tasks(ask, *models)

    runs.delays = {"a": (0, 2), "b": (9, 0)}
    assert await runs(script, script) == {"a": "a #1", "b": "b #2"}


@pytest.mark.parametrize("anyio_backend", ["asyncio"])
@pytest.mark.real_time
async def test_calls_under_asyncio_wait_for_are_still_in_order():
    async def script(self):
        found.append([await asyncio.wait_for(roll(), 30) for _ in range(3)])
        done.set()
        await anyio.sleep_forever()

    found = []
    for _ in range(2):
        done = anyio.Event()
        async with deploy(runs.store, script) as (_, ref):
            await ref.options(message_id="1").tell(Clerk.work)
            await done.wait()
    assert found == [["roll #1", "roll #2", "roll #3"]] * 2


@pytest.mark.parametrize("seconds", [0.4, 200])
async def test_a_slower_task_with_a_record_raises_no_false_alarm(seconds):
    async def task(name):
        await runs.wait(name)
        return await pay(name)

    async def script(self):
        return await in_tasks(task, "ann", "bob")

    runs.delays = {"ann": (0, seconds), "bob": (9, 0)}
    assert await runs(script, script) == {"ann": "pay ann #1", "bob": "pay bob #2"}


@pytest.mark.parametrize("names", [["ann"], ["ann", "bob"]])
async def test_a_task_that_leaves_its_recorded_path_does_not_pay_again(names):
    async def script(self):
        async def task(name):
            reference = secrets.token_hex()
            return await pay(name, reference)

        return await in_tasks(task, *names)

    assert "with other arguments than before" in await runs.error(script, script)
    assert len(runs.effects) == len(names)


async def test_a_task_that_a_deploy_starts_with_other_arguments_does_not_pay_again():
    async def script(name, self):
        return await in_tasks(pay, name)

    assert "other arguments" in await runs.error(partial(script, "a"), partial(script, "b"))
    assert runs.effects == ["pay a"]


async def test_a_replacement_that_looks_like_new_work_is_reported_when_the_turn_ends():
    async def script(names, self):
        return await in_tasks(pay, *names)

    assert "Both calls were made" in await runs.error(partial(script, "ab"), partial(script, "ac"))


@tool
async def bill(name: str, reference: object) -> str:
    return runs.did(f"bill {name}")


@pytest.mark.parametrize(
    "reference",
    [lambda it: it.new_id(), lambda it: f"bill-{it.new_id()[:12]}", lambda it: it.now()],
    ids=["id", "start of an id", "time"],
)
async def test_ids_that_are_taken_in_another_order_do_not_repeat_a_call(reference):
    async def script(names, self):
        for name in names:
            await bill(name, reference(self.system))
            await anyio.sleep(1)

    text = await runs.error(partial(script, ["ann", "bob"]), partial(script, ["bob", "ann"]))
    assert "with another id or time than before" in text
    assert runs.effects == ["bill ann", "bill bob"]


@pytest.mark.parametrize("names", [["ann"], ["ann", "bob"]])
async def test_a_task_whose_arguments_differ_in_each_run_does_not_repeat_a_call(names):
    async def script(self):
        async def task(name, folder):
            await bill(name, self.system.new_id())

        async with anyio.create_task_group() as tasks:
            for name in names:
                tasks.start_soon(task, name, f"/folders/{runs.number}")

    assert "with another id or time than before" in await runs.error(script, script)
    assert len(runs.effects) == len(names)


@pytest.mark.parametrize("adds_names", [False, True])
async def test_workers_that_swap_their_items_do_not_repeat_a_call(adds_names):
    async def script(is_named, self):
        queue = ["ann", "bob"]

        async def worker(number):
            await runs.wait(number)
            name = queue.pop(0)
            with named_branch(name) if is_named else nullcontext():
                await bill(name, self.system.new_id())

        await in_tasks(worker, 0, 1)

    runs.delays = {0: (0, 1), 1: (1, 0)}
    await runs.error(partial(script, False), partial(script, adds_names))
    assert runs.effects == ["bill ann", "bill bob"]


async def test_an_asked_turn_that_diverges_keeps_its_records_in_a_dead_letter():
    async with deploy(runs.store, partial(runs._turn, paying(payer("stripe")))) as (_, ref):
        with anyio.move_on_after(5):
            await ref.options(message_id="1").ask(Clerk.work)
    await runs.error(paying(payer("adyen")))
    async with deploy(runs.store, paying(payer("stripe"))) as (system, ref):
        await system.retry(system.dead_letters[0].id)
        assert await ref.options(message_id="1").ask(Clerk.work) == "stripe #1"


async def test_a_deploy_may_give_an_unchanged_tool_a_name():
    named = payer("stripe", record_name="charge with stripe")
    assert await runs(paying(payer("stripe")), paying(named)) == "stripe #1"


async def test_a_password_in_a_url_may_be_rotated():
    old, new = (payer(f"postgresql://app:{it}@db/shop") for it in ("old", "new"))
    assert await runs(paying(old), paying(new)) == "postgresql://app:old@db/shop #1"


class Gateway:
    def __init__(self, provider):
        self.provider = provider

    def switch_to(self, provider):
        self.provider = provider

    @tool
    async def charge(self, amount: int) -> str:
        return runs.did(self.provider)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        (payer(secrets), payer(types)),
        (payer(None), payer("adyen")),
        (payer({"merchant": 1}), payer({"merchant": 2})),
        (Gateway("stripe").charge, Gateway("adyen").charge),
    ],
    ids=["module", "none", "number in a dict", "attribute with a setter"],
)
async def test_other_ways_to_hold_a_provider(old, new):
    assert "has another `provider`" in await runs.error(paying(old), paying(new))


class Lazy:
    @property
    def __class__(self):
        runs.did("loaded")
        raise RuntimeError("not configured")


async def test_looking_at_an_object_runs_none_of_its_code():
    async def task(name):
        settings, gone = Lazy(), weakref.proxy(Provider(name))
        account = UrlAccount(name)
        vars(account).update({"settings": settings, "gone": gone, "all": [settings], 1: 2})
        return await account.balance()

    async def script(self):
        return await in_tasks(task, "ann")

    assert await runs(script, script) == {"ann": "ann #1"}
    assert runs.effects == ["ann"]


async def test_an_interrupted_turn_can_call_a_tool_in_its_clean_up():
    async def script(self):
        try:
            await roll()
            await anyio.sleep_forever()
        finally:
            with anyio.CancelScope(shield=True):
                await bill("clean-up", "")

    async with deploy(runs.store, script) as (_, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        with takes(0):
            assert await ref.interrupt()
    assert runs.effects == ["roll", "bill clean-up"]


@pytest.mark.parametrize("stops_all", [False, True])
async def test_a_spawn_that_a_stop_refuses_does_not_fail_the_turn(stops_all):
    async def script(self):
        await pay("ann")
        with anyio.CancelScope(shield=True):
            await anyio.sleep(2)  # The stop comes here, so the turn has not yet seen it.
        return (await self.spawn(Actor, name="helper")).path

    async with deploy(runs.store, script) as (system, ref):
        await ref.options(message_id="1").tell(Clerk.work)
        await anyio.sleep(1)
        if not stops_all:
            await ref.stop()
    assert system.dead_letters == []
    assert (await runs(script)).endswith("/helper")
    assert runs.effects == ["pay ann"]


async def test_agents_without_actors_keep_their_own_results():
    async def script(names, self):
        found = {}
        for name in names:
            model = ScriptedModel(by_step(call("balance"), lambda it: results(it.messages)[0]))
            found[name] = (await Agent(model, tools=[UrlAccount(name).balance]).run("Look")).text
        return found

    found = await runs(partial(script, ["ann", "bob"]), partial(script, ["bob", "ann"]))
    assert found == {"ann": "ann #1", "bob": "bob #2"}


async def test_a_result_that_cannot_be_stored_still_ends_the_call():
    @tool
    async def fetch() -> int:
        return runs.did("fetch")

    async def script(self):
        with pytest.raises(DataError, match="the result of fetch is declared as int"):
            await fetch()

    await runs(script, script)
    assert runs.effects == ["fetch"]


async def test_a_dead_letter_does_not_repeat_a_call_whose_result_was_refused():
    @tool(on_unknown="fail")
    async def fetch() -> int:
        return runs.did("fetch")

    async with deploy(runs.store, lambda self: fetch()) as (system, ref):
        await ref.tell(Clerk.work)
        await anyio.sleep(1)
        await system.retry(system.dead_letters[0].id)
        await anyio.sleep(5)
        assert [type(letter.error) for letter in system.dead_letters] == [OutcomeUnknown]
    assert runs.effects == ["fetch"]


class Diary(Clerk):
    @tool
    async def jot(self, text: str) -> None:
        await anyio.sleep(1)
        self.scratchpad.seen.append(text)

    @tool
    async def read(self) -> int:
        await anyio.sleep(2)
        return len([*self.scratchpad.seen])


@tool
async def add_one(notes) -> None:
    notes.total += 1


@pytest.mark.parametrize(
    "change",
    [lambda self: Diary.jot.__get__(self, Diary)("x"), lambda self: add_one(self.scratchpad)],
    ids=["self", "argument"],
)
async def test_a_tool_that_changes_the_scratchpad_is_reported(change, caplog):
    assert "changes the scratchpad" in await runs.error(change, change)
    assert caplog.text.count("clerk: the tool") >= 2  # Already a warning in the first run.


async def test_a_change_by_another_branch_is_not_blamed_on_the_tool(caplog):
    async def script(self):
        async def write():
            await anyio.sleep(1)
            self.scratchpad.seen.append(["x"])

        return await gather(Diary.read.__get__(self, Diary), write)

    assert await runs(script, script) == [1, None]
    assert not caplog.text


def movement(sign):
    @handler
    async def move(self, amount: int) -> int:
        self.scratchpad += sign * amount
        return self.scratchpad

    return move


class Till(Actor[int]):
    withdraw, deposit = movement(-1), movement(1)

    @query
    def total(self) -> int:
        return self.scratchpad


@pytest.mark.parametrize(("name", "total"), [("withdraw", -5), ("deposit", 5)])
async def test_handlers_from_one_factory_are_stored_by_their_own_names(name, total):
    for is_first in (True, False):
        async with open_system(store=runs.store) as system:
            till = await system.spawn(Till, name="till", durable=True)
            if is_first:
                await till.options(delay=5).tell(getattr(Till, name), 5)
            else:
                await anyio.sleep(10)
                assert await till.ask(Till.total) == total


async def test_asks_of_such_handlers_have_their_own_records():
    async def script(names, self):
        till = self.system.lookup(Till, "till")
        found.append({name: await till.ask(getattr(Till, name), 5) for name in names})
        await anyio.sleep(10)

    found = []
    for names in (["deposit", "withdraw"], ["withdraw", "deposit"]):
        async with open_system(store=runs.store, drain=0) as system:
            await system.spawn(Till, name="till", durable=True)
            ref = await clerk(system, partial(script, names))
            await ref.options(message_id="1").tell(Clerk.work)
            await anyio.sleep(5)
    assert found == [{"deposit": 5, "withdraw": 0}] * 2


async def test_a_renamed_handler_finds_its_messages_through_an_alias():
    class Renamed(Actor[int]):
        @handler
        async def pay_in(self, amount: int) -> int:
            self.scratchpad += amount
            return self.scratchpad

        deposit = pay_in

    async with open_system(store=runs.store) as system:
        till = await system.spawn(Till, name="till", durable=True)
        await till.options(delay=5, message_id="1").tell(Till.deposit, 5)
    async with open_system(store=runs.store) as system:
        till = await system.spawn(Renamed, name="till", durable=True)
        assert await till.options(message_id="1").ask(Renamed.pay_in, 5) == 5
