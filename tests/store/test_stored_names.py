"""Renaming or moving actorkit's own classes and functions changes nothing that is stored."""

import importlib
import json
import re
import shutil
from pathlib import Path

import anyio
import pytest

import actorkit
from actorkit import open_system
from actorkit.base.stored_names import explicit_name
from cut_off_turns import EXPECTED, FIXTURES, World
from stored import sql

# These are control flow inside actorkit, or base classes, and never reach a store.
NEVER_STORED = {
    "_ActorError",
    "_NotEnough",
    "_UnpicklableError",
    "CannotUnwind",
    "BufferClosed",
    "InvalidSetting",
    "TypeMismatch",
    "Oversized",
    "NotSmall",
    "NotRecorded",
    "Terminated",
    "Undecided",
    "StartOver",
    "UnnoticedErrorWarning",
}
# The integrations use only public names, so their errors are stored like an application's.
INTEGRATIONS = "actorkit.integrations."


@pytest.fixture(scope="module")
def classes():
    root = Path(actorkit.__file__).parent
    parts = [file.relative_to(root.parent).with_suffix("").parts for file in root.rglob("*.py")]
    names = [".".join(each).removesuffix(".__init__") for each in parts if each[-1] != "__main__"]
    modules = [importlib.import_module(it) for it in names if not it.startswith(INTEGRATIONS)]
    return {
        each
        for module in modules
        for each in vars(module).values()
        if isinstance(each, type) and each.__module__ == module.__name__
    }


def released(kind):
    files = FIXTURES.glob("names-*.json")
    return {name for file in files for name in json.loads(file.read_text())[kind]}


@pytest.mark.slow
def test_every_error_has_a_stored_name_and_the_released_ones_remain(classes):
    errors = [each for each in classes if issubclass(each, BaseException)]
    assert {each.__name__ for each in errors if not explicit_name(each)} == NEVER_STORED
    assert released("errors") <= set(map(explicit_name, errors))


def test_every_released_type_tag_still_names_a_class(classes):
    assert released("records") <= set(map(explicit_name, classes))
    stored = b"".join(each.read_bytes() for each in FIXTURES.iterdir())
    tags = {each.decode() for each in re.findall(rb'"\$type": ?"(\w+)"', stored)}
    ours = {each.__name__ for each in classes if not each.__module__.startswith("actorkit.cli")}
    assert tags & ours <= {*released("records"), "Log", "Ref", "Table"}


@pytest.mark.anyio
@pytest.mark.real_time
async def test_calls_have_their_released_digests(tmp_path, monkeypatch):
    """An idempotency key is made from the digest, so an outside service depends on it too."""

    def digests(file):
        steps = sql(file, "SELECT key, data FROM records WHERE kind = 'step'")
        named = {(json.loads(data)["name"], key.partition("/")[2]) for key, data in steps}
        return {(name, digest.partition(".")[0]) for name, digest in named}

    for name, value in {"is_writing": True, "paused": 0, "folder": tmp_path / "files"}.items():
        monkeypatch.setattr(World, name, value)
    async with open_system(store=tmp_path / "new.db", drain=0, trace=None) as system:
        async with anyio.create_task_group() as tasks:
            for scenario in EXPECTED:
                tasks.start_soon(scenario, system)
            while World.paused < len(EXPECTED):  # noqa: ASYNC110
                await anyio.sleep(0.01)
            tasks.cancel_scope.cancel()

    def changed_since(file, expected):
        golden = digests(shutil.copy(FIXTURES / file, tmp_path))
        assert len(golden) > 50
        names = [name for name, _ in golden - digests(tmp_path / "new.db")]
        return [name for name in names if not re.fullmatch(expected, name)]

    with_random_parts = r"request_approval|wait_for tool-approval|(start|ask) boss/payer-.*"
    assert changed_since("cut-off-2.db", with_random_parts) == []
    # In format 1, a send held its budget and its function's `__name__`. The requests of an agent
    # without an actor, of which there are two, were known by their whole content.
    in_format_1 = rf"{with_random_parts}|ask desk/.*|\w+ till\.move"
    assert changed_since("cut-off-1.db", in_format_1) == ["Model._attempt"] * 2
