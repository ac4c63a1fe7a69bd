"""Finds credentials in text and in errors, and replaces them with a mask."""

from .credentials import (
    MAX_JSON_NESTING as MAX_JSON_NESTING,
    has_quotes as has_quotes,
    is_secret_name as is_secret_name,
    mask_by_form as mask_by_form,
    mask_credentials as mask_credentials,
    may_have_secret_fields as may_have_secret_fields,
)
from .embedded_fields import replace_fields as replace_fields
from .secrets import (
    Scrubber as Scrubber,
    credentials_in as credentials_in,
    json_spellings as json_spellings,
    secrets_of as secrets_of,
)
