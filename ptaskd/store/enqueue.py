"""New tasks: from a spool, whose position is committed with them, or from `submit`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.escaping import printable
from ptaskd.model.task import DEFAULT_QUEUE, Draft, Reason, State
from ptaskd.store import dependencies, environments, lanes, stored_options, submissions
from ptaskd.store.after import ParentFinder
from ptaskd.store.completion import Completion, Ended
from ptaskd.store.database import Database
from ptaskd.store.hosts import Hosts, check_needs
from ptaskd.store.reservations import Reservations
from ptaskd.store.schema import OPEN
from ptaskd.store.stored_options import KEPT_OPTIONS
from ptaskd.store.transaction import POOL, Row, Transaction, Undo

if TYPE_CHECKING:
    from ptaskd.store.payloads import Payloads

_ROWS_AT_ONCE = 2000
_HOLDER = f"SELECT id FROM tasks WHERE unique_key = ? AND {OPEN}"
_INSERT = """INSERT INTO tasks (id, state, kind, command, unmet, submitted_at,
                                queue, lane, needs, priority, name, unique_key, due_at, environment, options)
             VALUES (?, 'queued', ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)"""


class _Columns(NamedTuple):
    """What a draft's options become. Most drafts share theirs with the one before."""

    queue: str
    lane: str
    needs: str | None
    priority: int
    name: str | None
    unique_key: str | None
    due_at: float | None
    environment: int | None
    options: str


class Enqueuer:
    def __init__(
        self,
        database: Database,
        completion: Completion,
        hosts: Hosts,
        reservations: Reservations,
        payloads: "Callable[[], Payloads]",
    ) -> None:
        self._payloads = payloads
        self._database = database
        self._reservations = reservations
        self._completion = completion
        self._hosts = hosts

    def position(self, stream: str) -> int:
        """How many bytes of a spool's stream have become tasks."""
        with self._database.read() as transaction:
            return int(transaction.value("SELECT position FROM cursors WHERE stream = ?", stream) or 0)

    def ingest(self, stream: str, position: int, drafts: Iterable[Draft]) -> None:
        """Add the lines of a stream up to `position`. A draft that cannot be a task becomes a rejected one."""
        drafts = list(drafts)
        new_tasks = _NewTasks(self._completion, self._hosts, drafts, None, None)
        with self._database.write() as transaction:
            new_tasks.read(transaction)
            for draft in drafts:
                try:
                    new_tasks.add(transaction, draft)
                except UsageError as error:
                    queue = draft.options.get("queue", DEFAULT_QUEUE)
                    kept = {key: draft.options[key] for key in ("name", *KEPT_OPTIONS) if key in draft.options}
                    new_tasks.add(transaction, draft._replace(options=kept | {"queue": queue}, rejection=str(error)))
            new_tasks.finish(transaction)
            transaction.run(
                """INSERT INTO cursors (stream, position) VALUES (?, ?)
                   ON CONFLICT (stream) DO UPDATE SET position = excluded.position""",
                stream,
                position,
            )

    def submit(
        self, drafts: Iterable[Draft], environment: bytes | None = None, durable: bool = True, as_last: bool = False
    ) -> list[int]:
        """Add all of `drafts` or none, and return their ids. `environment` never leaves this host.

        With `as_last` they become what this user means by `last`, unless they are the calls of an executor.
        """
        drafts = list(drafts)
        if drafts and "function" in drafts[0].options:  # an executor submits nothing but calls
            return self._payloads().submit(drafts, lambda: self._add(drafts, environment, durable), durable)
        return self._add(drafts, environment, durable, as_last)

    def try_out(self, drafts: Sequence[Draft]) -> None:
        """Raise what `submit` would raise for the options of `drafts`, and add nothing."""
        with suppress(Undo), self._database.write():
            self._add(drafts, None, durable=False)
            raise Undo

    def _add(
        self, drafts: Sequence[Draft], environment: bytes | None, durable: bool, as_last: bool = False
    ) -> list[int]:
        ids = []
        kept = None if self._database.shared else environment
        new_tasks = _NewTasks(self._completion, self._hosts, drafts, kept, self._hosts.submitter)
        with self._database.write(durable) as transaction:
            if new_tasks.depend_on_others() or any(draft.rejection for draft in drafts):
                self._reservations.settle()
            else:
                self._reservations.settle_below(new_tasks.highest_priority())
            new_tasks.read(transaction)
            for draft in drafts:
                try:
                    ids.append(new_tasks.add(transaction, draft))
                except UsageError as error:
                    raise type(error)(f"line {draft.line}: {error}" if draft.line else str(error)) from None
            new_tasks.finish(transaction)
            if as_last:
                submissions.record(transaction, self._hosts.submitter, ids)
            return ids


