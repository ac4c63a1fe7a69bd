"""What was released keeps working."""

import json

import pytest

from surface import RECORD, breaks, describe_function, surface


def test_nothing_public_is_removed_or_changed_incompatibly():
    assert list(breaks(json.loads(RECORD.read_text()), surface())) == []


def test_all_that_is_public_is_recorded():
    recorded = json.loads(RECORD.read_text())
    new = [name for name, it in surface().items() if recorded.get(name) != it]
    assert new == [], "make these private, or run tests/support/surface.py"


async def awaited(a, b=1, *, c=2): ...


@pytest.mark.parametrize(
    ("changed", "text"),
    [
        (lambda a, b=1, *, c=2, d=3: None, None),
        (lambda a=0, b=1, c=2: None, None),
        (lambda a, *, c=2: None, "b is gone"),
        (lambda a, *, b=1, c=2: None, "b has moved"),
        (lambda a, d=0, b=1, *, c=2: None, "b has moved"),
        (lambda a, b=1, *, c=3: None, "the default of c has changed"),
        (lambda a, b=1, *, c: None, "the default of c has changed"),
        (lambda a, b=1, *, c=2, d: None, "d is new, and required"),
        (awaited, "no longer plain"),
    ],
)
def test_the_check_tells_a_break_from_an_addition(changed, text):
    old = {"f": describe_function(lambda a, b=1, *, c=2: None)}
    assert [text in each for each in breaks(old, {"f": describe_function(changed)})] == [
        True
    ] * bool(text)
    assert list(breaks(old, {})) == ["f is gone"]
