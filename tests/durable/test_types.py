"""Data comes back equal and of the same type, or saving it is refused."""

import dataclasses
import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Mapping, Sequence
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import (
    Annotated,
    Any,
    Generic,
    Literal,
    NamedTuple,
    NewType,
    NotRequired,
    TypedDict,
    TypeVar,
)
from uuid import UUID, uuid4
from zoneinfo import ZoneInfo

import anyio
import attrs
import pydantic
import pytest
from hypothesis import given, settings, strategies as st

from actorkit import (
    Actor,
    ActorCrashed,
    DataError,
    Log,
    MemoryStore,
    Ref,
    Semaphore,
    Table,
    handler,
    open_system,
    query,
    tool,
)
from stored import Clerk, deploy

pytestmark = pytest.mark.anyio

T = TypeVar("T")
UserId = NewType("UserId", int)


class Colour(enum.Enum):
    RED = "red"
    PAIR = (1, 2)


class Access(enum.IntFlag):
    READ, WRITE = 1, 2


@attrs.frozen
class Cat:
    name: str


@attrs.frozen
class Dog:
    name: str


class Kitten(Cat):
    pass


@dataclasses.dataclass
class Tree:
    children: list["Tree"] = dataclasses.field(default_factory=list)
    size: int = dataclasses.field(default=0, init=False)


@attrs.define
class Box(Generic[T]):
    _items: list[T]
    converter: float = attrs.field(default=0, kw_only=True)


class CatBox(Box[Cat]):
    pass


@attrs.define
class Doubling:
    number: int = attrs.field(converter=lambda number: 2 * number)


class Point(NamedTuple):
    x: int
    y: Decimal = Decimal(0)


class Row(TypedDict):
    when: date
    pet: NotRequired[Cat]


class Invoice(pydantic.BaseModel):
    number: int = pydantic.Field(alias="no")
    lines: list[tuple[str, Decimal]] = []
    extra: dict[str, Any] = {}
    sent: datetime | None = None


class Chat(Log[Cat]):
    pass


class Sparse(TypedDict):
    a: "int"
    b: "NotRequired[int]"


class Tidied(pydantic.BaseModel):
    sent: datetime

    @pydantic.model_validator(mode="before")
    @classmethod
    def tidy(cls, data):
        return data


def with_an_attribute():
    tree = Tree()
    tree.note = "not a field"
    return tree


class Login(pydantic.BaseModel):
    password: pydantic.SecretStr


def holder(kind, version=1, upgrade=Actor.upgrade):
    pad = attrs.make_class("Pad", {"field": attrs.field(type=kind | None, default=None)})

    class Holder(Actor[pad], version=version):
        @handler
        async def put(self, make):
            self.scratchpad.field = VALUES[make]

        @query
        def get(self):
            return self.scratchpad.field

    Holder.upgrade = upgrade
    return Holder


VALUES = {}


async def save(store, kind, value):
    cls, VALUES["value"] = holder(kind), value
    async with open_system(store=store) as system:
        await (await system.spawn(cls, name="holder", durable=True)).ask(cls.put, "value")


async def load(store, kind, **options):
    cls = holder(kind, **options)
    async with open_system(store=store) as system:
        return await (await system.spawn(cls, name="holder", durable=True)).ask(cls.get)


