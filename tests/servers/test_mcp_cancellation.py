"""What a cancelled start or stop of the MCP client leaves behind."""

import os
import sys
from pathlib import Path

import anyio
import pytest

from actorkit import open_system
from actorkit.agents import start_mcp_server
from stored import until

pytestmark = [pytest.mark.anyio, pytest.mark.real_time, pytest.mark.slow]

# These programs write their process id to the file that is their argument.
PREFIX = "import os, runpy, sys, time; os.symlink(str(os.getpid()), sys.argv.pop())\n"
SILENT = f"{PREFIX}time.sleep(60)"
SERVER = str(Path(__file__).with_name("mcp_server.py"))
WORKING = f"{PREFIX}runpy.run_path({SERVER!r}, run_name='__main__')"


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")


def is_running(file):
    try:
        os.kill(int(os.readlink(file)), 0)
    except ProcessLookupError:
        return False
    return True


async def test_a_cancelled_start_ends_the_process(tmp_path):
    async def has_begun():
        return await anyio.Path(file).is_symlink()

    file = tmp_path / "pid"
    async with open_system() as system:
        async with anyio.create_task_group() as tasks:
            command = [sys.executable, "-c", SILENT, str(file)]
            tasks.start_soon(lambda: start_mcp_server(system, command, name="shop"))
            await until(has_begun)
            tasks.cancel_scope.cancel()
        assert not is_running(file)
        assert "shop" not in [it.path for it in system.tree().walk()]


async def test_a_cancelled_stop_still_ends_the_process(tmp_path):
    async def has_ended():
        return not is_running(file)

    file = tmp_path / "pid"
    async with open_system() as system:
        shop = await start_mcp_server(
            system, [sys.executable, "-c", WORKING, str(file)], name="shop"
        )
        with anyio.move_on_after(0):
            await shop.stop()
        await until(has_ended)
