"""The recipes of docs/guides/synchronous-code.md, and `BackgroundSystem`, work on both backends."""

import re
import signal
import subprocess
import sys
import threading
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import asynccontextmanager, closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path
from socketserver import ThreadingMixIn
from wsgiref.simple_server import WSGIServer, make_server

import anyio
import pytest
from anyio.from_thread import start_blocking_portal

from actorkit import Actor, ActorCrashed, BackgroundSystem, handler, open_system

PAGE = Path(__file__).parents[2] / "docs" / "guides" / "synchronous-code.md"


@pytest.fixture(params=["asyncio", "trio"])
def backend(request):
    return request.param


@contextmanager
def blocking_system(backend):
    with start_blocking_portal(backend) as portal:
        with portal.wrap_async_context_manager(open_system()) as system:
            yield portal, system


class Counter(Actor[int]):
    @handler(raises=ValueError)
    async def add(self, amount: int) -> int:
        if amount < 0:
            raise ValueError("the amount is negative")
        before = self.scratchpad
        await anyio.sleep(0.001)  # Overlapping turns would lose an update here.
        self.scratchpad = before + amount
        return self.scratchpad

    @handler
    async def count(self, limit: int):
        for number in range(limit):
            self.scratchpad += 1
            yield number

    @handler
    async def hang(self, started: threading.Event) -> None:
        self.scratchpad += 100
        started.set()
        await anyio.sleep_forever()


def test_a_call_takes_keywords_and_raises_the_handlers_errors(backend):
    with blocking_system(backend) as (portal, system):
        portal.call(partial(system.spawn, Counter, name="counter"))
        counter = system.lookup(Counter, "counter").options(priority=1)
        assert portal.call(partial(counter.ask, Counter.add, amount=2)) == 2
        assert "counter" in str(portal.call(system.tree))
        with pytest.raises(ValueError, match="negative"):
            portal.call(counter.ask, Counter.add, -1)
        with pytest.raises(ActorCrashed):
            portal.call(counter.ask, Counter.add, "one")
        assert portal.call(counter.ask, Counter.add, 1) == 3


def test_a_stream_is_read_to_its_end_or_interrupted_by_closing_its_generator(backend):
    def response():
        stream = portal.call(counter.stream, Counter.count, 3)
        with portal.wrap_async_context_manager(stream) as chunks:
            while (chunk := portal.call(anext, chunks, None)) is not None:
                yield chunk

    with blocking_system(backend) as (portal, system):
        counter = portal.call(system.spawn, Counter)
        assert list(response()) == [0, 1, 2]
        with closing(response()) as abandoned:  # A WSGI server does this when its client leaves.
            assert next(abandoned) == 0
        assert portal.call(counter.ask, Counter.add, 0) == 3


def test_cancelling_after_a_timeout_interrupts_the_turn(backend):
    with blocking_system(backend) as (portal, system):
        counter, started = portal.call(system.spawn, Counter), threading.Event()
        reply = portal.start_task_soon(counter.ask, Counter.hang, started)
        assert started.wait(30)
        with pytest.raises(TimeoutError):
            reply.result(timeout=0.01)
        reply.cancel()
        assert portal.start_task_soon(counter.ask, Counter.add, 1).result(timeout=30) == 1


def test_a_ref_refuses_another_event_loop(backend):
    with blocking_system(backend) as (portal, system):
        counter = portal.call(system.spawn, Counter)
        with pytest.raises(RuntimeError, match="another thread's event loop"):
            anyio.run(counter.ask, Counter.add, 1, backend=backend)


def test_leaving_the_block_drains_and_cleans_up(backend):
    totals = []

    class Reporting(Counter):
        @asynccontextmanager
        async def lifespan(self):
            yield
            totals.append(self.scratchpad)

    with blocking_system(backend) as (portal, system):
        counter = portal.call(system.spawn, Reporting)
        for _ in range(20):
            portal.call(counter.tell, Counter.add, 1)
    assert totals == [20]


class ThreadingServer(ThreadingMixIn, WSGIServer):
    request_queue_size = 32


def test_the_threads_of_a_web_server_share_one_actor(backend):
    def app(environ, start_response):
        start_response("200 OK", [])
        return [b"%d" % portal.call(counter.ask, Counter.add, 1)]

    def post(_):
        with closing(HTTPConnection("127.0.0.1", server.server_port, timeout=30)) as connection:
            connection.request("POST", "/")
            return int(connection.getresponse().read())

    with blocking_system(backend) as (portal, system):
        counter = portal.call(system.spawn, Counter)
        with make_server("127.0.0.1", 0, app, ThreadingServer) as server:
            with ThreadPoolExecutor(9) as threads:
                threads.submit(server.serve_forever, 0.01)
                try:
                    assert sorted(threads.map(post, range(40))) == list(range(1, 41))
                finally:
                    server.shutdown()


