"""The cluster's records."""

from functools import lru_cache
from hashlib import blake2b

SHARDS = 64


def number_of(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


@lru_cache(maxsize=16_384)
def shard_of(family: str, name: str) -> str:
    """A unit that has a slash after its group."""
    return f"{family}//{number_of(name) % SHARDS:02}"


def group_of(unit: str) -> str:
    return unit.partition("//")[0]


def head_of(path: str, unit: str) -> str:
    """The path of the member or the single actor that it is, or is below."""
    return "/".join(path.split("/")[: group_of(unit).count("/") + 1 + ("//" in unit)])
