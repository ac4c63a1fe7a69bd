"""Checks NATS credentials before nats-py reads them."""

from __future__ import annotations

import re
from collections import UserString
from collections.abc import Mapping
from importlib import import_module
from pathlib import Path

from ..base import needs_extra

_NKEY_OPTIONS = ("user_credentials", "nkeys_seed", "nkeys_seed_str")
_SECTIONS = (rb"BEGIN NATS USER JWT.*\n\S+\n", rb"BEGIN USER NKEY SEED.*\n\S+\n")


def problem_with_credentials(options: Mapping[str, object]) -> str | None:
    """Describes what is wrong without quoting the credentials, or returns None.

    Given a file without a JWT, nats-py would read past its end for ever and block the event loop.
    """
    if any(options.get(name) is not None for name in _NKEY_OPTIONS):
        with needs_extra("cluster", "A NATS credentials file or seed"):
            import_module("nkeys")
    credentials = options.get("user_credentials")
    if isinstance(credentials, UserString):
        content = credentials.data.encode()
    elif isinstance(credentials, str | Path):
        try:
            content = Path(credentials).read_bytes()
        except OSError as error:
            # The error's own text has the file's name, which may be the secret, passed by mistake.
            return f"the file in user_credentials cannot be read: {error.strerror}"
    else:
        return None
    if all(re.search(section, content) for section in _SECTIONS):
        return None
    return "user_credentials must be a .creds file with a JWT, a seed and Unix line endings"
