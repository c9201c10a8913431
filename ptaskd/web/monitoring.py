"""/metrics and /healthz. They need no token, so they hold no task's text, and no path or address."""

from anyio import to_thread
from starlette.requests import Request
from starlette.responses import JSONResponse, PlainTextResponse, Response
from starlette.routing import Route

from ptaskd.client.health import read_health
from ptaskd.client.metrics import read_metrics
from ptaskd.errors import PtaskdError
from ptaskd.web.pages import dashboard_of

_PROMETHEUS_TEXT = "text/plain; version=0.0.4"


async def metrics(request: Request) -> Response:
    dashboard = dashboard_of(request)
    try:
        lines = await to_thread.run_sync(read_metrics, dashboard.paths, {}, limiter=dashboard.probes)
    except (PtaskdError, OSError):
        return PlainTextResponse("the pool cannot be read; 'ptaskd health' says why\n", 503)
    return Response("".join(f"{line}\n" for line in lines), media_type=_PROMETHEUS_TEXT)


async def healthz(request: Request) -> Response:
    dashboard = dashboard_of(request)
    health = await to_thread.run_sync(read_health, dashboard.paths, limiter=dashboard.probes)
    problems = [{"check": problem.check} for problem in health.problems]
    return JSONResponse({"ok": health.ok, "state": health.state, "problems": problems}, 200 if health.ok else 503)


routes = [Route("/metrics", metrics), Route("/healthz", healthz)]
