"""The `export` command."""

from __future__ import annotations

import json
from collections.abc import Iterable
from contextlib import suppress

import click

from ..base import needs_extra
from ..trace import (
    NotFound,
    OpenTelemetry,
    Trace,
    TraceRecords,
    TrajectoryExporter,
    as_log_line,
    span_batches,
)
from .options import file_argument, open_records, parse_since, run

_FORMATS = click.Choice(["jsonl", "otlp", "chat", "recording"], case_sensitive=False)


@click.command()
@file_argument
@click.option("--format", "form", type=_FORMATS, default="jsonl", show_default=True)
@click.option("--run", "run_id", metavar="RUN", help="Only this run.")
@click.option(
    "--since", callback=parse_since, help="Only spans that ended since then: 2h, or a date."
)
@click.option(
    "--endpoint", metavar="URL", help="For otlp, such as http://127.0.0.1:4318/v1/traces."
)
@click.option("--content", is_flag=True, help="For otlp: include inputs, outputs and error texts.")
@click.option(
    "--json", is_flag=True, expose_value=False, help="Has no effect: the output is always JSON."
)
def export(
    file: str, form: str, run_id: str | None, since: float, endpoint: str | None, content: bool
) -> None:
    """Export the trace.

    The formats are spans as JSON Lines (jsonl), spans over OTLP (otlp), trajectories in chat format
    (chat), and the recording of one run (recording).

    The format otlp sends the spans over HTTP, and needs the extra `otel`. The other formats are
    written to the standard output. A recording needs `--run`. You cannot combine `--run` and
    `--since`.
    """
    if form == "recording" and run_id is None:
        raise click.UsageError("a recording is of one run: add --run")
    if run_id is not None and since:
        raise click.UsageError("choose by --run or by --since, not by both")
    if form != "otlp" and (endpoint or content):
        raise click.UsageError("--endpoint and --content are for --format otlp")

    async def work() -> None:
        async with open_records(file) as records:
            if form == "otlp":
                await _send(records, run_id, since, endpoint, content)
            elif form == "recording" and run_id is not None:
                click.echo((await Trace(records).recording(run_id))._as_text(), nl=False)
            elif form == "jsonl":
                async for batch in span_batches(records, run_id, since):
                    _print_lines(as_log_line(records.to_span(span)) for span in batch)
            else:
                await _print_trajectories(records, run_id, since)

    run(work)


async def _send(
    records: TraceRecords, run_id: str | None, since: float, endpoint: str | None, content: bool
) -> None:
    with needs_extra("otel", "--format otlp"):
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    sink = OpenTelemetry(OTLPSpanExporter(endpoint), content=content)
    count = 0
    async for batch in span_batches(records, run_id, since):
        count += await sink(list(map(records.to_span, batch)))
    click.echo(json.dumps({"exported": count}))


def _print_lines(lines: Iterable[object]) -> None:
    click.echo("".join(json.dumps(line) + "\n" for line in lines), nl=False)


async def _print_trajectories(records: TraceRecords, run_id: str | None, since: float) -> None:
    seen, trajectories = set(), TrajectoryExporter(records)
    async for batch in span_batches(records, run_id, since):
        calls = (it for it in batch if it["kind"] == "model" and "turn" in it)
        for id in dict.fromkeys(it["run"] for it in calls if it["run"] not in seen):
            seen.add(id)
            with suppress(NotFound):  # The first span of the run may have expired.
                _print_lines(await trajectories.for_run(id))