INTERRUPTED = """
import signal, sys
from contextlib import asynccontextmanager
import anyio
from anyio.from_thread import start_blocking_portal
from actorkit import Actor, handler, open_system

class Sleeper(Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        print("cleaned up")

    @handler
    async def sleep(self) -> None:
        print("sleeping", flush=True)
        await anyio.sleep_forever()

signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits SIG_IGN.
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
with start_blocking_portal(sys.argv[1]) as portal:
    with portal.wrap_async_context_manager(open_system()) as system:
        portal.call(portal.call(system.spawn, Sleeper).ask, Sleeper.sleep)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
@pytest.mark.parametrize(("name", "status"), [("SIGINT", -signal.SIGINT), ("SIGTERM", 143)])
def test_a_signal_cuts_off_the_turn_and_lets_the_lifespan_clean_up(backend, name, status):
    command = [sys.executable, "-c", INTERRUPTED, backend]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as program:
        try:
            assert program.stdout.readline() == "sleeping\n"
            program.send_signal(signal.Signals[name])
            assert (program.wait(20), program.stdout.read()) == (status, "cleaned up\n")
        finally:
            program.kill()


def run_with_the_pages_module(folder, backend, code, *args):
    blocks = re.findall(r"(?s)```python\n(.*?)```", PAGE.read_text("utf-8"))
    [module] = [block for block in blocks if "BackgroundSystem(open_counters)" in block]
    module = module.replace("(open_counters)", f"(open_counters, backend={backend!r})")
    (folder / "actors.py").write_text(module, "utf-8")
    command = [sys.executable, "-c", code, *args]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


FIRST_REQUESTS = """
from concurrent.futures import ThreadPoolExecutor
from actors import Counter, counters

def view(_):
    return counters.call(counters.value["ann"].ask, Counter.add, 1)

with ThreadPoolExecutor(8) as threads:
    print(max(threads.map(view, range(8))))
"""


@pytest.mark.slow
def test_simultaneous_first_requests_open_one_system(backend, tmp_path):
    assert run_with_the_pages_module(tmp_path, backend, FIRST_REQUESTS) == ["8"]


UNFINISHED = """
import contextvars, sys, threading
import anyio
import actors
from actorkit import Actor, handler

user = contextvars.ContextVar("user", default="nobody")
started = threading.Event()

class Slow(Actor):
    @handler
    async def work(self) -> str:
        started.set()
        if sys.argv[1] == "ann":
            await anyio.sleep_forever()
        return user.get()

actors.Counter = Slow
user.set(sys.argv[1])
call, members = actors.counters.call, actors.counters.value
if sys.argv[1] == "ann":
    call(members["a"].options(message_id="1").tell, Slow.work)
    assert started.wait(20)
else:
    assert started.wait(20)
    print(call(members["a"].options(message_id="1").ask, Slow.work))
"""


@pytest.mark.slow
def test_a_turn_cut_off_at_exit_resumes_without_the_first_requests_context(backend, tmp_path):
    assert run_with_the_pages_module(tmp_path, backend, UNFINISHED, "ann") == []
    assert run_with_the_pages_module(tmp_path, backend, UNFINISHED, "bob") == ["nobody"]


FORKED = """
import os, signal, sys, warnings
from actors import Counter, counters

warnings.filterwarnings("ignore", ".*fork")

def add():
    try:
        print(counters.call(counters.value["ann"].ask, Counter.add, 1), flush=True)
    except RuntimeError as error:
        print(error, flush=True)

for _ in range(2):
    if os.fork() == 0:
        signal.alarm(20)  # A child that hangs must not outlive the test.
        add()
        sys.exit()
    assert os.wait()[1] == 0
    add()
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="it forks a process that has threads")
def test_a_forked_child_can_use_the_system_only_if_the_parent_had_not(backend, tmp_path):
    first, second, refusal, third = run_with_the_pages_module(tmp_path, backend, FORKED)
    assert (first, second, third) == ("1", "2", "3")
    assert "opened before the process forked" in refusal


