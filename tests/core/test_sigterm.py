"""SIGTERM, sent to real processes."""

import json
import os
import re
import signal
import subprocess
import sys
from contextlib import contextmanager, suppress
from pathlib import Path

import anyio
import pytest

import terminable
from actorkit import open_system
from actorkit.testing import explore
from stored import sql
from traced import newest

BY_SIGTERM = -signal.SIGTERM
LAST_WORDS = ["finally", "atexit"]

both_backends = pytest.mark.parametrize("backend", ["asyncio", "trio"])
every_loop = pytest.mark.parametrize("backend", ["asyncio", "uvloop", "trio"])


@contextmanager
def started(*words, launcher=()):
    environment = {name: it for name, it in os.environ.items() if name != "PYTHONUNBUFFERED"}
    with subprocess.Popen(
        [*launcher, sys.executable, terminable.__file__, *words],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        env=environment,
    ) as program:
        try:
            wait_until_ready(program)
            yield program
        finally:
            if program.poll() is None:
                os.killpg(program.pid, signal.SIGKILL)


def wait_until_ready(program):
    assert (line := program.stderr.readline()) == "ready\n", line + program.stderr.read()


def ending_of(program):
    printed, errors = program.communicate(timeout=30)
    # asyncio may log this whenever its loop closes while it has a worker process.
    errors = re.sub(r"Unknown child process pid \d+, will report returncode 255\n", "", errors)
    return program.returncode, printed.split(), errors


def terminated(*words):
    """Returns the exit status, the words that were printed, and the standard error."""
    with started(*words) as program:
        os.killpg(program.pid, signal.SIGTERM)  # systemd signals every process of a service.
        return ending_of(program)


@every_loop
def test_the_children_stop_in_order_and_the_process_ends_by_the_signal(backend):
    assert terminated("idle", backend) == (BY_SIGTERM, ["c", "b", "a", *LAST_WORDS], "")


@pytest.mark.slow
@both_backends
@pytest.mark.parametrize(
    ("scenario", "printed"),
    [
        ("queued", ["one", "two", "a"]),
        ("worker_process", ["one", "worked", "a"]),
        ("in_a_task_group", ["a"]),
        ("nested", ["inner", "outer"]),
        ("nested_in_a_task", ["inner", "outer"]),
        ("concurrent", ["a", "slow"]),
        ("duplicate", ["a"]),
        ("failing_and_handled", ["a", "handled"]),
    ],
)
def test_the_stop_is_orderly_and_silent(backend, scenario, printed):
    assert terminated(scenario, backend) == (BY_SIGTERM, [*printed, *LAST_WORDS], "")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "backend", "printed"),
    [
        ("draining", "asyncio", ["a"]),
        ("nested_in_a_turn", "trio", ["inner", "outer"]),
        ("in_a_bare_task", "asyncio", ["a"]),
        ("forking", "asyncio", ["a"]),
    ],
)
def test_the_stop_is_orderly(scenario, backend, printed):
    assert terminated(scenario, backend)[:2] == (BY_SIGTERM, [*printed, *LAST_WORDS])


def test_a_file_that_was_never_closed_is_flushed(tmp_path):
    assert terminated("unclosed_file", "asyncio", tmp_path / "out")[0] == BY_SIGTERM
    assert (tmp_path / "out").read_text() == "kept"


@pytest.mark.slow
@both_backends
def test_a_durable_turn_is_kept_and_not_counted_as_a_death(backend, tmp_path):
    store = tmp_path / "a.db"
    status, printed, _ = terminated("durable", backend, store, "hang")
    assert (status, printed) == (BY_SIGTERM, ["paid", "a", *LAST_WORDS])
    records = [json.loads(data) for (data,) in sql(store, "SELECT data FROM records")]
    records = [each for each in records if isinstance(each, dict)]
    assert [each["closed"] for each in records if "generation" in each] == [True]
    assert [each["deaths"] for each in records if "deaths" in each] == [0]
    assert [span.outcome for span in anyio.run(newest, store)] == ["suspended", "returned"]
    words = [sys.executable, terminable.__file__, "durable", backend, store, "finish"]
    assert subprocess.check_output(words, text=True).split() == ["delivered", "a", *LAST_WORDS]


