"""The commands that show what a store holds."""

from __future__ import annotations

import io
import json
import sys

import attrs
import click

from ..trace import NotFound, Report, Trace, TraceRecords, reports as report
from . import views
from .changing import fork, migrate, retry, signal
from .exporting import export
from .options import before_option, file_argument, json_option, limit_option, reports, run, shelf_of
from .serving import dashboard, demo

run_argument = click.argument("run_id", metavar="[RUN]", required=False)


@click.group(commands=[dashboard, demo, export, fork, migrate, retry, signal])
@click.version_option(package_name="actorkit")
def main() -> None:
    """See what the actors of a store did, and are doing. FILE may be in use by a program.
    It may also be a PostgreSQL URL, whose password can come from PGPASSWORD.

    The exit code is 0 if the command did what was asked, 1 if it could not, and 2 for a mistake in
    the command line.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@file_argument
@click.option("--after", help="Where the last page of waits for signals said to go on.")
@reports(views.tree)
async def tree(file: str, after: str | None) -> Report:
    """The actors as last seen, and what they wait for."""
    async with shelf_of(file) as shelf:
        return await report.tree(shelf, after)


@main.command()
@file_argument
@click.option("--failed", is_flag=True, help="Only those that failed.")
@click.option("--actor", metavar="PATH", help="Only those that were sent to it, or below it.")
@limit_option
@before_option
@reports(views.runs)
async def runs(
    file: str, failed: bool, actor: str | None, limit: int, before: str | None
) -> Report:
    """The messages from outside, the newest first."""
    async with shelf_of(file) as shelf:
        return await report.runs(shelf, limit, before, failed, actor and actor.strip("/"))


@main.command()
@file_argument
@run_argument
@click.option("--after", help="Where the last page said to go on.")
@reports(views.timeline)
async def trace(file: str, run_id: str | None, after: str | None) -> Report:
    """The timeline of a run, by default the newest."""
    async with shelf_of(file) as shelf:
        return await report.timeline(shelf, run_id or await _newest(shelf), after)


@main.command()
@file_argument
@run_argument
@json_option
def replay(file: str, run_id: str | None, as_json: bool) -> None:
    """Step through a run, with each input and output whole."""

    async def read() -> list[Report]:
        async with shelf_of(file) as shelf:
            recording = await Trace(shelf).recording(run_id or await _newest(shelf))
        return [attrs.asdict(span) for span in recording.spans]

    spans = run(read)
    if as_json:
        return click.echo(json.dumps({"spans": spans}))
    for number, span in enumerate(spans, 1):
        views.step(number, len(spans), span)
        if number < len(spans) and sys.stdin.isatty() and sys.stdout.isatty():
            click.echo("Any key for the next step, q to stop.")
            if click.getchar().lower() == "q":
                return


@main.command()
@file_argument
@run_argument
@reports(views.why)
async def why(file: str, run_id: str | None) -> Report:
    """The first cause of a run's failure, by default the newest that failed."""
    from ..memory.failures import reports

    async with shelf_of(file) as shelf:
        return await reports.why(shelf, run_id or await _newest(shelf, failed=True))


@main.command()
@file_argument
@reports(views.patterns)
async def patterns(file: str) -> Report:
    """The failures that recur, their causes, and what has helped."""
    from ..memory.failures import reports

    async with shelf_of(file) as shelf:
        return await reports.patterns(shelf)


@main.command()
@file_argument
@click.option("--days", type=click.IntRange(1), help="Only so many, in UTC: 1 is today.")
@reports(views.statistics)
async def stats(file: str, days: int | None) -> Report:
    """Times, errors and tokens, by actor and by tool."""
    async with shelf_of(file) as shelf:
        return await report.statistics(shelf, days)


@main.command()
@file_argument
@click.argument("path")
@click.option("--diff", nargs=2, type=int, metavar="ID ID", help="By default the last two.")
@reports(views.checkpoints)
async def checkpoints(file: str, path: str, diff: tuple[int, int] | None) -> Report:
    """A durable actor's checkpoints, and what changed between two."""
    async with shelf_of(file) as shelf:
        return await report.checkpoints(shelf, path, diff)


@main.command("dead-letters")
@file_argument
@limit_option
@before_option
@reports(views.dead_letters)
async def dead_letters(file: str, limit: int, before: str | None) -> Report:
    """The told messages that failed, the newest first."""
    async with shelf_of(file) as shelf:
        return await report.dead_letters(shelf, limit, before)


@main.command()
@file_argument
@click.argument("job", required=False)
@limit_option
@before_option
@reports(views.receipts)
async def receipts(file: str, job: str | None, limit: int, before: str | None) -> Report:
    """The receipts of a job, or the latest of each."""
    async with shelf_of(file) as shelf:
        return await report.receipts(shelf, job, limit, before)


async def _newest(shelf: TraceRecords, failed: bool = False) -> str:
    found, _ = await shelf.runs(1, None, failed, None)
    if not found:
        raise NotFound("no run has failed" if failed else "the trace has no runs yet")
    return found[0].id
