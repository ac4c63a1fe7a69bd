"""Dead letters of durable actors are stored, and can be sent again."""

import anyio
import pytest

from actorkit import ActorStopped, MemoryStore, open_system, tool
from cast import Counter, Declined, background
from stored import Clerk, clerk, deploy, run_for
from virtual_time import settle

pytestmark = pytest.mark.anyio


@pytest.fixture
def store():
    return MemoryStore()


class Job:
    """Two tool calls, of which the second fails until it is fixed."""

    def __init__(self):
        self.effects, self.is_fixed = [], False

    @tool
    async def post(self, text):
        self.effects.append(text)
        if text == "second" and not self.is_fixed:
            raise ConnectionError("down")

    async def __call__(self, actor, *args):
        await self.post("first")
        await self.post("second")
        return "done"


async def test_a_told_message_that_raises_is_a_dead_letter_in_later_systems_too(store):
    job = Job()
    async with deploy(store, job) as (_, ref):
        await ref.options(message_id="x").tell(Clerk.work, 7)
        await settle()
    async with deploy(store, job) as (system, _):
        await anyio.sleep(100)
        (letter,) = system.dead_letters
    assert (letter.path, letter.handler, letter.message_id) == ("clerk", "work", "x")
    assert letter.kwargs == {"args": (7,)}
    assert repr(letter.error) == "ConnectionError('down')"
    assert job.effects == ["first", "second"]


@pytest.mark.parametrize("way", ["same system", "later system", "other process"])
async def test_sending_it_again_repeats_only_what_failed(store, way):
    job = Job()
    async with deploy(store, job) as (system, ref):
        await ref.options(message_id="x").tell(Clerk.work)
        await settle()
        job.is_fixed, id = True, system.dead_letters[0].id
        if way == "same system":
            async with background(system.retry(id), system.retry(id)) as outcomes:
                pass
            assert outcomes[0] is None
            assert isinstance(outcomes[1], LookupError)
    if way == "other process":
        await store.retry(id)
        await store.retry(id)
    async with deploy(store, job) as (system, ref):
        if way == "later system":
            await system.retry(id)
        assert await ref.options(message_id="x").ask(Clerk.work) == "done"
        assert await ref.ask(Clerk.seen) == ["done"]
        assert system.dead_letters == []
    assert job.effects == ["first", "second", "second"]


async def test_an_ask_whose_asker_has_gone_does_not_fail_silently(store):
    async def decline(self):
        await anyio.sleep(5)
        raise Declined

    async with deploy(store, decline) as (system, ref):
        with pytest.raises(Declined):
            await ref.ask(Clerk.work)
        assert system.dead_letters == []
        with anyio.move_on_after(1):
            await ref.ask(Clerk.work)
        await anyio.sleep(10)
        assert [type(letter.error) for letter in system.dead_letters] == [Declined]


async def test_a_letter_stays_while_its_actor_is_down_and_goes_after_thirty_days(store):
    await run_for(1, store, Job(), start=True)
    await anyio.sleep(29 * 86_400)
    async with open_system(store=store) as system:
        with pytest.raises(ActorStopped):
            await system.retry(system.dead_letters[0].id)
        assert len(system.dead_letters) == 1
    await anyio.sleep(2 * 86_400)
    async with open_system(store=store) as system:
        assert system.dead_letters == []
        with pytest.raises(LookupError, match="no dead letter 'x'"):
            await store.retry("x")


async def test_a_letter_of_a_plain_actor_can_be_sent_again_too():
    async with open_system() as system:
        ref = await system.spawn(Counter, name="counter")
        await ref.options(delay=5).tell(Counter.add, 3)
        await ref.stop()
        await system.spawn(Counter, name="counter")
        await system.retry(system.dead_letters[0].id)
        assert await ref.ask(Counter.add, 0) == 3
        assert system.dead_letters == []


async def test_an_ask_that_a_durable_turn_gave_up_on_does_not_fail_silently(store):
    async def script(self, role):
        if role == "fails":
            await anyio.sleep(5)
            raise Declined
        with anyio.move_on_after(1):
            await self.system.lookup(Clerk, "other").ask(Clerk.work, "fails")

    async with deploy(store, script) as (system, ref):
        await clerk(system, script, "other")
        await ref.ask(Clerk.work, "asks")
        await anyio.sleep(10)
        assert [letter.path for letter in system.dead_letters] == ["other"]
