"""The trace's fast paths give the same results as the general rules."""

import json
from functools import partial
from typing import Any

import anyio
import attrs
import pytest
from hypothesis import given, settings, strategies as st

from actorkit import Actor, Log, MemoryStore, Table, handler, open_system, tool
from actorkit.base import current_loop
from actorkit.codec import fast_dumps
from actorkit.trace import Masks, open_trace
from actorkit.trace.pieces import PiecewiseEncoder
from actorkit.trace.values import CODEC

KNOWN, SEEN = "known-secret", "seen-secret"
FRAGMENTS = [
    *("password", "Token", "api-key", "\u212aey", "api_", "$value", "a", "é", " ", "\n"),
    *('"', "'", ":", "\\", "{", "}", "=", "?", "@", "/", "redis://", "u:p", "%3A%2F%2Fu%40"),
    *("hooks.slack.com/a/b", "sk-" + "a" * 20, KNOWN, SEEN, "a25vd24tc2VjcmV0"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


def containers(inner):
    plain = st.dictionaries(TEXTS, inner, max_size=3)
    return st.lists(inner, max_size=3) | plain | plain.map(lambda it: {"$type": "Token", **it})


async def new_masks():
    masks = Masks(current_loop(), None)
    masks.hide([KNOWN])
    masks.text("password", SEEN)
    return masks


@settings(max_examples=150)
@given(st.recursive(TEXTS | st.integers(), containers, max_leaves=4))
def test_a_look_at_the_text_misses_no_secret(value):
    async def compare():
        data, text = (await new_masks()).json_and_text("input", value, fast_dumps(value))
        assert data == json.loads(text) == (await new_masks()).json("input", value)

    anyio.run(compare)


PADDING = ["x" * 99] * 200


@attrs.define
class Login:
    password: str
    notes: Log[str] | None = None


@attrs.frozen
class Site:
    logins: dict[int, Login]
    pages: list[str] = attrs.field(default=["home"], validator=attrs.validators.min_len(1))


@attrs.define
class Network:
    main: Site
    others: dict[str, list[Site]]


SITE = Site({n: Login("a" * 50) for n in range(500)})


@pytest.mark.parametrize(
    ("value", "hint"),
    [
        ([*PADDING, "token", "the last two items of a list, which are not a header"], Any),
        ([["token", "y" * 30_000], *PADDING, ["cookie", "a header"]], Any),
        ({"credentials": {"first": PADDING}, KNOWN: [*PADDING, SEEN]}, Any),
        ({"secret": Log(PADDING), "empty": Log(), "none": Table(), "two": Log(["pwd", "a"])}, Any),
        (Table({f"{n}-{KNOWN[: n % 13]}": {"pwd": "a"} for n in range(300)} | {"pwd": "b"}), Any),
        (Table({f"key {n}": n for n in range(5100)} | {"$last": 0}), Table[str, int]),
        (Table({1: Login("a", Log([*PADDING, KNOWN])), 2: Login("é")}), Table[int, Login]),
        (Network(SITE, {"small": [Site({})], "large": [SITE, SITE]}), Network),
        (Site({}, PADDING * 2), Site),
        ({"$key": PADDING * 2, "cookie": PADDING * 2}, dict[str, list[str]]),
        ({"outer": {"pwd": PADDING * 2, "inner": [PADDING * 2, Log(["a"])]}}, dict),
    ],
)
@pytest.mark.anyio
async def test_a_value_in_pieces_is_the_same_as_the_whole_value(value, hint):
    encoder = PiecewiseEncoder(await new_masks())
    pieces = list(encoder.pieces("state", encoder.encode(value, hint, "it")))
    whole = (await new_masks()).json("state", CODEC.encode(value, hint, "it"))
    assert (json.loads("".join(pieces)), max(map(len, pieces)) < 21_000) == (whole, True)


async def plain(first, /, second=2, *, third=3):
    pass


async def variadic(first, *more, **named):
    pass


class Client:
    async def fetch(self, first, second=2):
        pass


@pytest.mark.parametrize(
    ("function", "args", "kwargs", "expected"),
    [
        (plain, (1,), {"third": 5, "second": 4}, {"first": 1, "second": 4, "third": 5}),
        (variadic, (1,), {}, {"first": 1}),
        (variadic, (1, None), {"last": 3}, {"first": 1, "more": [None], "named": {"last": 3}}),
        (Client().fetch, (1,), {"second": 4}, {"first": 1, "second": 4}),
        (partial(plain, 1), (4,), {}, {"second": 4}),
    ],
)
@pytest.mark.anyio
async def test_arguments_are_named_in_the_order_of_the_signature(function, args, kwargs, expected):
    class Caller(Actor):
        @handler
        async def call(self) -> None:
            await tool(function)(*args, **kwargs)

    async with open_system(store=MemoryStore()) as system:
        await (await system.spawn(Caller)).ask(Caller.call)
        async with open_trace(system) as trace:
            [run] = await trace.runs()
            _, call = await trace.spans(run.id)
    assert (list(call.input.items()), run.spans) == (list(expected.items()), 2)


@pytest.mark.anyio
async def test_a_number_is_found_as_it_is_displayed():
    class Trainer(Actor):
        @handler
        async def train(self, rate: float) -> None:
            pass

    async with open_system(store=MemoryStore()) as system:
        trainer = await system.spawn(Trainer)
        for rate in (1e-05, 2.5e-07, 1e16):
            await trainer.ask(Trainer.train, rate)
        async with open_trace(system) as trace:
            for text, rate in {"1e-05": 1e-05, '"rate": 2.5e-07': 2.5e-07, "1E+16": 1e16}.items():
                assert [run.input for run in await trace.runs(text=text)] == [{"rate": rate}]