BERLIN = datetime(2026, 10, 25, 2, 30, tzinfo=ZoneInfo("Europe/Berlin"), fold=1)
STORABLE = [
    (int, 2**70),
    (float, 3),
    (list[float], [0.1, -0.0, math.inf, math.nan]),
    (str, "\x00\ud800 李 😀"),
    (bytes, bytes(range(256))),
    (Decimal, Decimal("1.10")),
    (UUID, UUID(int=7)),
    (Path, Path("a/b c")),
    (PurePosixPath, PurePosixPath("/etc")),
    (list[datetime], [BERLIN, datetime(2026, 1, 1, tzinfo=UTC), datetime(2026, 1, 1)]),
    (tuple[date, timedelta], (date(2026, 1, 2), timedelta(days=-1, microseconds=1))),
    (list[Colour], list(Colour)),
    (Access, Access.READ | Access.WRITE),
    (tuple[int, ...], (1, 2)),
    (set[frozenset[int]], {frozenset({1})}),
    (deque[Cat], deque([Cat("a")])),
    (dict[tuple[int, Colour], Cat], {(1, Colour.RED): Cat("a")}),
    (dict[int | str, int], {1: 1, "1": 2}),
    (dict[str, str], {"$type": "tuple", "$entries": "1.1"}),
    (OrderedDict[UUID, int], OrderedDict({UUID(int=1): 1})),
    (Counter[str], Counter("aab")),
    (list[Cat | Dog | None], [Dog("a"), Cat("a"), None]),
    (list[Decimal | str | float | bool], [Decimal(1), "1", 1.0, 1, True, math.inf, "inf"]),
    (list[list[int] | tuple[int, ...] | set[int]], [[1], (1,), {1}]),
    (list[Sequence[int]], [[1], (1,)]),
    (Mapping[str, Point], {"a": Point(1)}),
    (list[Literal["a", 1, Colour.RED]], ["a", 1, Colour.RED]),
    (list[Annotated[UserId, "meta"]], [UserId(3)]),
    (Tree, Tree([Tree([Tree()])])),
    (Box[Cat], Box([Cat("a")], converter=1.5)),
    (CatBox, CatBox([Cat("a")])),
    (Row, {"when": date(2026, 1, 1), "pet": Cat("a")}),
    (Invoice, Invoice(no=1, lines=[("tea", Decimal("2.50"))], extra={"$type": 1})),
    (Chat, Chat([Cat("a")])),
    (time, time(9, tzinfo=ZoneInfo("Europe/Berlin"))),
    (Decimal, Decimal("sNaN")),
    (Sparse, {"a": 1}),
    (Tidied, Tidied(sent=datetime(2026, 1, 1))),
    (Log[Cat | Dog], Log([Cat("a"), Dog("b")])),
    (Table[Colour, Log[bytes]], Table({Colour.RED: Log([b"a"])})),
    (list[Any], [(1, {2}), {3: b"x"}, Decimal(1), {"$type": None}, Log([Path("a")]), BERLIN]),
]


@pytest.mark.parametrize(("kind", "value"), STORABLE, ids=[str(kind) for kind, _ in STORABLE])
async def test_a_value_comes_back_equal_and_of_the_same_type(kind, value):
    await save(store := MemoryStore(), kind, value)
    assert repr(await load(store, kind)) == repr(value)


UNDECLARED = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text()
    | st.binary()
    | st.sampled_from(["$type", "$value", "$entries", "tuple", "nan"]),
    lambda inner: (
        st.lists(inner)
        | st.tuples(inner, inner)
        | st.dictionaries(
            st.integers() | st.sampled_from(["$type", "$value", "$entries", "a"]), inner
        )
    ),
    max_leaves=8,
)


@pytest.mark.slow
@settings(max_examples=25)
@given(UNDECLARED)
def test_any_mixture_of_built_in_types_comes_back_equal(value):
    anyio.run(save, store := MemoryStore(), list[Any], [value])
    assert repr(anyio.run(load, store, list[Any])) == repr([value])


def nested(depth):
    value = []
    for _ in range(depth):
        value = [value]
    return value


def doubled(times):
    value = ["x"]
    for _ in range(times):
        value = [value, value]
    return value


