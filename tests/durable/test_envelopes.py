"""Nodes of different versions work together, so the JSON of each envelope never changes."""

import json

import pytest

from actorkit import DataError
from actorkit.cluster.envelopes import envelope_from

RELEASED = [
    '"ask","path":"a","message":{},"call":"x-1"',
    '"ask","path":"a","message":{},"query":true,"call":"x-1"',
    '"tell","path":"a","message":{},"call":"x-1"',
    '"stream","path":"a","message":{},"n":0,"call":"x-1"',
    '"order","path":"a","order":"stop","argument":null,"call":"x-1"',
    '"forget","node":"y","path":"a","subject":"{}","call":"x-1"',
    '"answer","call":"y-1","n":null,"value":null,"path":"a"',
    '"answer","call":"y-1","n":null,"error":{},"path":"a"',
    '"answer","call":"y-1","n":null,"moved":true',
    '"answer","call":"y-1","n":1,"lost":true,"path":"a"',
    '"answer","call":"y-1","n":0,"chunk":0,"restarted":false,"path":"a"',
    '"answer","call":"y-1","n":1,"chunk":null,"again":true,"path":"a"',
    '"answer","call":"y-1","n":2,"value":null,"restarted":true,"path":"a"',
    '"working","calls":{"y-1":false}',
    '"cancel","call":"x-1","deadlock":false',
    '"probe","call":"x-1","origin":"x-2","rows":[]',
    '"look"',
    '"post","path":"a"',
    '"slot","name":"keys","wanted":false',
    '"event","topic":"news","data":null',
]


@pytest.mark.parametrize("fields", RELEASED)
def test_an_envelope_keeps_its_released_form(fields):
    text = f'{{"verb":{fields},"from":"x"}}'
    envelope = envelope_from(json.loads(text))
    assert envelope.to_text(envelope.sender) == text


@pytest.mark.parametrize("verb", ["unknown", "large"])
def test_an_unknown_verb_or_a_pointer_inside_a_pointer_is_refused(verb):
    with pytest.raises(DataError, match="there is no verb"):
        envelope_from({"verb": verb, "key": "k", "from": "x"})
