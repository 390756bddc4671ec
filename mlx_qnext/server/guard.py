"""Who may ask: the Host and Origin headers, and the API key."""

import hashlib
import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from mlx_qnext.server.failures import Failure


class Guard:
    """Any web page can post to loopback, and can read the answer by pointing its own name there."""

    def __init__(self, app: ASGIApp, loopback: bool, api_key: str | None) -> None:
        self._app, self._loopback = app, loopback
        self._key = None if api_key is None else _digest(api_key.encode())

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        http = Request(scope)
        failure = self._objection(http)
        await (failure.response(http) if failure else self._app)(scope, receive, send)

    def _objection(self, http: Request) -> Failure | None:
        host, origin = http.headers.get("host", ""), http.headers.get("origin")
        if self._loopback and not _names_loopback(f"//{host}"):
            return Failure(403, "The Host header is not this machine. Use localhost or 127.0.0.1.")
        if origin is not None and not _names_loopback(origin):
            return Failure(403, "Requests from other sites' web pages are refused.")
        if self._key is None or http.scope["path"] == "/health":
            return None
        scheme, _, token = http.headers.get("authorization", "").partition(" ")
        offers = (token if scheme.lower() == "bearer" else "", http.headers.get("x-api-key", ""))
        if any(hmac.compare_digest(_digest(o.encode("latin-1")), self._key) for o in offers):
            return None
        message = "The API key is wrong or missing. Send it as a Bearer token or in x-api-key."
        return Failure(401, message, "invalid_api_key")


def _digest(key: bytes) -> bytes:
    """Digests have one length, so comparing them does not give away the key's."""
    return hashlib.sha256(key).digest()


def _names_loopback(url: str) -> bool:
    try:
        name = urlsplit(url).hostname or ""
        return name == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False
