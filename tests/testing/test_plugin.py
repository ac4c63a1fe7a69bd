"""The plugin as a user gets it: by its entry point, in a project with no configuration."""

import re
import subprocess
import sys

import pytest

from cast import Counter, Declined
from virtual_time import takes

USERS_TESTS = """
import pytest
from actorkit import Actor, handler
from actorkit.testing import explore

class Echo(Actor):
    @handler
    async def say(self, text):
        return text

async def check(system, probe):
    echo = await system.spawn(Echo)
    await echo.tell(Echo.say, "hello")
    assert (await probe.message(echo, Echo.say)).args == ("hello",)

@pytest.mark.trio
async def test_trio(system, probe):
    await check(system, probe)

@pytest.mark.anyio
async def test_anyio(system, probe):
    await check(system, probe)

def test_unmarked(system):
    pass

def test_options():
    chance = []
    async def scenario(sim):
        chance.append(sim.random.random())
    assert explore(scenario, runs=2).runs == 3
    explore(scenario, seed=5)
    explore(scenario, seed=6)
    assert chance[:3] == chance[3:6] != chance[6:]
"""

BACKEND_TEST = """
import anyio
from actorkit.testing import explore

def test_backends():
    async def scenario(sim):
        print("ran on", anyio.get_cancelled_exc_class().__module__.partition(".")[0])
    print(explore(scenario, runs=1))
    explore(scenario, runs=1, backend="trio")
"""


def run_pytest(folder, source, *options):
    (folder / "test_user.py").write_text(source)
    command = [sys.executable, "-m", "pytest", "-q", "-W", "error", *options]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout


@pytest.mark.slow
def test_fixtures_and_options(tmp_path):
    printed = run_pytest(tmp_path, USERS_TESTS, "--actorkit-runs=3", "--actorkit-seed=5")
    assert "4 passed, 1 error" in printed
    assert "the system fixture needs an async test" in printed


@pytest.mark.slow
@pytest.mark.parametrize(
    ("option", "backends"), [("asyncio", ["asyncio"]), ("both", ["trio", "asyncio"])]
)
def test_the_backend_option_applies_unless_the_test_names_a_backend(tmp_path, option, backends):
    printed = run_pytest(tmp_path, BACKEND_TEST, "-s", f"--actorkit-backend={option}")
    assert re.findall(r"ran on (\w+)", printed) == [*backends, "trio"]
    assert ("1 run,", "2 runs,")[len(backends) - 1] in printed


@pytest.mark.slow
def test_it_changes_nothing_for_other_tests(tmp_path):
    source = """
import sys, pytest

@pytest.fixture
def system():
    return "the user's own"

def test_plain(system):
    assert system == "the user's own"
    assert "actorkit.testing.plugin" in sys.modules
"""
    assert "1 passed" in run_pytest(tmp_path, source)
    code = "import sys, actorkit.testing.plugin; print('trio' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "False"


@pytest.mark.anyio
async def test_the_probe_records_and_awaits_each_match_once(system, probe):
    counter = await system.spawn(Counter, name="c")
    await counter.tell(Counter.add, 1)
    await counter.options(delay=2).tell(Counter.add, amount=2)
    await counter.tell(Counter.add_and_raise, 0, Declined())
    with takes(2):
        first, second = [await probe.message(counter, Counter.add) for _ in "12"]
    assert (first.args, second.kwargs, second.outcome) == ((1,), {"amount": 2}, "returned")
    assert (await probe.event("dead_letter", path="c")).name == "add_and_raise"
    with takes(5), pytest.raises(AssertionError, match=r"no event with .*dead_letter"):
        await probe.event("dead_letter")
    with pytest.raises(TypeError, match="no field actor"):
        await probe.event("turn", actor="c")
    assert [each.outcome for each in probe.messages] == ["returned", "raised", "returned"]
    assert probe.events[0].kind == "start"
