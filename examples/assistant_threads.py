"""One agent with three threads: it talks with you, runs a tool chain, and listens for events.

    python examples/assistant_threads.py

Type `research TOPIC` to start a task or to switch to another, `status`, `stop`, `news TEXT` to
play an outside event, and `quit`. The tools only pretend to search, so that no key is needed.
"""

import argparse
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import partial

import anyio
import attrs
from anyio.lowlevel import current_token

from actorkit import Actor, Board, Log, Semaphore, Topic, gather, handler, open_system, query, tool
from mailboxes import Mailbox

browsers = Semaphore(2, name="browsers")


@tool(timeout=10)
async def search(topic: str, pace: float) -> list[str]:
    await anyio.sleep(pace)
    return [f"{topic} ({source})" for source in ("encyclopedia", "paper", "blog")]


@tool(guards=[browsers], timeout=10)
async def fetch(page: str, pace: float) -> str:
    await anyio.sleep(pace)
    return f"notes on {page}"


@attrs.frozen
class News:
    text: str


@attrs.define
class Notebook:
    notes: Log[str] = attrs.Factory(Log)


class Worker(Actor[Notebook]):
    """Runs the tool chain. An interrupted turn leaves no half-done notes behind."""

    def __init__(self, board: Board, pace: float) -> None:
        self.board, self.pace = board, pace

    @handler
    async def research(self, topic: str) -> None:
        try:
            self.board["task"] = f"searching for {topic}"
            pages = await search(topic, self.pace)
            self.board["task"] = f"reading {len(pages)} pages on {topic}"
            notes = await gather(*(partial(fetch, page, self.pace) for page in pages))
            self.scratchpad.notes.extend(notes)
            print(f"[worker] finished {topic}: {'; '.join(notes)}")
        finally:
            self.board["task"] = "idle"

    @query
    def note_count(self) -> int:
        return len(self.scratchpad.notes)


class Listener(Actor):
    def __init__(self, board: Board) -> None:
        self.board = board

    @handler
    async def hear(self, news: News) -> None:
        self.board["news"] = news.text
        print(f"[listener] heard: {news.text}")


class Assistant(Actor):
    """Talks with the user. It never waits for the work, so it always answers at once."""

    def __init__(self, events: Topic[News], pace: float) -> None:
        self.events, self.pace = events, pace
        self.board = Board(task="idle", news="none")
        self.tasks_begun = 0

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        self.worker = await self.spawn(partial(Worker, self.board, self.pace), name="worker")
        listener = await self.spawn(partial(Listener, self.board), name="listener")
        self.events.subscribe(listener, Listener.hear)
        yield

    @handler
    async def say(self, line: str) -> str:
        command, _, topic = line.strip().partition(" ")
        match command.lower():
            case "research" if topic:
                switched = await self.stop_the_task()
                self.tasks_begun += 1
                task = self.worker.options(message_id=str(self.tasks_begun))
                await task.tell(Worker.research, topic)
                return f"{'Switching to' if switched else 'Starting on'} {topic}."
            case "stop":
                return "Stopped." if await self.stop_the_task() else "Nothing is running."
            case "status":
                count = await self.worker.ask(Worker.note_count)
                return self.board.render("Task: $task. Latest news: $news.") + f" Notes: {count}."
        return "Try: research TOPIC, status, stop, news TEXT, quit."

    async def stop_the_task(self) -> bool:
        # By its id, the task is found even if the worker has not begun it yet.
        return await self.worker.interrupt(str(self.tasks_begun))


def typed_lines() -> Mailbox[str]:
    """Read the keyboard in a daemon thread, which cannot hold up Ctrl-C or the exit."""
    lines, token = Mailbox[str](), current_token()

    def read() -> None:
        with suppress(anyio.RunFinishedError), open(sys.stdin.fileno(), closefd=False) as keyboard:
            for line in keyboard:
                anyio.from_thread.run(lines.put, line.strip(), token=token)
            anyio.from_thread.run_sync(lines.close, token=token)

    threading.Thread(target=read, daemon=True).start()
    return lines


async def main(pace: float) -> None:
    events = Topic(News)
    async with open_system() as system:
        assistant = await system.spawn(partial(Assistant, events, pace), name="assistant")
        print(await assistant.ask(Assistant.say, "help"), flush=True)
        async for line in typed_lines():
            command, _, text = line.partition(" ")
            if command.lower() == "quit":
                await assistant.ask(Assistant.say, "stop")
                break
            if command.lower() == "news":
                await events.publish(News(text))
            elif line:
                print(await assistant.ask(Assistant.say, line), flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="An assistant that works while it talks.")
    parser.add_argument("--pace", type=float, default=2, help="seconds that each tool call takes")
    with suppress(KeyboardInterrupt):
        anyio.run(main, parser.parse_args().pace)
