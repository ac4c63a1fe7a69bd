"""What the commands print about their tables, and about a run whose beginning is not traced."""

import subprocess
import sys

import anyio
import pytest

from actorkit import open_system
from actorkit.schedule import Every, start_job
from posting import Poster, Site
from stored import until
from traced import command

CRAWLER = """
import os, signal, sys
import anyio
from actorkit import Actor, handler, open_system, tool

@tool
async def fetch(page: int) -> None:
    if page == 2 and sys.argv[1] != "resume":
        await anyio.sleep(float(sys.argv[1]))
        os.kill(os.getpid(), signal.SIGKILL)

class Crawler(Actor):
    @handler
    async def crawl(self) -> None:
        for page in range(4):
            await fetch(page)

async def main():
    async with open_system(store="a.db", **OPTIONS) as system:
        crawler = await system.spawn(Crawler, name="crawler", durable=True)
        await crawler.options(message_id="1").ask(Crawler.crawl)

OPTIONS = {"trace": None} if sys.argv[1] == "0" else {}  # A kill before the trace's first write.
anyio.run(main)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("delay", "is_lost"), [("0", True), ("1.5", False)])
def test_a_timeline_says_when_a_kill_has_lost_its_beginning(tmp_path, delay, is_lost):
    for word in (delay, "resume"):
        subprocess.run([sys.executable, "-c", CRAWLER, word], cwd=tmp_path, timeout=25)
    text = command("trace", tmp_path / "a.db").output
    assert text.count("(from the record)") == 2
    assert ("Its earlier part is not in the trace" in text) == is_lost


def test_every_column_has_a_heading(tmp_path):
    async def post_once():
        async def is_done():
            return any(it.status == "done" for it in await job.receipts())

        async with open_system(store=file) as system:
            poster = await system.spawn(lambda: Poster(Site()), name="poster")
            job = await start_job(
                system, Every(0.05), poster, Poster.post, name="news", verify=None
            )
            await until(is_done)

    file = tmp_path / "a.db"
    anyio.run(post_once)
    for verb, ending in {
        "receipts": "next retry reason",
        "tree": "queued details",
        "runs": "tokens error or input",
        "trace": "took when what outcome details",
    }.items():
        lines = command(verb, file).output.splitlines()
        assert any(" ".join(line.split()).endswith(ending) for line in lines), verb
