"""ptaskd logs"""

import json
import os
import sys
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import click

from ptaskd.cli.help import Command
from ptaskd.cli.options import (
    json_option,
    pop_selection,
    selection_options,
)
from ptaskd.cli.output import say
from ptaskd.cli.pool import open_session, pool_paths
from ptaskd.client.logs import Chunk, read_each, read_output
from ptaskd.client.session import Session
from ptaskd.client.tagged_logs import follow_tagged, read_tagged
from ptaskd.client.wait import Waiter
from ptaskd.errors import UsageError
from ptaskd.execution.output import STREAMS
from ptaskd.model.escaping import printable
from ptaskd.model.task import Task
from ptaskd.report import text
from ptaskd.store.waits import Waits


@click.command(cls=Command)
@selection_options
@click.option(
    "-f",
    "--follow",
    is_flag=True,
    help="Keep printing new output until the tasks have ended. With --tag, follow all of them at once.",
)
@click.option(
    "--tail",
    metavar="N",
    type=click.IntRange(0, 2**62),
    help="Print only the last N lines of each task's stdout and stderr.",
)
@click.option(
    "--attempt",
    metavar="K",
    type=click.IntRange(1, 2**31),
    help="Print the output of attempt K, where 1 is the task's first run. [default: the latest]",
)
@click.option(
    "--tag",
    is_flag=True,
    help="Begin each line with a label and a tab. The label is the task's inputs, or else its name, or else its id.",
)
@json_option
@click.option("--pool", "of_pool", is_flag=True, help="Print the pool's own log instead of the output of tasks.")
def logs(
    follow: bool, tail: int | None, attempt: int | None, tag: bool, as_json: bool, of_pool: bool, **flags: Any
) -> None:
    """Print the output of tasks.

    \b
    Examples:
      ptaskd logs 7
      ptaskd logs -f

    What a task wrote to stdout goes to stdout, and what it wrote to stderr goes to stderr. Without a selection, it
    prints the output of the pool's latest task. With --json it prints one object for each task.

    \b
    More examples:
      ptaskd logs --state failed --tail 5
      ptaskd logs -f --tag --name sweep
      ptaskd logs --pool
    """
    chosen = pop_selection(flags)
    if sum((tag, as_json, of_pool)) > 1:
        raise UsageError("--tag, --json and --pool do not go together; give one of them")
    if of_pool and (chosen or attempt):
        raise UsageError("--pool prints the pool's own log; leave out the tasks, or --pool")
    if of_pool:
        (paths := pool_paths()).check()
        _write_pool_log(paths.log, tail, follow)
        return
    with open_session() as session, Waiter(session) as waiter:
        if follow:
            session.catch_up()
        ids = session.select(chosen) if chosen else [_announce_latest(session)]
        if follow:
            waiter.track(ids, Waits(session.store).totals())
        follower = waiter if follow else None
        terminals = [stream for stream in STREAMS if getattr(sys, stream).isatty()]
        if tag and follow:
            chunks = follow_tagged(session, ids, attempt, tail, waiter, terminals)
        elif tag:
            chunks = read_tagged(session, ids, attempt, tail, terminals)
        elif as_json:
            chunks = _as_json(read_each(session, ids, attempt, tail, follower))
        elif len(ids) > 1 and sys.stdout.isatty():
            headers = {task.id: _header(task) for task in session.tasks(ids)}
            chunks = _with_headers(read_each(session, list(headers), attempt, tail, follower), headers)
        else:
            chunks = read_output(session, ids, attempt, tail, follower)
        write_output(chunks, flush=follow)


def _announce_latest(session: Session) -> int:
    task_id, _ = session.select_one(None)
    task = session.task(task_id)
    say(f"the latest task is {task.id} ({task.state}): {text.clip(text.label_of(task), 60)}")
    return task.id


def write_output(found: Iterable[Chunk], flush: bool) -> None:
    for stream, data in found:
        if stream == "stderr":
            sys.stdout.buffer.flush()
        (target := getattr(sys, stream).buffer).write(data)
        if flush or stream == "stderr":
            target.flush()


def _as_json(tasks: Iterable[tuple[int, Iterable[Chunk]]]) -> Iterator[Chunk]:
    for task, chunks in tasks:
        streams = {stream: bytearray() for stream in STREAMS}
        for stream, data in chunks:
            streams[stream] += data
        texts = {stream: data.decode(errors="replace") for stream, data in streams.items()}
        yield "stdout", f"{json.dumps({'id': task, **texts})}\n".encode()


def _header(task: Task) -> bytes:
    label = printable(f"{task.name} {task.inputs}") if task.name and task.inputs else text.label_of(task)
    title = f"==> task {task.id}: {text.clip(label, 60)} <=="
    return f"{text.paint(title, text.BOLD if text.wants_colour(sys.stdout) else None)}\n".encode()


def _with_headers(tasks: Iterable[tuple[int, Iterable[Chunk]]], headers: Mapping[int, bytes]) -> Iterator[Chunk]:
    for task, chunks in tasks:
        yield "stdout", (latest := headers[task])
        for stream, data in chunks:
            yield stream, data
            latest = data or latest
        if not latest.endswith(b"\n"):
            yield "stdout", b"\n"


def _write_pool_log(path: str, tail: int | None, follow: bool) -> None:
    lines: deque[bytes] = deque(maxlen=tail)
    with suppress(FileNotFoundError), open(f"{path}.1", "rb") as older:
        lines += older
    while follow or os.path.exists(path):
        with suppress(FileNotFoundError), open(path, "rb") as file:
            lines += file
            sys.stdout.buffer.writelines(lines)
            if not follow:
                return
            lines = deque()
            while os.path.samestat(os.fstat(file.fileno()), os.stat(path)):
                sys.stdout.buffer.flush()
                time.sleep(0.1)
                sys.stdout.buffer.write(file.read())
        time.sleep(0.1)
