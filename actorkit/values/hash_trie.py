"""An immutable map from keys to positions. A changed map shares most of its nodes with the old one.

A node is either a small dict, or a list of nodes among which five bits of the key's hash choose.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Mapping
from typing import TypeAlias

HashTrie: TypeAlias = "dict[Hashable, int] | list[HashTrie]"

_BITS = 5
_MASK = 2**_BITS - 1
_MAX_LEAF_SIZE = 128
_BITS_OF_A_HASH = 64


def look_up(node: HashTrie, key: Hashable) -> int | None:
    code = hash(key)
    while isinstance(node, list):
        node = node[code & _MASK]
        code >>= _BITS
    return node.get(key)


def updated(node: HashTrie, changes: Mapping[Hashable, int | None], shift: int = 0) -> HashTrie:
    """Return a trie with the changes, in which None removes a key. `node` is not changed."""
    if isinstance(node, dict):
        leaf = node.copy()
        for key, position in changes.items():
            if position is None:
                del leaf[key]
            else:
                leaf[key] = position
        if len(leaf) <= _MAX_LEAF_SIZE or shift >= _BITS_OF_A_HASH:
            return leaf
        node, changes = [{}] * (_MASK + 1), leaf
    by_child: defaultdict[int, dict[Hashable, int | None]] = defaultdict(dict)
    for key, position in changes.items():
        by_child[hash(key) >> shift & _MASK][key] = position
    children = node.copy()
    for index, own_changes in by_child.items():
        children[index] = updated(children[index], own_changes, shift + _BITS)
    return children
