"""How a handler reaches the pool, and how what it returns becomes a page."""

from collections.abc import Awaitable, Callable, Mapping
from functools import wraps
from typing import Any, NamedTuple, TypeVar

from anyio import CapacityLimiter, to_thread
from starlette.requests import Request
from starlette.responses import HTMLResponse, Response

from ptaskd.client.session import Session
from ptaskd.config.paths import Paths
from ptaskd.web.templating import TEMPLATES, link

STORE_TIMEOUT = 5.0
"""The seconds that a request waits for a PostgreSQL server."""
MAX_SESSIONS = 4
"""How many requests of one kind use the store at once. Each has a thread and a connection; the others wait."""

Endpoint = Callable[[Request], Awaitable[Response]]
_Result = TypeVar("_Result")


class Dashboard(NamedTuple):
    """What all requests share. Pages, changes and probes have threads apart, so that none holds up another kind."""

    paths: Paths
    allow_changes: bool
    readers: CapacityLimiter
    writers: CapacityLimiter
    probes: CapacityLimiter


def dashboard_of(request: Request) -> Dashboard:
    dashboard: Dashboard = request.app.state.dashboard
    return dashboard


async def read(request: Request, reader: Callable[[Session], _Result]) -> _Result:
    """Call `reader` in a thread, with a session that lasts for that call."""
    dashboard = dashboard_of(request)

    def call() -> _Result:
        with Session(dashboard.paths) as session, session.store.within(STORE_TIMEOUT):
            return reader(session)

    return await to_thread.run_sync(call, limiter=dashboard.readers)


def with_session(handler: Callable[[Request, Session], Response]) -> Endpoint:
    """Make an endpoint of a blocking function. A PtaskdError that it raises becomes an error page."""

    @wraps(handler)
    async def endpoint(request: Request) -> Response:
        return await read(request, lambda session: handler(request, session))

    return endpoint


def render(request: Request, template: str, context: Mapping[str, Any], status: int = 200) -> HTMLResponse:
    """Besides `context`, a template has `request`, `url`, `section`, `directory` and `allow_changes`."""
    dashboard, root = dashboard_of(request), request.scope.get("root_path", "")
    common = {
        "request": request,
        "url": lambda path, /, **query: url(request, path, **query),
        "section": request.scope["path"].removeprefix(root).strip("/").partition("/")[0],
        "directory": dashboard.paths.directory,
        "allow_changes": dashboard.allow_changes,
    }
    text = TEMPLATES.get_template(template).render({**common, **context})
    return HTMLResponse(text.encode(errors="backslashreplace"), status)


def url(request: Request, path: str, /, **query: object) -> str:
    """The address of `path`, below the token. Every link is made by this."""
    return link(request.scope.get("root_path", "") + path, query)
