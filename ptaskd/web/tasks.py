"""The list of tasks, filtered and paged."""

from typing import Any

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ptaskd.client.session import Session
from ptaskd.client.task_pages import read_page
from ptaskd.model.task import OPEN, UNSUCCESSFUL, Reason, State
from ptaskd.store.task_pages import TaskFilter
from ptaskd.web import output, task
from ptaskd.web.pages import render, with_session
from ptaskd.web.task_filter import as_query, parse_filter, parse_position, show_position

PAGE_SIZE = 50
_KNOWN_TO_ACTIONS = {"state", "queue", "name", "reason"}


@with_session
def list_tasks(request: Request, session: Session) -> Response:
    wanted, place = parse_filter(request, session, {"after": parse_position, "before": parse_position})
    page = read_page(session, wanted, PAGE_SIZE, **place)
    queues = session.store.stats.queues()
    chosen = [each for each in queues if wanted.queue in (None, each.name)]
    counts = {state.value: sum(each.counts[state] for each in chosen) for state in State}
    query = as_query(wanted)
    has_counts = query.keys() <= {"state", "queue"}
    total = counts[wanted.state] if wanted.state else sum(counts.values())
    if has_counts and not place and len(page.tasks) >= total:
        page = page._replace(next=None, gave_up=False)
    context = {
        "wanted": wanted,
        "query": query,
        "page": page,
        "is_first_page": not place,
        "previous": show_position(page.previous),
        "next": show_position(page.next),
        "further": {"before": show_position(page.previous)}
        if "before" in place
        else {"after": show_position(page.next)},
        "tabs": [(state, _with_state(wanted, state)) for state in (None, *State)],
        "counts": {"all": sum(counts.values()), **counts} if has_counts else {},
        "queues": sorted({*session.settings.queues, *(each.name for each in queues)}),
        "hosts": sorted({*(host.name for host in session.store.hosts.all()), *filter(None, [wanted.host])}),
        "reasons": list(Reason),
        **_bulk_actions(wanted),
    }
    return render(request, "tasks.html", context)


def _with_state(wanted: TaskFilter, state: State | None) -> dict[str, Any]:
    """Only a failed task has a cause."""
    if state is not State.FAILED:
        wanted = wanted._replace(reason=None, exit_code=None, signal=None)
    return as_query(wanted._replace(state=state))


def _bulk_actions(wanted: TaskFilter) -> dict[str, Any]:
    """The selections for "cancel all" and "retry all". There is none that would reach beyond the list."""
    query, state = as_query(wanted), wanted.implied_state
    if not query or query.keys() - _KNOWN_TO_ACTIONS:
        return {"to_cancel": None, "to_retry": None}
    return {
        "to_cancel": query if state in (None, *OPEN) else None,
        "to_retry": query | {"state": state or State.FAILED} if state in (None, *UNSUCCESSFUL) else None,
    }


routes = [Route("/tasks", list_tasks), *task.routes, *output.routes]
