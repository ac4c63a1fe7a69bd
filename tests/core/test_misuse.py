import functools
import subprocess
import sys
from contextlib import asynccontextmanager

import anyio
import attrs
import pytest

from actorkit import Actor, ActorStopped, handler, open_system, query
from cast import Counter, approval, node

pytestmark = pytest.mark.anyio


class Sloppy(Counter):
    async def undecorated(self):
        pass


class Other(Actor):
    @handler
    async def ping(self):
        pass


@pytest.mark.parametrize(
    ("send", "mend"),
    [
        (lambda ref: ref.ask(Sloppy.undecorated), "decorate it with @handler"),
        (lambda ref: ref.tell(Other.ping), "is a Sloppy, which does not have Other.ping"),
        (lambda ref: ref.ask("add", 1), r"ask\(Sloppy.add, ...\)"),
        (lambda ref: ref.ask(Sloppy().add, 1), r"ask\(Sloppy.add, ...\)"),
        (lambda ref: ref.ask(Sloppy().add(1)), r"ask\(Sloppy.add, ...\)"),
        (lambda ref: ref.tell(Sloppy.add), "missing a required argument: 'amount'"),
        (lambda ref: ref.tell(Sloppy.add, 1, by=2), "unexpected keyword argument 'by'"),
        (lambda ref: ref.tell(Sloppy.total), "is a @query: use ask"),
        (lambda ref: ref.ask(Sloppy.count_to, 1), "use `async with ref.stream"),
        (lambda ref: ref.stream(Sloppy.add, 1), "use ask or tell"),
        (lambda ref: ref.options(priority="high"), "priority must be a number"),
        (lambda ref: ref.options(delay=-1), "delay must be 0 or more"),
        (lambda ref: ref.options(message_id=7), "message_id must be text"),
        (lambda ref: ref.ask(Sloppy.add, 1, timeout=3), "use anyio.fail_after"),
        (lambda ref: ref.signal("approval", True), "pass a Signal"),
        (lambda ref: ref.signal(approval, True, id=[]), "must be hashable"),
        (lambda ref: ref.rollback("last"), "checkpoint's id"),
    ],
)
async def test_a_wrong_send_fails_in_the_sender(send, mend):
    async with open_system() as system:
        ref = await system.spawn(Sloppy, name="sloppy")
        with pytest.raises((TypeError, ValueError), match=f"sloppy.*{mend}"):
            await send(ref)
        assert await ref.ask(Sloppy.add, 1) == 1
        assert node(system, "sloppy").restarts == 0


def test_wrong_declarations_fail_where_the_class_is_defined():
    with pytest.raises(TypeError, match=r"A.work is not async: write `async def`"):

        class A(Actor):
            @handler
            def work(self): ...

    with pytest.raises(TypeError, match=r"B.read is async"):

        class B(Actor):
            @query
            async def read(self): ...

    with pytest.raises(TypeError, match=r"C.add replaces .* decorate it"):

        class C(Counter):
            async def add(self, amount): ...

    with pytest.raises(TypeError, match=r"D.lifespan .* @asynccontextmanager"):

        class D(Actor):
            async def lifespan(self):
                yield


@pytest.mark.parametrize("options", [{"timeout": -1}, {"raises": "KeyError"}, {"interrupted": "x"}])
def test_wrong_handler_options(options):
    with pytest.raises((TypeError, ValueError), match=f"A.work: {next(iter(options))}"):

        class A(Actor):
            @handler(**options)
            async def work(self): ...


async def test_another_decorator_above_handler_still_runs():
    def doubled(function):
        @functools.wraps(function)
        async def wrapper(self):
            return 2 * await function(self)

        return wrapper

    class Wrapped(Actor):
        @doubled
        @handler
        async def work(self):
            return 1

    async with open_system() as system:
        assert await (await system.spawn(Wrapped)).ask(Wrapped.work) == 2


@attrs.define
class NoDefaults:
    total: int


class Unready(Actor[NoDefaults]):
    pass


class Opaque(Actor[object]):
    pass


class Eager(Actor):
    def __init__(self):
        self.me = self.ref


class Impatient(Actor):
    @asynccontextmanager
    async def lifespan(self):
        await self.wait_for(approval)
        yield


@pytest.mark.parametrize(
    ("factory", "options", "mend"),
    [
        (Unready, {}, "a: the scratchpad of Unready .*'total'.* Give every field a default"),
        (Opaque, {}, "a: .* make the scratchpad an attrs class"),
        (Counter(), {}, r"a: .* partial\(Counter, ...\)"),
        (dict, {}, "a: the factory must return an Actor"),
        (Eager, {}, "Eager .* move the code from __init__ to lifespan"),
        (Impatient, {}, "a: wait_for belongs in a turn"),
        (Counter, {"capacity": -1}, "a: capacity must be .* at least 1"),
        (Counter, {"overflow": "spill"}, "a: overflow must be one of"),
        (Counter, {"restart": "always"}, "a: restart must be one of"),
    ],
)
async def test_a_wrong_spawn_keeps_nothing(factory, options, mend):
    async with open_system() as system:
        with pytest.raises((TypeError, ValueError, RuntimeError), match=mend):
            await system.spawn(factory, name="a", **options)
        await system.spawn(Counter, name="a")


async def test_a_duplicate_name_leaves_the_first_actor_alone():
    async with open_system() as system:
        first = await system.spawn(Counter, name="a")
        with pytest.raises(ValueError, match=r"a already exists: .* another name"):
            await system.spawn(Other, name="a")
        assert await first.ask(Counter.add, 1) == 1
        with pytest.raises(TypeError, match="a is a Counter, not a Other"):
            system.lookup(Other, "a")


async def test_use_after_the_system_closed():
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        await counter.ask(Counter.add, 1)
    for send in (counter.tell, counter.ask):
        with pytest.raises(ActorStopped, match=r"c ended .* inside the open_system block"):
            await send(Counter.add, 1)
    with pytest.raises(ActorStopped, match="inside its open_system block"):
        await system.spawn(Counter)
    for call in (counter.stop, counter.join):
        with pytest.raises(ActorStopped, match="c ended with its system"):
            await call()


@pytest.mark.real_time
@pytest.mark.parametrize("verb", ["tell", "ask"])
async def test_a_ref_in_another_event_loop(verb):
    async with open_system() as system:
        counter = await system.spawn(Counter, name="c")
        await counter.ask(Counter.add, 1)
        with pytest.raises(RuntimeError, match="c lives in another thread"):
            await anyio.to_thread.run_sync(anyio.run, getattr(counter, verb), Counter.add, 1)


def test_importing_loads_no_optional_dependency():
    code = "import sys, actorkit; print({'trio', 'rich', 'aiosqlite'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
