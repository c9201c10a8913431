"""Printing the tasks' output: each task's in one piece when it has ended, or whole lines as they come."""

from collections.abc import Iterator, Sequence

from ptaskd.batch.backpressure import Pacer
from ptaskd.batch.console import Console
from ptaskd.batch.record import Record
from ptaskd.execution import output
from ptaskd.execution.output import STREAMS, Reader
from ptaskd.model.task import Output, Reason, Task
from ptaskd.report import junit
from ptaskd.store import Store

LONGEST_LINE = 16 << 20
"""With `--stream`, a longer line is printed in parts."""

_WORTH_FORGETTING = 256


class Printer:
    """Prints the last attempt of each task as that task ends. A temporary record then forgets the output."""

    timeout: float | None = None
    """How often it wants to `follow` running tasks."""

    def __init__(self, record: Record, store: Store, console: Console) -> None:
        self._record = record
        self._store = store
        self._console = console
        self.lost = False
        """Some output found no room on disk, or was deleted."""

    def begin_round(self) -> None:
        """The store is about to be read for what there is to print."""

    def follow(self, running: Sequence[Task]) -> None:
        pass

    def show(self, ended: Sequence[Task]) -> None:
        self._print([task.id for task in ended])

    def close(self) -> None:
        pass

    def excerpts(self, task: Task, limit: int) -> list[bytes]:
        """Each stream, without its middle if it is longer than `limit`."""
        [found] = self._store.queries.outputs([task.id])
        return [reader.excerpt(limit) if inline is None else inline for _, reader, inline in self._streams(found)]

    def _print(self, ids: Sequence[int]) -> None:
        spent = []
        for found in self._store.queries.outputs(ids):
            if not found.token or found.stdout == found.stderr == b"":
                continue
            for stream, reader, inline in self._streams(found):
                for block in self._blocks(found, reader, inline):
                    self._console.write(stream, block)
            if found.stdout is None or found.stderr is None or len(found.stdout + found.stderr) > _WORTH_FORGETTING:
                spent.append(found.task)
        self._forget(spent)

    def _streams(self, found: Output) -> list[tuple[str, Reader, bytes | None]]:
        directory = output.directory_of(self._record.paths, found.task, found.token or "")
        pairs = zip(STREAMS, (found.stdout, found.stderr), strict=True)
        return [(stream, Reader(directory, stream), inline) for stream, inline in pairs]

    def _blocks(self, found: Output, reader: Reader, inline: bytes | None) -> Iterator[bytes]:
        if inline is not None:
            yield inline
            return
        expected = reader.position
        for block in reader.read():
            expected += len(block)
            yield block
        self.lost |= reader.position != expected
        if found.attempt_ended and not reader.segments():
            self.lost |= self._ran_to_its_end(found)

    def _ran_to_its_end(self, found: Output) -> bool:
        """Such an attempt has its output in the store or in files. One whose worker died may have neither."""
        [task] = self._store.queries.tasks([found.task])
        attempts = self._store.queries.attempts(task)
        return any(each.number == found.attempt and each.reason is not Reason.INTERRUPTED for each in attempts)

    def _forget(self, ids: Sequence[int]) -> None:
        if self._record.temporary:
            output.delete(self._record.paths, ids)
            self._store.pruning.forget_output(ids)


class InOrder(Printer):
    """Holds a task's output back, at one byte a task, until all before it are printed."""

    def __init__(self, record: Record, store: Store, console: Console) -> None:
        super().__init__(record, store, console)
        self._next = store.queries.last_id() + 1
        self._ended = bytearray()

    def show(self, ended: Sequence[Task]) -> None:
        for place in (task.id - self._next for task in ended if task.id >= self._next):
            self._ended += bytes(max(0, place + 1 - len(self._ended)))
            self._ended[place] = 1
        count = self._ended.find(0)
        self._release(len(self._ended) if count < 0 else count)

    def close(self) -> None:
        """A batch that is cut short still prints what has ended, since `--resume` would not run it again."""
        self._release(len(self._ended))

    def _release(self, count: int) -> None:
        for start in range(0, count, 1000):
            self._print([self._next + place for place in range(start, min(count, start + 1000)) if self._ended[place]])
        del self._ended[:count]
        self._next += count


class Streaming(Printer):
    """Prints every attempt, while it runs."""

    timeout = 0.05

    def __init__(self, record: Record, store: Store, console: Console, pacer: Pacer) -> None:
        super().__init__(record, store, console)
        self._pacer = pacer
        self._printed: dict[int, int] = {}
        """By open task, how many of its attempts are wholly printed."""
        self._partial: dict[tuple[int, str], tuple[Reader, bytearray]] = {}

    def begin_round(self) -> None:
        self._pacer.begin_round()

    def follow(self, running: Sequence[Task]) -> None:
        for task in running:
            for number in range(self._printed.get(task.id, 0) + 1, task.attempts + 1):
                [found] = self._store.queries.outputs([task.id], number)
                for stream, reader, inline in self._streams(found):
                    if found.attempt_ended or inline is None:
                        self._print_lines(found, stream, reader, inline)
                if found.attempt_ended:
                    self._printed[task.id] = number

    def show(self, ended: Sequence[Task]) -> None:
        self.follow(ended)
        self._forget(sorted(task.id for task in ended if self._printed.pop(task.id, 0)))

    def close(self) -> None:
        self.follow(list(self._store.queries.tasks(sorted({task for task, _ in self._partial}))))

    def _print_lines(self, found: Output, stream: str, fresh: Reader, inline: bytes | None) -> None:
        reader, line = self._partial.pop((found.task, stream), (fresh, bytearray()))
        for block in self._blocks(found, reader, inline):
            line += block
            if b"\n" in block or b"\r" in block or len(line) > LONGEST_LINE:
                end = max(line.rfind(b"\n"), line.rfind(b"\r")) + 1 or len(line)
                self._console.write(stream, bytes(line[:end]), author=found.token)
                del line[:end]
        if self._record.temporary and inline is None:
            reader.free(spared=junit.MOST_OUTPUT // 2)
        if found.attempt_ended:
            self._console.write(stream, bytes(line), author=found.token)
            self._console.forget(stream, author=found.token)
        else:
            self._partial[found.task, stream] = reader, line
