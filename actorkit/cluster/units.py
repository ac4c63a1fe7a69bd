"""The names of units. A unit is the smallest thing that is placed on a node.

A unit is a shard of a family, named like `users//07`, or a single durable actor or task, named by
its path. A group is a family with all its shards, or one such actor or task.
"""

from functools import lru_cache
from hashlib import blake2b
from typing import Literal

SHARDS = 64

GroupKind = Literal["family", "actor", "task", "pool"]


def stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


@lru_cache(maxsize=16_384)
def shard_of(family: str, name: str) -> str:
    return f"{family}//{stable_hash(name) % SHARDS:02}"


def group_of(unit: str) -> str:
    return unit.partition("//")[0]


def top_actor_of(path: str, unit: str) -> str:
    """The path of the family member or single actor that `path` names or descends from."""
    return "/".join(path.split("/")[: group_of(unit).count("/") + 1 + ("//" in unit)])
