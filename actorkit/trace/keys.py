"""The keys of the trace's records. They let every query read a single range of keys.

One row for each span would make a durable turn a third more expensive, so spans are stored in
batches. The first span of a run (its root) is stored in a bucket, with the roots of the runs that
began at about the same time. All other spans are grouped by run. Ten buckets form a group,
which is the unit of a search.
"""

import re
from functools import lru_cache

DIGITS_OF_A_BUCKET = 2
_DIGITS_OF_A_GROUP = 3

_SYSTEM = re.compile(r"(\d{1,8})([a-z]{3})")
_RUN_OF_A_SYSTEM_WITHOUT_A_STORE = re.compile(r"[0-9a-f]{12}-\d+")


def key_of_run(run: str) -> str:
    """Return a key that sorts runs in the order in which they began."""
    system, _, serial = run.rpartition("-")
    return f"{_key_of_system(system)}-{serial.zfill(12)}"


def bucket_of(run: str) -> str:
    return key_of_run(run)[:-DIGITS_OF_A_BUCKET]


def key_of_value(run: str, span: str, field: str) -> str:
    return f"{key_of_run(run)}/{span}/{field}"


def group_of_key(key: str) -> str:
    return key[:-_DIGITS_OF_A_GROUP]


def group_of_bucket(bucket: str) -> str:
    return bucket[: DIGITS_OF_A_BUCKET - _DIGITS_OF_A_GROUP]


def range_of_group(group: str) -> tuple[str, str]:
    """Return the range of the keys of the group's runs and buckets, and of all their records."""
    return group, f"{group}\x7f"


def first_key_of_group(group: str) -> str:
    return group + "0" * _DIGITS_OF_A_GROUP


def key_after_group(group: str) -> str:
    """Return the first key of the next group."""
    system, _, number = group.rpartition("-")
    return first_key_of_group(f"{system}-{int(number) + 1:0{len(number)}}")


def key_before(key: str) -> str:
    """Return a bound that includes the earlier runs and their buckets, but not this run."""
    system, _, serial = key.rpartition("-")
    if not serial.isdecimal():
        return key
    return f"{system}-{int(serial) - 1:0{len(serial)}}" if int(serial) else f"{system}-"


def system_of(key: str) -> str:
    """Return the id of the system, given the key of a run or of a group."""
    system = key.rpartition("-")[0]
    return system.lstrip("0") if _SYSTEM.fullmatch(system) else system.removeprefix("00000000")


def run_of_key(key: str) -> str:
    return f"{system_of(key)}-{int(key.rpartition('-')[2])}"


def is_a_run_id(text: str) -> bool:
    is_plain = text.isascii() and text.isprintable() and len(text) < 100
    return is_plain and bool(
        generation_of(text) or _RUN_OF_A_SYSTEM_WITHOUT_A_STORE.fullmatch(text)
    )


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
