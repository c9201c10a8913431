"""What users change: cancel, retry, edit and pause. Each is all or nothing, and returns the ids changed."""

import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.options import overlay
from ptaskd.model.requests import LIMITS
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Draft, Kind, Reason, Selection, State
from ptaskd.store import after, dependencies, enqueue, environments, lanes, retry, stored_options
from ptaskd.store.completion import Completion, Ended
from ptaskd.store.database import Database
from ptaskd.store.hosts import Hosts, check_needs
from ptaskd.store.reservations import Reservations
from ptaskd.store.selection import select_ids
from ptaskd.store.transaction import POOL, Transaction, Undo, id_lists

Redraft = Callable[[Draft], Draft]
"""Given a task's kind, command and options, its new kind and command, and its new queue's runner."""

_STATES = "SELECT id, queue, has_dependents, state FROM tasks WHERE id IN {ids} ORDER BY id"


class Edit(NamedTuple):
    options: Mapping[str, Any]
    redraft: Redraft
    environment: bytes | None = None
    """Replaces the one that was stored with the tasks."""


class _PassedOver(Exception):
    """Rolls back a retry that has edited these tasks, and then could not retry them."""

    def __init__(self, ids: set[int]) -> None:
        self.ids = ids


class _Editable(NamedTuple):
    """The columns that an edit reads."""

    id: int
    state: str
    queue: str
    needs: str | None
    kind: str
    command: bytes
    options: str
    reason: str | None
    environment: int | None


