"""How PostgreSQL stores an owner, kind or key that is too long for an index.

An entry of a B-tree index holds about 2,700 bytes. The indexed columns therefore hold the *index
form* of each name. If that differs from the name, a `long_*` column holds the whole name.
"""

from hashlib import sha256

from .interface import LAST_KEY

# Three names of 200 four-byte characters, each with its digest, fit into one index entry.
PREFIX_LENGTH = 200


def is_long(name: str) -> bool:
    return len(name) > PREFIX_LENGTH


def index_form(name: str) -> str:
    """Index forms sort like their names, except among long names that share a whole prefix."""
    if not is_long(name):
        return name
    return name[:PREFIX_LENGTH] + sha256(name.encode(errors="surrogatepass")).hexdigest()


def long_form(name: str) -> str | None:
    """The value of the name's `long_*` column."""
    return name if is_long(name) else None


def index_range(first: str, last: str) -> tuple[str, str]:
    """Bounds that include the index form of every name from `first` to `last`.

    They may include other long names too, so a query must also compare the whole names.
    """
    if first == last:
        return index_form(first), index_form(last)
    return first[:PREFIX_LENGTH], last[:PREFIX_LENGTH] + LAST_KEY if is_long(last) else last


def name_columns(owner: str, kind: str, key: str) -> tuple[str | None, ...]:
    """The values of `owner`, `kind`, `key`, `long_owner`, `long_kind` and `long_key`."""
    if len(owner) + len(kind) + len(key) <= PREFIX_LENGTH:
        return owner, kind, key, None, None, None
    names = owner, kind, key
    return *map(index_form, names), *map(long_form, names)
