"""Audit a folder of Python code with a supervised pipeline.

    python examples/code_audit.py [FOLDER] [--chaos RATE] [--store FILE] [--json]

Threads read the files under a semaphore, worker processes parse them, and an actor gathers the
findings. With --chaos, that share of the tool calls crash or hang, and the findings are the same.
With --store, a run that was killed goes on where it was.
"""

import argparse
import ast
import heapq
import json
import os
import random
import sys
import sysconfig
import time
import warnings
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import anyio
import attrs

from actorkit import (
    Actor,
    Done,
    Log,
    Pipeline,
    Retry,
    Semaphore,
    StoreError,
    Table,
    handler,
    open_system,
    tool,
)

TOP = 10


# 1. Tools touch the outside world. Each declares where it runs and what guards it.


class Chaos(Exception):
    pass


def misbehave(rate: float) -> None:
    luck = random.random()
    if luck < rate / 2:
        raise Chaos
    if luck < rate:
        time.sleep(2)  # Longer than the timeouts.


open_files = Semaphore(4, name="open files")
retry = Retry(attempts=200, on=(Chaos, TimeoutError, anyio.BrokenWorkerProcess), backoff=None)


@attrs.frozen
class Source:
    """With a store, a file that has changed since the last run is a new item."""

    path: Path
    changed: int


@tool(guards=[open_files], timeout=1, retry=retry)
def read(source: Source, chaos: float) -> bytes:
    misbehave(chaos)
    return source.path.read_bytes()


@attrs.frozen
class Module:
    functions: list[tuple[int, str, int]]  # Lines, name, first line.
    imports: set[str]


@tool(run_in="process", retry=retry)
def parse(source: bytes, chaos: float) -> Module:
    misbehave(chaos)
    with warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
    module = Module([], set())
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            lines = (node.end_lineno or node.lineno) - node.lineno + 1
            module.functions.append((lines, node.name, node.lineno))
        elif isinstance(node, ast.Import):
            module.imports.update(alias.name.partition(".")[0] for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            module.imports.add(node.module.partition(".")[0])
    return module


# 2. An actor owns the findings. Each turn commits whole, and costs only what it touches.


@attrs.define
class Findings:
    files: int = 0
    functions: int = 0
    largest: list[tuple[int, str, str, int]] = attrs.Factory(list)
    imports: Table[str, int] = attrs.Factory(Table)
    unparsed: Log[tuple[str, str]] = attrs.Factory(Log)


class Auditor(Actor[Findings]):
    @handler
    async def add(self, path: str, module: Module) -> None:
        found = self.scratchpad
        found.files += 1
        found.functions += len(module.functions)
        found.largest += [(lines, path, name, line) for lines, name, line in module.functions]
        found.largest = heapq.nlargest(TOP, found.largest)
        for name in module.imports:
            found.imports[name] = found.imports.get(name, 0) + 1

    @handler
    async def add_unparsed(self, path: str, reason: str) -> None:
        self.scratchpad.files += 1
        self.scratchpad.unparsed.append((path, reason))

    @handler  # Not a query: it must wait behind the findings that are still in the mailbox.
    async def report(self) -> dict[str, Any]:
        found = self.scratchpad
        return {
            "files": found.files,
            "functions": found.functions,
            "unparsed": sorted(path for path, _ in found.unparsed),
            "errors": dict(sorted(found.unparsed)),
            "largest_functions": [
                {"path": path, "line": line, "name": name, "lines": lines}
                for lines, path, name, line in found.largest
            ],
            "most_imported": dict(Counter(dict(sorted(found.imports.items()))).most_common(TOP)),
        }


# 3. A pipeline joins the two.


async def audit(
    folder: Path, sources: list[Source], chaos: float, store: Path | None
) -> tuple[dict[str, Any], str]:
    from rich.console import Console  # Imported here, because each worker process loads this file.
    from rich.progress import Progress

    async def parse_in_time(source: bytes) -> Module:
        return await parse.options(timeout=1 + len(source) / 100_000)(source, chaos)

    reading = Pipeline(partial(read, chaos=chaos), workers=6)
    pipeline = reading.then(parse_in_time, workers=4, name="parse")
    async with open_system(store=store) as system:
        # The auditor need not be durable: a resumed run delivers the earlier results again.
        auditor = await system.spawn(Auditor, name="auditor")
        run = pipeline.run(system, sources, name="audit", durable=store is not None)
        async with run as results:
            tree = str(system.tree())
            with Progress(console=Console(stderr=True)) as progress:
                bar = progress.add_task("Auditing", total=len(sources))
                async for result in results:
                    path = result.item.path.relative_to(folder).as_posix()
                    if isinstance(result, Done):
                        await auditor.tell(Auditor.add, path, result.value)
                    else:
                        reason = f"{type(result.error).__name__}: {result.error}"
                        await auditor.tell(Auditor.add_unparsed, path, reason)
                    progress.advance(bar)
        return await auditor.ask(Auditor.report), tree


def python_files(folder: Path, skip: set[str]) -> Iterator[Source]:
    for parent, folders, names in os.walk(folder):
        folders[:] = set(folders) - skip
        paths = (Path(parent, name) for name in names if name.endswith(".py"))
        yield from (Source(path, path.stat().st_ctime_ns) for path in paths if path.is_file())


def describe(report: dict[str, Any]) -> Iterator[str]:
    yield f"{report['files']:,} files, {report['functions']:,} functions"
    yield "Largest functions"
    for each in report["largest_functions"]:
        yield f"  {each['lines']:5} lines  {each['name']}  {each['path']}:{each['line']}"
    yield "Most imported modules"
    for name, count in report["most_imported"].items():
        yield f"  {count:5} files  {name}"
    yield f"Files that do not parse: {len(report['unparsed'])}"
    for path, reason in report["errors"].items():
        yield f"  {path}  {reason}"


def main() -> None:
    parser = argparse.ArgumentParser(description="Audit a folder of Python code.")
    parser.add_argument("folder", nargs="?", type=Path, help="by default the standard library")
    parser.add_argument("--chaos", type=float, default=0, metavar="RATE", help="from 0 to 0.9")
    parser.add_argument("--store", type=Path, metavar="FILE", help="keep the progress here")
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    options = parser.parse_args()
    folder = options.folder or Path(sysconfig.get_path("stdlib"))
    if not folder.is_dir():
        parser.error(f"{folder} is not a folder")
    if not 0 <= options.chaos <= 0.9:
        parser.error("--chaos takes a share from 0 to 0.9")
    skip = set() if options.folder else {"site-packages", "dist-packages"}
    folder = folder.resolve()
    sources = list(python_files(folder, skip))

    try:
        report, tree = anyio.run(audit, folder, sources, options.chaos, options.store)
    except StoreError as error:
        sys.exit(str(error))
    if options.json:
        print(json.dumps(report))
        return
    for line in describe(report):
        print(line if line.isprintable() else ascii(line))  # A file's name may hold control codes.
    print(f"Supervision tree, as the audit began\n{tree}")


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        sys.exit(130)