UNSTORABLE = {
    "field is declared as str . None, but is of type int": (str, lambda: 5),
    r"field\[1\] is declared as int, but is of type float": (list[int], lambda: [1, 3.9]),
    r"field\['a'\].name is declared as str, but is of type None": (
        dict[str, Cat],
        lambda: {"a": Cat(None)},
    ),
    r"field\[1\] is declared as int, but is of type str": (Log[int], lambda: Log([1, "2"])),
    r"field\['k'\] is declared as int, but is of type str": (
        Table[str, int],
        lambda: Table({"k": "2"}),
    ),
    "but is of type tuple": (list[int], lambda: (1,)),
    "but is of type defaultdict": (dict[str, int], lambda: defaultdict(int)),
    r"declare it as Cat \| Kitten": (list[Cat], lambda: [Kitten("a")]),
    "of type Cat, but is not declared so": (list[Any], lambda: [Cat("a")]),
    "of type object, which has no form in JSON": (list[Any], lambda: [object()]),
    "declared as OSError, which has no form": (OSError, OSError),
    "a deque with a maxlen": (deque[int], lambda: deque(maxlen=3)),
    "field.number would come back changed": (Doubling, lambda: Doubling(1)),
    "field.password would come back changed": (Login, lambda: Login(password="hunter2")),
    r"field.note \(which is not a field\) would come back": (Tree, with_an_attribute),
    "nested more than 100 deep": (list[Any], lambda: nested(100)),
    "over the limit of 64 MB": (str, lambda: "x" * (64 * 2**20 + 1)),
    "is over the limit": (list[Any], lambda: doubled(60)),
}


@pytest.mark.parametrize("text", UNSTORABLE)
async def test_an_unstorable_value_is_refused_by_name_and_the_last_state_stays(text):
    kind, make = UNSTORABLE[text]
    with pytest.raises(ActorCrashed) as crashed:
        await save(store := MemoryStore(), kind, make())
    assert isinstance(crashed.value.__cause__, DataError)
    crashed.match(f"holder: scratchpad.*{text}")
    assert await load(store, kind) is None


async def test_a_ref_leads_to_its_path_in_the_system_that_reads_it():
    store = MemoryStore()
    async with deploy(store) as (_, ref):
        await ref.ask(Clerk.note, ref)
    async with deploy(store) as (_, again), open_system() as other:
        assert await again.ask(Clerk.seen) == [again]
        with pytest.raises(DataError, match="a ref to clerk in another system"):
            await again.tell(Clerk.note, other.lookup(Clerk, "clerk"))
    assert isinstance(again, Ref)


async def test_a_pydantic_scratchpad_is_rolled_back_like_any_other():
    class Pad(pydantic.BaseModel):
        items: list[int] = []

    class Keeper(Actor[Pad]):
        @handler(raises=KeyError)
        async def add(self, item: int) -> list[int]:
            self.scratchpad.items.append(item)
            return self.scratchpad.items if item else {}[item]

    store = MemoryStore()
    for item, expected in ((1, [1]), (2, [1, 2])):
        async with open_system(store=store) as system:
            ref = await system.spawn(Keeper, name="keeper", durable=True)
            with pytest.raises(KeyError):
                await ref.ask(Keeper.add, 0)
            assert await ref.ask(Keeper.add, item) == expected


@pytest.mark.real_time
async def test_a_lent_value_never_reaches_the_file(tmp_path):
    keys = Semaphore.of(["sk-very-secret"])

    @tool
    async def call(key):
        raise ExceptionGroup(key, [OSError(f"{key} was refused")])

    async def script(self):
        async with keys as key:
            with pytest.raises(DataError, match="which is a secret"):
                await self.ref.tell(Clerk.note, f"Bearer {key}")
            with pytest.raises(DataError, match="which is a secret"):
                await self.ref.tell(Clerk.note, key.encode())
            await call(key)

    async with deploy(tmp_path / "a.db", script) as (_, ref):
        await ref.options(message_id="x").tell(Clerk.work)
        await ref.ask(Clerk.add, 1)
        stored = b"".join(
            [await file.read_bytes() async for file in anyio.Path(tmp_path).iterdir()]
        )
    assert b"*** was refused" in stored
    assert b"very-secret" not in stored


# Changed code.

Before = attrs.make_class("Item", {"qty": attrs.field(type=int)})
Renamed = attrs.make_class("Item", {"quantity": attrs.field(type=int, default=0)})
Longer = attrs.make_class(
    "Item", {"qty": attrs.field(type=int), "unit": attrs.field(type=str, default="kg")}
)
Stricter = attrs.make_class("Item", {"qty": attrs.field(type=int), "unit": attrs.field(type=str)})