class _NewTasks:
    """The new tasks of one transaction. All that they ask of the store is read first, and rows go in in bulk."""

    def __init__(
        self,
        completion: Completion,
        hosts: Hosts,
        drafts: Sequence[Draft],
        environment: bytes | None,
        submitter: str | None,
    ) -> None:
        self._completion = completion
        self._hosts = hosts
        self._environment = environment
        self._options = {id(draft.options): draft.options for draft in drafts}.values()
        self._finder = ParentFinder(self._options, submitter)
        self._holders: dict[str | None, int] = {}
        self._digest: int | None = None
        self._last_id = 0
        self._rows: list[Row] = []
        self._parents: dict[int, dependencies.Parents] = {}
        self._unwritten = 0
        """How many tasks and edges wait in `_rows` and `_parents`."""
        self._failed: list[Ended] = []
        self._queues: set[str] = set()
        self._latest_options: Mapping[str, Any] | None = None
        self._latest_columns: _Columns | None = None

    def depend_on_others(self) -> bool:
        """Whether the states of stored tasks decide what becomes of these."""
        return any(key in options for options in self._options for key in ("after", "after_any", "unique"))

    def highest_priority(self) -> int:
        return max((int(options.get("priority", 0)) for options in self._options), default=0)

    def read(self, transaction: Transaction) -> None:
        self._last_id = transaction.counter(POOL, "ids")
        self._holders = holders_of_keys(transaction, (options.get("unique") for options in self._options))
        self._finder.read(transaction, self._last_id)

    def add(self, transaction: Transaction, draft: Draft) -> int:
        options = draft.options
        if self._latest_columns is None or self._latest_options is not options:
            self._latest_options, self._latest_columns = options, self._columns(transaction, options)
        columns = self._latest_columns
        if holder := self._holders.get(columns.unique_key):
            return holder
        parents = self._finder.find(options) if "after" in options or "after_any" in options else {}
        self._last_id = task = self._last_id + 1
        unmet = dependencies.unmet(parents) if parents else 0
        self._rows.append((task, str(draft.kind), draft.command, unmet, transaction.now, *columns))
        transaction.count(columns.queue, "queued")
        if parents:
            self._parents[task] = parents
        self._unwritten += 1 + len(parents)
        if draft.rejection:
            self._fail(transaction, task, columns, Reason.REJECTED, printable(draft.rejection))
        elif parents and (error := dependencies.fatal(parents)):
            self._fail(transaction, task, columns, Reason.DEPENDENCY, error)
        else:
            self._finder.add(task, columns.name, State.QUEUED)
            if columns.unique_key is not None:
                self._holders[columns.unique_key] = task
        if self._unwritten >= _ROWS_AT_ONCE:
            self._flush(transaction)
        return task

    def finish(self, transaction: Transaction) -> None:
        self._flush(transaction)
        self._completion.propagate(transaction, self._failed)

    def _flush(self, transaction: Transaction) -> None:
        if self._rows:
            transaction.run_many(_INSERT, self._rows)
            dependencies.link(transaction, self._parents)
            transaction.count(POOL, "ids", len(self._rows))
            transaction.wake_worker = True
            self._rows, self._parents, self._unwritten = [], {}, 0

    def _fail(self, transaction: Transaction, task: int, columns: _Columns, reason: Reason, error: str) -> None:
        """Its row is ended at once, since the next task may take its unique key."""
        ended = Ended(task, columns.queue, False, State.FAILED.value, reason, error)
        self._flush(transaction)
        self._completion.write_endings(transaction, [ended])
        self._failed.append(ended)
        self._finder.add(task, columns.name, State.FAILED)

    @cached_property
    def _capacities(self) -> list[Mapping[str, int]]:
        return self._hosts.capacities()

    def _columns(self, transaction: Transaction, options: Mapping[str, Any]) -> _Columns:
        queue, wanted = options.get("queue", DEFAULT_QUEUE), options.get("needs", {})
        if wanted:
            check_needs(wanted, self._capacities)
        if queue not in self._queues:
            self._queues.add(queue)
            add_queue(transaction, queue)
        lane, amounts = lanes.columns(queue, wanted, stored_options.needs_newer_worker(options))
        return _Columns(
            queue=queue,
            lane=lane,
            needs=amounts,
            priority=options.get("priority", 0),
            name=options.get("name"),
            unique_key=options.get("unique"),
            due_at=due_at(transaction, options),
            environment=None if options.get("clean_env") else self._stored_environment(transaction),
            options=stored_options.encode(options),
        )

    def _stored_environment(self, transaction: Transaction) -> int | None:
        if self._digest is None and self._environment is not None:
            self._digest = environments.add(transaction, self._environment)
        return self._digest


def add_queue(transaction: Transaction, name: str) -> None:
    transaction.run("INSERT INTO queues (name) VALUES (?) ON CONFLICT DO NOTHING", name)


def holders_of_keys(transaction: Transaction, keys: Iterable[str | None]) -> dict[str | None, int]:
    """The open task that has each of these unique keys, if there is one."""
    found = transaction.rows_for_each(_HOLDER, ((key,) for key in keys if key is not None))
    return {key: task for (key,), rows in found.items() for (task,) in rows}


def due_at(transaction: Transaction, options: Mapping[str, Any]) -> float | None:
    """When `at` or `delay` lets a task start, if that is still to come. The supervisor is told."""
    due: float = options.get("at", transaction.now + options.get("delay", 0))
    transaction.wake_supervisor |= due > transaction.now
    return due if due > transaction.now else None