class Changes:
    def __init__(self, database: Database, completion: Completion, hosts: Hosts, reservations: Reservations) -> None:
        self._reservations = reservations
        self._database = database
        self._completion = completion
        self._hosts = hosts

    def cancel(self, selection: Selection, dry_run: bool = False) -> list[int]:
        """Queued tasks end at once. Running ones are marked, for their workers to end."""
        return self._change(selection, OPEN, self._cancel, dry_run)

    def retry(self, selection: Selection, dry_run: bool = False, edit: Edit | None = None) -> list[int]:
        """`edit` changes the selected tasks that are retried, and not the dependents that come with them.

        It comes first, since a new command or other parents may be what allows the retry.
        """
        states = ENDED if selection.ids or selection.ranges else UNSUCCESSFUL
        left_out: set[int] = set()

        def work(transaction: Transaction, ids: list[int]) -> list[int]:
            ids = [task for task in ids if task not in left_out]
            if edit:
                self._edit(transaction, ids, edit)
            retried = retry.retry(transaction, ids, selection.ids)
            if edit and (passed_over := set(ids).difference(retried)):
                raise _PassedOver(passed_over)
            return retried

        while True:
            try:
                return self._change(selection, states, work, dry_run)
            except _PassedOver as undone:
                left_out |= undone.ids

    def edit(
        self, selection: Selection, options: Mapping[str, Any], redraft: Redraft, dry_run: bool = False
    ) -> list[int]:
        """An edit of nothing but `LIMITS` takes running tasks too. It is for the caller to tell their workers."""
        takes_running = options.keys() <= LIMITS

        def work(transaction: Transaction, ids: list[int]) -> list[int]:
            if not takes_running:
                self._refuse_running(transaction, selection)
            self._edit(transaction, ids, Edit(options, redraft))
            return ids

        return self._change(selection, (*OPEN, *ENDED) if takes_running else (State.QUEUED, *ENDED), work, dry_run)

    def set_paused(self, queues: list[str], paused: bool) -> None:
        """A pause holds from its commit on, and then waits for what other hosts have reserved."""
        with self._database.write(durable=True) as transaction:
            self._reservations.settle()
            for name in queues:
                enqueue.add_queue(transaction, name)
                transaction.run("UPDATE queues SET paused = ? WHERE name = ?", int(paused), name)
            if not paused:
                transaction.wake_worker = transaction.wake_supervisor = True
        if paused and self._database.shared:
            with self._reservations.revoked():
                pass

    def _change(
        self,
        selection: Selection,
        states: Sequence[State],
        work: Callable[[Transaction, list[int]], list[int]],
        dry_run: bool,
    ) -> list[int]:
        """Do `work` on the selected tasks that are in one of `states`.

        A glob may have to be tried on every name, so it is tried before the lock is taken, and only its
        matches are looked at again. A dry run makes the change and rolls it back, so the two cannot differ.
        """
        selection, matches = _limited(selection, states), None
        if selection.name is not None:
            with self._database.read() as transaction:
                matches = select_ids(transaction, selection)
        try:
            with self._reservations.revoked() as transaction:
                changed = work(transaction, select_ids(transaction, selection, among=matches))
                if dry_run:
                    raise Undo
                if changed:
                    transaction.wake_worker = transaction.wake_supervisor = True
        except Undo:
            pass
        return sorted(changed)

    def _cancel(self, transaction: Transaction, ids: list[int]) -> list[int]:
        queued, running = [], []
        for task, queue, has_dependents, state in transaction.rows_for_ids(_STATES, ids):
            if state == State.QUEUED:
                queued.append(Ended(task, queue, has_dependents, State.CANCELLED.value))
            else:
                running.append(task)
        self._completion.end_queued(transaction, queued)
        transaction.run_for_ids("UPDATE tasks SET cancel_requested = 1 WHERE id IN {ids}", running)
        return ids

    def _refuse_running(self, transaction: Transaction, selection: Selection) -> None:
        if running := select_ids(transaction, _limited(selection, [State.RUNNING]), among=selection.ids):
            raise UsageError(
                f"task {running[0]} is running, so only its timeout and max-memory can change; for anything else, "
                f"run 'ptaskd cancel {running[0]}' and then 'ptaskd retry {running[0]}' with the new options"
            )

    def _edit(self, transaction: Transaction, ids: list[int], edit: Edit) -> None:
        given = edit.options
        if "needs" in given:
            check_needs(given["needs"], self._hosts.capacities())
        if "queue" in given:
            enqueue.add_queue(transaction, given["queue"])
        if "unique" in given:
            self._refuse_duplicate_key(transaction, ids, given["unique"])
        failing = self._edit_parents(transaction, ids, given) if "after" in given or "after_any" in given else {}
        digests = set()
        for some in id_lists(ids):
            rows = transaction.rows(f"SELECT {', '.join(_Editable._fields)} FROM tasks WHERE id IN {some} ORDER BY id")
            for task in map(_Editable._make, rows):
                self._edit_columns(transaction, task, given, edit.redraft)
                digests.add(task.environment)
        if edit.environment is not None and ids:
            digest = environments.add(transaction, edit.environment)
            transaction.run_for_ids(f"UPDATE tasks SET environment = {digest:d} WHERE id IN {{ids}}", ids)
        if given.get("clean_env") or edit.environment is not None:
            environments.forget_unused(transaction, digests)
        self._fail_as_dependents(transaction, failing)
        lanes.note_ready(transaction)

    def _refuse_duplicate_key(self, transaction: Transaction, ids: list[int], key: str) -> None:
        holder = enqueue.holders_of_keys(transaction, [key]).get(key)
        for task, _, _, state in transaction.rows_for_ids(_STATES, ids):
            if state in OPEN:
                if holder not in (None, task):
                    raise UsageError(f"unique: task {holder} is open and has this key; choose another")
                holder = task

    def _edit_columns(
        self, transaction: Transaction, task: _Editable, given: Mapping[str, Any], redraft: Redraft
    ) -> None:
        draft = redraft(Draft(Kind(task.kind), task.command, json.loads(task.options) | {"queue": task.queue}))
        options = overlay(draft.options, given)
        columns: dict[str, object] = {key: given[key] for key in ("name", "priority") if key in given}
        columns["queue"] = options["queue"]
        wanted = given.get("needs", lanes.parse_needs(task.needs))
        fenced = stored_options.needs_newer_worker(options)
        columns["lane"], columns["needs"] = lanes.columns(options["queue"], wanted, fenced)
        columns["kind"], columns["command"] = str(draft.kind), draft.command
        columns["options"] = stored_options.encode(options)
        if "at" in given or "delay" in given:
            columns["due_at"] = enqueue.due_at(transaction, given)
        if given.get("clean_env"):
            columns["environment"] = None
        if "unique" in given:
            columns["unique_key"] = given["unique"]
        if task.reason == Reason.REJECTED and "command" in given:
            columns["error"] = retry.COMMAND_GIVEN
        assignments = ", ".join(f"{column} = ?" for column in columns)
        transaction.run(f"UPDATE tasks SET {assignments} WHERE id = ?", *columns.values(), task.id)
        transaction.count(task.queue, task.state, -1)
        transaction.count(options["queue"], task.state)

    def _edit_parents(self, transaction: Transaction, ids: list[int], given: Mapping[str, Any]) -> dict[int, str]:
        """`after` replaces the parents that must succeed, and `after_any` the others. Either drops pruned ones.

        Returns the tasks that cannot run with their new parents, each with the reason.
        """
        finder = after.ParentFinder([given], self._hosts.submitter)
        finder.read(transaction, transaction.counter(POOL, "ids"))
        new = finder.find(given)
        dependencies.refuse_circles(transaction, ids, new)
        edited = {}
        for task, old in dependencies.parents_of(transaction, ids).items():
            kept = {
                parent: (state, needs_success)
                for parent, (state, needs_success) in old.items()
                if ("after" if needs_success else "after_any") not in given
            }
            edited[task] = kept | new
        dependencies.relink(transaction, edited)
        return {task: error for task, each in edited.items() if (error := dependencies.fatal(each))}

    def _fail_as_dependents(self, transaction: Transaction, errors: Mapping[int, str]) -> None:
        self._completion.end_queued(
            transaction,
            [
                Ended(task, queue, has_dependents, State.FAILED.value, Reason.DEPENDENCY, errors[task])
                for task, queue, has_dependents, state in transaction.rows_for_ids(_STATES, list(errors))
                if state == State.QUEUED
            ],
        )


def _limited(selection: Selection, states: Sequence[State]) -> Selection:
    """The part of `selection` that is in one of `states`."""
    allowed = tuple(state for state in states if state in (selection.states or states))
    return selection._replace(states=allowed, nothing=selection.nothing or not allowed)
