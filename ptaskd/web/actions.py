"""The four changes that `--allow-changes` permits. Each answers with one sentence of plain text."""

from collections.abc import Callable, Sequence
from typing import Any

from anyio import to_thread
from starlette.datastructures import QueryParams
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response
from starlette.routing import Route

from ptaskd.client import audit
from ptaskd.client.selection import parse_selection, require_selection
from ptaskd.client.session import Session
from ptaskd.errors import UsageError
from ptaskd.model.task import Selection
from ptaskd.web.pages import dashboard_of

_Change = Callable[[Session, QueryParams], str]


def _cancel(session: Session, query: QueryParams) -> str:
    ids = session.cancel(_selection(query, "cancel"))
    return f"Cancelled {_name_tasks(ids)}." if ids else "Nothing was cancelled: no selected task is open."


def _retry(session: Session, query: QueryParams) -> str:
    ids = session.retry(_selection(query, "retry"))
    return f"Queued {_name_tasks(ids)} again." if ids else "Nothing was queued: no selected task has ended."


def _pause(session: Session, query: QueryParams) -> str:
    session.set_paused(queue := _queue(query), True)
    return f"Paused {_name_queue(queue)}. Running tasks go on."


def _resume(session: Session, query: QueryParams) -> str:
    session.set_paused(queue := _queue(query), False)
    return f"Resumed {_name_queue(queue)}."


def _selection(query: QueryParams, verb: str) -> Selection:
    _refuse_others(query, ("task", "state", "reason", "queue", "name"))
    filters: Any = {key: query.getlist(key) for key in ("state", "reason") if key in query}
    filters |= {key: query[key] for key in ("queue", "name") if key in query}
    return require_selection(parse_selection(query.getlist("task"), filters), verb)


def _queue(query: QueryParams) -> str | None:
    _refuse_others(query, ("queue",))
    return query.get("queue")


def _refuse_others(query: QueryParams, known: Sequence[str]) -> None:
    """A misspelt filter must not widen the selection."""
    if unknown := [key for key in query if key not in known]:
        raise UsageError(f"this change takes no {unknown[0]!r:.80}; it takes {', '.join(known)}")


def _name_tasks(ids: Sequence[int]) -> str:
    return f"task {ids[0]}" if len(ids) == 1 else f"{len(ids):,} tasks"


def _name_queue(queue: str | None) -> str:
    return f"the queue {queue}" if queue else "all queues"


def _route(verb: str, change: _Change) -> Route:
    async def endpoint(request: Request) -> Response:
        dashboard = dashboard_of(request)
        if not dashboard.allow_changes:
            return PlainTextResponse("This dashboard only reads; start it with 'ptaskd web --allow-changes'.", 403)

        def call() -> str:
            with audit.via("the dashboard"), Session(dashboard.paths) as session:
                return change(session, request.query_params)

        return PlainTextResponse(await to_thread.run_sync(call, limiter=dashboard.writers))

    return Route(f"/actions/{verb}", endpoint, methods=["POST"])


routes = [_route("cancel", _cancel), _route("retry", _retry), _route("pause", _pause), _route("resume", _resume)]
