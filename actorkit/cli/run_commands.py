"""The commands that run a program: the dashboard's server and the demo."""

from __future__ import annotations

import ipaddress
import math
import os
import shlex
import socket
import tempfile
from contextlib import suppress
from pathlib import Path

import click

from supervisors.utils import escape_controls

from ..base import needs_extra
from ..trace import Report, RunQuery, reports
from . import views
from .options import file_argument, open_records, prints_report, run
from .terminal import echo_line, heading


@click.command()
@file_argument
@click.option(
    "--host",
    default="127.0.0.1",
    show_default=True,
    help="An address that is not loopback needs a token.",
)
@click.option("--port", type=click.IntRange(0, 65_535), default=8750, show_default=True)
@click.option(
    "--token", envvar="ACTORKIT_TOKEN", show_envvar=True, help="A secret that visitors must give."
)
@click.option(
    "--allowed-host",
    "names",
    multiple=True,
    help="A host name by which the dashboard may be reached.",
)
def dashboard(file: str, host: str, port: int, token: str | None, names: tuple[str, ...]) -> None:
    """Serve the dashboard of a store.

    The dashboard only reads the store, and needs the extra `dashboard`. Without a token, it answers
    only on loopback. A token has at least 16 characters. Visitors open `/?token=...` once, or send
    it as a bearer token. The dashboard speaks plain HTTP, so put TLS in front of it.
    """

    async def serve() -> None:
        with needs_extra("dashboard", "The dashboard"):
            import uvicorn

            from ..dashboard import dashboard
        try:
            address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
            app = dashboard(file, token=token, allowed_hosts=names)
        except ValueError as error:
            raise click.UsageError(str(error)) from None
        if not (address.is_loopback or token):
            raise click.UsageError(f"others can reach {host}: set ACTORKIT_TOKEN, or pass --token")
        async with open_records(file):
            pass
        family = socket.AF_INET6 if address.version == 6 else socket.AF_INET
        with socket.create_server((str(address), port), family=family) as listener:
            shown = f"[{address}]" if address.version == 6 else address
            hint = "?token=..." if token else ""
            echo_line(f"Open http://{shown}:{listener.getsockname()[1]}/{hint} (Ctrl-C ends it)")
            # The access log would show the token, so log only warnings.
            config = uvicorn.Config(app, log_level="warning", proxy_headers=False)
            await uvicorn.Server(config).serve([listener])

    with suppress(KeyboardInterrupt):
        run(serve)


def _print_demo_outcome(outcome: Report) -> None:
    views.tree(outcome["tree"])
    heading("Now try")
    for command in outcome["try"]:
        echo_line(command, indent=2)


@click.command()
@click.option(
    "--store", type=click.Path(path_type=Path), help="The default is a new temporary file."
)
@click.option(
    "--seconds", type=click.FloatRange(0), default=2, help="How long the shop takes orders."
)
@prints_report(_print_demo_outcome)
async def demo(store: Path | None, seconds: float) -> Report:
    """Run a small shop in which things go wrong, and keep its store for you to inspect.

    At the end, this prints commands to try on that store.
    """
    from .shop import run_shop

    if not math.isfinite(seconds) or (store is not None and os.path.exists(store)):  # noqa: ASYNC240
        raise click.UsageError("--seconds is a number, and --store a file that is not there yet")
    file = store or Path(tempfile.mkdtemp(prefix="actorkit-"), "demo.db")
    click.echo(f"Running a shop on {escape_controls(str(file))} for {seconds:g} s ...", err=True)
    await run_shop(file, seconds)
    async with open_records(str(file)) as records:
        tree = await reports.tree(records)
        failed = await records.runs(RunQuery(failed=True, actor="orders"), 1)
    tips = [
        ["runs", "--failed"],
        *(["trace", it.id] for it in failed),
        ["why"],
        ["stats"],
        ["checkpoints", "stock"],
        ["dead-letters"],
        *(["signal", it["path"], it["signal"], "true"] for it in tree["waiting"][:1]),
        ["dashboard"],
    ]
    commands = [shlex.join(["actorkit", verb, str(file), *rest]) for verb, *rest in tips]
    return {"store": str(file), "tree": tree, "try": commands}