CTRL_C = """
import signal, sys, threading
from contextlib import asynccontextmanager
import anyio
from actorkit import Actor, BackgroundSystem, handler, open_system

class Sleeper(Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        print("cleaned up")

    @handler
    async def sleep(self) -> None:
        await anyio.sleep(0.3)  # The main thread needs time to start waiting.
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        await anyio.sleep_forever()

    @handler
    async def ping(self) -> str:
        return "free"

@asynccontextmanager
async def open_sleeper():
    async with open_system(drain=300) as system:
        yield await system.spawn(Sleeper)

signal.signal(signal.SIGINT, signal.default_int_handler)
background = BackgroundSystem(open_sleeper, backend=sys.argv[1])
try:
    background.call(background.value.ask, Sleeper.sleep)
except KeyboardInterrupt:
    print(background.call(background.value.ask, Sleeper.ping))
background.call(background.value.tell, Sleeper.sleep)
try:
    background.close()
except KeyboardInterrupt:
    print("closed")
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="it sends POSIX signals")
def test_ctrl_c_cancels_a_background_call_and_cuts_a_drain_short(backend):
    command = [sys.executable, "-c", CTRL_C, backend]
    done = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (done.returncode, done.stdout) == (0, "free\ncleaned up\nclosed\n"), done.stderr


def test_a_background_call_takes_keywords_and_plain_functions(backend):
    with BackgroundSystem(open_system, backend=backend) as background:
        counter = background.call(background.value.spawn, Counter, name="counter")
        assert background.call(counter.ask, Counter.add, amount=2) == 2
        assert background.call(dict, function=1) == {"function": 1}
        with pytest.raises(ValueError, match="negative"):
            background.call(counter.ask, Counter.add, -1)
        stream = background.call(counter.stream, Counter.count, 3)
        with background.portal.wrap_async_context_manager(stream) as chunks:
            assert background.call(anext, chunks) == 0


def test_closing_drains_cancels_other_calls_and_is_final(backend):
    totals = []

    class Reporting(Counter):
        @asynccontextmanager
        async def lifespan(self):
            yield
            totals.append(self.scratchpad)

    background = BackgroundSystem(open_system, backend=backend)
    counter = background.call(background.value.spawn, Reporting)
    thread = background.call(threading.current_thread)
    endless = background.portal.start_task_soon(anyio.sleep_forever)
    for _ in range(20):
        background.call(counter.tell, Counter.add, 1)
    background.close()
    background.close()
    assert totals == [20]
    assert not thread.is_alive()
    with pytest.raises(CancelledError):
        endless.result(30)
    with pytest.raises(RuntimeError, match="is closed"):
        background.call(int)


def test_an_error_in_the_with_block_skips_the_drain(backend):
    with pytest.raises(KeyError):
        with BackgroundSystem(partial(open_system, drain=300), backend=backend) as background:
            counter = background.call(background.value.spawn, Counter)
            background.call(counter.tell, Counter.hang, threading.Event())
            raise KeyError


def test_a_failed_open_is_tried_again(backend):
    drains = [0, -1]
    background = BackgroundSystem(lambda: open_system(drain=drains.pop()), backend=backend)
    with pytest.raises(ValueError, match="drain"):
        background.call(int)
    with background:
        assert background.call(int) == 0


def test_closing_an_unused_background_system_does_not_open_it():
    background = BackgroundSystem(pytest.fail)
    background.close()
    with pytest.raises(RuntimeError, match="is closed"):
        background.call(int)


def test_an_error_that_ends_the_system_is_reported(backend):
    async def fail(event):
        await event.wait()
        raise KeyError("the cause")

    @asynccontextmanager
    async def open_failing():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(fail, event := anyio.Event())
            yield event

    background = BackgroundSystem(open_failing, backend=backend)
    thread = background.call(threading.current_thread)
    background.call(background.value.set)
    thread.join(30)
    with pytest.raises(RuntimeError, match=r"has ended with .*the cause"):
        background.call(int)
    with pytest.RaisesGroup(KeyError):
        background.close()


def test_the_background_loop_cannot_wait_for_itself(backend):
    with BackgroundSystem(open_system, backend=backend) as background:
        assert background.call(lambda: background.value) is background.value
        for function in (partial(background.call, int), background.close):
            with pytest.raises(RuntimeError, match="its own event loop"):
                background.call(function)

    recursive = BackgroundSystem(lambda: recursive.value, backend=backend)
    with closing(recursive), pytest.raises(RuntimeError, match="its own event loop"):
        recursive.call(int)


def test_invalid_arguments_of_a_background_system_are_reported():
    with pytest.raises(TypeError, match="must be a function"):
        BackgroundSystem(open_system())
    with closing(BackgroundSystem(open_system, backend="tornado")) as background:
        with pytest.raises(LookupError, match="tornado"):
            background.call(int)
