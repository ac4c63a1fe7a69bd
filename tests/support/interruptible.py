"""A program for Ctrl-C to end: interruptible.py BACKEND WHAT_IT_IS_DOING."""

import sys
import time
from contextlib import asynccontextmanager

import anyio

from actorkit import Actor, handler, open_system, tool


@tool
def block_a_thread():
    print("ready", flush=True)
    time.sleep(600)


@tool(run_in="process")
def block_a_process(seconds):
    time.sleep(seconds)


class Member(Actor):
    @asynccontextmanager
    async def lifespan(self):
        yield
        if self.name == "b" and doing == "stopping":
            print("ready", flush=True)
            await anyio.sleep_forever()
        await anyio.sleep(0.01)
        print(self.name, flush=True)

    @handler
    async def work(self):
        if doing == "thread":
            await block_a_thread()
        await block_a_process(0)
        print("ready", flush=True)
        await block_a_process(600)

    @handler
    async def nothing(self):
        pass


async def main():
    async with open_system(shutdown=1) as system:
        _, b, _ = [await system.spawn(Member, name=name) for name in "abc"]
        if doing in ("thread", "process"):
            await b.tell(Member.work)
        elif doing != "stopping":
            print("ready", flush=True)
            while doing == "busy":
                await b.tell(Member.nothing)
            await anyio.sleep_forever()


if __name__ == "__main__":
    backend, doing = sys.argv[1:]
    anyio.run(main, backend=backend)
