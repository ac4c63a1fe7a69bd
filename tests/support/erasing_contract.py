"""`erase`, `purge` and `Family.keys` on any store.

A test module imports all this, and gives two fixtures: `store`, and `contents`, a function that
returns everything that the store holds as bytes.
"""

from contextlib import suppress
from functools import partial

import anyio
import attrs
import pytest

from actorkit import (
    Actor,
    ActorCrashed,
    ActorStopped,
    Log,
    Pipeline,
    Signal,
    handler,
    open_system,
    query,
    tool,
)
from actorkit.agents import Agent, ScriptedModel
from actorkit.durable.storage import storage_of
from actorkit.memory import Adaptive, Feedback, Memory, Session, failure_patterns
from actorkit.schedule import Every, Firing, start_job
from actorkit.trace import open_trace, replay
from remembering import Topics, texts
from stored import Clerk, clerk, until

go = Signal("go", str)
memory = Memory(embedder=Topics())

# The keys and texts of two people. The first key is a prefix of the second.
KEY, OTHER_KEY = "zqann", "zqannx"
SECRET, OTHER_TEXT = "xylophonic", "quartzite"


@tool
async def echo(text: str) -> str:
    return text


@attrs.define
class Diary:
    entries: Log[str] = attrs.Factory(Log)
    last: str = ""


class Person(Actor[Diary]):
    @handler
    async def write(self, text: str) -> str:
        self.scratchpad.entries.append(await echo(text))
        self.scratchpad.last = text
        return text

    @handler
    async def use_everything(self, text: str) -> None:
        await memory.remember(f"my cat is {text}")
        await memory.search("kitten")
        child = await clerk(self, name="child")
        await child.ask(Clerk.note, text)
        await child.options(delay=9999).tell(Clerk.note, text)
        await self.system.lookup(Service, "service").ask(Service.work, text * 100)
        await self.system.lookup(Service, "service").tell(Service.refuse, text)

    @handler
    async def fail(self, text: str) -> None:
        await echo(text)
        raise LookupError(text)

    @handler
    async def wait(self, text: str) -> str:
        await echo(text)
        return await self.wait_for(go, id=text)

    @handler
    async def purge_myself(self) -> str:
        try:
            await self.system.purge(self.ref.path)
        except ValueError as error:
            return str(error)
        return "purged"

    @query
    def entries(self) -> list[str]:
        return list(self.scratchpad.entries)


class Service(Actor[int]):
    """Serves everybody, and keeps none of their text."""

    @handler
    async def work(self, text: str) -> int:
        self.scratchpad += 1
        return self.scratchpad

    @handler
    async def tick(self, firing: Firing) -> None:
        self.scratchpad += 1

    @handler(raises=ValueError)
    async def refuse(self, text: str) -> None:
        raise ValueError(text)

    @handler
    async def forward(self, path: str, text: str) -> str:
        with suppress(ActorStopped):
            await self.system.lookup(Person, path).ask(Person.wait, text)
        return await echo(text * 100)


async def fill(system, ref, text):
    """Leave the text wherever a person's text can be, with a turn that is still waiting."""
    for number in range(5):
        await ref.options(message_id=f"{text}{number}").ask(Person.write, text * 10**number)
    await ref.ask(Person.use_everything, text)
    await ref.tell(Person.fail, text)
    with pytest.raises(ActorCrashed):
        await ref.ask(Person.fail, text)
    await ref.signal(go, text, id="unused")
    await ref.options(delay=9999).tell(Person.write, text)
    await memory.view(system, actor=ref.path).remember(f"told from outside: {text}")
    await ref.tell(Person.wait, text)

    async def is_waiting():
        async with open_trace(system) as trace:
            runs = [run for run in await trace.runs(actor=ref.path) if run.name == "wait"]
            return runs and "wait" in [span.kind for span in await trace.spans(runs[0].id)]

    await until(is_waiting)


def found(contents, *words):
    held = contents()
    return [word for word in words if word.encode() in held]


def is_gone(contents):
    held = contents().replace(OTHER_KEY.encode(), b"")
    places = [held.find(word.encode()) for word in (KEY, SECRET)]
    assert [held[max(at - 200, 0) : at + 200] for at in places if at >= 0] == []
    return True


async def keys_of(family):
    return [key async for key in family.keys()]  # noqa: SIM118


