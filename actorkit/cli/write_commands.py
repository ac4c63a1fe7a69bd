"""The commands that write: they leave a request for the store's program, or fill another store."""

from __future__ import annotations

import json

import click

from ..codec import Json, dumps
from ..store import (
    PostgresStore,
    SQLiteStore,
    address_of,
    kinds,
    migrate as copy_store,
    retry_request,
    store_at,
)
from ..trace import NotFound, Report, TraceRecords, fork as fork_actor, reports
from .options import file_argument, open_records, prints_report
from .terminal import echo_line

_TYPES: dict[str, tuple[tuple[type, ...], str]] = {
    "bool": ((bool,), "true or false"),
    "int": ((int,), "a whole number"),
    "float": ((int, float), "a number, with a point for decimals"),
    "record": ((dict,), "a JSON object"),
}


def _print_request_outcome(outcome: Report) -> None:
    if outcome["program"] == "running":
        echo_line("Left in the store, for the running program to pick up.")
    else:
        echo_line("Left in the store. No program is running on it: the next one will pick it up.")


@click.command(context_settings={"ignore_unknown_options": True})  # A value may be negative.
@file_argument
@click.argument("path")
@click.argument("name")
@click.argument("value")
@click.option("--id", help="The id that the actor waits for.")
@click.option("--early", is_flag=True, help="Send the signal even if nothing waits for it yet.")
@prints_report(_print_request_outcome)
async def signal(
    file: str, path: str, name: str, value: str, id: str | None, early: bool
) -> Report:
    """Send a signal that a durable actor is waiting for.

    NAME is the name of the signal, as `actorkit tree` lists it. VALUE is JSON, or plain text if the
    actor waits for text. For an agent's approval, NAME is `tool-approval`, and VALUE is `true` or
    `false`.

    This leaves a request in the store, which the store's program picks up now or at its next start.
    The program checks the value against the signal's type, and logs a value that it refuses.

    A signal that nothing waits for is refused, unless you add `--early`. VALUE and the id are then
    read as JSON if they are valid JSON, and otherwise as text. An id that the trace has masked
    cannot be checked.
    """
    if not all(path.split("/")):
        raise click.BadParameter("a path is names with a slash between them", param_hint="PATH")
    async with open_records(file) as records:
        waits, _ = await reports.waiting(records, path, None)
        wait = next((it for it in waits if it["signal"] == name and _has_id(it, id)), None)
        if wait is None and not early:
            others = ", ".join(f"{it['signal']} with id {it['id']}" for it in waits) or "none"
            raise NotFound(f"{path} does not wait for that signal, but for: {others}. See --early")
        if not (wait["durable"] if wait else await _may_be_durable(records, path)):
            raise NotFound(f"{path} is no durable actor, so only its own program can signal it")
    stored_id = (wait or {}).get("stored_id", None if id is None else _json_or_text(id))
    request = {
        "path": path,
        "signal": name,
        "id": stored_id,
        "value": _value_for(wait["type"] if wait else None, value),
    }
    return await _leave_request(file, records, dumps(request))


@click.command()
@file_argument
@click.argument("letter")
@prints_report(_print_request_outcome)
async def retry(file: str, letter: str) -> Report:
    """Send a durable actor's dead letter again.

    LETTER is an id that `actorkit dead-letters` lists. This leaves a request in the store, which
    the store's program picks up now or at its next start. A plain actor's dead letter cannot be
    sent from here.
    """
    async with open_records(file) as records:
        try:
            request = await retry_request(records.reader, letter)
        except LookupError as error:
            raise NotFound(f"{error} Only a durable actor's can be") from None
    return await _leave_request(file, records, request)


@click.command()
@file_argument
@click.argument("path")
@click.argument("into")
@click.option("--checkpoint", type=int, metavar="ID", help="The default is the latest.")
@prints_report(
    lambda it: echo_line(f"{it['into']} holds {it['path']} as of checkpoint {it['checkpoint']}.")
)
async def fork(file: str, path: str, into: str, checkpoint: int | None) -> Report:
    """Copy a durable actor at one of its checkpoints into a new store.

    INTO is the new store. Spawn the actor there under the same PATH, and it continues from the
    checkpoint. Its messages, signals and children are not copied, and FILE is not changed.
    """
    chosen = await fork_actor(file, path, into, checkpoint=checkpoint)
    return {"path": path, "checkpoint": chosen, "into": address_of(into) if "://" in into else into}


@click.command()
@file_argument
@click.argument("url", envvar="ACTORKIT_STORE")
@prints_report(
    lambda it: echo_line(f"{it['records']:,} records were copied. The file is as it was.")
)
async def migrate(file: str, url: str) -> Report:
    """Copy a whole SQLite store into an empty PostgreSQL store.

    URL is the PostgreSQL store, and can also come from ACTORKIT_STORE. Neither store may be in use.
    FILE is not changed.
    """
    return {"records": await copy_store(SQLiteStore(file), PostgresStore(url))}


async def _leave_request(file: str, records: TraceRecords, request: str) -> Report:
    async with store_at(file)._visit() as visit:
        await visit.put_request(request, records.now)
    return {"request": json.loads(request), "program": records.state}


async def _may_be_durable(records: TraceRecords, path: str) -> bool:
    families = [
        it["path"] for it in (records.snapshot or {}).get("nodes", ()) if it["kind"] == "family"
    ]
    is_stored = bool(await records.reader.read(path, kinds.OF_AN_ACTOR, limit=1))
    return is_stored or path.rpartition("/")[0] in families


def _has_id(wait: Report, given: str | None) -> bool:
    awaited = wait["id"]
    if "stored_id" not in wait:  # The trace has masked the id, so it cannot be compared.
        return given is not None
    if given is None:
        return awaited is None
    return given == str(awaited) or _json_or_text(given) == awaited


def _json_or_text(text: str) -> Json:
    try:
        return json.loads(text)
    except (ValueError, RecursionError):
        return text


def _value_for(kind: str | None, text: str) -> Json:
    if kind == "str":
        return text
    value = _json_or_text(text.lower() if text.lower() in ("true", "false") else text)
    if kind in _TYPES and type(value) not in _TYPES[kind][0]:
        raise click.BadParameter(f"this signal takes {_TYPES[kind][1]}", param_hint="VALUE")
    return value
