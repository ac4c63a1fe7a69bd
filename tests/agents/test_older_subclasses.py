"""A subclass from the first release keeps its own names, although its base has gained them."""

import dataclasses
from functools import partial

import pytest

from actorkit import Actor, MemoryStore, handler, open_system, query
from actorkit.agents import (
    Agent,
    Attachment,
    Message,
    Middleware,
    Offer,
    Request,
    ScriptedModel,
    Team,
    Workspace,
    chain,
)
from agent_kit import add, call, results, running

pytestmark = pytest.mark.anyio

NAMES = ["deps", "forward", "load", "middleware", "transcript", "truncate", "unwatch", "watch"]


def as_class_attribute(base, name):
    return type("Old", (base,), {name: ["mine"]})


def as_instance_attribute(base, name):
    class Old(base):
        def __init__(self, **options):
            setattr(self, name, ["mine"])
            super().__init__(**options)

    return Old


def as_property(base, name):
    return type("Old", (base,), {name: property(lambda self: ["mine"])})


def as_method(base, name):
    return type("Old", (base,), {name: lambda self: ["mine"]})


def in_a_later_mixin(base, name):
    return type("Old", (base, type("Mixin", (), {name: lambda self: ["mine"]})), {})


def new_factory(cls):
    model = ScriptedModel([call("add", a=1, b=2), "hi"])
    if issubclass(cls, Team):
        return partial(cls, model=model, members=[partial(Agent, tools=[add])])
    return partial(cls, model=model, tools=[add])


@pytest.mark.parametrize("base", [Agent, Team])
@pytest.mark.parametrize(
    "declare", [as_class_attribute, as_instance_attribute, as_property, as_method, in_a_later_mixin]
)
async def test_a_subclass_keeps_its_own_attribute(base, declare):
    async with open_system() as system:
        for name in NAMES:

            class Reader(declare(base, name)):
                @query
                def read(self, name: str) -> list[str]:
                    return value() if callable(value := getattr(self, name)) else value

            ref = await system.spawn(new_factory(Reader))
            assert (await ref.ask(Reader.run, "go")).output == "hi"
            assert await ref.ask(Reader.read, name) == ["mine"]


@pytest.mark.parametrize("base", [Agent, Team])
@pytest.mark.parametrize("is_query", [False, True])
async def test_a_subclass_keeps_its_own_handler(base, is_query):
    async with open_system(store=MemoryStore(), trace=None) as system:
        for name in NAMES:

            def read(self, number: int) -> int:
                return number + 1

            async def handle(self, number: int) -> int:
                return number + 1

            read.__name__ = handle.__name__ = name
            cls = type("Old", (base,), {name: query(read) if is_query else handler(handle)})
            ref = await system.spawn(new_factory(cls), name=name, durable=True)
            assert (await ref.ask(cls.run, "go")).output == "hi"
            assert await ref.ask(getattr(cls, name), 1) == 2


@pytest.mark.parametrize("declare", [as_instance_attribute, as_method, in_a_later_mixin])
@pytest.mark.parametrize("name", ["forward", "unwatch", "watch", "_supervisor_node"])
async def test_a_plain_actor_keeps_its_own_attribute(declare, name):
    class Reader(declare(Actor, name)):
        @handler
        async def read(self) -> list[str]:
            await self.spawn(Actor)
            return value() if callable(value := getattr(self, name)) else value

    async with open_system() as system:
        ref = await system.spawn(Reader)
        assert await ref.ask(Reader.read) == ["mine"]


@pytest.mark.parametrize("name", NAMES)
async def test_a_field_of_a_dataclass_gets_no_default(name):
    cls = dataclasses.make_dataclass("Old", [(name, str), ("title", str)], bases=(Agent,), eq=False)
    agent = cls("mine", "a title")
    agent.model = ScriptedModel(["hi"])
    assert (await agent.run("go")).output == "hi"
    assert getattr(agent, name) == "mine"


def test_a_subclass_can_extend_the_middleware_of_its_base():
    class New(Agent):
        middleware = (*Agent.middleware, Middleware())

    assert len(New.middleware) == 1


async def test_an_annotation_alone_does_not_hide_the_deps():
    class New(Agent):
        deps: str

        def instructions(self):
            return self.deps

    model = ScriptedModel(["hi"])
    await New(model).run("go", deps="Zed")
    assert model.requests[0].instructions == "Zed"


async def test_a_chain_leaves_out_an_attribute_that_is_not_middleware():
    class Old(Agent[int]):
        middleware = "mine"

    model = ScriptedModel(["notes", call("final_answer", answer=3)])
    async with open_system() as system:
        assert (await chain(system, partial(Old, model), "a text", "how many?")).output == 3


@pytest.mark.parametrize(
    "value",
    [
        Middleware(),
        Middleware,
        [Middleware],
        (Middleware(), "x"),
        {Middleware()},
        {1: Middleware()},
    ],
)
async def test_a_mistake_with_real_middleware_is_still_refused(value):
    with pytest.raises(TypeError, match=r"New\.middleware is a tuple of instances"):
        await type("New", (Agent,), {"middleware": value})(ScriptedModel([])).run("go")


def test_the_argument_is_always_checked():
    with pytest.raises(TypeError, match="middleware is a tuple of instances"):
        Agent(ScriptedModel([]), middleware=[print])


class WithoutItsBase:
    async def wrap_tool(self, agent, call, call_next):
        return await call_next(call)


@pytest.mark.parametrize(
    ("value", "warnings"), [([WithoutItsBase()], 1), ([print], 1), (["cors"], 0), (None, 0)]
)
async def test_what_may_be_meant_as_middleware_causes_one_warning(value, warnings, caplog):
    agent = type("Old", (Agent,), {"middleware": value})(ScriptedModel(["hi", "hi"]))
    assert [(await agent.run("go")).output for _ in range(2)] == ["hi", "hi"]
    assert caplog.text.count("Old.middleware is not a tuple of Middleware") == warnings


def with_own(base, names):
    """Return a subclass whose instances keep data under these names."""

    class Old(base):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            assert not vars(self).keys() & names
            vars(self).update(dict.fromkeys(names, "mine"))

    return Old


async def test_a_model_keeps_its_own_attributes():
    names = {"accepts", "_can_take", "_checked", "_first_to_accept", "_given_price", "_with_cost"}
    names |= {"_complete_and_count", "_has_thought", "_listed_cost", "_with_fallbacks"}
    model = with_own(ScriptedModel, names)(["hi"])
    prompt = Message("user", "go", attachments=[Attachment(b"123", "image/png")])
    assert (await model(Request([prompt]))).text == "hi"
    assert {getattr(model, name) for name in names} == {"mine"}


@pytest.mark.real_time
async def test_a_toolset_keeps_its_own_attributes(tmp_path):
    (tmp_path / "a.txt").write_text("hello")
    names = {"_bind", "_commands", "_edit", "_hidden", "_root", "_skip", "_version"}
    tools = [with_own(Workspace, names)(tmp_path), with_own(Offer, names)(add)]
    script = [call("read_files", path="a.txt"), call("add", a=1, b=2), "hi"]
    async with running(script, tools=tools) as (ann, model):
        await ann.ask(Agent.run, "go")
    read, added = results(model.requests[-1].messages)
    assert "hello" in read
    assert added == "3"
