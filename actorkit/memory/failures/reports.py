"""What the command line and the dashboard show of failures, as JSON."""

import attrs

from ...trace import Report, TraceRecords
from .explaining import explain
from .patterns import patterns_on


async def why(shelf: TraceRecords, run: str) -> Report:
    if (found := await explain(shelf, run)) is None:
        return {"run": run, "chain": []}
    return attrs.asdict(found, recurse=False) | {
        "chain": [attrs.asdict(span) | {"how": how} for span, how in found.chain],
        "symptoms": [each._asdict() for each in found.symptoms],
    }


async def patterns(shelf: TraceRecords) -> Report:
    rows = [
        attrs.asdict(each, recurse=False)
        | {"remedies": {name: it._asdict() for name, it in each.remedies.items()}}
        for each in await patterns_on(shelf)
    ]
    return {"patterns": rows}
