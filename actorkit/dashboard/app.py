"""The dashboard's routes: static files, and one JSON endpoint for each report."""

from __future__ import annotations

import json
from collections.abc import Awaitable, Callable, Collection
from importlib.util import find_spec
from pathlib import Path

from ..actors import System
from ..base import StoreError, needs_extra
from ..cluster import add_nodes_of_tasks
from ..memory.failures import reports as failures
from ..store import store_at
from ..trace import (
    Masks,
    NotFound,
    Report,
    RunQuery,
    SnapshotBuilder,
    Source,
    TraceRecords,
    open_trace,
    reports,
    request_report,
    transcript_report,
)

with needs_extra("dashboard", "actorkit.dashboard"):
    from starlette.datastructures import QueryParams
    from starlette.requests import Request
    from starlette.responses import FileResponse, Response
    from starlette.routing import Mount, Route, Router
    from starlette.staticfiles import StaticFiles
    from starlette.types import ASGIApp

    from .access_control import AccessControl

    if not ((_plotly := find_spec("plotly")) and _plotly.origin):
        raise ModuleNotFoundError(name="plotly")

_CHARTS = Path(_plotly.origin).parent / "package_data" / "plotly.min.js"
_STATIC = Path(__file__).parent / "static"
_PAGE = 50
_ERROR_STATUSES = ((StoreError, 503), (NotFound, 404), (ValueError, 400))


def _checkpoint_pair(query: QueryParams) -> tuple[int, int] | None:
    return (int(query["from"]), int(query["to"])) if "from" in query and "to" in query else None


def _count(query: QueryParams, name: str) -> int:
    if not (text := query.get(name, "0")).isdecimal():
        raise ValueError(f"{name} is a count, not {text!r:.100}")
    return int(text)


async def _tree(records: TraceRecords, after: str | None) -> Report:
    report = await reports.tree(records, after)
    if records.nodes:
        await add_nodes_of_tasks(records.reader, report["nodes"])
    return report


_QUESTIONS: dict[str, Callable[[TraceRecords, QueryParams], Awaitable[Report]]] = {
    "tree": lambda records, it: _tree(records, it.get("after")),
    "runs": lambda records, it: reports.runs(
        records, _PAGE, it.get("before"), query=RunQuery.from_texts(it)
    ),
    "trace": lambda records, it: reports.timeline(records, it.get("id", ""), it.get("after")),
    "span": lambda records, it: reports.span_details(
        records, it.get("run", ""), it.get("after"), it.get("id", "")
    ),
    "transcript": lambda records, it: transcript_report(
        records, it.get("id", ""), _count(it, "skip")
    ),
    "request": lambda records, it: request_report(records, it.get("run", ""), it.get("id", "")),
    "why": lambda records, it: failures.why(records, it.get("id", "")),
    "patterns": lambda records, it: failures.patterns(records),
    "stats": lambda records, it: reports.statistics(records),
    "checkpoints": lambda records, it: reports.checkpoints(
        records, it.get("path", ""), _checkpoint_pair(it), full="full" in it
    ),
    "dead-letters": lambda records, it: reports.dead_letters(records, _PAGE, it.get("before")),
}


def dashboard(
    source: Source, *, token: str | None = None, allowed_hosts: Collection[str] = ()
) -> ASGIApp:
    """Return an ASGI app that shows a trace. The app only reads, and needs the extra `dashboard`.

    A system without a store has only the Now page. The pages update every second, and keep your
    selection, scroll position and typing. They fit a phone, work with the keyboard alone, and load
    nothing from the network. Numbers appear exactly as they were stored, and control characters
    appear as escapes.

    **Now.** If the tree has more than 20 rows, the actors that have a turn or a queue are also
    listed above it, with the longest turn first. A worker that has finished without an error leaves
    the tree. A budget changes when a model or a worker has answered.

    **Runs.** The search has the conditions of `Trace.runs`, and is part of the address, as in
    `/#runs?error=timeout&since=2h`. A date or time is in the browser's time zone, whose offset is
    added to the address. A search stops after half a second, and offers to search older runs. "No
    run fits" means that every run was checked. Clicking a column's title sorts only the 50 runs on
    the page. New runs are not added while your pointer, focus or selection is in the list.

    **One run.** The page begins with the explanation of `why`. A run of more than 20,000 spans is
    explained only on request. The timeline shows each span as a bar, and a chosen row shows its
    input, output or traceback.

    **Transcripts.** A worker's conversation is nested in the call that started it, and counts in
    its parent's totals. A turn that was resumed appears once. The messages of earlier runs are
    folded above the prompt, and the instructions appear again whenever they change. A tool call is
    `ok`, `error`, `running`, `waiting for approval`, `refused` or `denied`. A refused call never
    ran, because its tool is unknown or not allowed, its arguments are invalid, or middleware
    rejected it. A denied call never ran, because approval was denied or did not come in time.

    A transcript is built from the trace, so secrets are masked, and an attachment shows only its
    name, type and size. Only the first 20,000 spans of a run are read. A page has 100 model calls,
    and the first 20,000 characters of each text. "The whole request" shows the full texts as the
    model got them, after any summary or masking.

    **Checkpoints.** A comparison shows at most 1,000 changes, and 2,000 characters of each value.
    "Show everything" loads the rest.

    Args:
        source: A store, its file or URL, or an open system that runs in the app's event loop.
        token: A secret of at least 16 characters. Visitors open `/?token=...` once, or send it as a
            bearer token. Without a token, the app answers only from and to loopback addresses, and
            not through a proxy that announces itself.
        allowed_hosts: The names that the `Host` header may have, in addition to localhost and IP
            addresses.

    Returns:
        The app, to serve or to mount, as in `app.mount("/actorkit", dashboard(system))`.

    Raises:
        ValueError: The token is too short, or `allowed_hosts` is given without a token.
    """
    origin = source if isinstance(source, System) else store_at(source)

    async def page(request: Request) -> Response:
        return FileResponse(_STATIC / "index.html")

    async def charts(request: Request) -> Response:
        return FileResponse(_CHARTS)

    async def answer(request: Request) -> Response:
        question = request.path_params["question"]
        try:
            if question not in _QUESTIONS:
                raise NotFound("there is no such question")
            return _json(await _ask(origin, question, request.query_params), 200)
        except (NotFound, ValueError, StoreError) as error:
            status = next(code for kind, code in _ERROR_STATUSES if isinstance(error, kind))
            return _json({"error": str(error)}, status)

    routes = [Route("/", page), Route("/plotly.js", charts), Route("/api/{question}", answer)]
    return AccessControl(
        Router([*routes, Mount("/static", StaticFiles(directory=_STATIC))]), token, allowed_hosts
    )


async def _ask(source: Source, question: str, query: QueryParams) -> Report:
    if isinstance(source, System) and source._runtime.interceptor is None and question == "tree":
        return _live_tree(source)
    async with open_trace(source) as trace:
        report = await _QUESTIONS[question](trace._records, query)
        return report | {"status": reports.status(trace._records)}


def _live_tree(system: System) -> Report:
    runtime = system._runtime
    snapshot = SnapshotBuilder(runtime, Masks(runtime.loop, None)).snapshot()
    state, now = "closed" if runtime.closed else "running", runtime.now()
    status = {"state": state, "now": now, "seen": now, "lost": 0}
    return {"status": status, **reports.with_tree_layout(snapshot), "waiting": []}


def _json(report: Report, status: int) -> Response:
    # `json.dumps` writes ASCII. Stored text may contain characters that UTF-8 cannot encode.
    return Response(json.dumps(report), status, media_type="application/json")
