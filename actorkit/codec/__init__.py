"""Converting values to and from JSON by their declared types, and making digests of them."""

from .arguments import Arguments, decode_arguments, encode_arguments
from .codec import Codec, dumps, refusal
from .containers import Pair
from .context import ENTRIES_KEY, Entries
from .digests import (
    Fingerprint,
    canonical_text,
    digest,
    fingerprint,
    likeness,
    named,
    outline,
    title_of,
)
from .exceptions import decode_error, encode_error
from .measuring import MOST_BYTES, difference, is_larger, too_large
from .scalars import TEXTS
from .type_codec import TAG, TAGGED, Json, TypeMismatch, pack, tag_of
from .type_hints import (
    Undefined,
    chunk_type,
    hints_of,
    plain_function,
    resolved,
    result_type,
    substitute,
)

__all__ = [
    "ENTRIES_KEY",
    "MOST_BYTES",
    "TAG",
    "TAGGED",
    "TEXTS",
    "Arguments",
    "Codec",
    "Entries",
    "Fingerprint",
    "Json",
    "Pair",
    "TypeMismatch",
    "Undefined",
    "canonical_text",
    "chunk_type",
    "decode_arguments",
    "decode_error",
    "difference",
    "digest",
    "dumps",
    "encode_arguments",
    "encode_error",
    "fingerprint",
    "hints_of",
    "is_larger",
    "likeness",
    "named",
    "outline",
    "pack",
    "plain_function",
    "refusal",
    "resolved",
    "result_type",
    "substitute",
    "tag_of",
    "title_of",
    "too_large",
]
