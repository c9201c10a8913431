"""Reading what tasks have printed, from the store or from files, and following it as it comes."""

import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from io import BytesIO

from ptaskd.client.session import Session
from ptaskd.client.wait import Waiter
from ptaskd.errors import NoSuchTask, StoreAway
from ptaskd.execution.output import STREAMS, Reader
from ptaskd.model.task import Output

Chunk = tuple[str, bytes]
"""The name of a stream, `stdout` or `stderr`, and some of its bytes. No bytes mean that an attempt's stream ends."""

_REST_AFTER_SEARCH = 4
"""Looking for the tasks that have started takes at most one part of the time for this many parts of rest."""


def read_output(
    session: Session,
    ids: Sequence[int],
    attempt: int | None = None,
    tail: int | None = None,
    waiter: Waiter | None = None,
) -> Iterator[Chunk]:
    """The output of each task in order. With a `waiter` that tracks them, each is read until it has ended."""
    for _, chunks in read_each(session, ids, attempt, tail, waiter):
        yield from ((stream, data) for stream, data in chunks if data)


def read_each(
    session: Session, ids: Sequence[int], attempt: int | None, tail: int | None, waiter: Waiter | None = None
) -> Iterator[tuple[int, Iterable[Chunk]]]:
    """As `read_output`, but task by task, and with the ends of streams. A task that printed nothing is there too."""
    for output in session.store.queries.outputs(ids, attempt):
        if waiter and output.task_open:
            yield output.task, _follow(waiter, _Follower(session, output.task, output.attempt, attempt, tail))
        elif output.token:
            yield output.task, _AttemptOutput(session, output, tail).read(output)
        elif attempt is not None and len(ids) == 1:
            raise NoSuchTask(f"task {output.task} has no attempt {attempt}; 'ptaskd show {output.task}' lists them")
        else:
            yield output.task, ()


def follow_all(
    session: Session, ids: Sequence[int], attempt: int | None, tail: int | None, waiter: Waiter
) -> Iterator[tuple[int, Chunk]]:
    """The output of all tasks as it comes, each chunk with its task, until all have ended."""
    queries = session.store.queries
    waiting = queries.never_started(ids)
    followers = {
        output.task: _Follower(session, output.task, output.attempt, attempt, tail)
        for output in queries.outputs(sorted(set(ids).difference(waiting)), attempt)
    }
    search_at, up = 0.0, True
    while True:
        with suppress(StoreAway):
            began = time.monotonic()
            if waiting and (began >= search_at or not up):
                still_waiting = queries.never_started(waiting)
                for task in sorted(set(waiting).difference(still_waiting)):
                    followers[task] = _Follower(session, task, 1, attempt, tail)
                waiting, search_at = still_waiting, began + (1 + _REST_AFTER_SEARCH) * (time.monotonic() - began)
            for task, follower in list(followers.items()):
                yield from ((task, chunk) for chunk in follower.read())
                if follower.has_ended:
                    del followers[task]
            if not (waiting or followers):
                return
            if not up:
                raise waiter.not_running(len(waiting) + len(followers))
        up = waiter.sleep(0, 1)
        waiter.refresh()


def _follow(waiter: Waiter, follower: "_Follower") -> Iterator[Chunk]:
    up = True
    while True:
        with suppress(StoreAway):
            yield from follower.read()
            if follower.has_ended:
                return
            if not up:
                raise waiter.not_running(1)
        up = waiter.sleep(0, 1)
        waiter.refresh()


class _Follower:
    """Follows the `latest` attempt of a task, or the first if none has begun, and each later one; or `only` one."""

    def __init__(self, session: Session, task: int, latest: int, only: int | None, tail: int | None) -> None:
        self._session = session
        self._task = task
        self._number = only or max(latest, 1)
        self._goes_on = only is None
        self._tail = tail
        self._current: _AttemptOutput | None = None
        self.has_ended = False

    def read(self) -> Iterator[Chunk]:
        """What has come since the last call."""
        while output := next(self._session.store.queries.outputs([self._task], self._number), None):
            if output.token:
                if self._current is None or self._current.token != output.token:  # a claim may be given back
                    self._current = _AttemptOutput(self._session, output, self._tail)
                yield from self._current.read(output)
            if not (output.attempt_ended and self._goes_on):
                self.has_ended = output.attempt_ended or not output.task_open
                return
            self._number, self._current, self._tail = self._number + 1, None, None
        self.has_ended = True


class _AttemptOutput:
    """The two streams of one attempt. Files have all that was kept; the store may have only an excerpt."""

    def __init__(self, session: Session, output: Output, tail: int | None) -> None:
        self.token = output.token
        self._store = session.store
        self._tail = tail
        self._has_read = False
        directory = session.paths.attempt_output(output.task, output.token or "")
        self._readers = [Reader(directory, stream) for stream in STREAMS]

    def read(self, output: Output) -> Iterator[Chunk]:
        """What has come since the last call. Only the first call keeps to the tail."""
        stored = (output.stdout, output.stderr)
        pending = [reader.small() if each is None else None for reader, each in zip(self._readers, stored, strict=True)]
        if not (self._has_read or output.attempt_ended):
            output = self._look_again(output)
        tail, self._has_read = None if self._has_read else self._tail, True
        for stream, reader, small, inline in zip(
            STREAMS, self._readers, pending, (output.stdout, output.stderr), strict=True
        ):
            whole = small if inline is None else inline
            if whole is None and output.attempt_ended and not output.interrupted and not reader.segments():
                yield "stderr", f"[ptaskd: the file with the {stream} of task {output.task} is gone]\n".encode()
            elif whole is None or (self._store.excerpt and reader.segments()):
                if tail is not None:
                    reader.skip_to_last_lines(tail)
                yield from ((stream, block) for block in reader.read())
            else:
                if tail is not None:
                    lines = BytesIO(whole).readlines()
                    reader.position = sum(map(len, lines[: max(0, len(lines) - tail)]))
                yield from ((stream, block) for block in reader.read_from(whole))
            if output.attempt_ended:
                yield stream, b""

    def _look_again(self, output: Output) -> Output:
        """The attempt may have been recorded since `output` was read, and its pending files removed."""
        newer = next(self._store.queries.outputs([output.task], output.attempt), output)
        return newer if newer.token == output.token else output
