"""The `actorkit` command group, and the commands that only read a store."""

from __future__ import annotations

import io
import json
import sys

import attrs
import click

from supervisors.utils import escape_controls

from ..cluster import add_nodes_of_tasks
from ..trace import NotFound, Report, RunQuery, Trace, TraceRecords, reports
from . import views
from .export_command import export
from .options import (
    before_option,
    file_argument,
    json_option,
    limit_option,
    open_records,
    prints_report,
    run,
    with_records,
)
from .run_commands import dashboard, demo
from .write_commands import fork, migrate, retry, signal

run_argument = click.argument("run_id", metavar="[RUN]", required=False)


@click.group(commands=[dashboard, demo, export, fork, migrate, retry, signal])
@click.version_option(package_name="actorkit")
def main() -> None:
    """See what the actors of a store have done and are doing.

    FILE is the store, and a program may be using it. FILE may also be a PostgreSQL URL, whose
    password can come from PGPASSWORD. RUN is the id of a run, as `actorkit runs` lists it. PATH is
    the path of an actor. To try the commands, start with `actorkit demo`.

    Times are local, and control characters in stored text are shown as escapes. A long list ends
    with the `--before` or `--after` option for its next page. With `--json`, that position is the
    field `next`.

    The exit code is 0 if the command succeeded, 1 if it failed, and 2 for a mistake in the command
    line.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@main.command()
@file_argument
@click.option("--after", help="Continue the list of waits for signals from this position.")
@prints_report(views.tree)
@with_records
async def tree(records: TraceRecords, after: str | None) -> Report:
    """Show the last known state of the actors, and what they wait for.

    For each actor, this shows its current turn, how long the turn has lasted, its line of code, and
    its calls, waits and semaphores. A stopped actor is shown with its last error. Above a long
    tree, the busy actors are listed first. The waits for signals and the last deadlock come after
    the tree. In a cluster, each durable actor, job and heartbeat is shown with its node.
    """
    report = await reports.tree(records, after)
    if records.nodes:
        await add_nodes_of_tasks(records.reader, report["nodes"])
    return report


@main.command()
@file_argument
@click.option("--failed", is_flag=True, help="Only runs that failed.")
@click.option(
    "--actor",
    metavar="PATH",
    help="Only runs in which this actor, or one below it, took part. A * matches any name.",
)
@click.option("--since", metavar="TIME", help="Only runs that began then or later: 2h, or a date.")
@click.option("--until", metavar="TIME", help="Only runs that began then or earlier.")
@click.option("--text", help="Only runs with this text in an input, output, name or error.")
@click.option("--error", help="Only runs with this text in an error, even in a handled error.")
@click.option("--session", metavar="ID", help="Only runs of this session.")
@click.option("--exhaustive", is_flag=True, help="Do not stop early if the search is slow.")
@limit_option
@before_option
@prints_report(views.runs)
async def runs(
    file: str, failed: bool, exhaustive: bool, limit: int, before: str | None, **texts: str | None
) -> Report:
    """List the messages from outside the actors, newest first.

    A run must meet all the given conditions. `--text` and `--error` ignore letter case. A TIME is
    an age such as 90s, 15m, 2h or 7d, a local time such as yesterday, 14:30 or "2026-01-31 12:00",
    or seconds since the epoch. A run's time is the start of its first turn.

    `--text` finds an agent's instructions and earlier messages in the run that first sent them, and
    in only some of the later runs. Of a value that was too large to keep, or of a call outside any
    turn, it searches only the start.

    A search that takes more than about half a second stops early, and prints the `--before` with
    which to continue. With `--json`, `stopped_early` is then true. "There are no such runs" always
    means that the search has reached the end.
    """
    try:
        query = RunQuery.from_texts({name: it for name, it in texts.items() if it is not None})
    except ValueError as error:
        raise click.UsageError(escape_controls(str(error))) from None
    query = attrs.evolve(query, failed=failed)
    async with open_records(file) as records:
        return await reports.runs(records, limit, before, query=query, exhaustive=exhaustive)


@main.command()
@file_argument
@run_argument
@click.option("--after", help="Continue from the position that the previous page gave.")
@prints_report(views.timeline)
@with_records
async def trace(records: TraceRecords, run_id: str | None, after: str | None) -> Report:
    """Show the timeline of a run. The default is the newest run.

    The tracebacks of the run's first crashes are shown too. A long run is shown in pages of about
    500 spans, in the order in which they ended.
    """
    return await reports.timeline(records, run_id or await _newest(records), after)


@main.command()
@file_argument
@run_argument
@json_option
def replay(file: str, run_id: str | None, as_json: bool) -> None:
    """Step through a run, with its full inputs and outputs.

    The default is the newest run. This only shows the recorded steps, and runs no code. To run them
    against your code, use `actorkit export --format recording` and `actorkit.trace.replay`.
    """

    async def read() -> list[Report]:
        async with open_records(file) as records:
            recording = await Trace(records).recording(run_id or await _newest(records))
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
@prints_report(views.why)
@with_records
async def why(records: TraceRecords, run_id: str | None) -> Report:
    """Show why a run failed, was killed or has not ended.

    For a failed run, this follows the errors to their first cause, marks the errors that are
    unrelated, and proposes remedies. For a killed or hanging run, it shows what was in progress, at
    which line, whom that waits for, and whether the turn will resume. A killed run whose durable
    turn has since ended without failing is shown as resumed.

    The default is the newest run that failed or was killed, or else the oldest run that has not
    ended.
    """
    from ..memory.failures import reports as failures

    return await failures.why(records, run_id or await failures.run_to_explain(records))


@main.command()
@file_argument
@prints_report(views.patterns)
@with_records
async def patterns(records: TraceRecords) -> Report:
    """Show recurring failures, their causes, and what has helped.

    This covers the last 100 failed runs, and the failures of Adaptive tools until 90 days after
    each last occurred.
    """
    from ..memory.failures import reports as failures

    return await failures.patterns(records)


@main.command()
@file_argument
@click.option("--days", type=click.IntRange(1), help="Only this many days, in UTC. 1 is today.")
@prints_report(views.statistics)
@with_records
async def stats(records: TraceRecords, days: int | None) -> Report:
    """Show times, errors, tokens and cost, by actor and by tool.

    The percentiles p50, p95 and p99 are accurate to within 2%. The members of a family count as one
    actor, as do children with generated names. After a kill, the last second is missing.
    """
    return await reports.statistics(records, days)


@main.command()
@file_argument
@click.argument("path")
@click.option(
    "--diff",
    nargs=2,
    type=int,
    metavar="ID ID",
    help="The two checkpoints to compare. The default is the last two.",
)
@click.option("--full", is_flag=True, help="Show every change, and long values in full.")
@prints_report(views.checkpoints)
@with_records
async def checkpoints(
    records: TraceRecords, path: str, diff: tuple[int, int] | None, full: bool
) -> Report:
    """List a durable actor's checkpoints, and the changes between two of them.

    The store keeps the last three checkpoints. Without `--full`, this shows 1,000 changes and 2,000
    characters of each value, and says how much it has left out.

    A record, dict or Table is compared by field or key. The order of the keys counts only in an
    OrderedDict. A set is compared by member, and the member is shown in braces.

    The items of a list, tuple, deque or Log are aligned, so an insertion is one change. An item
    that has kept at least half of its fields or items is shown as edited. A removed item has its
    old index, and any other item has its new index. If hundreds of items have changed places, they
    are compared by index.

    Values are shown as JSON, so the key `1` appears as `"1"`. A dict that has both of those keys
    appears as a list of pairs. If a value's type has changed and JSON would not show that, as from
    a tuple to a list, the types are named.
    """
    return await reports.checkpoints(records, path, diff, full=full)


@main.command("dead-letters")
@file_argument
@limit_option
@before_option
@prints_report(views.dead_letters)
@with_records
async def dead_letters(records: TraceRecords, limit: int, before: str | None) -> Report:
    """List the messages that were sent with `tell` and failed, newest first.

    `actorkit retry` sends a durable actor's dead letter again.
    """
    return await reports.dead_letters(records, limit, before)


@main.command()
@file_argument
@click.argument("job", required=False)
@limit_option
@before_option
@prints_report(views.receipts)
@with_records
async def receipts(
    records: TraceRecords, job: str | None, limit: int, before: str | None
) -> Report:
    """List the receipts of a job, or the latest receipt of each job.

    JOB is the path of the job.
    """
    return await reports.receipts(records, job, limit, before)


async def _newest(records: TraceRecords) -> str:
    if not (found := await records.runs(RunQuery(), 1)):
        raise NotFound("the trace has no runs yet")
    return found[0].id
