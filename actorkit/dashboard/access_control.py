"""ASGI middleware that checks the host name and the token of each request to the dashboard."""

from __future__ import annotations

import hashlib
import hmac
import ipaddress
from collections.abc import Collection
from contextlib import suppress

from starlette.datastructures import MutableHeaders
from starlette.requests import Request
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

_COOKIE = "actorkit"
_SHORTEST_TOKEN = 16
_FORWARDED = ("forwarded", "x-forwarded-for", "x-real-ip")
# Plotly needs inline styles. The page may not load from, or send to, any other site.
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline';"
    " img-src 'self' data:; frame-ancestors 'none'; base-uri 'none'; form-action 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache, private",
}


class AccessControl:
    def __init__(self, app: ASGIApp, token: str | None, allowed_hosts: Collection[str]) -> None:
        if isinstance(allowed_hosts, str):
            raise TypeError(
                f"allowed_hosts takes a list of names: write allowed_hosts=[{allowed_hosts!r}]"
            )
        if token is not None and not (isinstance(token, str) and len(token) >= _SHORTEST_TOKEN):
            raise ValueError(f"the dashboard's token needs at least {_SHORTEST_TOKEN} characters")
        if allowed_hosts and token is None:
            raise ValueError("a dashboard that is reached by a host name needs a token")
        self._app, self._hosts = app, {"localhost", *(each.lower() for each in allowed_hosts)}
        self._digest = token and _digest_of(token)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        answer = self._refusal_or_redirect(Request(scope)) if scope["type"] == "http" else None
        await (answer or self._app)(scope, receive, send_with_headers)

    def _refusal_or_redirect(self, request: Request) -> Response | None:
        # Check host names because of DNS rebinding: another site can make its name resolve to this
        # server. It cannot do that with an IP address.
        host = _host_of(request)
        if not (host in self._hosts or _address(host)):
            return PlainTextResponse("This host name is not one of the dashboard's.", 421)
        if not self._digest:
            text = "From any address but loopback, the dashboard needs to be given a token."
            return None if _is_local(request, host) else PlainTextResponse(text, 403)
        if self._is_token_digest(_digest_of(request.query_params.get("token", ""))):
            # The redirect removes the token from the browser's address bar.
            response = RedirectResponse("./", 303)
            is_secure = request.scope["scheme"] == "https"
            response.set_cookie(_COOKIE, self._digest, httponly=True, secure=is_secure)
            return response
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        if self._is_token_digest(_digest_of(bearer)) or self._is_token_digest(
            request.cookies.get(_COOKIE, "")
        ):
            return None
        return PlainTextResponse("Add ?token= and the dashboard's token to the address.", 401)

    def _is_token_digest(self, digest: str) -> bool:
        return hmac.compare_digest(ascii(digest), ascii(self._digest))


def _digest_of(token: str) -> str:
    return hashlib.sha256(ascii(token).encode()).hexdigest()


def _host_of(request: Request) -> str:
    host = request.headers.get("host", "").lower()
    return host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]


def _address(text: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    with suppress(ValueError):
        address = ipaddress.ip_address(text)
        return getattr(address, "ipv4_mapped", None) or address
    return None


def _is_local(request: Request, host: str) -> bool:
    # A proxy on this machine makes every visitor look local, so reject proxied requests.
    ends = [(request.scope.get(end) or [""])[0] for end in ("client", "server")]
    addresses = map(_address, ends if host == "localhost" else [*ends, host])
    is_proxied = any(name in request.headers for name in _FORWARDED)
    return not is_proxied and all(each and each.is_loopback for each in addresses)
