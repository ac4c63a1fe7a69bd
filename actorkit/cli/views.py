"""Prints each report as text for people. With `--json`, the report is printed unchanged instead."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator, Sequence

from ..codec import Json
from ..trace import Report, brief
from .terminal import echo_line, echo_lines, format_duration, format_time, heading, table

_BAR = 20
_DEEPEST = 15
_TRACEBACKS = 3
_NO_RUNS = (
    "There are no such runs. A message that is still queued has no run until its turn begins."
)
_LOST_BEGINNING = (
    "This run was resumed. Its earlier part is not in the trace, as happens after an early kill."
    " The times below begin at the resumption."
)
_STATES = {
    "running": "is running",
    "closed": "has ended",
    "killed": "was killed, or died",
    "silent": "has gone silent: it is dead, or its event loop is blocked",
}
_RUN_STATES = {"killed": "was killed", "resumed": "was killed and resumed", "hanging": "is waiting"}


def status(facts: Report) -> None:
    for name, node in facts["nodes"].items():
        echo_line(f"The node {name} (process {node['pid']} on {node['host']}) is {node['state']}")
    if facts["pid"] is not None and not facts["nodes"]:
        seen = (
            f"last seen {format_time(facts['seen'])}"
            if facts["seen"]
            else "it has written no trace"
        )
        who = f"{facts['program']} (process {facts['pid']} on {facts['host']})"
        is_healthy = facts["state"] in ("running", "closed")
        echo_line(f"{who} {_STATES[facts['state']]}; {seen}", colour=None if is_healthy else "red")
    if facts["state"] == "silent":
        echo_line("What follows is from before. The program's log names the line that blocks it.")
    if facts["lost"]:
        echo_line(f"The trace has lost {facts['lost']:,} spans: the store could not take them.")


def tree(report: Report) -> None:
    status(facts := report["status"])
    now = facts["now"] if facts["state"] == "running" else facts["seen"]
    echo_line()
    titles = ("kind", "state", ">restarts", ">queued", "details")
    by_path = {it["path"]: it for it in report["nodes"]}
    if busy := [by_path[path] | {"depth": 0, "name": path} for path in report["busy"]]:
        table(("busy actor", *titles), (_node_row(each, now) for each in busy))
        echo_line()
    rows = (_node_row(each, now) for each in report["nodes"])
    table(("name", *titles), rows)
    if report["omitted"]:
        echo_line(f"and {report['omitted']:,} more that are idle")
    if report["waits"]:
        heading("Waits")
        table(
            ("who", "at", "wait"), ((it["waiter"], it["at"], it["text"]) for it in report["waits"])
        )
    if held := [each for each in report["semaphores"] if each["held"]]:
        heading("Semaphores")
        rows = (
            (it["name"], f"{it['held']} of {it['size']}", it["waiting"], ", ".join(it["holders"]))
            for it in held
        )
        table(("name", ">held", ">waiting", "holders"), rows)
    if report["waiting"]:
        heading("Waiting for a signal")
        rows = (
            (it["path"], it["signal"], it["id"], format_time(it["since"]), it["reason"])
            for it in report["waiting"]
        )
        table(("actor", "signal", "id", "since", "reason"), rows)
    if report["next"]:
        echo_line(f"For more, add: --after {shlex.quote(report['next'])}")
    for each in report["deadlocks"][-1:]:
        heading(f"The last deadlock, at {format_time(each['time'])} in the run {each['run']}")
        echo_lines(each["text"], 2)


def _node_row(node: Report, now: float) -> tuple[str | int | None, ...]:
    doing = [f"on {node['node']}"] if "node" in node else []
    if "handling" in node:
        since = f" for {format_duration(max(now - node['since'], 0))}" if "since" in node else ""
        where = [node[name] for name in ("at", "run") if name in node]
        doing.append(f"in {node['handling']}{since} ({', run '.join(where)})")
    doing += [f"calling {call['name']}" for call in node.get("calls", [])[:3]]
    doing += node.get("pending", [])
    doing += [f"last error: {brief(node['error'], 200)}"] if "error" in node else []
    name = "  " * node["depth"] + node["name"]
    counts = node.get("restarts") or None, node.get("queued") or None
    return name, node["kind"], node["state"], *counts, "; ".join(doing)


def runs(report: Report) -> None:
    status(report["status"])
    echo_line()
    rows = [
        (
            run["id"],
            format_time(run["start"]),
            _title_of_run(run),
            _outcome_of(run),
            format_duration(run["duration"]),
            run["spans"],
            run["errors"] or None,
            run["tokens"] or None,
            _first_line(run["error"]) or _short(run["prompt"] or run["input"]),
        )
        for run in report["runs"]
    ]
    titles = (
        "run",
        "began",
        "message",
        "outcome",
        ">took",
        ">spans",
        ">errors",
        ">tokens",
        "error or input",
    )
    if not report["stopped_early"]:
        return _print_page(report, titles, rows, _NO_RUNS)
    if rows:
        table(titles, rows)
    reached = format_time(report["searched_back_to"])
    extent = f", at the runs of {reached}" if reached else ""
    echo_line(f"The search stopped early{extent}. Older runs may still fit.", colour="yellow")
    echo_line(f"Add --before {report['next']} to continue, or --exhaustive to search them all.")


def _outcome_of(run: Report) -> str:
    return "failed" if run["failed"] and run["outcome"] == "returned" else str(run["outcome"])


def timeline(report: Report) -> None:
    run, spans = report["run"], report["spans"]
    echo_line(
        f"Run {run['id']}, {format_time(run['start'])}: {_title_of_run(run)} {_outcome_of(run)}"
    )
    if _lacks_its_beginning(run, spans):
        echo_line(_LOST_BEGINNING, colour="yellow")
    echo_line()
    began = min((each["start"] for each in spans), default=0)
    whole = max((it["start"] + (it["duration"] or 0) - began for it in spans), default=0) or 1
    rows = [
        (
            format_duration(each["start"] - began),
            format_duration(each["duration"]),
            _bar((each["start"] - began) / whole, (each["duration"] or 0) / whole),
            "  " * min(each["depth"], _DEEPEST) + title_of_span(each),
            each["outcome"],
            "  ".join(_span_details(each)),
        )
        for each in spans
    ]
    _print_page(
        report,
        (">at", ">took", "when", "what", "outcome", "details"),
        rows,
        "No more spans.",
        "after",
    )
    for each in report["feedback"]:
        parts = (each["kind"], each["score"], each["text"] or None)
        echo_line(
            f"Feedback by {each['by']}: {', '.join(str(it) for it in parts if it is not None)}"
        )
    crashes = [
        it for it in spans if it["outcome"] == "crashed" or (it["traceback"] and not it["parent"])
    ]
    for each in sorted(crashes, key=lambda it: it["start"] + it["duration"])[:_TRACEBACKS]:
        heading(f"{title_of_span(each)} {each['outcome']}")
        echo_lines(each["traceback"], 2)


def _lacks_its_beginning(run: Report, spans: Sequence[Report]) -> bool:
    """Whether the first turn that the trace knows of has reused the calls of an earlier attempt."""
    first = {it["id"] for it in spans if it["kind"] == "turn" and it["start"] <= run["start"]}
    return any(it["parent"] in first and "recorded" in it["detail"] for it in spans)


def why(report: Report) -> None:
    if not (chain := report["chain"]):
        return echo_line(f"The run {report['run']} has not failed.")
    cause = chain[-1]
    if (state := report["state"]) == "failed":
        heading(f"First cause ({report['kind']}): {title_of_span(cause)}, in {cause['path']}")
        echo_lines(cause["traceback"] or cause["error"] or "It did not end in time.", 2)
    else:
        heading(f"The run {_RUN_STATES[state]}: {title_of_span(cause)}, in {cause['path']}")
    for sentence in report["details"]:
        echo_line(sentence, indent=2)
    start = f"the failure of {report['run']}" if state == "failed" else f"the run {report['run']}"
    heading(f"From {start} to its cause")
    rows = [
        (
            it["run"],
            title_of_span(it),
            it["how"],
            format_duration(it["duration"]),
            _first_line(it["error"]),
        )
        for it in chain
    ]
    table(("run", "what", "how", ">took", "error"), rows)
    if symptoms := report["symptoms"]:
        heading("The run's errors")
        roles = ("unrelated", "follows")
        table(
            (">times", "relation", "error"),
            [(it["times"], roles[it["follows"]], it["signature"]) for it in symptoms],
        )
    heading("What may help")
    for remedy in report["remedies"]:
        echo_line(remedy, indent=2)


def patterns(report: Report) -> None:
    for each in report["patterns"]:
        heading(f"{each['count']} x {each['signature']} ({each['kind']})")
        for cause, count in each["causes"].items():
            if cause != each["signature"]:
                echo_line(f"{count} x because of {cause}", indent=2)
        for name, tally in each["remedies"].items():
            echo_line(f"{name} has helped {tally['worked']} of {tally['tried']} times", indent=2)
    if not report["patterns"]:
        echo_line("Nothing has failed.")


def title_of_span(span: Report) -> str:
    if span["kind"] == "turn":
        return f"{span['path']}.{span['name']}"
    if span["to"] is not None:
        return f"{span['kind']} {span['to']}.{span['name']}"
    words = {"model": "", "tool": "", "wait": "wait for", "attempt": "attempt of"}
    return f"{words.get(span['kind'], span['kind'])} {span['name'] or span['path']}".strip()


def _span_details(span: Report) -> Iterator[str]:
    if tokens := span["input_tokens"] + span["output_tokens"]:
        yield f"{tokens:,} tokens"
    if "recorded" in span["detail"]:
        yield "(from the record)"
    if timer := span["detail"].get("timer"):
        yield f"({timer[1:] if timer.startswith('$') else f'timer {timer}'})"
    if span["input"]:
        yield _short(span["input"])
    if result := _first_line(span["error"]) or _short(span["output"]):
        yield f"-> {result}"
    elif text := span["detail"].get("reason") or span["detail"].get("text"):
        yield _short(text)


def _bar(start: float, length: float) -> str:
    gap = min(int(start * _BAR), _BAR - 1)
    return (" " * gap + "=" * max(round(length * _BAR), 1))[:_BAR].ljust(_BAR)


def step(number: int, count: int, span: Report) -> None:
    ending = f"{span['outcome'] or ''} {format_duration(span['duration'])}"
    heading(f"{number} of {count}: {title_of_span(span)} {ending}")
    for name in ("input", "output", "traceback" if span["traceback"] else "error"):
        if (value := span[name]) is not None:
            echo_line(name, indent=2)
            text = (
                value if isinstance(value, str) else json.dumps(value, indent=2, ensure_ascii=False)
            )
            echo_lines(text, 4)


def statistics(report: Report) -> None:
    if not (report["actors"] or report["tools"]):
        return echo_line("Nothing has been traced yet.")
    titles = (">errors", ">p50", ">p95", ">p99", ">tokens in", ">tokens out", ">cached", ">cost")
    table(("actor", ">turns", *titles), map(_statistics_row, report["actors"]))
    echo_line()
    table(("tool or model", ">calls", *titles), map(_statistics_row, report["tools"]))
    if report["failures"]:
        echo_line()
        rows = ((it["kind"], it["count"], it["place"], it["error"]) for it in report["failures"])
        table(("failure", ">count", "in", "error"), rows)


def _statistics_row(row: Report) -> tuple[str | None, ...]:
    times = (format_duration(row[name]) for name in ("p50", "p95", "p99"))
    tokens = (f"{row[name]:,}" if row[name] else None for name in ("input_tokens", "output_tokens"))
    hits = None if row["cache_hits"] is None else f"{row['cache_hits']:.0%}"
    cost = _dollars(row["cost"]) if row["input_tokens"] or row["output_tokens"] else None
    return row["name"], f"{row['count']:,}", f"{row['errors']:,}", *times, *tokens, hits, cost


def _dollars(cost: float | None) -> str:
    if cost is None:
        return "unknown"
    return "<$0.0001" if 0 < cost < 0.0001 else f"${cost:,.4f}"


def checkpoints(report: Report) -> None:
    rows = (
        (it["id"], it["handler"] or "(start)", brief(it["scratchpad"]))
        for it in report["checkpoints"]
    )
    table((">id", "after", "scratchpad"), rows)
    diff = report["diff"]
    heading(f"From {diff['from']} to {diff['to']}" + ("" if diff["changes"] else ": no change"))
    for change in diff["changes"]:
        for name, sign, colour in (("was", "-", "red"), ("now", "+", "green")):
            if name in change:
                echo_line(f"{sign} {change['place']} = {_side_of(change, name)}", colour=colour)
    if diff["omitted"]:
        echo_line(f"and {diff['omitted']:,} more changes, which --full shows")


def _side_of(change: Report, name: str) -> str:
    if omitted := change.get(f"{name}_omitted"):
        text = f"{change[name]}… (and {omitted:,} more characters, which --full shows)"
    else:
        text = json.dumps(change[name], ensure_ascii=False)
    return f"{text} ({change[f'{name}_type']})" if f"{name}_type" in change else text


def dead_letters(report: Report) -> None:
    rows = [
        (
            it["id"] if it["durable"] else "(not durable)",
            format_time(it["time"]),
            it["run"],
            f"{it['path']}.{it['handler']}",
            f"{_first_line(it['error'])}  {it['arguments']}",
        )
        for it in report["letters"]
    ]
    _print_page(
        report,
        ("letter", "time", "run", "message", "error and arguments"),
        rows,
        "There are no dead letters.",
    )


def receipts(report: Report) -> None:
    rows = [
        (
            it["job"],
            format_time(it["slot"]),
            it["status"],
            it["attempts"],
            format_time(it["next_retry_at"]),
            it["reason"],
        )
        for it in report["receipts"]
    ]
    titles = ("job", "slot", "status", ">attempts", "next retry", "reason")
    _print_page(report, titles, rows, "There are no receipts.")


def _print_page(
    report: Report,
    titles: Sequence[str],
    rows: Sequence[Sequence[str | int | None]],
    if_empty: str,
    option: str = "before",
) -> None:
    table(titles, rows) if rows else echo_line(if_empty)
    if report["next"] is not None:
        echo_line(f"For more: --{option} {report['next']}")


def _title_of_run(run: Report) -> str:
    return str(
        run["name"]
        if run["path"][:1] + run["path"][-1:] == "<>"
        else f"{run['path']}.{run['name']}"
    )


def _short(value: Json) -> str:
    return "" if value is None else brief(value, 100)


def _first_line(text: str | None) -> str:
    return brief((text or "").partition("\n")[0], 200)
