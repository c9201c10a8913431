"""Who may ask: the checks that come before every handler, and the headers that go on every answer.

The token is the first part of each path, and there is no cookie. A browser sends a cookie to every port of a host,
so another user's server on the same machine would receive it.
"""

import ipaddress
from collections.abc import Collection
from hmac import compare_digest
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse, Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

PUBLIC = ("/metrics", "/healthz")
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "strict-origin",
    "X-Content-Type-Options": "nosniff",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "no-store",
}
_NEEDS_TOKEN = "This needs a token. Open the whole URL that 'ptaskd web' printed; each start makes a new one.\n"
_UNKNOWN_HOST = (
    "The Host header does not name this server. Use its IP address or localhost; "
    "a reverse proxy must send one of these.\n"
)
_CROSS_ORIGIN = "A change must come from the dashboard's own pages.\n"


class Guard:
    """`names` are the host names by which the server may be called. Any IP address is allowed too."""

    def __init__(self, app: ASGIApp, token: str, names: Collection[str]) -> None:
        self._app = app
        self._token = token
        self._names = {name.lower() for name in names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(HEADERS)
            await send(message)

        if refusal := self._refusal(scope):
            await refusal(scope, receive, send_with_headers)
        else:
            root = "" if scope["path"] in PUBLIC else f"/{self._token}"
            path = f"{root}/" if scope["path"] == root else scope["path"]
            await self._app({**scope, "root_path": root, "path": path}, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Response | None:
        headers = Headers(scope=scope)
        if not self._is_own_host(headers.get("host", "")):
            return PlainTextResponse(_UNKNOWN_HOST, 400)
        if scope["path"] not in PUBLIC and not self._has_token(scope["path"]):
            return PlainTextResponse(_NEEDS_TOKEN, 403)
        if scope["method"] not in ("GET", "HEAD") and not _is_same_origin(headers):
            return PlainTextResponse(_CROSS_ORIGIN, 403)
        return None

    def _has_token(self, path: str) -> bool:
        first = "/".join(path.split("/", 2)[:2])
        return compare_digest(first.encode(errors="replace"), f"/{self._token}".encode())

    def _is_own_host(self, header: str) -> bool:
        """DNS rebinding needs a name of the other site's own. The port is not checked, since a tunnel changes it."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if name not in self._names:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


def _is_same_origin(headers: Headers) -> bool:
    """Browsers send Sec-Fetch-Site over HTTPS and to loopback, and Origin everywhere. A script sends neither."""
    if site := headers.get("sec-fetch-site"):
        return site == "same-origin"
    origin = headers.get("origin")
    return origin is None or origin.partition("://")[2] == headers["host"]
