"""Converts values to and from JSON by their declared types, and computes digests of values."""

from .arguments import (
    Arguments as Arguments,
    decode_arguments as decode_arguments,
    encode_arguments as encode_arguments,
)
from .codec import Codec as Codec, cannot_store_error as cannot_store_error
from .containers import Pair as Pair
from .context import ENTRIES_KEY as ENTRIES_KEY, Entries as Entries, Unparsed as Unparsed
from .digests import (
    Fingerprint as Fingerprint,
    arguments_by_name as arguments_by_name,
    canonical_text as canonical_text,
    digest as digest,
    digest_of_callable as digest_of_callable,
    fingerprint as fingerprint,
    function_name as function_name,
    name_and_bound_digests as name_and_bound_digests,
)
from .exceptions import decode_error as decode_error, encode_error as encode_error
from .json_text import (
    dumps as dumps,
    dumps_in_pieces as dumps_in_pieces,
    fast_dumps as fast_dumps,
    loads as loads,
)
from .mismatch import TypeMismatch as TypeMismatch
from .records import fields_of as fields_of
from .scalars import TEXT_FORMATS as TEXT_FORMATS, without_blob_data as without_blob_data
from .sizes import check_size_of_scratchpad as check_size_of_scratchpad
from .traversal import (
    MAX_JSON_BYTES as MAX_JSON_BYTES,
    difference as difference,
    is_larger as is_larger,
    too_large as too_large,
)
from .type_codec import (
    TAG as TAG,
    TAGGED_VALUE as TAGGED_VALUE,
    Json as Json,
    pack_pairs as pack_pairs,
    tag_of as tag_of,
)
from .type_hints import (
    TypeHint as TypeHint,
    Undefined as Undefined,
    chunk_type as chunk_type,
    field_hints as field_hints,
    hints_of as hints_of,
    optional_keys as optional_keys,
    plain_function as plain_function,
    resolve_hint as resolve_hint,
    result_type as result_type,
    substitute as substitute,
)
