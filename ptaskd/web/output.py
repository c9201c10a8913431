"""A task's output: the part of each stream that its page shows, and the whole as a download."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse
from starlette.routing import Route

from ptaskd.client.output_window import StoredStream, Window
from ptaskd.client.session import Session
from ptaskd.errors import NoSuchTask
from ptaskd.execution.output import STREAMS
from ptaskd.model import options
from ptaskd.model.task import Output
from ptaskd.model.units import show_size
from ptaskd.report import terminal_text
from ptaskd.web.pages import dashboard_of, with_session
from ptaskd.web.query import parse_id, parse_query


class Panel(NamedTuple):
    stream: str
    window: Window
    pieces: list[terminal_text.Piece]
    note: str | None
    """Why some or all of the stream cannot be shown."""
    opens_at_start: bool


def task_id(request: Request) -> int:
    try:
        return parse_id(request.path_params["id"])
    except ValueError:
        raise no_such_task(f"{request.path_params['id']!r:.80}") from None


def no_such_task(task: object) -> NoSuchTask:
    return NoSuchTask(f"there is no task {task}; it may have been pruned")


def parse_stream(value: object) -> str:
    if value not in STREAMS:
        raise ValueError(f"{value!r:.80} is neither stdout nor stderr")
    return str(value)


def find_output(session: Session, task: int, attempt: int | None) -> Output:
    """That of the latest attempt by default. It has no token if the task has never started."""
    if (output := next(session.store.queries.outputs([task], attempt), None)) is None:
        raise no_such_task(task)
    if attempt and not output.token:
        raise NoSuchTask(f"task {task} has no attempt {attempt}")
    return output


def read_panels(session: Session, output: Output, host: str, query: Mapping[str, Any]) -> list[Panel]:
    """The end of each stream, or for the one that `query` names, the part at its `start` or its `end`."""
    panels = []
    for name in STREAMS:
        place = query if query.get("stream", "stdout") == name else {}
        stream = StoredStream(session.paths, output, name)
        window = stream.window(place.get("start"), place.get("end"), is_growing=not output.attempt_ended)
        note = _explain_absence(session, output, host, stream, window.size)
        panels.append(Panel(name, window, terminal_text.render(window.data), note, "start" in place))
    return panels


def _explain_absence(session: Session, output: Output, host: str, stream: StoredStream, size: int) -> str | None:
    is_local = not session.store.is_shared or (host == session.settings.host and session.slots.in_use())
    if not (stream.exists or output.attempt_ended or is_local):
        return f"It runs on the host {host}. Its output appears here once the attempt has ended."
    if not stream.exists and output.attempt_ended and not output.interrupted:
        return "The file with this output is gone."
    if not stream.is_in_files and 0 < session.store.excerpt < size:
        half = show_size(session.store.excerpt / 2)
        return f"This is only the first and the last {half}. The whole output is on the host {host}."
    return None


@with_session
def download(request: Request, session: Session) -> Response:
    """The bytes are read after the session has ended, so a slow download holds no connection to the store."""
    task, name = task_id(request), request.url.path.rpartition("/")[2].removesuffix(".txt")
    output = find_output(session, task, parse_query(request, {"attempt": options.whole(1)}).get("attempt"))
    if not output.token:
        raise NoSuchTask(f"task {task} has not started, so it has no output")
    return StreamingResponse(
        StoredStream(dashboard_of(request).paths, output, name).blocks(),
        headers={"Content-Disposition": f'attachment; filename="task-{task}-attempt-{output.attempt}-{name}.txt"'},
        media_type="text/plain",
    )


routes = [Route(f"/tasks/{{id}}/{name}.txt", download) for name in STREAMS]
