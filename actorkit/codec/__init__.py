"""Converts values to and from JSON by their declared types, and computes digests of values."""

from .arguments import (
    Arguments as Arguments,
    decode_arguments as decode_arguments,
    encode_arguments as encode_arguments,
)
from .codec import Codec as Codec, dumps as dumps, refusal as refusal
from .containers import Pair as Pair
from .context import ENTRIES_KEY as ENTRIES_KEY, Entries as Entries
from .digests import (
    Fingerprint as Fingerprint,
    canonical_text as canonical_text,
    digest as digest,
    fingerprint as fingerprint,
    likeness as likeness,
    named as named,
    outline as outline,
    title_of as title_of,
)
from .exceptions import decode_error as decode_error, encode_error as encode_error
from .scalars import TEXTS as TEXTS
from .traversal import (
    MOST_BYTES as MOST_BYTES,
    difference as difference,
    is_larger as is_larger,
    too_large as too_large,
)
from .type_codec import (
    TAG as TAG,
    TAGGED as TAGGED,
    Json as Json,
    TypeMismatch as TypeMismatch,
    pack as pack,
    tag_of as tag_of,
)
from .type_hints import (
    TypeHint as TypeHint,
    Undefined as Undefined,
    chunk_type as chunk_type,
    hints_of as hints_of,
    plain_function as plain_function,
    resolved as resolved,
    result_type as result_type,
    substitute as substitute,
)
