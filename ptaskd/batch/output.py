"""Printing the tasks' output: each task's in one piece when it has ended, or whole lines as they come."""

from collections.abc import Iterator, Sequence

from ptaskd.batch.backpressure import Pacer
from ptaskd.batch.console import Console
from ptaskd.batch.record import Record
from ptaskd.execution import output
from ptaskd.execution.output import STREAMS, Reader
from ptaskd.model.task import Output, Reason, Task
from ptaskd.report import junit
from ptaskd.report.tags import tag_of
from ptaskd.store import Store

LONGEST_LINE = 16 << 20
"""With `--stream`, a longer line is printed in parts."""

_MOST_BYTES_KEPT = 256
"""Output up to this size stays in a temporary store after it is printed, since deleting it would gain too little."""

_TASKS_PER_QUERY = 1000


class Printer:
    """Prints the last attempt of each task as that task ends. A temporary record then deletes the output."""

    interval: float | None = None
    """How often `print_running` must be called. None means that it prints nothing."""

    def __init__(self, record: Record, store: Store, console: Console, tagging: bool) -> None:
        self._record = record
        self._store = store
        self._console = console
        self._tagging = tagging
        self.lost_output = False
        """Whether some output was deleted, or could not be written for lack of room."""

    def begin_round(self) -> None:
        """Called just before the store is read for what there is to print."""

    def print_running(self, running: Sequence[Task]) -> None:
        pass

    def print_ended(self, ended: Sequence[Task]) -> None:
        self._print([task.id for task in ended])

    def close(self) -> None:
        pass

    def excerpts(self, task: Task, limit: int) -> list[bytes]:
        """Each stream, without its middle if it is longer than `limit`."""
        [stored] = self._store.queries.outputs([task.id])
        return [reader.excerpt(limit) if inline is None else inline for _, reader, inline in self._open_streams(stored)]

    def _print(self, ids: Sequence[int]) -> None:
        printed = []
        tags = {task.id: tag_of(task) for task in self._store.queries.tasks(ids)} if self._tagging else {}
        for stored in self._store.queries.outputs(ids):
            if not stored.token or stored.stdout == stored.stderr == b"":
                continue
            for stream, reader, inline in self._open_streams(stored):
                blocks = self._read_blocks(stored, reader, inline)
                if self._tagging:
                    for block in blocks:
                        self._console.write(stream, block, stored.token, tags[stored.task])
                    self._console.end_output(stream, stored.token, end_line=True)
                else:
                    for block in blocks:
                        self._console.write(stream, block)
            if stored.stdout is None or stored.stderr is None or len(stored.stdout + stored.stderr) > _MOST_BYTES_KEPT:
                printed.append(stored.task)
        self._delete_output(printed)

    def _open_streams(self, stored: Output) -> list[tuple[str, Reader, bytes | None]]:
        directory = self._record.paths.attempt_output(stored.task, stored.token or "")
        pairs = zip(STREAMS, (stored.stdout, stored.stderr), strict=True)
        return [(stream, Reader(directory, stream), inline) for stream, inline in pairs]

    def _read_blocks(self, stored: Output, reader: Reader, inline: bytes | None) -> Iterator[bytes]:
        if inline is not None:
            yield from reader.read_from(inline)
            return
        expected = reader.position
        for block in reader.read():
            expected += len(block)
            yield block
        self.lost_output |= reader.position != expected
        if stored.attempt_ended and not reader.has_files():
            self.lost_output |= self._ran_to_its_end(stored)

    def _ran_to_its_end(self, stored: Output) -> bool:
        """An attempt that ran to its end has output in the store or in files. An interrupted one may have neither."""
        [task] = self._store.queries.tasks([stored.task])
        attempts = self._store.queries.attempts(task)
        return any(each.number == stored.attempt and each.reason is not Reason.INTERRUPTED for each in attempts)

    def _delete_output(self, ids: Sequence[int]) -> None:
        if self._record.temporary:
            output.delete(self._record.paths, ids)
            self._store.pruning.forget_output(ids)


class OrderedPrinter(Printer):
    """`--keep-order`: holds a task's output back until that of all earlier tasks has been printed."""

    def __init__(self, record: Record, store: Store, console: Console, tagging: bool) -> None:
        super().__init__(record, store, console, tagging)
        self._next_id = store.queries.last_id() + 1
        self._ended = bytearray()
        """One byte for each task from `_next_id` on, which is 1 if the task has ended."""

    def print_ended(self, ended: Sequence[Task]) -> None:
        for offset in (task.id - self._next_id for task in ended if task.id >= self._next_id):
            self._ended += bytes(max(0, offset + 1 - len(self._ended)))
            self._ended[offset] = 1
        count = self._ended.find(0)
        self._print_next(len(self._ended) if count < 0 else count)

    def close(self) -> None:
        """A batch that is cut short still prints what has ended, since `--resume` would not run it again."""
        self._print_next(len(self._ended))

    def _print_next(self, count: int) -> None:
        for start in range(0, count, _TASKS_PER_QUERY):
            offsets = range(start, min(count, start + _TASKS_PER_QUERY))
            self._print([self._next_id + offset for offset in offsets if self._ended[offset]])
        del self._ended[:count]
        self._next_id += count


class StreamingPrinter(Printer):
    """`--stream`: prints the whole lines of every attempt while it runs."""

    interval = 0.05

    def __init__(self, record: Record, store: Store, console: Console, tagging: bool, pacer: Pacer) -> None:
        super().__init__(record, store, console, tagging)
        self._pacer = pacer
        self._attempts_printed: dict[int, int] = {}
        """For each open task, how many of its attempts have been printed in full."""
        self._partial: dict[tuple[int, str], tuple[Reader, bytearray]] = {}
        """For each task and stream that is being followed, its reader and its unfinished line."""

    def begin_round(self) -> None:
        self._pacer.begin_round()

    def print_running(self, running: Sequence[Task]) -> None:
        for task in running:
            tag = tag_of(task) if self._tagging else b""
            for number in range(self._attempts_printed.get(task.id, 0) + 1, task.attempts + 1):
                [stored] = self._store.queries.outputs([task.id], number)
                for stream, reader, inline in self._open_streams(stored):
                    if stored.attempt_ended or inline is None:
                        self._print_lines(stored, stream, reader, inline, tag)
                if stored.attempt_ended:
                    self._attempts_printed[task.id] = number

    def print_ended(self, ended: Sequence[Task]) -> None:
        self.print_running(ended)
        self._delete_output(sorted(task.id for task in ended if self._attempts_printed.pop(task.id, 0)))

    def close(self) -> None:
        self.print_running(list(self._store.queries.tasks(sorted({task for task, _ in self._partial}))))

    def _print_lines(self, stored: Output, stream: str, new_reader: Reader, inline: bytes | None, tag: bytes) -> None:
        reader, line = self._partial.pop((stored.task, stream), (new_reader, bytearray()))
        for block in self._read_blocks(stored, reader, inline):
            line += block
            if b"\n" in block or b"\r" in block or len(line) > LONGEST_LINE:
                end = max(line.rfind(b"\n"), line.rfind(b"\r")) + 1 or len(line)
                self._console.write(stream, bytes(line[:end]), stored.token, tag)
                del line[:end]
        if self._record.temporary and inline is None:
            reader.free(spared=junit.MOST_OUTPUT // 2)
        if stored.attempt_ended:
            self._console.write(stream, bytes(line), stored.token, tag)
            self._console.end_output(stream, stored.token, end_line=self._tagging)
        else:
            self._partial[stored.task, stream] = reader, line