class RenamedInvoice(pydantic.BaseModel):
    count: int = 0


@pytest.mark.parametrize(
    ("old", "value", "new", "expected"),
    [
        (Log[Before], Log([Before(1)]), Log[Longer], Log([Longer(1, "kg")])),
        (list[int], [1], Log[int], Log([1])),
        (Log[int], Log([1]), list[int], [1]),
        (dict[str, int], {"a": 1}, Table[str, int], Table({"a": 1})),
        (Table[str, int], Table({"a": 1}), dict[str, float | str], {"a": 1}),
        (list[Cat], [Cat("a")], list[Cat | Before], [Cat("a")]),
        (list[Cat | Dog], [Cat("a")], list[Cat], [Cat("a")]),
        (Cat, Cat("a"), Dog, Dog("a")),
        (Cat, Cat("a"), Dog | dict | Cat, Cat("a")),
        (bytes, b"a", str | bytes, b"a"),
        (date, date(2026, 1, 1), datetime | date, date(2026, 1, 1)),
        (list[Any], [Decimal(1)], Sequence[Decimal], [Decimal(1)]),
        (Table[str, int], Table({"a": 1}), Any, Table({"a": 1})),
        (str, "red", Colour, Colour.RED),
    ],
)
async def test_a_change_that_loses_nothing_just_works(old, value, new, expected):
    await save(store := MemoryStore(), old, value)
    assert repr(await load(store, new)) == repr(expected)


@pytest.mark.parametrize(
    ("old", "value", "new", "text"),
    [
        (str, "false", bool, "field is declared as bool . None, but was stored as str"),
        (float, 3.9, int, "field is declared as int . None, but was stored as float"),
        (list[None], [None], list[str], r"field\[0\] is declared as str, but was stored as None"),
        (str, "abc", list[str], r"field is declared as list\[str\]"),
        (list[int], [1, 1], set[int], "repeated items"),
        (Log[Before], Log([Before(1)]), Log[Renamed], r"field\[0\] .* Item has no field qty"),
        (Before, Before(1), Stricter, r"Item\.unit \(str\) has no stored value and no default"),
        (list[Cat | Dog], [Dog("a")], list[Cat | Before], "was stored as Dog"),
        (str, "abcd", bytes, "was stored as str"),
        (bytes, b"a", str, "was stored as bytes"),
        (Cat, Cat("a"), dict, "was stored as Cat"),
        (str, "blue", Colour, "Colour, which has no member"),
        (Invoice, Invoice(no=1), RenamedInvoice, r"field\.number does not fit RenamedInvoice"),
    ],
)
async def test_data_that_no_longer_fits_is_named_and_kept(old, value, new, text):
    await save(store := MemoryStore(), old, value)
    with pytest.raises(
        DataError, match=f"holder: scratchpad.*{text}.*It was stored as Pad, version 1"
    ):
        await load(store, new)
    assert await load(store, old) == value


async def test_upgrade_serves_a_renamed_field_once():
    calls = []

    def upgrade(self, data, version):
        calls.append(version)
        return {"field": {key: {"quantity": item["qty"]} for key, item in data["field"].items()}}

    await save(store := MemoryStore(), Table[str, Before], Table({"tea": Before(3)}))
    for _ in range(2):
        assert await load(store, Table[str, Renamed], version=2, upgrade=upgrade) == {
            "tea": Renamed(3)
        }
    assert calls == [1]
    with pytest.raises(DataError, match="is from newer code"):
        await load(store, Table[str, Before])


