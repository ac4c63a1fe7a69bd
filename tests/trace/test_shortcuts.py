"""The trace's fast paths give the same results as the general rules."""

import json
from functools import partial

import anyio
import pytest
from hypothesis import given, settings, strategies as st

from actorkit import Actor, MemoryStore, handler, open_system, tool
from actorkit.base import current_loop
from actorkit.trace import Masks, open_trace

KNOWN, SEEN = "known-secret", "seen-secret"
FRAGMENTS = [
    *("password", "Token", "api-key", "\u212aey", "api_", "$value", "a", "é", " ", "\n"),
    *('"', "'", ":", "\\", "{", "}", "=", "?", "@", "/", "redis://", "u:p", "%3A%2F%2Fu%40"),
    *("hooks.slack.com/a/b", "sk-" + "a" * 20, KNOWN, SEEN, "a25vd24tc2VjcmV0"),
]
TEXTS = st.lists(st.sampled_from(FRAGMENTS), max_size=4).map("".join)


def values(repeats):
    def containers(inner):
        lists = st.builds(lambda items, times: items * times, st.lists(inner, max_size=3), repeats)
        plain = st.dictionaries(TEXTS, inner, max_size=3)
        return lists | plain | plain.map(lambda fields: {"$type": "Token", **fields})

    return st.recursive(TEXTS | st.integers(), containers, max_leaves=4)


async def new_masks():
    masks = Masks(current_loop(), None)
    masks.hide([KNOWN])
    masks.text("password", SEEN)
    return masks


@settings(max_examples=300)
@given(values(st.just(1)))
def test_a_look_at_the_text_misses_no_secret(value):
    async def compare():
        data, text = (await new_masks()).json_and_text("input", value)
        assert data == json.loads(text) == (await new_masks()).json("input", value)

    anyio.run(compare)


PADDING = ["x" * 99] * 100


@pytest.mark.parametrize(
    "value",
    [
        [*PADDING, "token", "last two items of a list, which are not a header"],
        [["token", "y" * 20_000], *PADDING, ["cookie", "a header"]],
        {"credentials": {"first": [*PADDING, "z" * 999]}, KNOWN: [*PADDING, *PADDING, SEEN]},
        {"$type": "Table", "$value": {f"{n}-{KNOWN[: n % 13]}": {"pwd": "a"} for n in range(999)}},
        {"secret": {"$type": "Log", "$value": [*PADDING, *PADDING]}, "empty": [], "none": {}},
    ],
)
@pytest.mark.anyio
async def test_a_value_is_masked_in_pieces_as_it_is_masked_whole(value):
    pieces = list((await new_masks()).text_in_pieces("state", value))
    assert len(pieces) > 1
    assert json.loads("".join(pieces)) == (await new_masks()).json("state", value)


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