@pytest.mark.slow
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("how", "backend"),
    [("signal", "asyncio"), ("loop", "uvloop"), ("receiver", "asyncio"), ("receiver", "trio")],
)
def test_the_programs_own_handler_decides(how, backend, when):
    assert terminated("handled", backend, how, when) == (0, ["still-running", "a", *LAST_WORDS], "")


@pytest.mark.slow
@pytest.mark.parametrize(("where", "last"), [("lifespan", []), ("outside", LAST_WORDS)])
def test_uvicorn_stops_first(where, last):
    ending = terminated("under_uvicorn", "asyncio", where)
    assert ending[:2] == (BY_SIGTERM, ["server-stopped", "a", *last])


@both_backends
def test_an_exit_in_a_signal_handler_is_not_taken_for_the_error_of_a_tool(backend):
    assert terminated("exit_in_a_signal_handler", backend) == (7, ["a", *LAST_WORDS], "")


def test_a_program_that_catches_the_exit_chooses_its_own_status():
    assert terminated("caught", "asyncio") == (0, ["a", "143", *LAST_WORDS], "")


def test_an_error_during_the_stop_is_reported_and_the_program_still_ends():
    status, printed, errors = terminated("failing", "asyncio")
    assert (status, printed) == (1, ["a", *LAST_WORDS])
    assert "LookupError: in the clean-up" in errors


def test_a_system_in_another_thread_leaves_the_signal_alone():
    assert terminated("in_a_thread", "asyncio") == (BY_SIGTERM, [], "")


def test_a_later_signal_ends_the_process_at_once():
    with started("stuck", "asyncio") as program:
        program.terminate()
        wait_until_ready(program)
        while program.poll() is None:
            program.terminate()
            with suppress(subprocess.TimeoutExpired):
                program.wait(0.1)
        assert ending_of(program) == (BY_SIGTERM, [], "")


@pytest.mark.parametrize(
    ("scenario", "reason"), [("blocked", "event loop"), ("leftover_thread", "a thread")]
)
def test_code_that_never_returns_cannot_keep_the_process_alive(scenario, reason):
    status, _, errors = terminated(scenario, "asyncio")
    assert status == 143
    assert reason in errors


def test_process_1_of_a_container_exits_with_143():
    launcher = ["unshare", "--user", "--map-root-user", "--pid", "--fork"]
    if sys.platform != "linux" or subprocess.call([*launcher, "true"]):
        pytest.skip("this machine does not allow PID namespaces")
    with started("idle", "asyncio", launcher=launcher) as program:
        child = Path(f"/proc/{program.pid}/task/{program.pid}/children").read_text()
        os.kill(int(child), signal.SIGTERM)
        assert ending_of(program) == (143, ["c", "b", "a", *LAST_WORDS], "")


@pytest.mark.anyio
@pytest.mark.real_time
@pytest.mark.parametrize("before", [signal.SIG_DFL, signal.SIG_IGN, print])
async def test_only_the_default_disposition_is_replaced_and_it_is_restored(before):
    original = signal.signal(signal.SIGTERM, before)
    try:
        async with open_system():
            async with open_system():
                pass
            assert (signal.getsignal(signal.SIGTERM) is before) == (before is not signal.SIG_DFL)
        assert signal.getsignal(signal.SIGTERM) is before
        async with open_system():
            signal.signal(signal.SIGTERM, repr)
        assert signal.getsignal(signal.SIGTERM) is repr
    finally:
        signal.signal(signal.SIGTERM, original)


def test_a_simulation_installs_no_handler():
    before = signal.getsignal(signal.SIGTERM)

    async def scenario(sim):
        async with open_system():
            assert signal.getsignal(signal.SIGTERM) is before

    explore(scenario, runs=1)
