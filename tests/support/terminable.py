"""Programs for SIGTERM to end: `terminable.py SCENARIO BACKEND [ARGUMENT...]`."""

import asyncio
import atexit
import multiprocessing
import os
import signal
import socket
import sys
import threading
import time
from contextlib import asynccontextmanager, contextmanager, nullcontext, suppress

import anyio

from actorkit import Actor, handler, open_system, tool
from actorkit.core import process_exit


def ready():
    os.write(2, b"ready\n")  # Standard output is never flushed here: the exit has to do that.


@tool(run_in="process")
def work_in_a_process(seconds):
    time.sleep(seconds)
    return "worked"


@tool
def block_a_thread():
    ready()
    time.sleep(600)


@tool
async def pay():
    print("paid")


class Member(Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        if self.name == "stuck":
            ready()
            await anyio.sleep_forever()
        await anyio.sleep(0.1 if self.name == "slow" else 0.01)
        print(self.name)

    @handler
    async def note(self, text: str) -> None:
        await anyio.sleep(0.05)
        print(text)

    @handler
    async def use_a_process(self) -> None:
        await work_in_a_process(0)
        ready()
        print(await work_in_a_process(0.3))

    @handler
    async def use_a_thread(self) -> None:
        await block_a_thread()

    @handler
    async def order(self) -> None:
        await pay()
        if sys.argv[-1] == "hang":
            ready()
            await anyio.sleep_forever()
        print("delivered")

    @handler
    async def open_another_system(self) -> None:
        await serve("inner")


@asynccontextmanager
async def system_of(*names, **options):
    async with open_system(**options) as system:
        yield [await system.spawn(Member, name=name) for name in names]


async def serve(*names, announce=ready):
    async with system_of(*names):
        announce()
        await anyio.sleep_forever()


async def idle():
    await serve("a", "b", "c")


async def unclosed_file(path):
    global file
    file = open(path, "w")  # noqa: ASYNC230, SIM115
    file.write("kept")
    await serve("a")


async def queued():
    async with system_of("a") as [a]:
        for text in ("one", "two"):
            await a.tell(Member.note, text)
        ready()
        await anyio.sleep_forever()


async def draining():
    async with system_of("a", drain=600) as [a]:
        await a.tell(Member.use_a_thread)


async def worker_process():
    async with system_of("a") as [a]:
        await a.ask(Member.note, "one")
        await a.tell(Member.use_a_process)
        await anyio.sleep_forever()


async def in_a_task_group():
    async with anyio.create_task_group():
        await serve("a")


async def nested():
    async with system_of("outer"):
        await serve("inner")
        print("not reached")


async def nested_in_a_task():
    async with system_of("outer"), anyio.create_task_group() as tasks:
        tasks.start_soon(serve, "inner")


async def nested_in_a_turn():
    async with system_of("outer", drain=0) as [outer]:
        await outer.tell(Member.open_another_system)
        await anyio.sleep_forever()


async def concurrent():
    async with anyio.create_task_group() as tasks:
        started = anyio.Event()
        tasks.start_soon(lambda: serve("slow", announce=started.set))
        await started.wait()
        tasks.start_soon(serve, "a")


async def in_a_bare_task():
    task = asyncio.create_task(serve("a"))  # noqa: F841, RUF006
    await anyio.sleep_forever()


async def in_a_thread():
    await anyio.to_thread.run_sync(anyio.run, serve, "a")


async def caught():
    try:
        await serve("a")
    except SystemExit as error:
        print(error.code)


async def fail_in_the_clean_up():
    async with system_of("a"):
        try:
            ready()
            await anyio.sleep_forever()
        finally:
            raise LookupError("in the clean-up")


async def failing():
    try:
        await fail_in_the_clean_up()
    except Exception:
        print("missed-the-signal")


async def failing_and_handled():
    try:
        await fail_in_the_clean_up()
    except* LookupError:
        print("handled")


async def stuck():
    async with system_of("stuck", shutdown=600):
        ready()
        await anyio.sleep_forever()


async def duplicate():
    try:
        await serve("a")
    finally:
        signal.raise_signal(signal.SIGTERM)


async def blocked():
    process_exit.PATIENCE = 0.1
    async with system_of("a"):
        ready()
        time.sleep(600)  # noqa: ASYNC251


async def leftover_thread():
    threading.Thread(target=time.sleep, args=[600]).start()
    try:
        await serve("a")
    finally:
        process_exit.PATIENCE = 0.1


async def forking():
    async with system_of("a"):
        for _ in range(10):
            child = multiprocessing.get_context("fork").Process(target=time.sleep, args=[600])
            child.start()
            child.terminate()
            child.join()
            assert child.exitcode == -signal.SIGTERM
        ready()
        await anyio.sleep_forever()


async def exit_in_a_signal_handler():
    @tool
    async def busy():
        ready()
        time.sleep(600)  # noqa: ASYNC251

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
    async with system_of("a"):
        with suppress(Exception):
            await busy()


@contextmanager
def own_handler(how):
    """Gives an async function that waits for the signal."""
    if how == "receiver":
        with anyio.open_signal_receiver(signal.SIGTERM) as signals:
            yield lambda: anext(signals)
        return
    received = []
    if how == "loop":
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, received.append, 1)
    else:
        signal.signal(signal.SIGTERM, lambda *_: received.append(1))

    async def wait():
        while not received:  # noqa: ASYNC110
            await anyio.sleep(0.01)

    yield wait


async def handled(how, when):
    with own_handler(how) if when == "before" else nullcontext() as early:
        async with system_of("a") as [a]:
            with own_handler(how) if when == "after" else nullcontext(early) as wait:
                ready()
                await wait()
                await a.ask(Member.note, "still-running")


async def under_uvicorn(where):
    import uvicorn
    from fastapi import FastAPI

    @asynccontextmanager
    async def lifespan(app):
        async with system_of("a") if where == "lifespan" else nullcontext():
            ready()
            yield
            print("server-stopped", flush=True)
        sys.stdout.flush()  # uvicorn ends the process by raising the signal again.

    config = uvicorn.Config(FastAPI(lifespan=lifespan), log_level="error")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        async with system_of("a") if where == "outside" else nullcontext():
            await uvicorn.Server(config).serve([listener])


async def durable(store, then):
    async with open_system(store=store, drain=0 if then == "hang" else 30) as system:
        a = await system.spawn(Member, name="a", durable=True)
        await a.options(message_id="x").tell(Member.order)
        if then == "hang":
            await anyio.sleep_forever()


async def main(scenario, *arguments):
    try:
        await globals()[scenario](*arguments)
    finally:
        print("finally")


if __name__ == "__main__":
    atexit.register(print, "atexit")
    scenario, backend, *arguments = sys.argv[1:]
    options = {"use_uvloop": True} if backend == "uvloop" else {}
    backend = backend.replace("uvloop", "asyncio")
    anyio.run(main, scenario, *arguments, backend=backend, backend_options=options)
