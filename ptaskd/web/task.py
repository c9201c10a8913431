"""The page of one task: what it is, why it waits, its attempts, its relatives and its output."""

import os

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from ptaskd.client.session import Session
from ptaskd.client.task_pages import read_listed, read_page
from ptaskd.model import options
from ptaskd.model.task import MAX_ID
from ptaskd.report.details import describe_options, describe_outcome
from ptaskd.store.task_pages import MOST_COUNTED, TaskFilter, count_relatives
from ptaskd.web.output import find_output, no_such_task, parse_stream, read_panels, task_id
from ptaskd.web.pages import render, with_session
from ptaskd.web.query import parse_query

_LONGEST_COMMAND = 16 << 10
_MOST_ATTEMPTS = 20
_MOST_RELATIVES = 10
_QUERY = {
    "attempt": options.whole(1),
    "stream": parse_stream,
    "start": options.whole(0, MAX_ID),
    "end": options.whole(0, MAX_ID),
}


@with_session
def show_task(request: Request, session: Session) -> Response:
    number, query, queries = task_id(request), parse_query(request, _QUERY), session.store.queries
    with session.store.snapshot() as transaction:
        if not (found := read_listed(session, [number], _LONGEST_COMMAND)):
            raise no_such_task(number)
        [(task, waits)] = found
        output = find_output(session, number, query.get("attempt"))
        first = max(1, min(output.attempt - _MOST_ATTEMPTS // 2, task.attempts - _MOST_ATTEMPTS + 1))
        attempts = queries.attempts(task, first, _MOST_ATTEMPTS)
        parents, children = count_relatives(transaction, number)
        relatives = [
            (title, key, count, read_page(session, wanted, _MOST_RELATIVES).tasks)
            for title, key, count, wanted in (
                ("Runs after", "child", parents, TaskFilter(child=number)),
                ("Runs before", "parent", children, TaskFilter(parent=number)),
            )
            if count
        ]
        settings = describe_options(queries.options(number))
    shown = next((each for each in attempts if each.number == output.attempt), None)
    command = task.command if isinstance(task.command, str) else " ".join(task.command)
    context = {
        "task": task,
        "waits": waits,
        "command_is_cut": len(os.fsencode(command)) >= _LONGEST_COMMAND,
        "settings": settings,
        "attempts": [(each, describe_outcome(each, task.suspended)) for each in attempts],
        "shown": shown,
        "panels": read_panels(session, output, shown.host, query) if shown else [],
        "relatives": relatives,
        "most_counted": MOST_COUNTED,
    }
    return render(request, "task.html", context)


routes = [Route("/tasks/{id}", show_task)]
