"""Reading what tasks have printed, from the store or from files, and following it as it comes."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from io import BytesIO

from ptaskd.client.session import Session
from ptaskd.client.wait import Waiter
from ptaskd.errors import NoSuchTask, StoreAway
from ptaskd.execution.output import STREAMS, Reader
from ptaskd.model.task import Output

Chunk = tuple[str, bytes]
"""The name of a stream, `stdout` or `stderr`, and some of its bytes."""


def read_output(
    session: Session,
    ids: Sequence[int],
    attempt: int | None = None,
    tail: int | None = None,
    waiter: Waiter | None = None,
) -> Iterator[Chunk]:
    """The output of each task in order. With a `waiter` that tracks them, each is read until it has ended."""
    for output in session.store.queries.outputs(ids, attempt):
        if waiter and output.task_open:
            yield from _follow(session, waiter, output.task, attempt, tail)
        elif output.token:
            yield from _AttemptOutput(session, output, tail).read(output)
        elif attempt is not None and len(ids) == 1:
            raise NoSuchTask(f"task {output.task} has no attempt {attempt}; 'ptaskd show {output.task}' lists them")


def _follow(session: Session, waiter: Waiter, task: int, only: int | None, tail: int | None) -> Iterator[Chunk]:
    """Follow the current attempt, or the first if none has begun, and each later one. `only` names a single attempt."""
    number, current, up = only, None, True
    while True:
        with suppress(StoreAway):
            output = next(session.store.queries.outputs([task], number), None)
            if output is None:
                return
            if output.token:
                if current is None or current.token != output.token:  # a claim that is given back gets a new token
                    current, number = _AttemptOutput(session, output, tail), output.attempt
                yield from current.read(output)
            if output.attempt_ended and only is None:
                number, current, tail = output.attempt + 1, None, None
                continue
            if output.attempt_ended or not output.task_open:
                return
            if not up:
                raise waiter.not_running(1)
        up = waiter.sleep(0, 1)
        waiter.refresh()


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

    def _look_again(self, output: Output) -> Output:
        """The attempt may have been recorded since `output` was read, and its pending files removed."""
        newer = next(self._store.queries.outputs([output.task], output.attempt), output)
        return newer if newer.token == output.token else output
