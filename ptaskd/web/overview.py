"""The front page: health, throughput, queues, hosts, resources, schedules, and why tasks failed."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ptaskd.client.schedules import read_schedules
from ptaskd.client.session import Session
from ptaskd.client.task_pages import read_excerpts
from ptaskd.errors import UsageError
from ptaskd.model.history import Throughput, Window
from ptaskd.model.status import Host, Status
from ptaskd.model.task import State, failure_cause
from ptaskd.report import schedules
from ptaskd.report.progress import show_rate
from ptaskd.store import Transaction, history
from ptaskd.web import windows
from ptaskd.web.pages import render, with_session

_RANGES = ("5m", "1h", "6h", "24h", "7d", "30d")
_HOUR = 3600.0
_MOST_BARS = 72
_SHORTEST_CHART = 60.0
_FAILURES_READ = 10_000
_MOST_CAUSES = 10


class Series(NamedTuple):
    """One band of the chart. `top` is the count that its full height stands for."""

    state: State
    counts: list[int]
    top: int


def overview(request: Request, session: Session) -> Response:
    with session.store.snapshot() as transaction:
        counts, queues = session.store.stats.counts(), session.store.stats.queues()
        chart = _chart(request, transaction)
        causes = history.causes(transaction, _FAILURES_READ)
        examples = read_excerpts(session, (cause.latest_task for cause in causes[:_MOST_CAUSES]))
    status = session.status()
    hosts = (status.hosts or []) if session.store.is_shared else [_only_host(session, status)]
    context: dict[str, Any] = {
        "status": status,
        "counts": counts,
        "chart": chart,
        "queues": queues,
        "hosts": hosts,
        "has_own_pool": any(host.name == session.settings.host for host in hosts),
        "own_host": session.settings.host if session.store.is_shared else None,
        "causes": causes[:_MOST_CAUSES],
        "other_causes": causes[_MOST_CAUSES:],
        "failures_read": sum(cause.tasks for cause in causes),
        "examples": examples,
        "failure_cause": failure_cause,
        "show_rate": show_rate,
        "schedule_words": schedules,
        "windows": windows,
    }
    try:
        context |= {"schedules": read_schedules(session), "schedules_problem": None}
    except UsageError as error:
        context |= {"schedules": [], "schedules_problem": str(error)}
    return render(request, "overview.html", context)


def _only_host(session: Session, status: Status) -> Host:
    busy = sum(1 for worker in status.workers if worker.task)
    return Host(session.settings.host, status.running, len(status.workers), busy)


def _chart(request: Request, transaction: Transaction) -> dict[str, Any]:
    window, chosen = _window(request, transaction)
    edges = windows.round_times(window, _MOST_BARS, shortest=1)
    bars = history.throughput(transaction, edges)
    whole = Window(edges[0], edges[-1])
    return {
        "ranges": _RANGES,
        "chosen": chosen,
        "window": whole,
        "step": edges[1] - edges[0],
        "ticks": windows.ticks(whole),
        "bars": bars,
        "series": _series(bars),
    }


def _window(request: Request, transaction: Transaction) -> tuple[Window, str | None]:
    """The window and the name of its range. By default the last hour, unless the work would not fill it."""
    query, now = windows.read_query(request), transaction.now
    if query.get("range") != "all" and (window := windows.parse_window(query, now)):
        return window, None if query.get("until") else query.get("range")
    work = history.latest_work(transaction, windows.LONGEST)
    if work and (query.get("range") or not work.start < now - _HOUR < work.end):
        return Window(min(work.start, work.end - _SHORTEST_CHART), work.end), "all"
    return Window(now - _HOUR, now), query.get("range") or "1h"


def _series(bars: Sequence[Throughput]) -> list[Series]:
    found = {State.SUCCEEDED: [bar.succeeded for bar in bars], State.FAILED: [bar.failed for bar in bars]}
    return [Series(state, counts, _round_up(max(counts))) for state, counts in found.items()]


def _round_up(count: int) -> int:
    """The next number whose half is round too."""
    unit: int = 10 ** (len(str(count)) - 1)
    return next(factor * unit for factor in (2, 4, 6, 8, 10) if factor * unit >= count)


routes = [Route("/", with_session(overview))]
