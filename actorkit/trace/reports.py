"""What the command line and the dashboard show, as JSON."""

from __future__ import annotations

import json
import re
from itertools import islice
from typing import Any

import attrs

from supervisors.utils import MASK

from ..codec import Json
from ..masking import mask_credentials
from ..store import DAY, LAST_KEY, Pages, Record, kinds
from .differences import ABSENT, changes
from .flusher import day_of
from .forking import check_kept, checkpoints_of
from .reader import NotFound, TraceRecords
from .recording import fill_in
from .statistics import Statistics
from .timeline import in_order
from .values import brief, untagged

Report = dict[str, Any]

_LONGEST_MASKED = 10_000
"""A text is masked before it is cut to its final length, so that no secret is cut in two."""

EMPTY_PICTURE: Report = {"nodes": [], "omitted": 0, "waits": [], "semaphores": [], "deadlocks": []}

_MOST_WAITING = 200
_MOST_CHANGES = 1000


def status(shelf: TraceRecords) -> Report:
    picture, facts = shelf.picture or {}, ("program", "pid", "host", "since")
    return {name: shelf.opening.get(name) for name in facts} | {
        "state": shelf.state,
        "nodes": shelf.nodes,
        "now": shelf.now,
        "seen": picture.get("time"),
        "lost": picture.get("lost", 0),
    }


async def tree(shelf: TraceRecords, after: str | None = None) -> Report:
    picture = EMPTY_PICTURE | {
        name: it for name, it in (shelf.picture or {}).items() if name in EMPTY_PICTURE
    }
    waits, more = await waiting(shelf, None, after)
    return {"status": status(shelf), **laid_out(picture), "waiting": waits, "next": more}


def laid_out(picture: Report) -> Report:
    """With each node after its parent, and with its depth."""
    nodes = sorted(
        picture["nodes"], key=lambda node: list(map(_naturally, node["path"].split("/")))
    )
    paths = {node["path"] for node in nodes}
    for node in nodes:
        names = node["path"].split("/")
        above = [end for end in range(1, len(names)) if "/".join(names[:end]) in paths]
        node["depth"], node["name"] = len(above), "/".join(names[max(above, default=0) :])
    return picture | {"nodes": nodes}


async def waiting(
    shelf: TraceRecords, path: str | None, after: str | None
) -> tuple[list[Report], str | None]:
    """The signals that are waited for, also by actors that sleep, or whose program has ended."""
    start = "" if path is None else json.dumps([path])[:-1] + ","
    found: list[Report] = []
    async for page in Pages(shelf.reader, kinds.TRACE, kinds.TRACE_WAITING, list, after or start):
        for record in page:
            if not record.key.startswith(start) or (path is None and len(found) == _MOST_WAITING):
                return _by_age(found), after if path is None else None
            after, span = record.key, kinds.parse(record)
            if await _still_waits(shelf, span):
                own = {
                    name: span.get(name) for name in ("path", "run", "reason", "type", "durable")
                }
                own |= {"signal": span["name"], "since": span["start"]}
                stored = {"stored_id": span["signal_id"]} if "signal_id" in span else {}
                found.append(own | stored | {"id": untagged(span.get("signal_id", MASK))})
    return _by_age(found), None


async def _still_waits(shelf: TraceRecords, span: Report) -> bool:
    if not span["durable"]:
        return shelf.is_alive(span["id"])
    return bool(await shelf.reader.read(span["path"], [kinds.MESSAGE], limit=1))


def _by_age(waits: list[Report]) -> list[Report]:
    return sorted(waits, key=lambda each: each["since"])


async def runs(
    shelf: TraceRecords, limit: int, before: str | None, failed: bool, actor: str | None
) -> Report:
    found, more = await shelf.runs(limit, before, failed, actor)
    return {"status": status(shelf), "runs": list(map(attrs.asdict, found)), "next": more}


async def timeline(shelf: TraceRecords, run: str, after: str | None) -> Report:
    spans, more = await shelf.spans(run, after)
    rows = [
        attrs.asdict(shelf.public(span)) | {"depth": depth}
        for span, depth in in_order(spans, with_sends=False)
    ]
    head = attrs.asdict(await shelf.run(run))
    return {"run": head, "spans": rows, "feedback": await shelf.feedback(run), "next": more}


