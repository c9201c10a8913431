"""The timeline: a row for each worker, with its attempts as bars and its idle time as gaps."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ptaskd.client.session import Session
from ptaskd.client.task_pages import read_excerpts
from ptaskd.model.history import Span, Window
from ptaskd.model.task import State
from ptaskd.store import Transaction, history
from ptaskd.store.timeline import activity
from ptaskd.web import windows
from ptaskd.web.pages import render, with_session

_RANGES = ("1m", "15m", "1h", "6h", "24h", "7d")
_LATEST_WORK = 3600.0
_BARS_ON_PAGE = 2400
_FEWEST_COLUMNS, _MOST_COLUMNS = 8, 240
_UNSEEN_GAP = 1 / 1000
"""The share of the window that is too narrow to see."""
_SOLID = 0.6
"""The share of its time that a span must be busy to be drawn in full colour."""
_LABELLED = 1 / 12
"""The share of the window that a bar must take to have its task written on it."""
_THIN = 1 / 150
"""The share of the window below which a bar on a phone is hardly wider than its outline."""
_MOST_LABELS = 300
"""For how many of the widest bars the task is read, to name it."""
_MOST_LONGEST = 5
_LAYERS = (State.SUCCEEDED, State.FAILED, State.RUNNING)
"""The order of drawing. Among many short attempts, the failed ones must lie on top."""


class Row(NamedTuple):
    """`busy` is the share of the drawn time in which the worker ran attempts."""

    worker: int
    spans: list[Span]
    busy: float


def timeline(request: Request, session: Session) -> Response:
    query = windows.read_query(request)
    with session.store.snapshot() as transaction:
        now = transaction.now
        chosen = windows.parse_window(query, now)
        window = chosen or _latest_work(transaction)
        workers = _present_workers(session)
        columns = _BARS_ON_PAGE // max(len(workers), session.settings.workers or 1)
        found = activity(transaction, window, min(max(columns, _FEWEST_COLUMNS), _MOST_COLUMNS))
        if found.unread_before and not chosen:
            window = window._replace(start=found.unread_before)
        single = [span for span in found.spans if span.attempts == 1]
        widest = heapq.nlargest(_MOST_LABELS, single, key=lambda span: span.busy)
        longest = [span for span in widest[:_MOST_LONGEST] if span.busy >= found.joined_below]
        tasks = read_excerpts(session, (span.task for span in widest))
    drawn = Window(found.unread_before or window.start, min(window.end, now))
    context = {
        "window": window,
        "is_live": not query.get("until") or window.end > now,
        "ranges": _RANGES,
        "moves": _moves(window),
        "ticks": windows.ticks(window),
        "activity": found,
        "attempts": sum(span.attempts for span in found.spans),
        "hosts": _rows(found.spans, workers, drawn, window.seconds * _UNSEEN_GAP),
        "longest": longest,
        "tasks": tasks,
        "zoom": _zoom,
        "solid": _SOLID,
        "labelled": _LABELLED * window.seconds,
        "thin": _THIN * window.seconds,
        "windows": windows,
    }
    return render(request, "timeline.html", context)


def _latest_work(transaction: Transaction) -> Window:
    """It has a small margin, so that the first and the last attempt lie inside."""
    work = history.latest_work(transaction, _LATEST_WORK) or Window(transaction.now - _LATEST_WORK, transaction.now)
    margin = max(work.seconds / 200, windows.SHORTEST)
    return Window(work.start - margin, work.end + margin)


def _present_workers(session: Session) -> list[tuple[str, int]]:
    """The host and the number of each worker that lives now. One that did nothing still gets a row."""
    if hosts := session.store.hosts.all():
        return [(host.name, worker) for host in hosts if host.alive for worker in range(1, host.workers + 1)]
    return [(session.settings.host, worker) for worker in session.slots.workers()]


def _moves(window: Window) -> dict[str, Window]:
    start, end = window
    half = window.seconds / 2
    return {
        "← Earlier": Window(start - half, end - half),
        "Later →": Window(start + half, end + half),
        "Zoom in": Window(start + half / 2, end - half / 2),
        "Zoom out": Window(start - half, end + half),
    }


def _zoom(span: Span, window: Window) -> Window:
    """A closer look at a span: all of it, or its end if it takes up much of the window."""
    end = min(span.end, window.end)
    return Window(max(span.start, end - window.seconds / 4), end)


def _rows(spans: Sequence[Span], workers: Iterable[tuple[str, int]], drawn: Window, gap: float) -> dict[str, list[Row]]:
    by_worker: dict[tuple[str, int], list[Span]] = defaultdict(list, {worker: [] for worker in workers})
    for span in sorted(spans, key=lambda span: span.start):
        by_worker[span.host, span.worker].append(span)
    hosts = defaultdict(list)
    for (host, worker), own in sorted(by_worker.items()):
        busy = sum(_busy_inside(span, drawn) for span in own) / drawn.seconds if drawn.seconds > 0 else 0
        layers = [[span for span in own if span.outcome == state] for state in _LAYERS]
        hosts[host].append(Row(worker, [span for layer in layers for span in _join(layer, gap)], min(busy, 1)))
    return hosts


def _busy_inside(span: Span, window: Window) -> float:
    inside = min(span.end, window.end) - max(span.start, window.start)
    return span.busy * inside / (span.end - span.start) if inside > 0 else 0


def _join(spans: Iterable[Span], gap: float) -> list[Span]:
    """Make one span of neighbours that each stand for several attempts, and that would look like one."""
    joined: list[Span] = []
    for span in spans:
        last = joined[-1] if joined else None
        if last and _look_alike(last, span) and span.start - last.end <= gap:
            attempts, busy = last.attempts + span.attempts, last.busy + span.busy
            joined[-1] = last._replace(end=max(last.end, span.end), attempts=attempts, busy=busy)
        else:
            joined.append(span)
    return joined


def _look_alike(*spans: Span) -> bool:
    return all(span.attempts > 1 for span in spans) and len({span.share >= _SOLID for span in spans}) == 1


routes = [Route("/timeline", with_session(timeline))]
