"""The dashboard as an ASGI application: its routes, and its pages for errors."""

import re
from collections.abc import Collection

from anyio import CapacityLimiter
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Mount
from starlette.staticfiles import StaticFiles
from starlette.types import ASGIApp

from ptaskd.config.paths import Paths
from ptaskd.errors import NoSuchTask, PtaskdError, StoreAway, UsageError, describe
from ptaskd.web import actions, monitoring, overview, results, tasks, timeline
from ptaskd.web.guard import PUBLIC, Guard
from ptaskd.web.pages import MAX_SESSIONS, Dashboard, render


def create_app(paths: Paths, token: str, names: Collection[str], allow_changes: bool) -> ASGIApp:
    pages = [*overview.routes, *tasks.routes, *results.routes, *timeline.routes]
    static = StaticFiles(packages=[("ptaskd.web", "static")])
    app = Starlette(
        routes=[*pages, *actions.routes, *monitoring.routes, Mount("/static", static)],
        exception_handlers=dict.fromkeys((PtaskdError, OSError, HTTPException), _show_error),
    )
    app.router.redirect_slashes = False  # behind a proxy, the redirect would name the wrong host
    app.state.dashboard = Dashboard(
        paths,
        allow_changes,
        readers=CapacityLimiter(MAX_SESSIONS),
        writers=CapacityLimiter(MAX_SESSIONS),
        probes=CapacityLimiter(MAX_SESSIONS),
    )
    return Guard(app, token, names)


async def _show_error(request: Request, error: Exception) -> Response:
    """A page for a browser that navigates, and one line of text for a script."""
    status, title, message = _explain(error)
    if request.scope["path"] in PUBLIC:  # no token was given, and both the page and the message may name paths
        return PlainTextResponse(f"{title}\n", status if isinstance(error, HTTPException) else 503)
    if "text/html" not in request.headers.get("accept", ""):
        return PlainTextResponse(f"{message}\n".encode(errors="backslashreplace"), status)
    return render(request, "error.html", {"status": status, "title": title, "message": _as_sentence(message)}, status)


def _as_sentence(message: str) -> str:
    """A first word that must keep its spelling, such as a key or a file's name, stays as it is."""
    return message[0].upper() + message[1:] if re.match(r"(?!ptaskd)[a-z]+ ", message) else message


def _explain(error: Exception) -> tuple[int, str, str]:
    match error:
        case HTTPException(status_code=404, detail="Not Found"):
            return 404, "Not found", "there is no such page"
        case HTTPException():
            return error.status_code, "That did not work", error.detail
        case NoSuchTask():
            return 404, "No such task", str(error)
        case UsageError():
            return 400, "That did not work", str(error)
        case StoreAway():
            return 503, "The store is away", str(error)
    return 503, "The pool cannot be read", describe(error)