async def one_span(shelf: TraceRecords, run: str, after: str | None, id: str) -> Report:
    """With its values whole. Of a request to a model, only what it added."""
    spans, _ = await shelf.spans(run, after)
    if (span := next((each for each in spans if each["id"] == id), None)) is None:
        raise NotFound(f"this page of the run {run} has no span {id!r:.100}")
    await fill_in(shelf, span, ("input", "output"))
    return attrs.asdict(shelf.public(span))


async def statistics(shelf: TraceRecords, days: int | None = None) -> Report:
    first, sums = "" if days is None else day_of(max(shelf.now - (days - 1) * DAY, 0)), Statistics()
    for record in await shelf.read(kinds.TRACE_STATISTICS, first, LAST_KEY):
        sums.merge(kinds.parse(record))
    return sums.report()


async def checkpoints(shelf: TraceRecords, path: str, pair: tuple[int, int] | None) -> Report:
    """With the changes between a pair of them, by default the last two."""
    found = {each["id"]: each for each in await checkpoints_of(shelf.reader, path)}
    was, now = pair or [*found][-2:][:1] + [*found][-1:]
    states = (untagged(found[check_kept(path, id, [*found])]["scratchpad"]) for id in (was, now))
    differences = [
        {name: it for name, it in change._asdict().items() if it is not ABSENT}
        for change in islice(
            changes(next(states), next(states), place="scratchpad"), _MOST_CHANGES + 1
        )
    ]
    return {
        "path": path,
        "checkpoints": [
            each | {"scratchpad": untagged(each["scratchpad"])} for each in found.values()
        ],
        "diff": {
            "from": was,
            "to": now,
            "changes": differences[:_MOST_CHANGES],
            "is_cut": len(differences) > _MOST_CHANGES,
        },
    }


async def dead_letters(shelf: TraceRecords, limit: int, before: str | None) -> Report:
    """The newest first. Only a durable actor's can be sent again from outside."""
    options: dict[str, Any] = {"limit": limit + 2, "backwards": True}
    records = await shelf.reader.read("", [kinds.LETTER], "", before or LAST_KEY, **options)
    records += await shelf.read(kinds.TRACE_LETTER, "", before or LAST_KEY, **options)
    records = sorted(
        (it for it in records if it.key != before), key=lambda it: it.key, reverse=True
    )
    more = records[limit - 1].key if len(records) > limit else None
    return {"letters": list(map(_letter, records[:limit])), "next": more}


async def receipts(shelf: TraceRecords, job: str | None, limit: int, before: str | None) -> Report:
    """Of one job, the newest first; or else the latest of each."""
    listed = await shelf.reader.read(
        "", [kinds.LISTED_JOB], job or before or "", job or LAST_KEY, limit=limit + 1
    )
    next_job, listed = listed[limit].key if len(listed) > limit else None, listed[:limit]
    if job is not None and not listed:
        raise NotFound(f"the store has no job {job!r:.100}")
    records: list[Record] = []
    for each in listed:
        most, last = limit + 2 if job else 1, (job and before) or LAST_KEY
        records += await shelf.reader.read(
            each.key, ["receipt"], "", last, limit=most, backwards=True
        )
    records = [each for each in records if each.key != before]
    more = records[limit - 1].key if job and len(records) > limit else next_job
    return {"receipts": list(map(_receipt, records[: limit if job else None])), "next": more}


def _receipt(record: Record) -> Report:
    slot = kinds.parse(record)
    fields = {name: slot[name] for name in ("slot", "status", "reason", "attempts", "time", "kind")}
    fields["reason"] = fields["reason"] and mask_credentials(fields["reason"])
    retry_at = slot["due"] if slot["status"] == "failed" else None
    return {"job": record.owner, **fields, "next_retry_at": retry_at}


def _letter(record: Record) -> Report:
    letter: Json = kinds.parse(record)
    if record.owner == kinds.TRACE:
        return {**letter, "durable": False}
    message, error = letter["message"], letter["error"]
    return {
        "id": record.key,
        "time": letter["time"],
        "path": letter["path"],
        "run": message.get("run") or message.get("origin", [None] * 3)[2],
        "handler": message["handler"],
        "arguments": brief(mask_credentials(brief(message["arguments"], _LONGEST_MASKED))),
        "error": brief(mask_credentials(f"{error['type']}: {error['text']}")),
        "durable": True,
    }


def _naturally(name: str) -> list[str]:
    return [part.zfill(20) if part.isdigit() else part for part in re.split(r"(\d+)", name)]