async def test_erase_removes_a_durable_child_and_spares_a_similar_name(store):
    async def spawn(name):
        parent = await system.spawn(Person, name=name, durable=True)
        await parent.ask(Person.use_everything, "x")
        return parent, system.lookup(Clerk, f"{name}/child")

    async with open_system(store=store, drain=0) as system:
        await system.spawn(Service, name="service")
        for name in ("ann", "anna", "ann b"):
            await (await spawn(name))[0].stop()
        await system.erase("ann")
        assert await memory.view(system, actor="ann").search("kitten") == []
        assert texts(await memory.view(system, actor="anna").search("kitten")) == ["my cat is x"]
        for name, seen in (("ann", ["x"]), ("anna", ["x", "x"]), ("ann b", ["x", "x"])):
            assert await (await spawn(name))[1].ask(Clerk.seen) == seen


async def test_erase_removes_jobs_pipelines_families_and_requests(store, contents):
    async with open_system(store=store, trace=None, drain=0) as system:
        family = await system.family(Person, name=KEY)
        for number in range(120):
            await family[f"{number}"].options(delay=9999).tell(Person.write, SECRET)
        with pytest.raises(ValueError, match=f"^{KEY} is running"):
            await system.erase(KEY)
    await store.signal(f"{KEY}/7", go, SECRET)
    await store.signal(OTHER_KEY, go, OTHER_TEXT)
    async with open_system(store=store, trace=None, drain=0) as system:
        team, service = await system.supervisor(KEY), await system.spawn(Service, name="service")
        async with Pipeline(echo).run(team, [SECRET], name="crawl", durable=True) as results:
            assert len([result async for result in results]) == 1
        job = await start_job(team, Every(9999), service, Service.tick, name="job", verify=None)
        with pytest.raises(ValueError, match=f"{KEY}/job is running.* erase {KEY}$"):
            await system.erase(KEY)
        await job.stop()
        plain = await team.spawn(Service, name="plain")
        with pytest.raises(ValueError, match=f"{KEY}/plain is running"):
            await system.erase(KEY)
        await plain.stop()
        await system.erase(KEY)
        await storage_of(system._runtime).session.compact()  # `erase` leaves SQLite's free pages.
        assert is_gone(contents)
        assert found(contents, OTHER_TEXT)


async def test_a_message_sent_during_an_erasure_meets_a_fresh_member(store):
    async with open_system(store=store) as system:
        ref = (await system.family(Person, name="users"))["ann"]
        for yields in range(0, 24, 3):
            await ref.ask(Person.write, "old")
            await ref.stop()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(system.erase, ref.path)
                for _ in range(yields + 2):
                    await anyio.lowlevel.checkpoint()
                await ref.ask(Person.write, "new")
            await ref.stop()
            assert await ref.ask(Person.entries) == ["new"]


async def test_purge_leaves_nothing_of_an_awake_member(store, contents):
    async with open_system(store=store, drain=0) as system:
        users = await system.family(Person, name="users")
        await system.spawn(Service, name="service")
        await fill(system, users[KEY], SECRET)
        await fill(system, users[OTHER_KEY], OTHER_TEXT)
        await store.retry(next(it.id for it in system.dead_letters if it.path == users[KEY].path))
        assert found(contents, SECRET)

        await system.purge(users[KEY].path)
        assert is_gone(contents)
        assert [(it.path, it.args or (*it.kwargs.values(),)) for it in system.dead_letters] == [
            ("service", (OTHER_TEXT,)),
            (users[OTHER_KEY].path, (OTHER_TEXT,)),
        ]
        assert await keys_of(users) == [OTHER_KEY]
        assert len(await users[OTHER_KEY].ask(Person.entries)) == 5
        assert len(await memory.view(system, actor=users[OTHER_KEY].path).notes()) == 2
        async with open_trace(system) as trace:
            runs = await trace.runs(actor="users")
            assert (len(runs), {run.path for run in runs}) == (9, {users[OTHER_KEY].path})
    assert is_gone(contents)  # Closing has written the trace once more.


async def test_purge_finds_what_an_earlier_system_has_stored(store, contents):
    agent = partial(Agent, ScriptedModel(lambda request: request.messages[-1].text))
    async with open_system(store=store, drain=0) as system:
        await system.spawn(Service, name="service", durable=True)
        await fill(system, await system.spawn(Person, name=KEY, durable=True), SECRET)
        assistant = (await system.family(agent, name="assistants"))[KEY]
        result = await assistant.ask(Agent.run, SECRET)
        await memory.view(system, actor=assistant.path).feedback(result, Feedback(SECRET))
    async with open_system(store=store, trace=None) as system:
        assert len(system.dead_letters) == 2
        await system.purge(KEY)
        await system.purge(f"assistants/{KEY}")
        assert system.dead_letters == []
        assert is_gone(contents)