async def test_a_queued_message_that_no_longer_fits_is_named_and_kept():
    class Old(Actor[int]):
        @handler
        async def ship(self, item: Before, count: int) -> None:
            self.scratchpad += item.qty * count

    class Gone(Actor[int]):
        pass

    class Retyped(Actor[int]):
        @handler
        async def ship(self, item: Renamed, count: int) -> None: ...

    class Shorter(Actor[int]):
        @handler
        async def ship(self, item: Before) -> None: ...

    class Reordered(Actor[int]):
        @handler
        async def ship(self, count: int, rush: bool = False, *, item: Longer) -> None:
            self.scratchpad += item.qty * count

    store = MemoryStore()
    async with open_system(store=store) as system:
        ref = await system.spawn(Old, name="shop", durable=True)
        await ref.options(delay=5).tell(Old.ship, Before(2), 3)
    async with open_system(store=store) as system:
        for cls, text in (
            (Gone, " has no handler in Gone"),
            (Retyped, ": item does not fit: Item has no field qty"),
            (Shorter, r" has no parameter count \(stored as int\)"),
        ):
            with pytest.raises(DataError, match=f"shop: the stored message ship{text}"):
                await system.spawn(cls, name="shop", durable=True)
        ref = await system.spawn(Reordered, name="shop", durable=True)
        await anyio.sleep(10)
        assert (await ref.checkpoints())[-1].scratchpad == 6


async def test_a_default_that_is_made_for_old_entries_is_made_once():
    fields = {"qty": attrs.field(type=int), "id": attrs.field(type=UUID, factory=uuid4)}
    kind = Log[attrs.make_class("Item", fields)]
    await save(store := MemoryStore(), Log[Before], Log([Before(1)]))
    assert await load(store, kind) == await load(store, kind)


async def test_an_upgrade_may_leave_out_tags_and_its_mistakes_are_named():
    await save(store := MemoryStore(), int, 3)
    for mistake, text in (
        (lambda *_: None, "`upgrade` must return"),
        (lambda *_: {}[1], "KeyError"),
    ):
        with pytest.raises(DataError, match=f"holder.*{text}"):
            await load(store, Point, version=2, upgrade=mistake)
    upgrade = lambda self, data, version: {"field": {"x": data["field"], "y": "1.5"}}  # noqa: E731
    assert await load(store, Point, version=2, upgrade=upgrade) == Point(3, Decimal("1.5"))


async def test_the_scratchpads_own_type_may_be_annotated_or_quoted():
    class Pets(Actor[Annotated[list["Cat"], []]]):
        def __init__(self):
            self.scratchpad = [Cat("a")]

    async with open_system(store=MemoryStore()) as system:
        ref = await system.spawn(Pets, name="pets", durable=True)
        assert (await ref.checkpoints())[0].scratchpad == [Cat("a")]


@pytest.mark.parametrize("slots", [True, False])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("count", True),
        ("text", None),
        ("text", "\ud83d" + "\ude00"),
        ("text", "a secret key"),
        ("other", 1),
    ],
)
async def test_a_scratchpad_of_plain_fields_is_checked_as_strictly(slots, field, value):
    fields = {"count": attrs.field(type=int, default=0), "text": attrs.field(type=str, default="")}

    class Flat(Actor[attrs.make_class("Pad", fields, slots=slots)]):
        @handler
        async def put(self):
            setattr(self.scratchpad, field, value)

    async with open_system(store=MemoryStore()) as system, Semaphore.of(["a secret key"]):
        ref = await system.spawn(Flat, name="flat", durable=True)
        with pytest.raises(ActorCrashed, match=r"DataError|AttributeError"):
            await ref.ask(Flat.put)


async def test_a_scratchpad_of_plain_fields_comes_back_whole():
    @attrs.define
    class Pad:
        count: int = -7
        done: bool = True
        text: str = '"李" \\ \n'

    class Flat(Actor[Pad]):
        @handler
        async def change(self) -> Pad:
            self.scratchpad = Pad(self.scratchpad.count * 2, False, self.scratchpad.text * 2)
            return self.scratchpad

    store = MemoryStore()
    for times in (2, 4):
        async with open_system(store=store) as system:
            ref = await system.spawn(Flat, name="flat", durable=True)
            assert await ref.ask(Flat.change) == Pad(-7 * times, False, Pad().text * times)
            assert (await ref.checkpoints())[0].scratchpad == Pad()
