"""The keys of the trace's records. They let every query read a single range of keys.

One row for each span would make a durable turn a third more expensive, so spans are stored in
batches. The first span of a run (its root) is stored in a bucket, with the roots of the runs that
began at about the same time. All other spans are grouped by run.
"""

import re
from functools import lru_cache

DIGITS_OF_A_BUCKET = 2

_SYSTEM = re.compile(r"(\d{1,8})([a-z]{3})")


def key_of_run(run: str) -> str:
    """Return a key that sorts runs in the order in which they began."""
    system, _, serial = run.rpartition("-")
    return f"{_key_of_system(system)}-{serial.zfill(12)}"


def bucket_of(run: str) -> str:
    return key_of_run(run)[:-DIGITS_OF_A_BUCKET]


def generation_of(span: str) -> int:
    """Return which opening of the store created this span id, or 0 if the id does not say."""
    match = _SYSTEM.fullmatch(span.partition("-")[0])
    return int(match[1]) if match else 0


def key_of_time(time: float) -> str:
    return f"{max(time, 0):015.3f}"


def range_below(key: str) -> tuple[str, str]:
    return f"{key}/", f"{key}/\x7f"


@lru_cache(maxsize=256)
def _key_of_system(system: str) -> str:
    return system.zfill(11) if _SYSTEM.fullmatch(system) else f"00000000{system}"