async def test_purge_drops_the_rest_of_a_run_that_is_still_going_on(store, contents):
    async with open_system(store=store) as system:
        ref = (await system.family(Person, name="users"))[KEY]
        service = await system.spawn(Service, name="service")
        is_purged = anyio.Event()

        class Router(Actor):
            @handler
            async def route(self, text: str) -> str:
                await ref.ask(Person.write, text)
                await service.ask(Service.work, text)
                has_routed.set()
                await is_purged.wait()
                return await echo(text * 100)

        has_routed = anyio.Event()
        await (await system.spawn(Router, name="router")).tell(Router.route, SECRET)
        await has_routed.wait()
        await system.purge(ref.path)
        is_purged.set()

        # A later turn of the shared actor does not depend on the purged one for its replay.
        assert await service.ask(Service.work, OTHER_TEXT) == 2
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            recording = await trace.recording(run.id)
    assert is_gone(contents)
    assert (await replay(recording, {"service": Service})).result() == 2


async def test_purge_removes_the_sessions_that_it_is_given(store, contents):
    async with open_system(store=store) as system:
        service = await system.spawn(Service, name="service", durable=True)
        for id, text in ((KEY, SECRET), (OTHER_KEY, OTHER_TEXT)):
            await Session(system, id).set("name", text)
            await Session(system, id).add_turn("user", text)
            await memory.view(system, session=id).remember(text, scope="session")
            await service.options(session=id).tell(Service.refuse, text)
            await service.options(session=id).ask(Service.work, text)
        await system.purge("users/nobody", sessions=[KEY])
        assert len(system.dead_letters) == 1
        assert await Session(system, OTHER_KEY).get("name") == OTHER_TEXT
    assert is_gone(contents)


async def test_purge_removes_failure_patterns(store, contents):
    @tool
    async def lookup(text: str) -> None:
        raise LookupError(f"nothing for {text}")

    async def fail_with(*texts):
        for text in texts:
            with pytest.raises(LookupError):
                await adaptive(text)

    adaptive = Adaptive(lookup)
    async with open_system(store=store, trace=None) as system:
        await fail_with(f"users/{KEY}", SECRET, OTHER_TEXT)
        await system.purge(f"users/{KEY}")
        await fail_with(OTHER_TEXT)
        assert len(await failure_patterns(system)) == 2
        assert found(contents, KEY, SECRET) == [SECRET]
        await system.purge(f"users/{KEY}", failure_patterns=True)
        await fail_with(OTHER_TEXT)
        assert [pattern.count for pattern in await failure_patterns(system)] == [1]
    assert is_gone(contents)


async def test_purge_refuses_what_it_cannot_do(store):
    async with open_system(store=store) as system:
        users = await system.family(Person, name="users")
        await users["ann"].ask(Person.write, "kept")
        await clerk(system)
        await system.spawn(Service, name="plain")
        for path in ("users", "clerk", "plain"):
            with pytest.raises(ValueError, match=f"^{path} is running"):
                await system.purge(path)
        for path in ("", "/trace", "users/", users["ann"]):
            with pytest.raises(TypeError, match="purge takes a path"):
                await system.purge(path)
        for sessions in ("chat", [17], None):
            with pytest.raises(TypeError, match="a list of ids"):
                await system.purge("users/ann", sessions=sessions)
        assert "cannot purge itself" in await users["ann"].ask(Person.purge_myself)
        assert await users["ann"].ask(Person.entries) == ["kept"]


@pytest.mark.slow
async def test_keys_lists_each_stored_member_once_and_wakes_none(store, monkeypatch):
    monkeypatch.setattr("actorkit.durable.member_keys._OWNERS_IN_A_PAGE", 2)
    keys = ["ann", "ann b", "ann b c", "anna", "a/b", "100%", "line\nbreak", "李", "\ud800"]
    keys += ["x" * 999 + end for end in "abc"]
    async with open_system(store=store, drain=0) as system:
        await system.spawn(Service, name="service")
        users = await system.family(Person, name="users")
        await (await system.family(Person, name="users2"))["foreign"].ask(Person.write, "x")
        assert await keys_of(users) == []
        for key in keys:
            await users[key].ask(Person.use_everything, "x")
        await users["only looked at"].ask(Person.entries)
    async with open_system(store=store) as system:
        users = await system.family(Person, name="users")
        await memory.view(system, actor="users/bob/helper").remember("only a child has a note")
        await memory.view(system, actor="users/%ff").remember("no key has this name")
        assert sorted(await keys_of(users)) == sorted([*keys, "bob"])
        async for key in users.keys():
            await system.purge(users[key].path)
        assert await keys_of(users) == []
        assert [node.path for node in system.tree().walk() if "/" in node.path] == []
    with pytest.raises(ActorStopped):
        await keys_of(users)
