"""Translates the URLs that hosting services and other libraries use into asyncpg's arguments.

asyncpg sends each URL parameter that it does not know to the server as a setting, and the server
then refuses the connection. The parameters that are meant for the client are handled here.
"""

from __future__ import annotations

import os
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import parse_qsl, quote, urlencode

# SQLAlchemy names its driver after a plus sign, as in postgresql+asyncpg://.
_SCHEME = re.compile(r"postgres(?:ql)?(?:\+\w+)?://", re.IGNORECASE)
_SSL_MODES = {"true": "verify-full", "false": "disable"}
# These configure SQLAlchemy's own wrapper of asyncpg.
_IGNORED = ("prepared_statement_cache_size", "async_fallback")

CHANNEL_BINDING = (
    "asyncpg does not support channel binding, so with channel_binding=require actorkit verifies"
    " the server's certificate and host name instead"
)


class InvalidSetting(ValueError):
    """Its text is safe to show, because it quotes nothing from the URL."""


def is_postgres_url(text: object) -> bool:
    return isinstance(text, str) and _SCHEME.match(text) is not None


def connect_arguments(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """The keyword arguments of `asyncpg.connect`. An option overrides the URL."""
    address, _, query = url.partition("://")[2].partition("?")
    parameters = dict(parse_qsl(query, strict_parsing=True))
    arguments = dict(options)
    for name in _IGNORED:
        parameters.pop(name, None)
    if (mode := parameters.pop("ssl", None)) is not None:
        mode = _SSL_MODES.get(mode.lower(), mode)
        if parameters.setdefault("sslmode", mode) != mode:
            raise InvalidSetting("its URL has both ssl and sslmode, and they differ: remove one")
    if (seconds := parameters.pop("connect_timeout", None)) is not None and float(seconds) > 0:
        arguments.setdefault("timeout", float(seconds))
    channel_binding = parameters.pop("channel_binding", "prefer")
    if channel_binding == "require":
        _verify_the_server(parameters, arguments)
    elif channel_binding not in ("prefer", "disable"):
        raise InvalidSetting("channel_binding must be require, prefer or disable")
    query = urlencode(parameters, quote_via=quote)
    return arguments | {"dsn": f"postgresql://{address}{'?' if query else ''}{query}"}


def _verify_the_server(parameters: dict[str, str], arguments: dict[str, Any]) -> None:
    """Like channel binding, full verification keeps an impostor from relaying the connection."""
    given = arguments.get("ssl")
    if given is True or (isinstance(given, ssl.SSLContext) and given.check_hostname):
        return
    mode = parameters.get("sslmode") if given is None else given
    if mode == "disable" or not isinstance(mode, str | None):
        raise InvalidSetting(f"{CHANNEL_BINDING}, which these TLS settings turn off")
    arguments["ssl"] = "verify-full"
    if "sslrootcert" in parameters or _has_default_root_certificate():
        return
    if (system_roots := ssl.get_default_verify_paths().cafile) is not None:
        parameters["sslrootcert"] = system_roots
    elif any(name.startswith("ssl") and name != "sslmode" for name in parameters):
        # asyncpg ignores those parameters when it is given a context.
        raise InvalidSetting(f"{CHANNEL_BINDING}: add sslrootcert=<file> to the URL")
    else:
        arguments["ssl"] = ssl.create_default_context()


def _has_default_root_certificate() -> bool:
    in_home = Path(os.path.expanduser("~/.postgresql/root.crt"))
    return bool(os.environ.get("PGSSLROOTCERT")) or in_home.exists()
