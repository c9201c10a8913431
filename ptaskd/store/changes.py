"""What users change: cancel, retry, edit and pause. Each is all or nothing, and returns the ids changed."""

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ptaskd.errors import UsageError
from ptaskd.model.options import overlay
from ptaskd.model.task import ENDED, OPEN, UNSUCCESSFUL, Draft, Kind, Reason, Selection, State
from ptaskd.store import bulk, enqueue, graph, lanes, needs, parents, records
from ptaskd.store import retry as retrying
from ptaskd.store.completion import Completion, Ended
from ptaskd.store.database import POOL, Database, id_lists
from ptaskd.store.hosts import Hosts

Redraft = Callable[[Draft], Draft]
"""Given a task's kind, command and options, its new kind and command, and its new queue's runner."""

_STATES = "SELECT id, queue, has_dependents, state FROM tasks WHERE id IN {ids} ORDER BY id"


class _DryRun(Exception):
    """Rolls a transaction back."""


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
    def __init__(self, database: Database, endings: Completion, hosts: Hosts) -> None:
        self._database = database
        self._completion = endings
        self._hosts = hosts

    def cancel(self, selection: Selection, dry_run: bool = False) -> list[int]:
        """Queued tasks end at once. Running ones are marked, for their workers to end."""
        return self._change(selection, OPEN, self._cancel, dry_run)

    def retry(self, selection: Selection, dry_run: bool = False) -> list[int]:
        states = ENDED if selection.ids or selection.ranges else UNSUCCESSFUL
        return self._change(selection, states, lambda ids: retrying.retry(self._database, ids, selection.ids), dry_run)

    def edit(
        self, selection: Selection, options: Mapping[str, Any], redraft: Redraft, dry_run: bool = False
    ) -> list[int]:
        def work(ids: list[int]) -> list[int]:
            self._refuse_running(selection)
            self._edit(ids, options, redraft)
            return ids

        return self._change(selection, (State.QUEUED, *ENDED), work, dry_run)

    def set_paused(self, queues: list[str], paused: bool) -> None:
        database = self._database
        with database.write(durable=True):
            for name in queues:
                enqueue.add_queue(database, name)
                database.run("UPDATE queues SET paused = ? WHERE name = ?", int(paused), name)
            database.wake_worker = database.wake_supervisor = not paused

    def _change(
        self, selection: Selection, states: Sequence[State], work: Callable[[list[int]], list[int]], dry_run: bool
    ) -> list[int]:
        """Do `work` on the selected tasks that are in one of `states`.

        A glob may have to be tried on every name, so it is tried before the lock is taken, and only its
        matches are looked at again. A dry run does the real thing and takes it back, so the two cannot differ.
        """
        database, selection, matches = self._database, _limited(selection, states), None
        if selection.name is not None:
            with database.read():
                matches = records.select(database, selection)
        try:
            with database.write(durable=True):
                changed = work(records.select(database, selection, among=matches))
                if dry_run:
                    raise _DryRun
                database.wake_worker = database.wake_supervisor = bool(changed)
        except _DryRun:
            pass
        return sorted(changed)

    def _cancel(self, ids: list[int]) -> list[int]:
        queued, running = [], []
        for task, queue, has_dependents, state in bulk.rows_for_ids(self._database, _STATES, ids):
            if state == State.QUEUED:
                queued.append(Ended(task, queue, has_dependents, State.CANCELLED.value))
            else:
                running.append(task)
        self._completion.end_queued(queued)
        bulk.run_for_ids(self._database, "UPDATE tasks SET cancel_requested = 1 WHERE id IN {ids}", running)
        return ids

    def _refuse_running(self, selection: Selection) -> None:
        if running := records.select(self._database, _limited(selection, [State.RUNNING]), among=selection.ids):
            raise UsageError(f"task {running[0]} is running; cancel it, edit it, and retry it")

    def _edit(self, ids: list[int], given: Mapping[str, Any], redraft: Redraft) -> None:
        database = self._database
        if "needs" in given:
            needs.check(given["needs"], self._hosts.capacities())
        if "queue" in given:
            enqueue.add_queue(database, given["queue"])
        if "unique" in given:
            self._refuse_twins(ids, given["unique"])
        doomed = self._edit_parents(ids, given) if "after" in given or "after_any" in given else {}
        environments = set()
        for some in id_lists(ids):
            rows = database.rows(f"SELECT {', '.join(_Editable._fields)} FROM tasks WHERE id IN {some} ORDER BY id")
            for task in map(_Editable._make, rows):
                self._edit_columns(task, given, redraft)
                environments.add(task.environment)
        if given.get("clean_env"):
            forget_environments(database, environments)
        self._fail_as_dependents(doomed)
        lanes.note_ready(database)

    def _refuse_twins(self, ids: list[int], key: str) -> None:
        holder = enqueue.holders_of_keys(self._database, [key]).get(key)
        for task, _, _, state in bulk.rows_for_ids(self._database, _STATES, ids):
            if state in OPEN:
                if holder not in (None, task):
                    raise UsageError(f"unique: task {holder} is open and has this key; choose another")
                holder = task

    def _edit_columns(self, task: _Editable, given: Mapping[str, Any], redraft: Redraft) -> None:
        database = self._database
        draft = redraft(Draft(Kind(task.kind), task.command, json.loads(task.options) | {"queue": task.queue}))
        options = overlay(draft.options, given)
        columns: dict[str, object] = {key: given[key] for key in ("name", "priority") if key in given}
        columns["queue"] = options["queue"]
        wanted = given.get("needs", lanes.parse_needs(task.needs))
        columns["lane"], columns["needs"] = lanes.columns(options["queue"], wanted)
        columns["kind"], columns["command"] = str(draft.kind), draft.command
        columns["options"] = json.dumps({key: options[key] for key in enqueue.KEPT_OPTIONS if key in options})
        if "at" in given or "delay" in given:
            columns["due_at"] = enqueue.due_at(database, given)
        if given.get("clean_env"):
            columns["environment"] = None
        if "unique" in given:
            columns["unique_key"] = given["unique"]
        if task.reason == Reason.REJECTED and "command" in given:
            columns["error"] = retrying.COMMAND_GIVEN
        assignments = ", ".join(f"{column} = ?" for column in columns)
        database.run(f"UPDATE tasks SET {assignments} WHERE id = ?", *columns.values(), task.id)
        database.count(task.queue, task.state, -1)
        database.count(options["queue"], task.state)

    def _edit_parents(self, ids: list[int], given: Mapping[str, Any]) -> dict[int, str]:
        """`after` replaces the parents that must succeed, and `after_any` the others. Either drops pruned ones.

        Returns the tasks that cannot run with their new parents, each with the reason.
        """
        database, finder = self._database, parents.ParentFinder([given])
        finder.read(database, database.counter(POOL, "ids"))
        new = finder.find(given)
        graph.refuse_circles(database, ids, new)
        edited = {}
        for task, old in graph.parents_of(database, ids).items():
            kept = {
                parent: (state, needs_success)
                for parent, (state, needs_success) in old.items()
                if ("after" if needs_success else "after_any") not in given
            }
            edited[task] = kept | new
        graph.relink(database, edited)
        return {task: error for task, each in edited.items() if (error := graph.fatal(each))}

    def _fail_as_dependents(self, errors: Mapping[int, str]) -> None:
        self._completion.end_queued(
            [
                Ended(task, queue, has_dependents, State.FAILED.value, Reason.DEPENDENCY, errors[task])
                for task, queue, has_dependents, state in bulk.rows_for_ids(self._database, _STATES, list(errors))
                if state == State.QUEUED
            ]
        )


def _limited(selection: Selection, states: Sequence[State]) -> Selection:
    """The part of `selection` that is in one of `states`."""
    allowed = tuple(state for state in states if state in (selection.states or states))
    return selection._replace(states=allowed, nothing=selection.nothing or not allowed)


def forget_environments(database: Database, digests: Iterable[int | None]) -> None:
    """Delete those of the stored environments that no task has any more."""
    database.run_many(
        "DELETE FROM environments WHERE digest = ? AND NOT EXISTS (SELECT 1 FROM tasks WHERE environment = ?)",
        [(digest, digest) for digest in digests if digest is not None],
    )
