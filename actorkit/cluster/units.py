"""The names of units. A unit is the smallest thing that is placed on a node.

A unit is a shard of a family, named like `users//07`, or a single durable actor or task, named by
its path. A group is a family with all its shards, or one such actor or task.
"""

import struct
from functools import lru_cache
from hashlib import blake2b, shake_128
from typing import Literal

GroupKind = Literal["family", "actor", "task", "pool"]


def stable_hash(text: str) -> int:
    return int.from_bytes(blake2b(text.encode(errors="replace"), digest_size=8).digest())


def shard_name(family: str, number: int) -> str:
    return f"{family}//{number:02}"


@lru_cache(maxsize=16_384)
def shard_of(family: str, shards: int, member: str) -> str:
    """The outbox stores messages under this name, so the rule must never change."""
    return shard_name(family, stable_hash(member) % shards)


@lru_cache(maxsize=256)
def share_of(node: str, others: tuple[str, ...], family: str, shards: int) -> frozenset[str]:
    """The shards that belong on a node, by rendezvous hashing.

    Each node has a pseudo-random score for each shard, and the highest score wins. When a node
    joins or leaves, only the shards that it wins have to move.
    """

    def scores_of(name: str) -> tuple[int, ...]:
        digest = shake_128(f"{name} {family}".encode(errors="replace")).digest(4 * shards)
        return struct.unpack(f">{shards}I", digest)

    by_shard = enumerate(zip(*map(scores_of, (node, *others)), strict=True))
    return frozenset(shard_name(family, number) for number, it in by_shard if it[0] == max(it))


def group_of(unit: str) -> str:
    return unit.partition("//")[0]


def top_actor_of(path: str, unit: str) -> str:
    """The path of the family member or single actor that `path` names or descends from."""
    return "/".join(path.split("/")[: group_of(unit).count("/") + 1 + ("//" in unit)])
