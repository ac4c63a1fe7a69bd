"""Where the trace stands in a store. Every question about it reads only a range of keys.

A row for each span would cost a durable turn a third more, so spans are written in batches: the
first span of each run with those of the runs next to it, and the others by run.
"""

import re
from functools import lru_cache

DIGITS_OF_A_BUCKET = 2

_SYSTEM = re.compile(r"(\d{1,8})([a-z]{3})")


def key_of_run(run: str) -> str:
    """These sort in the order in which the runs began."""
    system, _, serial = run.rpartition("-")
    return f"{_key_of_system(system)}-{serial.zfill(12)}"


def bucket_of(run: str) -> str:
    return key_of_run(run)[:-DIGITS_OF_A_BUCKET]


def generation_of(span: str) -> int:
    """Which opening of the store a span is from."""
    match = _SYSTEM.fullmatch(span.partition("-")[0])
    return int(match[1]) if match else 0


def key_of_time(time: float) -> str:
    return f"{max(time, 0):015.3f}"


def range_below(key: str) -> tuple[str, str]:
    return f"{key}/", f"{key}/\x7f"


@lru_cache(maxsize=256)
def _key_of_system(system: str) -> str:
    return system.zfill(11) if _SYSTEM.fullmatch(system) else f"00000000{system}"
