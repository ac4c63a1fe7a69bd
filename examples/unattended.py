"""Watch a folder or a URL for weeks, and write a report of each change.

    python examples/unattended.py FOLDER_OR_URL [--every SECONDS] [--out FOLDER] [--for SECONDS]

Stop or kill it, and start it again: it carries on, and reports nothing twice. A server that is
down or says "slow down" is left in peace, and whatever fails is shown and tried again later.
"""

import argparse
import hashlib
import json
import logging
import math
import os
import shutil
import sys
import urllib.request
from functools import partial
from http.client import HTTPException
from pathlib import Path
from urllib.error import HTTPError

import anyio
import attrs

from actorkit import (
    Actor,
    Breaker,
    BreakerOpen,
    Event,
    RateLimit,
    StoreError,
    Table,
    handler,
    open_system,
    tool,
)
from actorkit.schedule import Check, Every, Finding, Firing, start_heartbeat, start_job

MOST_OF_A_PAGE = 10_000_000

# Named, so that a restart forgets neither the last requests nor a suspension.
politely = [Breaker(failures=3, cooldown=300, name="site"), RateLimit(30, per=60, name="site")]


@tool(guards=politely, timeout=60)
def look_at_page(url: str) -> dict[str, str]:
    try:
        with urllib.request.urlopen(url, timeout=30) as page:
            return {"the page": hashlib.sha256(page.read(MOST_OF_A_PAGE)).hexdigest()}
    except HTTPError as error:
        with error:  # The guards read the error's text, but urllib leaves the body out of it.
            error.msg += f" {error.read(300).decode(errors='replace')!a}"
        raise


@tool
def look_at_folder(folder: Path, out: Path) -> dict[str, str]:
    os.listdir(folder)  # A folder that is not there is a failure, not a mass deletion.
    marks = {}
    for path in folder.rglob("*"):
        if not path.is_relative_to(out) and path.is_file():
            status = path.stat()
            marks[path.relative_to(folder).as_posix()] = f"{status.st_size} {status.st_mtime_ns}"
    return marks


def report_of(out: Path, firing: Firing) -> Path:
    return out / f"{firing.slot:%Y%m%d-%H%M%S.%f}.json"


@tool(writes=True)
def write_report(out: Path, firing: Firing, changes: dict[str, str]) -> None:
    """Whole or not at all, and harmless to repeat."""
    draft = out / "draft"
    if changes:
        draft.write_text(json.dumps(changes, indent=1))
        draft.replace(report_of(out, firing))
    draft.write_text(firing.id)
    draft.replace(out / "last-look")


def has_looked(out: Path, firing: Firing) -> bool:
    """A later look covers an earlier slot too."""
    return (out / "last-look").exists() and (out / "last-look").read_text() >= firing.id


def room_on_disk(out: Path) -> Finding | None:
    free = shutil.disk_usage(out).free // 10**6
    return Finding(f"only {free} MB are free", urgent=True) if free < 100 else None


@attrs.define
class Seen:
    marks: Table[str, str] = attrs.Factory(Table)


class Watcher(Actor[Seen]):
    def __init__(self, target: str | Path, out: Path) -> None:
        self.target, self.out = target, out

    @handler(raises=(OSError, HTTPException, BreakerOpen))
    async def look(self, firing: Firing) -> None:
        target, old = self.target, self.scratchpad.marks
        new = await (
            look_at_page(target) if isinstance(target, str) else look_at_folder(target, self.out)
        )
        changes = {name: "removed" for name in old if name not in new}
        for name in sorted(name for name in new if new[name] != old.get(name)):
            changes[name] = "changed" if name in old else "new"
        await write_report(self.out, firing, changes)
        for name, change in changes.items():
            print(f"{change:8}{name if name.isprintable() else ascii(name)}", flush=True)
            if change == "removed":
                del old[name]
            else:
                old[name] = new[name]

    @handler
    async def alert(self, finding: Finding) -> None:
        print(f"URGENT  {finding.check}: {finding.text!a}", flush=True)


async def show(event: Event) -> None:
    if event.kind == "job" and event.outcome == "skipped":
        print(f"skipped {event.detail}", flush=True)


async def watch(target: str | Path, out: Path, every: float, seconds: float) -> None:
    name = f"watcher-{hashlib.sha256(os.fsencode(target)).hexdigest()[:8]}"
    async with open_system(store=out / "watch.db", sinks=[show]) as system:
        watcher = await system.spawn(partial(Watcher, target, out), name=name, durable=True)
        verify = partial(has_looked, out)
        job = await start_job(
            system, Every(every), watcher, Watcher.look, name="look", verify=verify
        )
        checks = [Check(partial(room_on_disk, out), critical=True)]
        alert = (watcher, Watcher.alert)
        await start_heartbeat(system, checks, name="pulse", every=300, alert=alert, jobs=[job])
        print(f"Looking every {every:g} s. Reports go to {out}.", file=sys.stderr)
        with anyio.move_on_after(seconds):
            while True:
                try:
                    await anyio.sleep(60)
                finally:
                    with anyio.CancelScope(shield=True):
                        await job.export_failures(out / "failures.jsonl")


def main() -> None:
    parser = argparse.ArgumentParser(description="Watch a folder or a URL.")
    parser.add_argument("target", metavar="FOLDER_OR_URL")
    parser.add_argument("--every", type=float, default=10, metavar="SECONDS")
    parser.add_argument("--out", type=Path, default=Path("watched"), metavar="FOLDER")
    parser.add_argument("--for", dest="seconds", type=float, default=math.inf, metavar="SECONDS")
    options = parser.parse_args()
    is_url = options.target.lower().startswith(("http://", "https://"))
    target, out = (
        options.target if is_url else Path(options.target).resolve(),
        options.out.resolve(),
    )
    if not (is_url or Path(target).is_dir()):
        parser.error(f"{options.target} is neither a folder nor an http or https URL")
    if isinstance(target, Path) and target.is_relative_to(out):
        parser.error("--out must not hold the folder that is watched")
    if not (0.1 <= options.every <= 10**9 and options.seconds > 0):
        parser.error("--every takes at least 0.1 seconds, and --for more than 0")
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        out.mkdir(parents=True, exist_ok=True)
        anyio.run(watch, target, out, options.every, options.seconds)
    except (OSError, StoreError) as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
